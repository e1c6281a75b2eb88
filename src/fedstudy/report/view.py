"""One variant's share of a results folder, arranged for looking things up."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import NamedTuple

import pandas as pd

from fedstudy.data.schema import Schema
from fedstudy.evaluation.comparison.compare import STILL_IMPROVING, Comparison
from fedstudy.evaluation.evaluation_settings import Evaluation
from fedstudy.explain.pictures.gallery import PICTURES, galleries
from fedstudy.files import named_folder
from fedstudy.methods.method import ALL, Arm, Role
from fedstudy.outcomes.outcome import Outcome
from fedstudy.problems import listing
from fedstudy.report.canvas import Look
from fedstudy.report.galleries import Album
from fedstudy.report.table import Cell, rows_of, undefined
from fedstudy.report.words import capital, interval, joined, score
from fedstudy.results.curation_rows import Curated
from fedstudy.results.results_folder import Results
from fedstudy.results.run_record import RunRecord
from fedstudy.results.variant_record import VariantRecord
from fedstudy.study.stored_variant import stored_variant
from fedstudy.study.study import MEAN, Stage, Variant

# In a pair of arms, the one whose role comes earlier here is judged against the other.
_ROLES: dict[Role, str] = {
    "federated": "federated",
    "transfer": "one hospital’s model, fine-tuned at the others",
    "pooled": "all data in one place",
    "local": "each hospital alone",
    "majority": "no model",
}
# The questions that a study can answer, the most wanted first.
QUESTIONS: list[tuple[Role, Role]] = [
    ("federated", "local"),
    ("transfer", "local"),
    ("pooled", "local"),
    ("federated", "pooled"),
]

Pair = tuple[str, str]  # an arm and its reference


class Summary(NamedTuple):
    mean: float
    sd: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class View:
    """What every section may ask about a variant: its settings, its sites, and the results that many of them quote."""

    variant: Variant  # as it was run, with the winners of any [select]
    planned: Variant  # as it was written
    run: RunRecord
    arms: dict[str, Arm]  # those that have results
    looks: dict[str, Look]  # by arm, and the same in every variant
    tables: Results  # with only the rows of this variant and these arms
    anchor: str  # begins the ids of its sections

    @property
    def name(self) -> str:
        return self.variant.name

    @property
    def record(self) -> VariantRecord:
        return self.run.variants[self.name]

    @property
    def real(self) -> bool:
        """Whether the sites are hospitals, and not simulated."""
        return bool(self.run.run)

    @property
    def about(self) -> dict[str, str]:
        """The study's [about] table."""
        return dict(self.run.study["about"])

    @property
    def schema(self) -> Schema:
        return self.variant.schema

    @cached_property
    def outcome(self) -> Outcome:
        return self.schema.outcome

    @property
    def evaluation(self) -> Evaluation:
        return self.variant.evaluation

    @property
    def stages(self) -> list[Stage]:
        return self.planned.selection.stages if self.planned.selection else []

    @property
    def metric(self) -> str:
        """The key of the metric that verdicts are about."""
        return self.evaluation.metric

    def title(self, metric: str = "") -> str:
        """Names a metric as it stands within a sentence. By default it is the study's own."""
        return self.outcome.metrics[metric or self.metric].title

    def heading(self, metric: str = "") -> str:
        return capital(self.title(metric))

    @property
    def higher_is_better(self) -> bool:
        return self.outcome.metrics[self.metric].direction > 0

    def label(self, arm: str) -> str:
        """Names an arm with its role, as in "local (each hospital alone)"."""
        return f"{arm} ({_ROLES[self.role(arm)]})"

    def role(self, arm: str) -> Role:
        return self.arms[arm].method.role

    def arms_where(self, holds: Callable[[Arm], object]) -> list[str]:
        return [name for name, arm in self.arms.items() if holds(arm)]

    @property
    def modelled(self) -> list[Arm]:
        """The arms that fit a model, which is all but the trivial baseline."""
        return [arm for arm in self.arms.values() if arm.method.role != "majority"]

    @cached_property
    def reported(self) -> list[str]:
        """The sites with a row of results, if only to say why it is empty."""
        return [site for site in self.tables.summary["site"].unique() if site not in (MEAN, ALL)]

    @cached_property
    def tested(self) -> list[str]:
        return [name for name, site in self.record.sites.items() if site.test_set != "none"]

    @property
    def test_sets(self) -> set[str]:
        """Holds "redrawn" if some site tests other patients in each repeat, and "fixed" if some tests the same."""
        return {site.test_set for site in self.record.sites.values()}

    @cached_property
    def showing(self) -> list[str]:
        """The tested sites that do not withhold their results."""
        return [name for name in self.tested if self.record.sites[name].withholds != "results"]

    @cached_property
    def grouped(self) -> list[str]:
        """The tested sites that count towards the overall results only together."""
        return [name for name in self.tested if name not in self.showing and self.record.sites[name].counted]

    @cached_property
    def listed(self) -> list[str]:
        """The sites that get a row in a table of results. A notice names those that withhold theirs."""
        return [site for site in self.reported if site in self.showing or site not in self.tested]

    @property
    def result_rows(self) -> list[str]:
        """The listed sites, after MEAN and ALL unless those would repeat the only tested site."""
        return [MEAN, ALL, *self.listed] if len(self.tested) > 1 else self.reported

    @property
    def weighting(self) -> str:
        """Says how the sites count in their mean."""
        alike = " (those that show no result weigh alike where some of them have no value)"
        return "weighted by test size" + alike * bool(self.grouped)

    @cached_property
    def training(self) -> list[str]:
        return [name for name, site in self.record.sites.items() if site.trains]

    @cached_property
    def only_tested(self) -> list[str]:
        return [site for site in self.tested if site not in self.training]

    @property
    def leaves_sites_out(self) -> bool:
        return self.evaluation.leave_one_site_out

    @cached_property
    def unseen(self) -> list[str]:
        """The sites that are scored by models which were trained on none of their records."""
        return [site for site in self.tested if self.leaves_sites_out or site not in self.training]

    @property
    def external(self) -> bool:
        """Whether every result is from an unseen site."""
        return 0 < len(self.unseen) == len(self.tested)

    @property
    def min_count(self) -> int:
        """The smallest count that the strictest site shows."""
        return max(site.min_count for site in self.record.sites.values())

    @property
    def hides_counts(self) -> bool:
        """Whether the sites applied the rules on small numbers to their figures. Simulated ones do not."""
        return self.real and self.record.disclosure is not None and self.min_count > 1

    @property
    def dealt(self) -> bool:
        """Whether the sites are random shares of one source."""
        simulate = self.variant.origin.simulate
        return simulate is not None and not simulate.by

    def with_overall(self, overall: str) -> list[str]:
        """Lists the sites with results, after MEAN or ALL unless that would repeat the only site."""
        return [overall, *self.showing] if len(self.tested) > 1 else self.tested

    @cached_property
    def curated(self) -> Curated:
        rows = rows_of(self.tables.cohort, "site", "section", "item", "level", "statistic", "value")
        return Curated(rows, has_ids=self.schema.identifies_records)

    @cached_property
    def album(self) -> Album:
        found = galleries(named_folder(self.tables.folder / PICTURES, self.name))
        return Album.of(found, list(self.record.sites), list(self.arms))

    def named(self, arms: list[str]) -> str:
        return "every arm" if len(arms) == len(self.arms) > 1 else listing(arms, most=12)

    def notices(self, topic: str, site: str | None = None) -> list[str]:
        return [one.text for one in self.record.notices if one.topic == topic and site in (None, one.site)]

    def borrowing(self, site: str) -> list[str]:
        """Lists the arms that are scored here with other sites' own models. Overall, that must be so everywhere."""
        borrows = self.external if site in (MEAN, ALL) else site in self.unseen
        return [name for name in self.arms if borrows and self.borrowing_anywhere(name)]

    def borrowing_anywhere(self, arm: str) -> bool:
        return bool(self.unseen) and self.role(arm) in (("transfer",) if self.real else ("local", "transfer"))

    @cached_property
    def summary(self) -> dict[tuple[str, str, str], Summary]:
        """The mean over trials with its interval, by arm, site and metric."""
        rows = rows_of(self.tables.summary, "method", "site", "metric", *Summary._fields)
        return {(arm, site, metric): Summary(*figures) for arm, site, metric, *figures in rows}

    def estimate(self, arm: str, site: str, metric: str) -> Cell:
        """Returns the cell that shows a mean, its SD and its interval, with a footnote on anything that it lacks."""
        found, notes = self.summary[arm, site, metric], [self.caveat(arm, site, metric)]
        if math.isnan(found.mean):
            return undefined(notes[0])
        if arm in self.borrowing(site):
            notes.append("The site’s own model is not tested: this is the mean of the metrics of other sites’ models.")
        if math.isnan(found.low):
            notes.append("Too few repeats or resamples have a value to give an interval.")
        sd = "" if math.isnan(found.sd) else f" ({score(found.sd)})"
        return Cell(score(found.mean) + sd, interval(found.low, found.high), joined(*notes))

    def caveat(self, arm: str, site: str, metric: str) -> str:
        """Says why a mean over trials is undefined, or what it leaves out."""
        trials, sentences = self.record.trials, []
        if reasons := self._gaps.get((arm, site, metric)):
            when = "" if reasons.total() == trials else f" in {reasons.total()} of {trials} trials"
            such = ", or the like" if len(reasons) > 1 else ""
            reason = reasons.most_common(1)[0][0]
            sentences.append(
                f"{capital(reason)}." if reason.startswith("withheld") else f"No value{when}: {reason}{such}."
            )
        if site == MEAN and not math.isnan(self.summary[arm, site, metric].mean) and not self.pools(arm, metric):
            gaps = {name: self._gaps.get((arm, name, metric), Counter()).total() for name in self.showing}
            always = listing([name for name, times in gaps.items() if times == trials])
            at_times = listing([name for name, times in gaps.items() if 0 < times < trials])
            if left_out := ", and ".join(filter(None, [always, at_times and f"in some trials {at_times}"])):
                sentences.append(f"The overall figure leaves out {left_out}, where the metric has no value.")
            used, tested = (self._records.get((arm, group, metric), 0) for group in (MEAN, ALL))
            if used < tested:
                sentences.append(f"It rests on {used:,} of the {tested:,} test records, in the average trial.")
        return " ".join(sentences)

    def pools(self, arm: str, metric: str) -> bool:
        """Whether the overall figure is of all test records. In results of 0.1.0 each is the sites' mean."""
        overall, together = (self.summary[arm, group, metric].mean for group in (MEAN, ALL))
        return self.outcome.metrics[metric].overall != "sites" and math.isclose(overall, together, abs_tol=1e-9)

    @property
    def overall(self) -> str:
        """Says what the overall figure of the study's metric is."""
        pooled = any(self.pools(arm, self.metric) for arm in self.arms)
        return "that of all test records together" if pooled else f"the sites’ mean, {self.weighting}"

    @cached_property
    def _records(self) -> dict[tuple[str, str, str], int]:
        """The mean number of test records behind a value, by arm, MEAN or ALL, and metric."""
        overall = self.tables.metrics[self.tables.metrics["site"].isin([MEAN, ALL])]
        means = overall.groupby(["method", "site", "metric"])["n"].mean().reset_index()
        return {(arm, site, metric): round(n) for arm, site, metric, n in rows_of(means, *means.columns)}

    @cached_property
    def _gaps(self) -> dict[tuple[str, str, str], Counter[str]]:
        """How many trials lack a value for each reason, by arm, site and metric."""
        lacking = self.tables.metrics[self.tables.metrics["value"].isna()]
        gaps: dict[tuple[str, str, str], Counter[str]] = {}
        for arm, site, metric, note in rows_of(lacking, "method", "site", "metric", "note"):
            gaps.setdefault((arm, site, metric), Counter())[note] += 1
        return gaps

    @cached_property
    def comparisons(self) -> dict[tuple[str, Pair], Comparison]:
        """The comparisons by site and pair. Each pair is there once, the way round that a reader would ask."""
        roles, found = list(_ROLES), {}
        for row in rows_of(self.tables.comparisons, *(field.name for field in fields(Comparison))):
            one = Comparison(*row)
            if roles.index(self.role(one.method)) > roles.index(self.role(one.reference)):
                one = one.reversed()
            found[one.site, frozenset((one.method, one.reference))] = one
        return {(one.site, (one.method, one.reference)): one for one in found.values()}

    def against(self, site: str, arm: str, reference: str) -> Comparison:
        """Returns the comparison of an arm with a reference, whichever way round it is stored."""
        return self.comparisons.get((site, (arm, reference))) or self.comparisons[site, (reference, arm)].reversed()

    @cached_property
    def ranked(self) -> list[str]:
        """The arms, from the best overall result to the worst, then those with none."""
        direction = self.outcome.metrics[self.metric].direction
        means = {arm: self.summary[arm, MEAN, self.metric].mean * direction for arm in self.arms}
        return sorted(means, key=lambda arm: math.inf if math.isnan(means[arm]) else -means[arm])

    @property
    def is_contest(self) -> bool:
        """Whether it sets several arms against one, and asks none of the questions about sharing."""
        return len(self.pairs) > 1 and len(self.record.references) == 1 and self.rank(self.pairs[0]) >= len(QUESTIONS)

    @cached_property
    def pairs(self) -> list[Pair]:
        return sorted((pair for site, pair in self.comparisons if site == MEAN), key=self.rank)

    @cached_property
    def leading(self) -> list[Pair]:
        """The pairs that answer the most wanted question that this study can."""
        return [pair for pair in self.pairs if self.rank(pair) == self.rank(self.pairs[0])]

    def rank(self, pair: Pair) -> int:
        """Returns the place in QUESTIONS of what a pair answers. Other pairs come after, and the trivial ones last."""
        roles = self.role(pair[0]), self.role(pair[1])
        return QUESTIONS.index(roles) if roles in QUESTIONS else len(QUESTIONS) + (roles[1] == "majority")

    def family_size(self, overall: bool) -> int:
        """Returns how many tests Holm's adjustment ran over, among the overall comparisons or those at the sites."""
        tested = (one for one in self.comparisons.values() if not one.note or one.note.endswith(STILL_IMPROVING))
        return sum((one.site == MEAN) == overall for one in tested)


def views_of(results: Results, run: RunRecord) -> list[View]:
    planned = {name: stored_variant(name, settings) for name, settings in run.study["variants"].items()}
    names = list(dict.fromkeys(arm for variant in planned.values() for arm in variant.arms))
    views = []
    for number, (name, written) in enumerate(planned.items(), 1):
        record = run.variants[name]
        variant = stored_variant(name, record.selected) if record.selected else written
        # A notice says why an unavailable arm has no results.
        arms = {arm.name: arm for arm in variant.arms.values() if arm.name not in record.unavailable}
        looks = {arm: Look(arm, names.index(arm)) for arm in arms}
        tables = results.mapped(partial(_rows_for, name, list(record.unavailable)))
        views.append(View(variant, written, run, arms, looks, tables, f"v{number}-" if len(planned) > 1 else ""))
    return views


def _rows_for(variant: str, unavailable: list[str], table: pd.DataFrame) -> pd.DataFrame:
    own = table[table["variant"] == variant]
    return own[~own["method"].isin(unavailable)] if "method" in own else own
