"""Fetches the shrunken intercepts of the sites whose own figures may be seen."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np

from fedstudy.arrays import Array
from fedstudy.codes import code
from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.methods.method import Arm, Run
from fedstudy.models.mixed.own_intercept import own_intercepts
from fedstudy.models.mixed.random_intercepts import RandomIntercepts
from fedstudy.models.predictor import Predictor


def has_random_intercepts(arm: Arm) -> bool:
    return (
        isinstance(arm.model, RandomIntercepts) and arm.model.is_random and not (arm.method.is_solitary or arm.is_given)
    )


class OwnIntercept(Message):
    able: bool
    figures: Array | None = None  # the intercept and its SD


class ShowIntercept(Task[OwnIntercept]):
    """Without a predictor, it asks only whether the site could show one."""

    release: ClassVar = "summary"
    leaves: ClassVar = "its shrunken intercept in the saved fit, if it has enough patients to be seen by itself"

    arm: str
    trials: list[Trial]
    predictor: Predictor | None = None

    def within(self, site: Site) -> bool:
        return len(self.trials) == 1

    def held(self, reply: OwnIntercept) -> str:
        return "whether it has enough patients to be seen by itself" if reply.figures is None else "its own intercept"

    def run(self, site: Site) -> OwnIntercept:
        arm = site.arm(self.arm, Arm)
        pipeline = arm.pipeline(site.schema)
        seen = replace(pipeline, rules=pipeline.rules.model_copy(update={"apart": True}))
        able = all(seen.row_filter(site).large_enough(self.trials))
        if not (able and self.predictor):
            return OwnIntercept(able=able)
        (figures,) = own_intercepts(site, arm, self.trials, self.predictor)
        return OwnIntercept(able=able, figures=figures if np.isfinite(figures).all() else None)


def with_shown_intercepts(run: Run, saved: Predictor, hiding: Mapping[str, bool]) -> Predictor:
    """Adds them to one trial's predictor. `hiding` says of each site whether it hides a count of its outcomes."""
    if not has_random_intercepts(run.arm) or not saved.weights["site_variance"].any():
        return saved
    task = ShowIntercept(arm=run.arm.name, trials=run.trials[:1])
    able = [site for site, reply in run.federation.ask(dict.fromkeys(run.sites, task)).items() if reply.able]
    shown = sorted((site for site in able if not hiding[site]), key=lambda site: (-run.sites[site], code(site)))
    # The intercepts add up to about 0, so those that are shown give the total of the rest.
    rest = len(able if run.arm.rules.apart else run.sites) - len(shown)
    if rest:
        shown = shown[: max(len(shown) - max(LEAST_SITES - rest, 0), 0)]
    task = task.model_copy(update={"predictor": saved.for_scoring(run.arm, run.schema)})
    replies, figures = run.federation.ask(dict.fromkeys(shown, task)), np.full((1, run.places, 2), np.nan)
    for place, site in enumerate(sorted(run.strata, key=code)):
        if site in replies and replies[site].figures is not None:
            figures[0, place] = replies[site].figures
    return saved.with_weights(saved.weights | {"shown_intercepts": figures})
