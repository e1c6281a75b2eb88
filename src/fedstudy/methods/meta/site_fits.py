"""The sites' half of `meta`: each fits the regression to its own rows, and releases the slopes that are safe."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Array, Ints, State, pick, stack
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
from fedstudy.models.summed import TrainingRows
from fedstudy.preprocess.fit_pipeline import imputed_at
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
    separates: Array  # [trial, slope]: whether it has enough patients, and only their outcomes leave it no estimate


class Released(Message):
    slopes: OwnSlopes | None = None


class FitOwnSlopes(Task[Released]):
    """Fits the site's own regression behind the shared preprocessing, so that a term means the same everywhere."""

    release: ClassVar = "model"
    leaves: ClassVar = (
        "if it has enough patients, its own regression's slopes with their errors, except those that rest on under "
        "{min_count} patients, and which slopes have no finite estimate"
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
        fitted = imputed_at(pipeline, site, self.arm, self.trials, self.preprocessing)
        weights = passes.fit_at(site, arm, self.trials, fitted, self.sites).weights
        each = enumerate(pipeline.completed(site, fitted, self.trials))
        found = [_safe(arm, pipeline, pick(fitted, at), pick(weights, at), sets[0]) for at, sets in each]
        return Released(slopes=OwnSlopes(**stack(found)))


def _safe(arm: Arm, pipeline: Pipeline, preprocessing: State, state: State, rows: Rows) -> State:
    """Returns one trial's `OwnSlopes`, with zeros for those that are not finite or are thin."""
    model, design = regression_of(arm), Design.of(state)
    fit = model.estimates(pipeline, preprocessing, state, [])
    places = [at for at, one in enumerate(fit.estimands) if one.kind == "slope"]
    slopes = [fit.estimands[at] for at in places]
    known = np.isfinite(fit.values[places]) & (fit.std_errors[places] > 0)
    inputs = pipeline.apply(preprocessing, rows.features)
    # A site with no event at all says nothing of any slope, so leaving it out biases none.
    own = TrainingRows(inputs, rows.labels, rows.patients, rows.sites, lambda draw=0: np.ones(len(rows)), rows.values)
    separates = np.array([one.obstacle == model.separation for one in slopes]) & model.needs(state, own).any(0).all()
    if (wide := known | separates).any():
        contrasts = np.array([np.append(0, one.term.contrast[design.is_slope]) for one in slopes if one.term])
        columns = np.column_stack([np.ones(len(rows)), design.slope_columns(inputs)])
        wide[wide] = ~thin_terms(columns, rows.patients, contrasts[wide], arm.rules.min_count)
    known, block = known & wide, blocks(slopes)
    together = np.outer(known, known) & (block == block[:, None])
    covariance = np.where(together, fit.covariance[np.ix_(places, places)], 0)
    estimates = np.where(known, fit.values[places], 0)
    return {"estimates": estimates, "covariance": covariance, "separates": separates & wide}
