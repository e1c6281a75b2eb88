"""What a site finds amiss in its own records. Only counts and column names are in it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedstudy.arrays import Floats, Ints, Mask, count_distinct
from fedstudy.data.cohort.admission import Cohort
from fedstudy.data.cohort.association import LEAST_SHARED, Association
from fedstudy.data.cohort.duplicates import repeated_columns, repeated_rows
from fedstudy.data.cohort.outliers import LEAST_VALUES, isolated, unusual
from fedstudy.data.cohort.sample import digests, sampled
from fedstudy.data.records import Records
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.census import number_names
from fedstudy.federation.limits import Limits
from fedstudy.federation.wire import Message
from fedstudy.privacy.small_counts import Count, hidden

HIGHLY_CORRELATED = 0.9
MOST_PAIRS = 100

# Every `check` and `run` pays for this, so the costly parts see a bounded sample.
_DENSITY_ROWS, _DENSITY_CELLS = 5_000, 200_000
_PAIR_ROWS, _PAIR_PRODUCTS = 20_000, 1_000_000_000
_PAIR_WIDTH = 2_000  # a number counts once, and a category once for each level
_LEAST_SAMPLE = 500


class Curation(Message):
    incomplete_rows: Count
    duplicate_rows: Count
    outlying_rows: dict[str, Count]  # by detector
    outlying_values: dict[str, dict[str, Count]]  # by detector, then column, unless there are none
    constant: list[str]
    duplicated: dict[str, str]  # a column, and the earlier one that it equals
    correlated: list[tuple[str, str]]  # the first MOST_PAIRS, likewise the later column first
    correlated_pairs: int
    density_sample: int  # rows
    correlation_sample: int
    uncompared_columns: int
    copies: dict[str, Count] = {}  # of images, by statistic

    def hiding(
        self, limits: Limits, records: Records, schema: Schema, gaps_hidden: bool, silent: Collection[str]
    ) -> "Curation":
        """Hides small counts. A count of rows is hidden with the counts of values behind it, being nearly their sum.

        Nothing is said of the `silent` columns, nor of a site with fewer than min_rows patients.
        """
        if limits == Limits():
            return self
        cautious, few = limits.for_records(records.patients), count_distinct(records.patients) < limits.min_rows

        def hide(count: Count, regardless: bool = False) -> Count:
            return None if few or regardless or count is None else count and hidden(count, cautious, len(records))

        numbers = number_names(schema)
        values = {
            kind: {name: found for name in numbers if (found := hide(each.get(name, 0), name in silent)) != 0}
            for kind, each in self.outlying_values.items()
        }
        rows = {kind: hide(one, None in values.get(kind, {}).values()) for kind, one in self.outlying_rows.items()}
        return self.model_copy(
            update={
                "incomplete_rows": hide(self.incomplete_rows, gaps_hidden),
                "duplicate_rows": hide(self.duplicate_rows),
                "copies": {name: hide(count) for name, count in self.copies.items()},
                "outlying_rows": rows,
                "outlying_values": values,
            }
        )


def curate(
    cohort: Cohort, schema: Schema, copies: Mapping[str, int] | None = None, silent: Collection[str] = ()
) -> Curation:
    """Looks for gaps, outliers and repeats. No `silent` column is named as constant, duplicated or correlated."""
    features, names = cohort.records.features, list(schema.columns)
    found = cohort.memory.remember("curation", None, lambda: _inspected(cohort.records, schema))
    recorded = found.recorded * np.array([name not in silent for name in names], dtype=bool)
    # In a handful of rows, columns are constant or equal by chance.
    telling = np.flatnonzero(found.varies & (recorded >= LEAST_SHARED)).tolist()
    duplicated = cohort.memory.remember("duplicated", tuple(telling), lambda: repeated_columns(features, telling))

    distinct = [at for at in telling if at not in duplicated]
    compared, width = _first_that_fit(schema, distinct)
    paired = min(max(min(_PAIR_PRODUCTS // max(width, 1) ** 2, _PAIR_ROWS), _LEAST_SAMPLE), len(features))
    pairs = cohort.memory.remember(
        "correlated", tuple(compared), lambda: _correlated(schema, features[sampled(found.hashes, paired)], compared)
    )
    return Curation(
        **found.of_rows,
        constant=[names[at] for at in np.flatnonzero(~found.varies & (recorded >= LEAST_VALUES))],
        duplicated={names[later]: names[earlier] for later, earlier in duplicated.items()},
        correlated=[(names[compared[later]], names[compared[earlier]]) for later, earlier in pairs[:MOST_PAIRS]],
        correlated_pairs=len(pairs),
        correlation_sample=paired,
        uncompared_columns=len(distinct) - len(compared),
        copies=dict(copies or {}),
    )


class _Inspected(NamedTuple):
    """What does not depend on the columns that a site keeps silent about."""

    recorded: Ints  # by column
    varies: Mask
    hashes: NDArray[np.uint64]  # by row
    of_rows: dict[str, Any]  # fields of `Curation`


def _inspected(records: Records, schema: Schema) -> _Inspected:
    features, numbers = records.features, number_names(schema)
    gaps, hashes, outliers = np.isnan(features), digests(features), unusual(schema, features)
    varies = np.fmin.reduce(features, axis=0, initial=np.inf) < np.fmax.reduce(features, axis=0, initial=-np.inf)
    dense = sampled(hashes, max(min(_DENSITY_CELLS // max(len(numbers), 1), _DENSITY_ROWS), _LEAST_SAMPLE))
    rows = {kind: flagged for kind, (flagged, _) in outliers.items()} | {"density": isolated(schema, features[dense])}
    of_rows = {
        "incomplete_rows": int(gaps.any(axis=1).sum()),
        "duplicate_rows": int(repeated_rows(records, schema, hashes).sum()),
        "outlying_rows": {kind: int(flagged.sum()) for kind, flagged in rows.items()},
        "outlying_values": {
            kind: {name: count for name, count in zip(numbers, counts.tolist(), strict=True) if count}
            for kind, (_, counts) in outliers.items()
        },
        "density_sample": len(dense),
    }
    return _Inspected(len(features) - gaps.sum(axis=0), varies, hashes, of_rows)


def _first_that_fit(schema: Schema, wanted: list[int]) -> tuple[list[int], int]:
    columns = list(schema.columns.values())
    widths = np.cumsum([len(columns[at].levels) or 1 for at in wanted])
    fitting = widths[widths <= _PAIR_WIDTH]
    return wanted[: len(fitting)], int(fitting.max(initial=0))


def _correlated(schema: Schema, features: Floats, compared: list[int]) -> Ints:
    """Returns the highly correlated pairs, as [pair, (later, earlier)] places in `compared`."""
    columns, values = list(schema.columns.values()), features[:, compared]
    association = Association([columns[at] for at in compared])
    means = np.nansum(values, axis=0) / np.maximum((~np.isnan(values)).sum(axis=0), 1)
    strength, _ = association.strengths(association.sums(values, means))
    return np.argwhere(np.tril(strength, -1) >= HIGHLY_CORRELATED)
