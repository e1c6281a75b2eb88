"""The kinds of task that a study can lead to at one site.

A site refuses any other task, and its approval lists what each of these releases, so the approval leaves nothing out.
"""

from collections.abc import Callable
from typing import Any

from fedstudy.evaluation.cohort.covering import CountCohort, FindHidden, SumNumbers
from fedstudy.evaluation.cohort.filtered_rows import DescribeFiltering
from fedstudy.evaluation.curves.curve_tasks import CountFollowUp, CountLevels
from fedstudy.evaluation.scoring.pairs_across import AddPairInfluence, CountPairRanges, CountPairs, ListRanks
from fedstudy.evaluation.scoring.score_histograms import AddInfluence
from fedstudy.evaluation.scoring.small_sites import AddResults, CountTested
from fedstudy.evaluation.scoring.subgroup_scores import ScoreSubgroups
from fedstudy.evaluation.scoring.threshold import ChooseThreshold
from fedstudy.evaluation.site_signal.telling_apart import SIGNAL_TASKS
from fedstudy.explain.importance import CountSplits, WeighColumns
from fedstudy.explain.pictures.examples import DrawExamples
from fedstudy.explain.pictures.samples import DrawSamples
from fedstudy.federation.computing import TellDevices
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.federation.task import Task
from fedstudy.methods.given.updating import CountTerms, SumUpdate, UpdateAlone
from fedstudy.methods.gradients.gradient_tasks import GRADIENT_TASKS, CountForProducts
from fedstudy.methods.head_start.probe import probe_of
from fedstudy.methods.head_start.probe_fits import EmbedForHead
from fedstudy.methods.method import Arm
from fedstudy.methods.network.frozen_weights import KeepFrozen
from fedstudy.methods.own_model import ReleasePredictor
from fedstudy.methods.passes import SumRows
from fedstudy.methods.refit_baseline import FitOwnBaseline, SumHazards, refits_baseline
from fedstudy.methods.shown_intercepts import ShowIntercept, has_random_intercepts
from fedstudy.models.frozen.embedding_tasks import EmbedImages, KeepNetwork
from fedstudy.preprocess.fit_pipeline import CountClasses, CountPatients, Summarise
from fedstudy.study.catalogue import CURVE_TASKS, OUTCOME_TASKS, STUDY_TASKS, TESTING_TASKS, TRAINING_TASKS
from fedstudy.study.study import Variant

TaskKind = type[Task[Any]]


def _shares(variant: Variant, arm: Arm) -> bool:
    return arm.method.takes_totals or arm.method.is_pooled


def _owns(variant: Variant, arm: Arm) -> bool:
    return arm.method.personalises or not _shares(variant, arm)


def _has_gallery(variant: Variant, arm: Arm) -> bool:
    return variant.schema.modality.gallery is not None


def _uses_gradients(variant: Variant, arm: Arm) -> bool:
    return arm.model.can_use_gradients(arm.pipeline(variant.schema))


_OF_PAIRS = CountPairRanges, CountPairs, AddPairInfluence
# A task that is not named here is a duty wherever the catalogue or a method lists it.
_ONLY_IF: dict[TaskKind, Callable[[Variant, Arm], bool]] = {
    CountPatients: lambda variant, arm: _shares(variant, arm) and not arm.dp,
    Summarise: lambda variant, arm: _shares(variant, arm) and not arm.dp,
    CountClasses: lambda variant, arm: _shares(variant, arm) and arm.training.balance is not None,
    DescribeFiltering: lambda variant, arm: bool(arm.training.balance or arm.preprocess.outliers),
    ChooseThreshold: lambda variant, arm: (
        (arm.threshold == "youden" or variant.may_lower_threshold(arm)) and _owns(variant, arm)
    ),
    SumHazards: lambda variant, arm: (
        arm.is_tested and refits_baseline(variant.schema.outcome, arm) and _shares(variant, arm)
    ),
    FitOwnBaseline: lambda variant, arm: variant.schema.outcome.kind == "survival" and _owns(variant, arm),
    AddInfluence: lambda variant, arm: variant.redraws or not variant.schema.outcome.bootstraps,
    **dict.fromkeys((ListRanks, *_OF_PAIRS), lambda variant, arm: variant.schema.outcome.has_pairs),
    SumRows: lambda variant, arm: not arm.model.only_gradients(arm.pipeline(variant.schema)),
    CountForProducts: lambda variant, arm: _uses_gradients(variant, arm) and _ONLY_IF[SumRows](variant, arm),
    **dict.fromkeys(GRADIENT_TASKS, _uses_gradients),
    ShowIntercept: lambda variant, arm: has_random_intercepts(arm),
    **dict.fromkeys((CountTerms, SumUpdate), _shares),
    UpdateAlone: lambda variant, arm: arm.method.is_solitary,
    **dict.fromkeys(SIGNAL_TASKS, Variant.tells_sites_apart),
    ScoreSubgroups: lambda variant, arm: bool(variant.evaluation.subgroups),
    WeighColumns: lambda variant, arm: bool(variant.importances(arm)),
    CountSplits: lambda variant, arm: "importance" in variant.importances(arm) and not _shares(variant, arm),
    **dict.fromkeys((EmbedImages, KeepNetwork), lambda variant, arm: bool(arm.preprocess.embedding)),
    EmbedForHead: lambda variant, arm: arm.method.takes_totals and probe_of(arm, variant.schema) is not None,
    KeepFrozen: lambda variant, arm: arm.model.has_still_weights,
    DrawSamples: _has_gallery,
    DrawExamples: _has_gallery,
}
# These are asked only of real sites, and only where a sum is masked among three or more.
AMONG_THREE = {CountCohort, SumNumbers, FindHidden, CountTested, AddResults, CountLevels, CountFollowUp, *_OF_PAIRS}


def duties(variant: Variant, sites: int, trains: bool, real: bool) -> dict[str, list[TaskKind]]:
    """Returns a site's tasks by arm, and under "" those that name no arm.

    A simulation also takes each site's local models, to save and test them.
    """
    masks = variant.privacy.secure_sum and sites >= LEAST_SITES
    # Only a simulated site gives its rows.
    unwanted = (set() if real and masks else AMONG_THREE) | ({ListRanks} if real else set())
    if variant.schema.outcome.kind != "survival":
        unwanted |= {*CURVE_TASKS}
    if not variant.schema.named_strata:
        unwanted |= {*OUTCOME_TASKS}
    if not variant.evaluation.subgroups:
        unwanted |= {CountLevels}
    if not variant.schema.modality.gallery:
        unwanted |= {TellDevices}
    found = {"": [kind for kind in STUDY_TASKS if kind not in unwanted]}
    for name, arm in variant.every_arm.items():
        if real and arm.method.is_pooled:
            continue
        if arm is variant.effect:
            found[name] = list(arm.tasks) if trains else []
            continue
        kinds = [*TRAINING_TASKS, *arm.tasks] if (trains or arm.method.is_pooled) and arm.method.trains else []
        found[name] = [
            kind
            for kind in (*kinds, *TESTING_TASKS * arm.is_tested)
            if kind not in unwanted and (kind not in _ONLY_IF or _ONLY_IF[kind](variant, arm))
            if kind is not ReleasePredictor or arm.method.passes_models or not real
        ]
    return found
