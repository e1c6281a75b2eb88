"""The sites' half of `meta`: each fits the regression to its own rows, and releases the slopes that are safe."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Array, Floats, Ints, State, pick
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Rows
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.methods import passes
from fedstudy.methods.meta.thin_terms import thin_terms
from fedstudy.methods.method import Arm
from fedstudy.models.mixed.pooled_slopes import PooledSlopes
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.estimates import Estimand
from fedstudy.preprocess.pipeline import Pipeline


def regression_of(arm: Arm) -> PooledSlopes:
    assert isinstance(arm.model, PooledSlopes), "the study check refuses any other model"
    return arm.model


def blocks(slopes: Sequence[Estimand]) -> Ints:
    """Numbers the sets of slopes that mean nothing apart: a spline's pieces, and the terms of columns that interact."""
    parts = [one.term.parts if one.term else () for one in slopes]
    found = np.arange(len(slopes))
    for one, own in zip(slopes, parts, strict=True):
        if len(own) > 1 or any(part.nonlinear for part in own):
            columns = {part.column for part in own}
            shares = [any(part.column in columns for part in other) for other in parts]
            joined = found[np.array(shares) & [other.outcome == one.outcome for other in slopes]]
            found[np.isin(found, joined)] = joined.min()
    return found


def may_release(site: Site, arm: Arm, trials: list[Trial]) -> bool:
    """Whether the site keeps the rules by itself in all these trials. An answer for each would come near to a count."""
    pipeline = arm.pipeline(site.schema)
    seen = replace(pipeline, rules=pipeline.rules.model_copy(update={"apart": True, "moments_apart": True}))
    return all(seen.row_filter(site).large_enough(trials))


class Able(Message):
    able: bool


class AskToFit(Task[Able]):
    release: ClassVar = "summary"
    leaves: ClassVar = "whether it has enough patients to release a regression of its own"
    before_run: ClassVar = True

    arm: str
    trials: list[Trial]

    def run(self, site: Site) -> Able:
        return Able(able=may_release(site, site.arm(self.arm, Arm), self.trials))


class OwnSlopes(Message):
    """Slopes in the study's units. One that is not released has a variance of 0."""

    estimates: Array  # [trial, slope]
    covariance: Array  # [trial, slope, slope]: it is 0 between `blocks`


class Released(Message):
    slopes: OwnSlopes | None = None


class FitOwnSlopes(Task[Released]):
    """Fits the site's own regression behind the shared preprocessing, so that a term means the same everywhere."""

    release: ClassVar = "model"
    leaves: ClassVar = (
        "if it has enough patients, its own regression's slopes with their errors, except those that rest on under "
        "{min_count} patients"
    )

    arm: str
    trials: list[Trial]
    preprocessing: State
    sites: int

    def held(self, reply: Released) -> str:
        return "its own regression's slopes with their errors" if reply.slopes else "word that it has too few patients"

    def run(self, site: Site) -> Released:
        arm = site.arm(self.arm, Arm)
        if not may_release(site, arm, self.trials):
            return Released()
        pipeline = arm.pipeline(site.schema)
        weights = passes.fit_at(site, arm, self.trials, self.preprocessing, self.sites).weights
        each = enumerate(pipeline.training_rows(site, self.preprocessing, self.trials))
        found = [_safe(arm, pipeline, pick(self.preprocessing, at), pick(weights, at), rows) for at, rows in each]
        estimates, covariance = map(np.stack, zip(*found, strict=True))
        return Released(slopes=OwnSlopes(estimates=estimates, covariance=covariance))


def _safe(arm: Arm, pipeline: Pipeline, preprocessing: State, state: State, rows: Rows) -> tuple[Floats, Floats]:
    """Returns one trial's slopes and their covariance, with zeros for those that are not finite or are thin."""
    fit, design = regression_of(arm).estimates(pipeline, preprocessing, state, []), Design.of(state)
    places = [at for at, one in enumerate(fit.estimands) if one.kind == "slope"]
    slopes = [fit.estimands[at] for at in places]
    known = np.isfinite(fit.values[places]) & (fit.std_errors[places] > 0)
    if known.any():
        inputs = design.slope_columns(pipeline.apply(preprocessing, rows.features))
        contrasts = np.array([np.append(0, one.term.contrast[design.is_slope]) for one in slopes if one.term])
        columns = np.column_stack([np.ones(len(rows)), inputs])
        known[known] = ~thin_terms(columns, rows.patients, contrasts[known], arm.rules.min_count)
    block = blocks(slopes)
    together = np.outer(known, known) & (block == block[:, None])
    return np.where(known, fit.values[places], 0), np.where(together, fit.covariance[np.ix_(places, places)], 0)
