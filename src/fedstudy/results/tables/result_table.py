"""What a table of a results folder is, and the terms on which several tables may be shared."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedstudy.files import read_header, read_table
from fedstudy.outcomes.outcome import Outcome
from fedstudy.results.analysis import Analysis
from fedstudy.results.tables.columns import EACH_METRIC, VARIANT, Column

Rows = Iterator[tuple[object, ...]]


class Sharing(NamedTuple):
    """What someone who passes a table on must know of it. No table holds a record, a patient's id or a path."""

    simulated: str
    real: str


@dataclass(frozen=True)
class ResultTable:
    """One CSV file of a results folder. To add one, define it and list it in `results_folder.TABLES`."""

    name: str
    description: str  # a sentence that says what it holds, and when it has rows
    columns: Sequence[Column]  # those after `variant`, which starts every table
    rows: Callable[[Analysis], Iterable[tuple[object, ...]]]  # makes one variant's rows, without `variant`
    sharing: Sharing
    applies: Callable[[Outcome], bool] = lambda outcome: True

    @property
    def file(self) -> str:
        return f"{self.name}.csv"

    def header(self, metrics: Iterable[str] = ()) -> dict[str, Column]:
        """Returns every column by name, in the order of the file, for a study with these metrics."""
        found = {VARIANT.name: VARIANT}
        for column in self.columns:
            stem = column.name.removesuffix(EACH_METRIC)
            found |= {stem: column} if stem == column.name else {stem + metric: column for metric in metrics}
        return found

    def make(self, analyses: Iterable[Analysis]) -> pd.DataFrame:
        """Returns the rows of all these variants. A table with no rows has no columns either."""
        frames, metrics = [], dict[str, object]()
        for analysis in (one for one in analyses if self.applies(one.outcome)):
            metrics |= analysis.outcome.metrics
            if rows := [(analysis.variant.name, *row) for row in self.rows(analysis)]:
                frames.append(pd.DataFrame(rows, columns=list(self.header(analysis.outcome.metrics))))
        return pd.concat(frames)[list(self.header(metrics))] if frames else pd.DataFrame()

    def read(self, folder: Path, metrics: Iterable[str]) -> pd.DataFrame:
        """Reads the file. It may have metrics besides these, from a plug-in that is not installed here."""
        names = read_header(folder / self.file)
        stems = [one.name.removesuffix(EACH_METRIC) for one in self.columns if one.name.endswith(EACH_METRIC)]
        stored = [name.removeprefix(stem) for stem in stems for name in names if name.startswith(stem)]
        metrics = dict.fromkeys([*stored, *metrics])
        held = {name: column for name, column in self.header(metrics).items() if name in names}
        numbers = [name for name, column in held.items() if column.type is not str]
        return self.completed(read_table(folder / self.file, list(held), numbers), metrics)

    def completed(self, table: pd.DataFrame, metrics: Iterable[str]) -> pd.DataFrame:
        """Returns the table with every column. Those that it lacks are missing: "" for text, and NaN for a number."""
        header = self.header(metrics)
        if list(table) == list(header):
            return table
        text, number = pd.array([""] * len(table), dtype=str), np.full(len(table), np.nan)
        each = {name: table.get(name, text if column.type is str else number) for name, column in header.items()}
        return pd.DataFrame(each)


SITE_RESULTS = Sharing(
    "It has every site's own test results, however few patients they rest on. Review it before you share it.",
    "It has each site's own test results, except those of sites that are too small, which count only in masked totals.",
)
SITE_COUNTS = Sharing(
    "It has exact counts and means, which at a small site can identify a patient. Review it before you share it.",
    "It has each site's own counts and means. Small counts are hidden, and so are figures that would give them away.",
)
OVERALL = Sharing(
    "It has figures for all sites together. They hide nothing, so review it if the whole study has few patients.",
    "It has figures for all sites together, which keep the rules on small numbers.",
)
