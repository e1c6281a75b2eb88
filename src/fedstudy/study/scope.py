"""Refuses a task that names an arm, trial, method or model outside the study. Simulated sites refuse it too."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedstudy.cores import cached_property
from fedstudy.data.cohort.splits import FINAL_FIT, Trial, bootstrap_trial
from fedstudy.evaluation.curves.curve_tasks import CurveTask
from fedstudy.evaluation.evaluation_settings import Explain
from fedstudy.evaluation.scoring.score_histograms import OfScores
from fedstudy.evaluation.scoring.subgroup_scores import ScoreSubgroups
from fedstudy.explain.pictures.examples import DrawExamples
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.federation.serving import Terms
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.methods.head_start.probe_fits import with_embeddings
from fedstudy.methods.method import Arm
from fedstudy.methods.network.frozen_weights import made_whole
from fedstudy.methods.standing import stands_alone
from fedstudy.models.predictor import Predictor
from fedstudy.study.catalogue import EXPLAINING_TASKS
from fedstudy.study.duties import duties
from fedstudy.study.study import Variant


def outside_study(reason: str) -> RefusedError:
    """The reason must not repeat what the task says, since the site's staff read it."""
    return RefusedError("outside-study", f"The task is outside the approved study: {reason}.")


class Scope:
    def __init__(self, variant: Variant, sites: Sequence[str], training_sites: int, real: bool = False) -> None:
        self._variant, self._sites, self._places = variant, sites, training_sites
        self._duties = {trains: duties(variant, len(sites), trains, real) for trains in (True, False)}
        self._shapes: dict[str, dict[str, tuple[int, ...]]] = {}

    def terms(self, pictures: Path) -> Terms:
        variant = self._variant
        return Terms(
            schema=variant.schema,
            seed=variant.origin.seed,
            arms=variant.every_arm,
            tasks=variant.tasks,
            admit=self.admit,
            made_whole=made_whole if any(arm.model.has_still_weights for arm in variant.every_arm.values()) else None,
            seen_by=with_embeddings,
            sites=self._sites,
            fewest=self._fewest if variant.privacy.secure_sum else None,
            pictures=pictures,
        )

    def _fewest(self, site: Site, task: Task[Any]) -> int:
        """Returns the fewest sites that a total may have: LEAST_SITES, unless this site keeps the rules by itself."""
        arm = self._variant.every_arm.get(getattr(task, "arm", ""))
        if arm is None or task.unmasked != "sum":
            return LEAST_SITES
        sites = self._places - self._variant.evaluation.leave_one_site_out
        if task.once() and (not arm.rules.sampled or stands_alone(site, arm, vars(task)["trials"])):
            sites = arm.method.fewest_sites(sites)
        return min(sites, LEAST_SITES)

    def admit(self, site: Site, task: Task[Any]) -> None:
        if reason := next(self._breaches(site, task), ""):
            raise outside_study(reason)

    def _breaches(self, site: Site, task: Task[Any]) -> Iterator[str]:
        variant, trials = self._variant, getattr(task, "trials", [])
        name = getattr(task, "arm", "")
        # The effect's tasks hold themselves to the fit on every row.
        is_effect = variant.effect is not None and name == variant.effect.name
        if len(set(trials)) < len(trials) or not (is_effect or all(map(self._has, trials))):
            yield "it names another trial"
        allowed = self._duties[site.place is not None].get(name)
        if allowed is None:
            yield "it names another arm"
            return
        if type(task) not in allowed:
            yield "it is of a kind that the approval does not list"
        if arm := variant.every_arm.get(name):
            if task.unmasked == "sum" and not (arm.takes_totals or arm.method.is_pooled):
                yield "this arm takes no sums"
            if not all(self._fits(arm, predictor) for predictor in _predictors(task)):
                yield "it brings another model"
        if isinstance(task, EXPLAINING_TASKS) and not task.explains <= set(variant.explain.methods):
            yield "it asks for another explanation"
        if isinstance(task, DrawExamples) and task.explain not in (variant.explain, Explain()):
            yield "it asks for another explanation"
        if isinstance(task, ScoreSubgroups) and task.subgroups != variant.evaluation.subgroups:
            yield "it asks for other subgroups"
        if isinstance(task, CurveTask) and task.subgroups not in ([], variant.evaluation.subgroups):
            yield "it asks for other subgroups"
        if isinstance(task, OfScores) and task.for_optimism and not variant.evaluation.most_bootstraps:
            yield "it asks for a correction for optimism"
        if not task.within(site):
            yield "it asks for another round or step"

    def _has(self, trial: Trial) -> bool:
        if trial == FINAL_FIT:
            return self._variant.evaluation.final_fit
        if trial.repeat < 0:
            return not self._variant.privacy.dp and trial in self._bootstraps
        places = self._places if self._variant.evaluation.leave_one_site_out else 0
        return trial.draw in self._draws and -1 <= trial.without < places

    @cached_property
    def _bootstraps(self) -> set[Trial]:
        return set(map(bootstrap_trial, range(self._variant.evaluation.most_bootstraps)))

    @cached_property
    def _draws(self) -> set[tuple[int, int, int]]:
        return {trial.draw for trial in self._variant.evaluation.trials()}

    def _fits(self, arm: Arm, predictor: Predictor) -> bool:
        """Whether the weights have the model's shapes. A network would take its layers from any that it was given."""
        if not arm.model.trains_in_rounds:
            return True
        if arm.name not in self._shapes:
            self._shapes[arm.name] = arm.shapes(self._variant.schema)
        if predictor.copies and not (arm.method.has_votes or arm.is_given):
            return False
        each = map(arm.model.for_prediction, predictor.copies or [predictor.weights])
        return all({name: array.shape[1:] for name, array in own.items()} == self._shapes[arm.name] for own in each)


def _predictors(value: object) -> Iterator[Predictor]:
    if isinstance(value, Predictor):
        yield value
    elif isinstance(value, Message | list):
        for inner in value if isinstance(value, list) else vars(value).values():
            yield from _predictors(inner)
