"""The curation rows of cohort.csv, and what they say in words. `check` and the report both read them from here."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fedstudy.data.imaging.copies import AT_OTHER_SITES, IN_TRAINING, IN_TWO_CLASSES
from fedstudy.evaluation.cohort.curation import HIGHLY_CORRELATED, MOST_PAIRS, Curation
from fedstudy.methods.method import ALL
from fedstudy.privacy.small_counts import Count, as_numbers
from fedstudy.problems import counted, listing

SECTION = "curation"

# These are the statistics of a whole site, each with its heading.
ROW_COUNTS = {
    "incomplete_rows": "With gaps",
    "duplicate_rows": "Duplicate",
    "zscore_rows": "z-score",
    "iqr_rows": "IQR",
    "density_rows": "Density",
}
COPY_COUNTS = {
    "duplicate_rows": "Duplicate",
    IN_TRAINING: "Across splits",
    AT_OTHER_SITES: "Across sites",
    IN_TWO_CLASSES: "In two classes",
}
COLUMN_COUNTS = {"constant_columns": "Constant", "duplicated_columns": "Duplicated", "correlated_pairs": "Correlated"}

_NAMED = 6
_ABOUT_COLUMNS = {
    "constant": ("Constant columns", "{0}"),
    "duplicated": ("Duplicated columns", "{0} equals {1}"),
    "correlated": (f"Columns correlated at {HIGHLY_CORRELATED:g} or more", "{0} with {1}"),
}


def curation_entries(sites: Sequence[Curation]) -> Iterator[tuple[str, str, str, str, float]]:
    """Returns the rows, added up over these sites. A finding about a column thus counts the sites that have it."""
    total: defaultdict[tuple[str, str, str], float] = defaultdict(float)

    def add(counts: Mapping[tuple[str, str, str], Count]) -> None:
        for key, count in zip(counts, as_numbers(list(counts.values())), strict=True):
            total[key] += count

    for site in sites:
        whole = site.model_dump(exclude={"outlying_rows", "outlying_values", "copies", *_ABOUT_COLUMNS}) | site.copies
        whole |= {f"{kind}_rows": rows for kind, rows in site.outlying_rows.items()}
        whole |= {"constant_columns": len(site.constant), "duplicated_columns": len(site.duplicated)}
        add({("", "", statistic): count for statistic, count in whole.items()})
        for kind, counts in site.outlying_values.items():
            add({(name, "", kind): count for name, count in counts.items()})
        add({(name, "", "constant"): 1 for name in site.constant})
        add({(*pair, "duplicated"): 1 for pair in site.duplicated.items()})
        add({(*pair, "correlated"): 1 for pair in site.correlated})
    return ((SECTION, *key, count) for key, count in total.items())


class Curated:
    """Looks up curation's findings in rows of cohort.csv: site, section, item, level, statistic and value."""

    def __init__(self, rows: Iterable[tuple[Any, ...]], has_ids: bool) -> None:
        """`has_ids` says whether equal rows must be one patient, as they are with patient ids or with images."""
        self.has_ids = has_ids
        # The keys are the statistic, then the item and level, then site.
        self._found: dict[str, dict[tuple[str, str], dict[str, float]]] = {}
        for site, section, item, level, statistic, value in rows:
            if section == "flow" and statistic == "records":
                statistic, item = item, ""
            elif section != SECTION and statistic != "missing":
                continue
            count = value if math.isnan(value) else int(value)
            self._found.setdefault(statistic, {}).setdefault((item, level), {})[site] = count
        self.sites = [site for site, records in self._found["included"]["", ""].items() if records and site != ALL]

    def count(self, statistic: str, site: str = ALL, column: str = "") -> float:
        """Returns the count, or NaN where it is hidden."""
        return self._found.get(statistic, {}).get((column, ""), {}).get(site, 0)

    def columns(self, statistic: str) -> list[str]:
        """Returns the columns that are known to have any such value, those with most first."""
        counts = {name: self.known(statistic, name) for name, _ in self._found.get(statistic, {})}
        return sorted((name for name in counts if counts[name]), key=lambda name: -counts[name])

    def known(self, statistic: str, column: str = "") -> int:
        """Returns the count over all sites or, if that is hidden, over the sites that show theirs."""
        total = self.count(statistic, column=column)
        each = (self.count(statistic, site, column) for site in self.sites_with(statistic, column))
        return int(sum(each) if math.isnan(total) else total)

    def sites_with(self, statistic: str, column: str = "") -> list[str]:
        return [site for site in self.sites if self.count(statistic, site, column) > 0]

    def findings(self, named: int = _NAMED) -> list[str]:
        """Returns a sentence for each kind of finding, however many sites have it."""
        found = [self._most("Gaps", "missing", named), self._duplicates()]
        found += [self._most("Outliers by z-score", "zscore", named), self._most("Outliers by IQR", "iqr", named)]
        for statistic, (heading, wording) in _ABOUT_COLUMNS.items():
            commonest = sorted(self._found.get(statistic, {}).items(), key=lambda each: -each[1][ALL])
            each = [f"{wording.format(*names)} ({self._where(sites)})" for names, sites in commonest]
            found.append(f"{heading}: {listing(each, named)}." if each else "")
        return [sentence for sentence in found if sentence]

    def cautions(self) -> list[str]:
        rows, some = self.count("duplicate"), "a few rows"
        if self.has_ids or not rows:
            return []
        if not math.isnan(rows):
            some = f"{counted(int(rows), 'row')} ({rows / (rows + self.count('included')):.1%})"
        return [
            f"data.drop_duplicates left out {some}. The study has no "
            "patient ids, so they may be different patients who look alike, and leaving those out distorts every "
            "share and risk. Set data.patient, or be sure that they are copies."
        ]

    def limits(self) -> list[str]:
        """Returns sentences on what was not looked at."""
        found = []
        for statistic, what in (("density_sample", "Density"), ("correlation_sample", "Correlation")):
            if sites := [site for site in self.sites if self.count(statistic, site) < self.count("included", site)]:
                rows = counted(int(max(self.count(statistic, site) for site in sites)), "row")
                found.append(f"{what} was judged on a sample of up to {rows} ({self._where(sites)}).")
        if sites := self.sites_with("uncompared_columns"):
            most = counted(int(max(self.count("uncompared_columns", site) for site in sites)), "column")
            found.append(f"The last {most} were not checked for correlation ({self._where(sites)}).")
        if any(self.count("correlated_pairs", site) > MOST_PAIRS for site in self.sites):
            found.append(f"A site names only its first {MOST_PAIRS} correlated pairs.")
        return found

    def _in_words(self, statistic: str, column: str = "") -> str:
        return f"{'at least ' * math.isnan(self.count(statistic, column=column))}{self.known(statistic, column):,}"

    def _most(self, heading: str, statistic: str, named: int) -> str:
        each = [f"{name} ({self._in_words(statistic, name)})" for name in self.columns(statistic)]
        return f"{heading}: {listing(each, named)}." if each else ""

    def _duplicates(self) -> str:
        if not self.known("duplicate_rows"):
            return ""
        advice = (
            "Set data.drop_duplicates = true to leave them out."
            if self.has_ids
            else "The study has no patient ids, so they may be different patients who look alike."
        )
        rows = self._in_words("duplicate_rows")
        return f"Rows that repeat another: {rows} ({self._where(self.sites_with('duplicate_rows'))}). {advice}"

    def _where(self, sites: Iterable[str]) -> str:
        names = [site for site in sites if site != ALL]
        if len(names) == len(self.sites) > 1:
            return "at every site"
        return f"at {listing(names)}" if len(names) <= 3 else f"at {len(names)} of {len(self.sites)} sites"
