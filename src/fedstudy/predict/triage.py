"""Which new rows a saved model can score, and what it fills in for them."""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Objects, State
from fedstudy.cores import cached_property
from fedstudy.data.records import Fault, Parsed
from fedstudy.data.schema import Column
from fedstudy.preprocess.fitted import MergedLevels, Scaling
from fedstudy.preprocess.imputation.filling import Filling
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.steps.bins import BEYOND, Bins
from fedstudy.problems import counted, listing

# A number with no range may lie this many SDs out. By Chebyshev's inequality, at most 1 in 400 training rows did.
_DEVIATIONS = 20
_SPANS = 10  # or this many spans, where only the span of most training rows is known
_FEWEST_EDGES = 8  # fewer edges of bins show no span

Spans = dict[str, tuple[float, float]]


class Cell(IntEnum):
    USABLE = 0
    GAP = 1
    NEW_LEVEL = 2  # an unknown level of a category that could have more, which is treated as a gap
    IMPOSSIBLE = 3


class Triage:
    def __init__(self, pipeline: Pipeline, state: State, takes_gaps: bool, spans: Spans) -> None:
        """`state` is one trial's fitted preprocessing."""
        self.pipeline, self.takes_gaps, self.spans = pipeline, takes_gaps, spans
        self._scaling, self._levels = Scaling.of(state), MergedLevels.find(state)
        self._columns = list(pipeline.schema.columns.items())
        self.used = np.bincount(pipeline.owners, self._scaling.factor != 0) > 0  # whether the model uses each column
        # What stands in for a gap in each column. It is empty where the model takes gaps, or ignores the column.
        each = zip(self._columns, self._scaling.fill, self.used, strict=True)
        self.fills = [as_text(column, fill, digits=6) if used else "" for (_, column), fill, used in each]
        if filling := Filling.find(state):
            for at in np.flatnonzero(filling.filled_columns & self.used).tolist():
                self.fills[at] = "its expected value, given the other columns"

    def of(self, parsed: Parsed) -> tuple[Objects, Objects]:
        """Returns, for each row, what is filled in and why it gets no prediction. At least one of the two is empty."""
        cells = np.ascontiguousarray(self._cells(parsed))
        # Many rows share a pattern, and each is put into words once.
        patterns, places = np.unique(cells.view(f"V{cells.shape[1]}").ravel(), return_inverse=True)
        each = [np.frombuffer(pattern.tobytes(), np.int8) for pattern in patterns]
        reasons = [" ".join(self._reasons(row)) for row in each]
        filled = ["" if why else "; ".join(self._fillings(row)) for row, why in zip(each, reasons, strict=True)]
        filled_in, refused = np.array(filled, object)[places], np.array(reasons, object)[places]
        for at, level, text in self._merges():
            rows = (parsed.features[:, at] == level) & (refused == "")
            filled_in[rows] = np.where(filled_in[rows] == "", text, filled_in[rows] + f"; {text}")
        return filled_in, refused

    def _merges(self) -> Iterator[tuple[int, int, str]]:
        """Yields each column and level that the model counts as another level, with words that say so."""
        if self._levels is None:
            return
        starts = self.pipeline.schema.level_starts
        for at in np.flatnonzero(self.used).tolist():
            name, column = self._columns[at]
            for level, home in enumerate(self._levels.merged[starts[at] : starts[at + 1]]):
                if home != level:
                    yield at, level, f"{name} {column.levels[level]} counts as {column.levels[home]}"

    @property
    def most_gaps(self) -> int:
        """The most gaps in the used columns of a row. A study that admits emptier rows has tested its model on them."""
        used = int(self.used.sum())
        return min(max(used // 2, self.pipeline.schema.max_missing or 0), max(used - 1, 0))

    @cached_property
    def closed(self) -> list[str]:
        """The categories in which an unknown level is impossible, and not a gap.

        A third sex or a fifth stage of four is a slip or another coding. One more ward need not be.
        """
        return [name for name, column in self._columns if column.ordered or 0 < len(column.levels) <= 2]

    @cached_property
    def near(self) -> dict[str, tuple[float, float]]:
        """The centre and reach of each number that has no range. 0 and 1 pass, as a rare flag lies far out."""
        near = {}
        for place, (name, column) in enumerate(self._columns):
            if column.type == "number" and not column.range:
                at, scale = np.searchsorted(self.pipeline.owners, place), self.pipeline.settings.scale
                centre, unit = self._scaling.centre[at], 1 / (self._scaling.factor[at] or 1)
                reach = {"none": float(BEYOND), "minmax": _SPANS * unit}.get(scale, _DEVIATIONS * unit)
                if span := self.spans.get(name):
                    centre, reach = sum(span) / 2, _SPANS * (span[1] - span[0])
                near[name] = float(centre), float(reach)
        return near

    def _cells(self, parsed: Parsed) -> NDArray[np.int8]:
        cells = np.isnan(parsed.features).astype(np.int8)
        for at, (name, column) in enumerate(self._columns):
            is_open = bool(column.levels) and name not in self.closed
            cells[parsed.faults[:, at] != Fault.NONE, at] = Cell.NEW_LEVEL if is_open else Cell.IMPOSSIBLE
            if name in self.near:
                values, (centre, reach) = parsed.features[:, at], self.near[name]
                cells[(np.abs(values - centre) > reach) & (values != 0) & (values != 1), at] = Cell.IMPOSSIBLE
        return np.asarray(cells * self.used, np.int8)

    def _reasons(self, row: NDArray[np.int8]) -> Iterator[str]:
        for at in np.flatnonzero(row == Cell.IMPOSSIBLE):
            yield _impossible(*self._columns[at])
        used, gaps = int(self.used.sum()), np.flatnonzero((row == Cell.GAP) | (row == Cell.NEW_LEVEL))
        if needed := [name for at in gaps if (name := self._columns[at][0]) in self.pipeline.schema.required]:
            yield f"The study requires a value for {listing(needed)}."
        elif len(gaps) > self.most_gaps:
            lacking = f"{len(gaps):,} of the model's {counted(used, 'column')}"
            yield f"Too little is recorded: there is no usable value in {lacking}, and the limit is {self.most_gaps:,}."
        elif len(gaps) and self.pipeline.settings.impute == "none" and not self.takes_gaps:
            yield f"This model fills no gaps, and there is one in {listing([self._columns[at][0] for at in gaps])}."

    def _fillings(self, row: NDArray[np.int8]) -> Iterator[str]:
        for at in np.flatnonzero(row):
            name, fill = self._columns[at][0], self.fills[at]
            new = " (its level is not one of the study's)" if row[at] == Cell.NEW_LEVEL else ""
            yield f"{name} = {fill}{new}" if fill else f"{name} taken as missing{new}"


def spans_of(pipeline: Pipeline, state: State) -> Spans:
    """Returns the outer edges of each number's bins, rounded until they are nobody's values.

    They stand in for a scale where a model has bins and scales nothing, as trees do.
    """
    if (bins := Bins.find(state)) is None or pipeline.settings.scale != "none":
        return {}
    spans, names = {}, list(pipeline.schema.columns)
    for column in pipeline.schema.numbers if pipeline.schema.predictors else ():
        edges = bins.edges[np.searchsorted(pipeline.owners, column)]
        if len(edges := edges[edges < BEYOND].astype(float)) >= _FEWEST_EDGES:
            digits = -int(np.floor(np.log10((edges[-1] - edges[0]) / 2)))
            spans[names[column]] = round(float(edges[0]), digits), round(float(edges[-1]), digits)
    return spans


def _impossible(name: str, column: Column) -> str:
    if column.levels:
        return f"{name} is not {listing(column.levels, last='or')}."
    if column.range:
        return f"{name} is outside {column.range[0]:g} to {column.range[1]:g}{f' {column.unit}' * bool(column.unit)}."
    return f"{name} is far from what the model was trained on, as with a slip or another unit."


def as_text(column: Column, value: float, digits: int = 12) -> str:
    """Returns a value as the study would spell it, or "" for a gap."""
    if np.isnan(value):
        return ""
    if not column.levels:
        return f"{value:.{digits}g}"
    # Declared imputation can fill in the middle of two levels.
    return " or ".join(dict.fromkeys(column.levels[int(place)] for place in (np.floor(value), np.ceil(value))))
