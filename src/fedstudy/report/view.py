"""One variant's share of a results folder, arranged for looking things up."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import fields
from typing import NamedTuple

import pandas as pd

from fedstudy.cores import cached_property
from fedstudy.evaluation.comparison.compare import STILL_IMPROVING, Comparison
from fedstudy.evaluation.comparison.spread import Spread
from fedstudy.explain.pictures.gallery import PICTURES, galleries
from fedstudy.files import named_folder
from fedstudy.methods.method import ALL, Arm, Role
from fedstudy.problems import listing, some_sites
from fedstudy.report.canvas import MOST_PANELS, Look
from fedstudy.report.galleries import Album
from fedstudy.report.metric_notes import MetricNotes
from fedstudy.report.metric_scale import Scale, scales_of
from fedstudy.report.statement import Statement
from fedstudy.report.table import Cell, rows_of, undefined
from fedstudy.report.words import capital, grouped, joined, sentence
from fedstudy.results.curation_rows import Curated
from fedstudy.results.notice_kinds import once_each
from fedstudy.results.results_folder import Results
from fedstudy.results.run_record import Notice, RunRecord
from fedstudy.study.stored_variant import stored_variant
from fedstudy.study.study import MEAN, Variant

# In a pair of arms, the one whose role comes earlier here is judged against the other.
_ROLES: dict[Role, str] = {
    "federated": "federated",
    "transfer": "one hospital’s model, fine-tuned at the others",
    "pooled": "all data in one place",
    "local": "each hospital alone",
    "updated": "the existing model, updated",
    "given": "the existing model",
    "majority": "no model",
}
# The questions that a study can answer, the most wanted first.
QUESTIONS: list[tuple[Role, Role]] = [
    ("federated", "local"),
    ("transfer", "local"),
    ("pooled", "local"),
    ("federated", "given"),
    ("updated", "given"),
    ("federated", "pooled"),
]
# Arms of one role can be shown different things. By what the reference is shown, this is what an arm with both adds.
ADDED = {"columns": "image", "image": "columns"}

MOST_IN_FULL = 100  # sites with a table or a column of their own, since nobody reads more and a browser crawls

Pair = tuple[str, str]  # an arm and its reference


class Summary(NamedTuple):
    mean: float
    sd: float
    low: float
    high: float


class View:
    """What every section may ask about a variant: its settings, its sites, and the results that many of them quote."""

    def __init__(self, planned: Variant, run: RunRecord, results: Results, every_arm: list[str], anchor: str) -> None:
        self.name, self.run, self.record = planned.name, run, run.variants[planned.name]
        self.anchor = anchor  # begins the ids of its sections
        self.real = bool(run.run)  # the sites are hospitals, and not simulated
        self.about: dict[str, str] = run.study["about"]
        self.statements: list[Statement] = []  # those of all its sections, which the page collects

        # The variant that was run differs from the planned one by the winners of any [select].
        variant = stored_variant(self.name, self.record.selected) if self.record.selected else planned
        self.planned, self.variant = planned, variant
        self.stages = planned.selection.stages if planned.selection else []
        self.schema, self.outcome, self.simulate = variant.schema, variant.schema.outcome, variant.origin.simulate
        self.evaluation, self.metric = variant.evaluation, variant.evaluation.metric
        self.higher_is_better = self.outcome.metrics[self.metric].direction > 0
        self.leaves_sites_out = self.evaluation.leave_one_site_out
        self.dealt = self.simulate is not None and not self.simulate.by  # the sites are random shares of one source

        # A notice says why an unavailable arm has no results. An arm looks the same in every variant.
        self.arms = {name: arm for name, arm in variant.arms.items() if name not in self.record.unavailable}
        self.looks = {name: Look(name, every_arm.index(name)) for name in self.arms}
        self.tables = Results(results.folder, **{name: self._own_rows(rows) for name, rows in results.tables.items()})
        self._scales, self._notes = scales_of(self.outcome, self.tables.summary), MetricNotes(self.tables.metrics)

        sites = self.record.sites
        self.training = [name for name, site in sites.items() if site.trains]
        self.tested = [name for name, site in sites.items() if site.test_set != "none"]
        self.test_sets = {site.test_set for site in sites.values()}
        self.only_tested = [name for name in self.tested if not sites[name].trains]
        # An unseen site is scored by models that were trained on none of its records.
        self.unseen = self.tested if self.leaves_sites_out else self.only_tested
        self.external = 0 < len(self.unseen) == len(self.tested)
        # A site that does not show its own results may still count towards the overall ones, grouped with others.
        self.showing = [name for name in self.tested if sites[name].withholds != "results"]
        self.grouped = [name for name in self.tested if sites[name].withholds == "results" and sites[name].counted]
        # A reported site has rows of results, if only to say why they are empty. A listed one gets a row on the page.
        self.reported = [site for site in self.tables.summary["site"].unique() if site not in (MEAN, ALL)]
        withholding = set(self.tested) - set(self.showing)
        self.listed = [site for site in self.reported if site not in withholding]
        # Only real sites apply the rules on small numbers to their figures.
        self.min_count = max(site.min_count for site in sites.values())
        self.hides_counts = self.real and self.record.disclosure is not None and self.min_count > 1

    def _own_rows(self, table: pd.DataFrame) -> pd.DataFrame:
        own = table[table["variant"] == self.name] if len(table) else table
        return own[~own["method"].isin(self.record.unavailable)] if self.record.unavailable and "method" in own else own

    def of_arm(self, arm: str) -> "View":
        """Returns the same view with only one of its arms."""
        alone = copy(self)
        alone.arms, alone.ranked = {arm: self.arms[arm]}, [arm]
        return alone

    def title(self, metric: str = "") -> str:
        """Names a metric as it stands within a sentence. By default it is the study's own."""
        return self.outcome.metrics[metric or self.metric].title

    def heading(self, metric: str = "") -> str:
        return capital(self.title(metric)) + self.scale(metric).bracketed

    def scale(self, metric: str = "") -> Scale:
        return self._scales[metric or self.metric]

    @property
    def margin(self) -> str:
        """Says how far apart two equivalent arms may be."""
        if self.outcome.metrics[self.metric].relative:
            return f"±{self.evaluation.margin * 100:g}% of the reference arm’s {self.title()}"
        return f"±{self.evaluation.margin:g}"

    def margin_of(self, one: Comparison) -> float:
        """Returns that margin for one comparison, in the units of the metric."""
        return one.margin if self.outcome.metrics[self.metric].relative else self.evaluation.margin

    def label(self, arm: str) -> str:
        """Names an arm with its role, as in "local (each hospital alone)"."""
        return f"{arm} ({_ROLES[self.role(arm)]})"

    def term_title(self, term: str) -> str:
        """Returns what a reader sees for a term of a regression, such as "sex=M" or "age * sex=M"."""
        return " × ".join(self._term_titles.get(part, part) for part in term.split(" * "))

    @cached_property
    def _term_titles(self) -> dict[str, str]:
        schema, titles = self.schema, {name: self.schema.title(name, unit=True) for name in self.schema.columns}
        for name, column in schema.columns.items():
            if column.label or column.labels:
                titles |= {
                    f"{name}={one}": f"{schema.title(name)}: {schema.level_title(name, one)}" for one in column.levels
                }
        return titles

    @cached_property
    def lead(self) -> str:
        """The arm that the study is about: a model that it validates, or else the one that its answer names first."""
        if given := self.arms_where(lambda arm: arm.method.role == "given"):
            return given[0]
        if self.is_contest:
            return self.ranked[0]
        return self.pairs[0][0] if self.pairs else min(self.arms, key=lambda arm: list(_ROLES).index(self.role(arm)))

    def described(self, arms: Collection[str]) -> str:
        """Returns which of these arms' models the paper describes: the lead's, or one that was set against a given."""
        apt = (arm for arm in self.arms if arm in arms and (arm == self.lead or self.arms[self.lead].is_given))
        return min(apt, key=lambda arm: (arm != self.lead, self.role(arm) != "federated"), default="")

    def role(self, arm: str) -> Role:
        return self.arms[arm].method.role

    def arms_where(self, holds: Callable[[Arm], object]) -> list[str]:
        return [name for name, arm in self.arms.items() if holds(arm)]

    @property
    def modelled(self) -> list[Arm]:
        """The arms that fit the study's model, which is all but the trivial baseline and the models that exist."""
        return [arm for arm in self.arms.values() if arm.method.role != "majority" and not arm.is_given]

    @property
    def result_rows(self) -> list[str]:
        """The listed sites, after the overall rows unless those would repeat the only tested site."""
        return [*self.overall_rows, *self.listed] if len(self.tested) > 1 else self.reported

    @property
    def overall_rows(self) -> list[str]:
        """MEAN, and ALL unless every metric's overall figure is that of all test records."""
        return [MEAN, *[ALL] * any(metric.overall == "sites" for metric in self.outcome.metrics.values())]

    @property
    def weighting(self) -> str:
        """Says how the sites count in their mean."""
        alike = " (those that show no result weigh alike where some of them have no value)"
        return "weighted by test size" + alike * bool(self.grouped)

    def with_overall(self, overall: str) -> list[str]:
        """Lists the sites with results, after MEAN or ALL unless that would repeat the only site."""
        return [overall, *self.showing] if len(self.tested) > 1 else self.tested

    def largest(self, sites: list[str], table: str, most: int = MOST_PANELS) -> tuple[list[str], str]:
        """Returns the sites that a figure has room for, in their order, and what its caption must say of the rest."""
        sizes = {site: self.record.sites[site].people if site in self.record.sites else math.inf for site in sites}
        drawn, rest = set(sorted(sites, key=lambda site: -sizes[site])[:most]), len(sites) - most
        cut = f" Only the largest sites are drawn: see {table} for the other {rest}." if rest > 0 else ""
        return [site for site in sites if site in drawn], cut

    def in_full(self, sites: list[str], table: str, most: int = MOST_IN_FULL) -> tuple[list[str], str]:
        """The same for a section that gives each site a table or a column. Overall rows come on top of `most`."""
        shown = self.largest(sites, table, most + sum(site not in self.record.sites for site in sites))[0]
        rest = len(sites) - len(shown)
        return shown, f"Only the {most} largest sites are shown: see {table} for the other {rest:,}." * bool(rest)

    @cached_property
    def cohort(self) -> dict[tuple[str, ...], float]:
        """The values of cohort.csv, by site, section, item, level and statistic."""
        rows = rows_of(self.tables.cohort, "site", "section", "item", "level", "statistic", "value")
        return {row[:-1]: row[-1] for row in rows}

    def flow(self, step: str, site: str = ALL, unit: str = "records") -> float:
        """Returns a count of the patient flow, or NaN where a site hides it. A reason that cannot apply has no row."""
        return self.cohort.get((site, "flow", step, "", unit), 0)

    @property
    def has_repeats(self) -> bool:
        """Whether some patients have several records."""
        return self.flow("included") > self.flow("included", unit="patients")

    @cached_property
    def curated(self) -> Curated:
        return Curated(((*key, value) for key, value in self.cohort.items()), has_ids=self.schema.identifies_records)

    @cached_property
    def album(self) -> Album:
        found = galleries(named_folder(self.tables.folder / PICTURES, self.name))
        return Album.of(found, list(self.record.sites), list(self.arms))

    def named(self, arms: list[str]) -> str:
        return "every arm" if len(arms) == len(self.arms) > 1 else listing(arms, most=12)

    def notices(self, topic: str, site: str | None = None) -> list[str]:
        """Returns a site's notices or, by default, each kind of the study's once."""
        found = self.record.notices if site is None else self._notices_at.get(site, [])
        return once_each(one for one in found if one.topic == topic)

    @cached_property
    def _notices_at(self) -> dict[str, list[Notice]]:
        return grouped((one.site, one) for one in self.record.notices)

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

    @cached_property
    def metrics(self) -> list[str]:
        """The outcome's metrics that the results have. Those of an earlier release have fewer."""
        found = {*self.tables.summary["metric"], *self.tables.optimism["metric"]}
        return [name for name in self.outcome.metrics if name in found]

    def performance(self, arm: str, metric: str) -> Summary:
        """Returns the overall result on test rows or, where every row trained, the one corrected for optimism."""
        rows = rows_of(self.tables.optimism, "method", "metric", "corrected", "low", "high")
        corrected = (Summary(mean, math.nan, low, high) for *key, mean, low, high in rows if key == [arm, metric])
        return self.summary.get((arm, MEAN, metric)) or next(corrected, Summary(*[math.nan] * 4))

    def spread(self, arm: str, metric: str) -> Spread | None:
        rows = rows_of(self.tables.spread, "method", "metric", *Spread._fields)
        return next((Spread(*row[2:]) for row in rows if row[:2] == (arm, metric)), None)

    def is_external(self, arm: str) -> bool:
        """Whether the arm was tested only at sites that had no part in training it here."""
        return self.external or self.role(arm) == "given"

    def estimate(self, arm: str, site: str, metric: str) -> Cell:
        """Returns the cell that shows a mean, its SD and its interval, with a footnote on anything that it lacks."""
        found, notes = self.summary[arm, site, metric], [self.caveat(arm, site, metric)]
        if math.isnan(found.mean):
            return undefined(notes[0])
        if arm in self.borrowing(site):
            notes.append("The site’s own model is not tested: this is the mean of the metrics of other sites’ models.")
        if math.isnan(found.low):
            notes.append("Too few repeats or resamples have a value to give an interval.")
        scale = self.scale(metric)
        sd = "" if math.isnan(found.sd) else f" ({scale.score(found.sd)})"
        return Cell(scale.score(found.mean) + sd, scale.interval(found.low, found.high), joined(*notes))

    def caveat(self, arm: str, site: str, metric: str) -> str:
        """Says why a mean over trials is undefined, or what it leaves out."""
        trials, sentences = self.record.trials, []
        if reasons := self._notes.gaps.get((arm, site, metric)):
            when = "" if reasons.total() == trials else f" in {reasons.total()} of {trials} trials"
            such = ", or the like" if len(reasons) > 1 else ""
            reason = reasons.most_common(1)[0][0]
            sentences.append(sentence(reason) if reason.startswith("withheld") else f"No value{when}: {reason}{such}.")
        source = ALL if site == MEAN and self.pools(arm, metric) else site
        sentences += self._notes.doubts.get((arm, source, metric), [])
        if site == MEAN and not math.isnan(self.summary[arm, site, metric].mean) and not self.pools(arm, metric):
            gaps = {name: self._notes.gaps.get((arm, name, metric), Counter()).total() for name in self.showing}
            always = some_sites([name for name, times in gaps.items() if times == trials])
            at_times = some_sites([name for name, times in gaps.items() if 0 < times < trials])
            if left_out := ", and ".join(filter(None, [always, at_times and f"in some trials {at_times}"])):
                sentences.append(f"The overall figure leaves out {left_out}, where the metric has no value.")
            used, tested = (self._notes.records.get((arm, group, metric), 0) for group in (MEAN, ALL))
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
    def comparisons(self) -> dict[tuple[str, Pair], Comparison]:
        """The comparisons by site and pair. Each pair is there once, the way round that a reader would ask."""
        roles, found = list(_ROLES), {}
        for row in rows_of(self.tables.comparisons, *(field.name for field in fields(Comparison))):
            one = Comparison(*row)
            is_later = roles.index(self.role(one.method)) > roles.index(self.role(one.reference))
            if is_later or self.added((one.reference, one.method)):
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
        """Whether it sets several arms against one, and asks none of the questions that a report knows."""
        return len(self.pairs) > 1 and len(self.record.references) == 1 and not self.asks(self.pairs[0])

    @cached_property
    def pairs(self) -> list[Pair]:
        return sorted((pair for site, pair in self.comparisons if site == MEAN), key=self.rank)

    @cached_property
    def leading(self) -> list[Pair]:
        """The pairs that answer the most wanted question that this study can."""
        return [pair for pair in self.pairs if self.rank(pair) == self.rank(self.pairs[0])]

    def added(self, pair: Pair) -> str:
        """Returns "image" or "columns" if the arm is shown both and its reference lacks that one, and otherwise ""."""
        arm, reference = (self.arms[name] for name in pair)
        is_alike = arm.method.role == reference.method.role
        both, other = (one.preprocess.predictors for one in (arm, reference))
        return ADDED.get(str(other), "") if is_alike and both == "both" else ""

    def rank(self, pair: Pair) -> int:
        """Returns the place in QUESTIONS, and then in ADDED, of what a pair answers. The trivial pairs come last."""
        roles, known = (self.role(pair[0]), self.role(pair[1])), [*QUESTIONS, *ADDED.values()]
        question = self.added(pair) or roles
        return known.index(question) if question in known else len(known) + (roles[1] == "majority")

    def asks(self, pair: Pair) -> bool:
        """Whether a pair answers one of those questions."""
        return self.rank(pair) < len(QUESTIONS) + len(ADDED)

    def family_size(self, overall: bool) -> int:
        """Returns how many tests Holm's adjustment ran over, among the overall comparisons or those at the sites."""
        return self._family_sizes[overall]

    @cached_property
    def _family_sizes(self) -> Counter[bool]:
        tested = (one for one in self.comparisons.values() if not one.note or one.note.endswith(STILL_IMPROVING))
        return Counter(one.site == MEAN for one in tested)


def views_of(results: Results, run: RunRecord) -> list[View]:
    planned = [stored_variant(name, settings) for name, settings in run.study["variants"].items()]
    arms = list(dict.fromkeys(arm for variant in planned for arm in variant.arms))
    return [View(one, run, results, arms, f"v{at}-" if planned[1:] else "") for at, one in enumerate(planned, 1)]
