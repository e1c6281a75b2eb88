"""One variant's share of a results folder, arranged for looking things up."""

import math
from collections import Counter
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, NamedTuple

import pandas as pd

from fedstudy.evaluation.comparison.compare import STILL_IMPROVING, Comparison
from fedstudy.methods.method import ALL
from fedstudy.outcomes.classes.class_metrics import METRICS
from fedstudy.problems import listing
from fedstudy.report.words import capital
from fedstudy.results.curation_rows import Curated
from fedstudy.results.results_folder import COLUMNS, Results
from fedstudy.results.run_record import RunRecord
from fedstudy.results.variant_record import VariantRecord
from fedstudy.study.study import MEAN

Kind = Literal["federated", "transfer", "pooled", "local", "majority"]

# In a pair, the arm of the earlier kind is the one that is judged.
_KINDS: dict[Kind, str] = {
    "federated": "federated",
    "transfer": "one hospital’s model, fine-tuned at the others",
    "pooled": "all data in one place",
    "local": "each hospital alone",
    "majority": "no model",
}
# The questions that a study can answer, the most wanted first.
QUESTIONS: list[tuple[Kind, Kind]] = [
    ("federated", "local"),
    ("transfer", "local"),
    ("pooled", "local"),
    ("federated", "pooled"),
]

Pair = tuple[str, str]  # an arm and its reference


@dataclass(frozen=True)
class Arm:
    name: str
    place: int  # among the arms of all variants, so that it looks the same in every figure
    settings: dict[str, Any]

    @property
    def kind(self) -> Kind:
        return next((kind for kind in _KINDS if kind == self.settings["method"]["type"]), "federated")

    @property
    def what(self) -> str:
        return _KINDS[self.kind]

    @property
    def balance(self) -> dict[str, Any]:
        """Empty if its training rows are not balanced."""
        return self.settings["training"].get("balance") or {}

    def __str__(self) -> str:
        return f"{self.name} ({self.what})"


