"""Harrell's bootstrap correction for optimism, for a model that every row has trained."""

from collections.abc import Iterator

from fedstudy.arrays import Floats
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.score_histograms import CountScores, Histograms
from fedstudy.federation.limits import Limits
from fedstudy.methods.method import Arm, Fitted, Run
from fedstudy.models.mixed.random_intercepts import RandomIntercepts
from fedstudy.outcomes.counts import FINE
from fedstudy.results.site_summary import SiteSummary

# Unasked, only a fit that takes seconds on all the resamples is corrected.
_MOST_RECORDS, _MOST_SITES = 20_000, 12


def bootstraps_of(summary: SiteSummary, arm: Arm) -> int:
    """Returns how many resamples the arm is trained on."""
    variant, evaluation = summary.variant, summary.variant.evaluation
    if variant.privacy.dp or arm.stage or arm.method.fixed_model or not arm.method.trains or not _can_count(summary):
        return 0
    if evaluation.bootstraps is not None:
        return evaluation.bootstraps
    is_mixed = isinstance(arm.model, RandomIntercepts) and arm.model.is_random
    is_slow = arm.preprocess.imputes_by_models or arm.preprocess.embedding
    is_plain = (arm.model.gives_coefficients or arm.is_given) and not (is_mixed or is_slow)
    is_small = sum(summary.training.values()) <= _MOST_RECORDS and len(summary.training) <= _MOST_SITES
    is_small &= not arm.model.only_gradients(arm.pipeline(variant.schema))
    return evaluation.most_bootstraps * (is_plain and is_small and not summary.tested)


def _can_count(summary: SiteSummary) -> bool:
    """Whether the training sites may add up their scores.

    Real sites do so only masked. If one hides its classes, others must cover it, or the total would count them.
    """
    if summary.variant.schema.split or summary.limits == Limits():
        return not summary.variant.schema.split
    hiding = any(None in summary.sites[site].records for site in summary.training)
    covered = summary.overall is not None and len(summary.training) == len(summary.sites)
    return summary.masks(summary.training) and (covered or not hiding)


def about_optimism(summary: SiteSummary) -> Iterator[str]:
    """Yields what a study that tests no patient says of its models' performance."""
    arms = [arm for arm in summary.variant.arms.values() if not arm.method.fixed_model]
    if any(bootstraps_of(summary, arm) for arm in arms):
        yield "No patient is set aside for testing. Performance is corrected for optimism, and arms are not compared."
    else:
        remedy = " For performance that is corrected for optimism, set evaluation.bootstraps = 200."
        remedy *= not summary.variant.privacy.dp and _can_count(summary)
        yield f"No patient is set aside for testing, so models are trained and saved but not compared.{remedy}"


def measured(summary: SiteSummary, run: Run, fitted: Fitted, part: Part) -> Floats:
    """Returns the metrics [trial, metric] of all training sites' rows of one part together."""
    outcome = run.schema.outcome
    tasks = {
        site: CountScores(
            arm=run.arm.name,
            trials=run.trials,
            predictors=[fitted.held_at(site, run)],
            part=part,
            bins=FINE,
            for_optimism=True,
        )
        for site in run.sites
    }
    least = summary.limits.min_count if summary.masks(run.sites) else 1
    return outcome.measure(Histograms(run.federation, tasks, outcome, least).centred().counts())
