"""Decides which sites draw which pictures. Each real site draws its own, and a simulation needs only a few."""

from collections.abc import Iterator

from fedstudy.data.records import Part
from fedstudy.evaluation.evaluation_settings import Explain
from fedstudy.explain.pictures.examples import DrawExamples
from fedstudy.explain.pictures.samples import DrawSamples
from fedstudy.federation.task import Federation
from fedstudy.methods.method import Fitted, Run
from fedstudy.results.site_summary import SiteSummary

MOST_SITES = 12
MOST_TRIALS = 10  # the same scan is explained in no more trials than this


def draw_samples(summary: SiteSummary, federation: Federation) -> None:
    modality = summary.variant.schema.modality
    if not modality.gallery:
        return
    arms = [arm for arm in summary.variant.arms.values() if not (summary.real and arm.method.is_pooled)]
    arms = [arm for arm in arms if arm.own_schema(summary.variant.schema).modality.gallery]
    arm = min(arms, key=lambda arm: (arm.method.fixed_model is not None, not arm.training.augments))
    sites = [name for name, site in summary.sites.items() if site.size]
    if not (summary.real or modality.few_records):
        sites = sites[: MOST_SITES - 1] + sites[MOST_SITES - 1 :][-1:]
    presets = {site: arm.training.augments and (summary.real or site == sites[0]) for site in sites}
    federation.ask({site: DrawSamples(arm=arm.name, presets=presets[site]) for site in sites})


def draw_examples(summary: SiteSummary, run: Run, fitted: Fitted) -> None:
    """Has sites draw heat maps, and their surest hits and misses. A batch of such a model is always one trial."""
    if not run.arm.model.draws_heat_maps or summary.variant.schema.has_bags:
        return
    variant = summary.variant
    number = variant.evaluation.trials().index(run.trials[0]) + 1
    # Only a fixed test set holds the same scans in every trial.
    again = variant.schema.modality.few_records and variant.explain.methods and number <= MOST_TRIALS
    fixed = summary.fixed - set(summary.training if variant.evaluation.leave_one_site_out else ())
    tasks = {
        site: DrawExamples(
            arm=run.arm.name,
            trials=run.trials,
            predictors=[fitted.shared if fitted.shared and site not in fitted.own else fitted.own[site]],
            explain=variant.explain if strata else Explain(),
            strata=strata,
            number=number,
        )
        for site, strata in _examples(summary, [site for site in summary.sites if fitted.shared or site in fitted.own])
        if number == 1 or (again and site in fixed)
    }
    run.federation.ask(tasks)


def _examples(summary: SiteSummary, sites: list[str]) -> Iterator[tuple[str, list[int]]]:
    """Yields sites with the strata that each is to draw. Those that no model has seen come first."""
    lacking = list(range(len(summary.variant.schema.outcome.strata)))
    described = {name: summary.sites[name] for name in sites if summary.sites[name].size}

    def seen(name: str) -> tuple[bool, bool, int]:
        return not described[name].has(Part.TEST), name in summary.training, -described[name].size

    for name in sorted(described, key=seen):
        site = described[name]
        held = [count > 0 for count in site.tested.by_stratum] if site.tested and site.has(Part.TEST) else site.holds
        if summary.real:
            yield name, lacking
        elif own := [label for label in lacking if held[label]]:
            lacking = [label for label in lacking if label not in own]
            yield name, own