class Summary(NamedTuple):
    mean: float
    sd: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class View:
    name: str
    settings: dict[str, Any]  # the resolved variant
    record: VariantRecord
    arms: dict[str, Arm]
    tables: Results
    real: bool  # the sites are hospitals, not simulated
    planned: dict[str, Any]  # as `settings`, before any selection

    @property
    def kind(self) -> str:
        return str(self.settings["data"]["kind"])

    @property
    def stages(self) -> list[dict[str, Any]]:
        return list(self.planned.get("select", []))

    @property
    def metric(self) -> str:
        return str(self.settings["evaluation"]["metric"])

    @property
    def margin(self) -> float:
        return float(self.settings["evaluation"]["margin"])

    @property
    def higher_is_better(self) -> bool:
        return METRICS[self.metric].direction > 0

    @property
    def classes(self) -> list[str]:
        return list(self.settings["data"]["classes"])

    @cached_property
    def reported(self) -> list[str]:
        """The sites with a row of results, if only to say why it is empty."""
        return [site for site in self.tables.summary["site"].unique() if site not in (MEAN, ALL)]

    @cached_property
    def tested(self) -> list[str]:
        return [name for name, site in self.record.sites.items() if site.test_set != "none"]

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
    def weighting(self) -> str:
        """How the sites count in their mean."""
        alike = " (those that show no result weigh alike where some of them have no value)"
        return "weighted by test size" + alike * bool(self.grouped)

    @cached_property
    def training(self) -> list[str]:
        return [name for name, site in self.record.sites.items() if site.trains]

    @property
    def leaves_sites_out(self) -> bool:
        return bool(self.settings["evaluation"]["leave_one_site_out"])

    @cached_property
    def unseen(self) -> list[str]:
        """The sites that are scored by models which were trained on none of their records."""
        return [site for site in self.tested if self.leaves_sites_out or site not in self.training]

    @property
    def external(self) -> bool:
        """Whether every result is from such a site."""
        return 0 < len(self.unseen) == len(self.tested)

    @property
    def min_count(self) -> int:
        """The strictest site's."""
        return max(site.min_count for site in self.record.sites.values())

    @property
    def dealt(self) -> bool:
        """Whether the sites are random shares of one source."""
        return bool(self.settings["simulate"]) and not self.settings["simulate"]["by"]

    def with_overall(self, overall: str) -> list[str]:
        """The sites with results, after MEAN or ALL unless that would repeat the only one."""
        return [overall, *self.showing] if len(self.tested) > 1 else self.tested

    @cached_property
    def curated(self) -> Curated:
        rows = rows_of(self.tables.cohort, *COLUMNS["cohort"][1:])
        return Curated(rows, has_ids=bool(self.settings["data"]["patient"]) or self.kind != "table")

    def named(self, arms: list[str]) -> str:
        return "every arm" if len(arms) == len(self.arms) > 1 else listing(arms, most=12)

    def notices(self, topic: str, site: str | None = None) -> list[str]:
        return [one.text for one in self.record.notices if one.topic == topic and site in (None, one.site)]

    def borrowing(self, site: str) -> list[str]:
        """The arms that are scored here with other sites' own models. Overall, only if that is so everywhere."""
        borrows = self.external if site in (MEAN, ALL) else site in self.unseen
        return [name for name in self.arms if borrows and self.borrowing_anywhere(name)]

    def borrowing_anywhere(self, arm: str) -> bool:
        return bool(self.unseen) and self.arms[arm].kind in (("transfer",) if self.real else ("local", "transfer"))

    @cached_property
    def summary(self) -> dict[tuple[str, str, str], Summary]:
        """By arm, site and metric."""
        rows = rows_of(self.tables.summary, "method", "site", "metric", *Summary._fields)
        return {(arm, site, metric): Summary(*figures) for arm, site, metric, *figures in rows}

    def caveat(self, arm: str, site: str, metric: str) -> str:
        """Why a mean over trials is undefined, or what it leaves out."""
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
        return METRICS[metric].overall != "sites" and math.isclose(overall, together, abs_tol=1e-9)

    @property
    def overall(self) -> str:
        """What the overall figure of the study's metric is."""
        pooled = any(self.pools(arm, self.metric) for arm in self.arms)
        return "that of all test records together" if pooled else f"the sites’ mean, {self.weighting}"

    @cached_property
    def _records(self) -> dict[tuple[str, str, str], int]:
        """By arm, overall group and metric: the mean number of test records behind a value."""
        overall = self.tables.metrics[self.tables.metrics["site"].isin([MEAN, ALL])]
        means = overall.groupby(["method", "site", "metric"])["n"].mean().reset_index()
        return {(arm, site, metric): round(n) for arm, site, metric, n in rows_of(means, *means.columns)}

    @cached_property
    def _gaps(self) -> dict[tuple[str, str, str], Counter[str]]:
        """By arm, site and metric: how many trials lack a value for each reason."""
        undefined = self.tables.metrics[self.tables.metrics["value"].isna()]
        gaps: dict[tuple[str, str, str], Counter[str]] = {}
        for arm, site, metric, note in rows_of(undefined, "method", "site", "metric", "note"):
            gaps.setdefault((arm, site, metric), Counter())[note] += 1
        return gaps

    @cached_property
    def comparisons(self) -> dict[tuple[str, Pair], Comparison]:
        """By site and pair. Each pair is there once, the way round that a reader would ask about it."""
        kinds, found = list(_KINDS), {}
        for row in rows_of(self.tables.comparisons, *(field.name for field in fields(Comparison))):
            one = Comparison(*row)
            if kinds.index(self.arms[one.method].kind) > kinds.index(self.arms[one.reference].kind):
                one = one.reversed()
            found[one.site, frozenset((one.method, one.reference))] = one
        return {(one.site, (one.method, one.reference)): one for one in found.values()}

    def against(self, site: str, arm: str, reference: str) -> Comparison:
        """The way round that is asked for."""
        return self.comparisons.get((site, (arm, reference))) or self.comparisons[site, (reference, arm)].reversed()

    @cached_property
    def ranked(self) -> list[str]:
        """The arms, from the best overall result to the worst, then those with none."""
        means = {arm: self.summary[arm, MEAN, self.metric].mean * METRICS[self.metric].direction for arm in self.arms}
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
        kinds = self.arms[pair[0]].kind, self.arms[pair[1]].kind
        return QUESTIONS.index(kinds) if kinds in QUESTIONS else len(QUESTIONS) + (kinds[1] == "majority")

    def family_size(self, site: str) -> int:
        """How many tests Holm's adjustment ran over, where this site's are among them."""
        return self._family_sizes[site == MEAN]

    @cached_property
    def _family_sizes(self) -> list[int]:
        tested = (one for one in self.comparisons.values() if not one.note or one.note.endswith(STILL_IMPROVING))
        overall = [one.site == MEAN for one in tested]
        return [overall.count(False), overall.count(True)]


def views_of(results: Results, record: RunRecord) -> list[View]:
    planned = record.study["variants"]
    resolved = {name: record.variants[name].selected or settings for name, settings in planned.items()}
    names = list(dict.fromkeys(arm for variant in resolved.values() for arm in variant["methods"]))
    split = {table: groups_of(getattr(results, table), "variant") for table in COLUMNS}
    return [
        View(
            name,
            settings,
            record.variants[name],
            {
                arm: Arm(arm, names.index(arm), its)
                for arm, its in settings["methods"].items()
                if arm not in record.variants[name].unavailable
            },
            Results(
                results.folder,
                **{
                    table: _available(split[table].get((name,), getattr(results, table)[:0]), record.variants[name])
                    for table in COLUMNS
                },
            ),
            real=bool(record.run),
            planned=planned[name],
        )
        for name, settings in resolved.items()
    ]


def _available(table: pd.DataFrame, record: VariantRecord) -> pd.DataFrame:
    """A notice says why the other arms have no results."""
    return table[~table["method"].isin(record.unavailable)] if record.unavailable and "method" in table else table


def rows_of(table: pd.DataFrame, *columns: str) -> list[tuple[Any, ...]]:
    return list(zip(*(table[name].tolist() for name in columns), strict=True))


def groups_of(table: pd.DataFrame, *columns: str) -> dict[tuple[Any, ...], pd.DataFrame]:
    return dict(iter(table.groupby(list(columns), sort=False)))


def site_name(site: str) -> str:
    return {MEAN: "Overall", ALL: "All sites together"}.get(site, site)
