"""What is done in bulk or in blocks for many rows, against doing it plainly."""

import numpy as np
import pandas as pd
import pytest

from fedstudy.arrays import by_blocks, sum_of_blocks
from fedstudy.codes import code
from fedstudy.data import cells
from fedstudy.data.cohort.admission import _sorted, ranks, straddling
from fedstudy.data.readers.files import delimited
from fedstudy.data.readers.files.layout import Wanted
from fedstudy.data.records import Rows
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.preprocess.rare import recodings


@pytest.mark.parametrize(("rows", "values"), [(0, 2), (15, 2), (3_000, 2), (3_000, 40), (3_000, 10**6)])
def test_rows_are_ordered_by_every_key_in_turn_and_equal_rows_keep_their_order(rows, values):
    rng = np.random.default_rng(0)
    numbers = np.where(rng.random((14, rows)) < 0.1, np.nan, rng.integers(values, size=(14, rows)))
    numbers *= rng.choice([-1.0, 1.0], numbers.shape)
    numbers[:, rows // 2 :] = numbers[:, : rows - rows // 2]
    keys = [rng.integers(2, size=rows), rng.choice([b"b", b"ab", b""], rows), *numbers]
    np.testing.assert_array_equal(_sorted(keys), np.lexsort(keys[::-1]))


def test_ids_are_ranked_by_their_codes():
    pieces = ["", "0", "00", "7", "10", ".", "-", "+", "e", "E", "P", " ", "_", "\t", "é", "ß", "\uff17", "😀", ","]
    ids = ["".join(each) for each in np.random.default_rng(0).choice(pieces, (5_000, 3))]
    places = {one: at for at, one in enumerate(sorted(set(map(code, ids))))}
    assert ranks(np.array(ids)).tolist() == [places[code(one)] for one in ids]
    assert ranks(np.array([], dtype=object)).tolist() == []


def test_every_row_of_a_patient_in_two_groups_is_marked():
    patients, groups = np.array([[3, 0, 3, 1, 0, 3], [1, 2, 0, 0, 2, 1]])
    assert straddling(patients, groups).tolist() == [True, False, True, False, False, True]


@pytest.mark.parametrize("rows", [0, 4_096, 9_001])
def test_blocks_cover_each_row_once(rows):
    table = np.arange(2 * rows).reshape(rows, 2)
    np.testing.assert_array_equal(by_blocks(lambda block: table[block] + 1, rows), table + 1)
    sums = sum_of_blocks(lambda block: {"sum": table[block].sum(axis=0)}, rows)
    assert sums["sum"].tolist() == [rows * (rows - 1), rows**2]


def test_a_file_that_is_read_in_batches_keeps_its_rows_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BATCH", 200)
    monkeypatch.setattr(cells, "MANY_TEXTS", 7)
    notes = ["plain", "a, comma", "two\nlines", 'a "quote"'] * 25
    pd.DataFrame({"id": range(100), "note": notes}).to_csv(path := tmp_path / "notes.csv", index=False)
    table = delimited.read_delimited(path, Source(), Wanted({"id", "note"}))
    assert table.find("note").by_row().tolist() == notes and not table.problems
    assert table.find("id").by_row().tolist() == list(map(str, range(100)))


@pytest.mark.parametrize("rows_each", [1, 3])
def test_rare_values_among_many_rows_are_recoded(rows_each):
    columns = {"sign": {"type": "number"}, "ward": {"type": "category", "levels": ["a", "b", "c"]}}
    schema = Schema.model_validate({"label": "y", "classes": [0, 1], "columns": columns})
    patients = np.arange(30_000) // rows_each
    features, zeros = np.column_stack([patients % 7, patients % 3]).astype(float), 0 * patients
    rows = Rows(features, patients % 2, patients, zeros, zeros)
    assert recodings(schema, rows, 5, by_stratum=False) == {}
    few = np.isin(patients, [0, 3, 4_001, 9_000])
    features[:] = np.column_stack([few, np.where(few, 2, patients % 2)])
    found = recodings(schema, rows, 5, by_stratum=False)
    assert [found[at][0].tolist() for at in (0, 1)] == [np.flatnonzero(few).tolist()] * 2
