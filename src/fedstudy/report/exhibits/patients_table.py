"""Table 1 of a paper: the patients of all sites, in all and by outcome."""

import math
from collections.abc import Iterator

from fedstudy.data.schema import Column
from fedstudy.methods.method import ALL
from fedstudy.report.table import HIDDEN, Cell, Row, Table, count_cell, rows_of
from fedstudy.report.view import View
from fedstudy.report.wording.outcome_text import OutcomeText
from fedstudy.report.words import DASH, count, mean_and_sd, measured, percent

_MOST_STRATA = 5  # more columns do not fit a sheet of paper
_MOST_COLUMNS = 200

_Figures = dict[tuple[str, ...], float]  # by item, level and statistic


def patients_table(view: View, text: OutcomeText) -> Iterator[Table]:
    schema, strata = view.schema, view.schema.named_strata
    groups = {"All": ({key[2:]: value for key, value in view.cohort.items() if key[0] == ALL}, view.flow("included"))}
    sizes = {name: view.cohort[ALL, "label", schema.label, name, "count"] for name in strata}
    by_outcome = rows_of(view.tables.cohort_by_outcome, "class", "item", "level", "statistic", "value")
    apart = bool(by_outcome) and len(strata) <= _MOST_STRATA
    for name in strata if apart else ():
        heading = text.level(name)
        heading = f"{schema.title(schema.label)}: {name}" if heading == name else heading
        groups[heading] = {row[1:4]: row[4] for row in by_outcome if row[0] == name}, sizes[name]
    everyone, records = groups["All"]

    rows = [Row("Records", [count_cell(size) for _, size in groups.values()], "total")]
    if strata and not apart:
        rows.append(Row(f"Outcome ({schema.title(schema.label)})", []))
        rows += [Row(text.level(name), [_share(size, records)], "inner") for name, size in sizes.items()]
    for name, heading in zip(schema.value_names, text.value_headings(), strict=True):
        rows.append(Row(heading, [_mean(everyone, name, records), *[Cell("")] * (len(groups) - 1)]))
    for name, column in list(schema.columns.items())[:_MOST_COLUMNS]:
        rows += _rows(view, name, column, list(groups.values()))
    key = "Figures are mean (SD), or count (% of the records that have a value), before any gap is filled."
    key += " cohort.csv has the other columns." * (len(schema.columns) > _MOST_COLUMNS)
    yield Table("", list(groups), rows, caption="The patients" + ", by outcome" * apart, key=key * bool(schema.columns))


def _rows(view: View, name: str, column: Column, groups: list[tuple[_Figures, float]]) -> Iterator[Row]:
    title = view.schema.title(name, unit=True)
    gaps = [figures.get((name, "", "missing"), math.nan) for figures, _ in groups]
    each = [(figures, size, missing) for (figures, size), missing in zip(groups, gaps, strict=True)]
    yield Row(title, [] if column.levels else [_mean(figures, name, size) for figures, size in groups])
    for level in column.levels:
        cells = [_share(own.get((name, level, "count"), math.nan), size - missing) for own, size, missing in each]
        yield Row(view.schema.level_title(name, level), cells, "inner")
    if gaps[0]:
        yield Row("Missing", [_share(missing, size) for _, size, missing in each], "inner quiet")


def _share(part: float, whole: float) -> Cell:
    return Cell(f"{count(part)} ({percent(part, whole)})") if whole > 0 and not math.isnan(part) else count_cell(part)


def _mean(figures: _Figures, name: str, records: float) -> Cell:
    mean, sd = (figures.get((name, "", statistic), math.nan) for statistic in ("mean", "sd"))
    if math.isnan(mean):
        return Cell(DASH) if figures.get((name, "", "missing")) == records else HIDDEN
    return Cell(measured(mean) if math.isnan(sd) else mean_and_sd(mean, sd))
