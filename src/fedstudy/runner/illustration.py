"""Has the sites embed their images, and draw pictures. Each real site draws its own, and a simulation only a few."""

from collections.abc import Callable, Iterator

from fedstudy.data.records import Part
from fedstudy.evaluation.evaluation_settings import Explain
from fedstudy.explain.pictures.examples import DrawExamples
from fedstudy.explain.pictures.samples import DrawSamples
from fedstudy.federation.task import Federation
from fedstudy.methods.method import Fitted, Run
from fedstudy.models.frozen.embedding_tasks import embed_at_sites
from fedstudy.models.frozen.embeddings import recipe_of
from fedstudy.results.site_summary import SiteSummary
from fedstudy.study.study import Variant

EMBEDDING = "embedding the images"  # stands in place of an arm's name in a run's progress
MOST_SITES = 12
MOST_TRIALS = 10  # the same scan is explained in no more trials than this


def embed_images(
    summary: SiteSummary, opened: Callable[[Variant], Federation], advance: Callable[[float], None]
) -> None:
    """Has the sites embed their images for every arm and candidate, before any is trained."""
    arms = {
        (recipe_of(arm.preprocess), *arm.preprocess.each_copy): (variant, arm)
        for variant in reversed(summary.variant.possible)
        for arm in variant.arms.values()
        if arm.preprocess.embedding and not (summary.real and arm.method.is_pooled)
    }
    sites = [name for name, site in summary.sites.items() if site.size]
    for at, (variant, arm) in enumerate(arms.values()):
        for done in embed_at_sites(opened(variant), sites, arm.name, arm.preprocess):
            advance((at + done) / len(arms))
    advance(1)


def draw_samples(summary: SiteSummary, federation: Federation) -> None:
    modality = summary.variant.schema.modality
    if not modality.gallery:
        return
    arms = [arm for arm in summary.variant.arms.values() if not (summary.real and arm.method.is_pooled)]
    arms = [arm for arm in arms if arm.own_schema(summary.variant.schema).modality.gallery]
    if not arms:
        return
    arm = min(arms, key=lambda arm: (arm.method.fixed_model is not None, not arm.training.augments))
    sites = [name for name, site in summary.sites.items() if site.size]
    if not (summary.real or modality.few_records):
        sites = sites[: MOST_SITES - 1] + sites[MOST_SITES - 1 :][-1:]
    presets = {site: arm.training.augments and (summary.real or site == sites[0]) for site in sites}
    federation.ask({site: DrawSamples(arm=arm.name, presets=presets[site]) for site in sites})


def draw_examples(summary: SiteSummary, run: Run, fitted: Fitted) -> None:
    """Has sites draw heat maps, and their surest hits and misses."""
    if run.arm.draws_heat_maps:
        shared = fitted.shared and fitted.shared.for_scoring(run.arm, run.schema)
        for at in range(min(len(run.trials), MOST_TRIALS)):
            _draw_trial(summary, run, fitted.model_copy(update={"shared": shared}), at)


def _draw_trial(summary: SiteSummary, run: Run, fitted: Fitted, at: int) -> None:
    variant = summary.variant
    number = variant.evaluation.trials().index(run.trials[at]) + 1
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
            at=at,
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
