"""Says what real sites withhold and why, once for each cause and never with the count."""

from collections.abc import Iterator

from fedstudy.evaluation.cohort.withholding import Withheld
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.problems import counted, listing
from fedstudy.results.site_summary import SiteSummary

# Which patients a site needs enough of, the metrics that it withholds where a test set has few, and which those are.
_OF_CLASSES = "of each class that it holds", "The log loss, Brier score", "of a class"
_OF_AMOUNTS = "whose outcome is not its commonest", "The errors", "with another outcome than the commonest"
_WORDS = {
    "class": _OF_CLASSES,
    "ordinal": _OF_CLASSES,
    "survival": (
        "with each end of follow-up that it holds, and on each side of a horizon",
        "The loss, Brier score",
        "with some end of follow-up, or on one side of a horizon,",
    ),
    "number": _OF_AMOUNTS,
    "count": _OF_AMOUNTS,
}


def _named(sites: list[str], summary: SiteSummary) -> str:
    if len(sites) == len(summary.sites) > 2:
        return f"all {len(sites)} sites"
    return listing(sites, most=6)


def withheld_results(summary: SiteSummary) -> Iterator[str]:
    """Yields notices on withheld test results. They change whom the answer is about, so the report puts them by it."""
    limits, small = summary.limits, summary.withholding
    each, metrics, rare = _WORDS[summary.variant.schema.outcome.kind]
    why = f"A site needs {counted(limits.min_rows, 'test patient')}, and {counted(limits.min_count, 'patient')} {each}"
    if any(summary.sites[site].covers_strata for site in small):
        why += ", and its results must not give away what another site hides"
    left_out = [site for site in small if site not in summary.grouped]
    if summary.grouped:
        yield (
            f"No results of their own are shown for {_named(summary.grouped, summary)}. {why}. They count towards the "
            "overall results together, through masked totals. A trial counts if "
            f"{LEAST_SITES} of them have a value, and they weigh alike unless all have one."
        )
    if left_out:
        together = (
            f"Such sites count together only if they are {LEAST_SITES} or more and have enough patients between them."
            if summary.variant.privacy.secure_sum
            else "Such sites can count together only under privacy.secure_sum."
        )
        outcome = (
            f"The test rows of {_named(left_out, summary)} are left out of all results."
            if summary.counted
            else "No test result can be shown."
        )
        remedy = "" if summary.counted else " Raise evaluation.test, or add sites."
        yield f"{outcome} {why}. {together}{remedy}"
    if few := [site for site in summary.showing if summary.sites[site].withheld == Withheld.RISKS]:
        yield (
            f"{metrics} and calibration are withheld for {_named(few, summary)}, where a test set has fewer than "
            f"{counted(limits.min_count, 'patient')} {rare} and they would show those patients’ predictions."
        )


def hidden_in_tables(summary: SiteSummary) -> Iterator[str]:
    sites, limits = summary.sites, summary.limits
    if summary.holding_back:
        yield (
            f"A few patients or values are held back at {_named(summary.holding_back, summary)}. An earlier run "
            "or variant had nearly the same ones, or the same among other sites, and the difference would show a few."
        )
    if tiny := [name for name, site in sites.items() if site.too_small]:
        yield f"Nothing but the size is shown of {_named(tiny, summary)}, for having under {limits.min_rows} patients."
    if covering := [name for name, site in sites.items() if site.hiding.covered and not site.too_small]:
        yield (
            f"Some large counts are hidden too, at {_named(covering, summary)}. Otherwise the total less the sites "
            "that show a count would give away a small one."
        )
    if summary.approximate:
        yield (
            "Figures and curves for all sites together are approximate where they rest on scores, since those were "
            f"merged into groups of {limits.min_count} patients or more. Each site’s own metrics are exact."
        )
