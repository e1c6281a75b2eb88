"""Columns of plain numbers are read in one pass, which must give what reading each spelling gives."""

import numpy as np
import pyarrow as pa
import pytest

from fedstudy.codes import code
from fedstudy.data.cells import Cells
from fedstudy.data.readers.blanks import blank_may_mean_no
from fedstudy.data.readers.files.layout import Table
from fedstudy.data.readers.numbers import decimal_mark
from fedstudy.data.readers.recode import Recoder
from fedstudy.data.source import SourceColumn

SPELLINGS = [
    ["1", "0", "007", "-0", "+12", "1e3"],
    ["1", "", "1", ""],
    ["337", "950", "412", "999"],
    ["1.040", "12.500", "-3.125"],
    ["1,040", "12,500", "-3,125"],
    ["0.5", "12.25", ".5", "1234.567", "-9.9"],
    ["0,5", "12,25", "-9,9"],
    ["", "NA", ".", "NaN", "\\N"],
    [" 5", "6\u00a0"],
    ["inf", "-nan", "1e999", "<5", "n/a", "1.234.567", "1 234", "?"],
]


def read(columns, regional, decimal, missing, rule):
    lines = np.arange(len(columns[0].rows))
    usual = decimal or decimal_mark(Table("", [], {}, lines, regional), columns)
    recoder = Recoder("", columns[0], lines, rule, missing, decimal, usual)
    return usual, *recoder.numbers([-5, 2_000]), recoder.problems, blank_may_mean_no(columns[0])


def test_one_pass_gives_the_numbers_and_refusals_of_each_spelling():
    rng, plain = np.random.default_rng(0), 0
    for _ in range(150):
        pools = [[one for at in rng.choice(len(SPELLINGS), 2) for one in SPELLINGS[at]] for _ in range(2)]
        columns = [np.sort(rng.choice(pool, 30))[:: rng.choice([1, -1])].tolist() for pool in pools]
        missing = [[], ["999", "?"], ["-9.9", "-9,9"]][rng.integers(3)]
        rule = SourceColumn(multiply=2.0) if rng.random() < 0.3 else SourceColumn()
        keys = rng.random() < 0.5, [None, None, ".", ","][rng.integers(4)], missing, rule
        quick = [Cells.from_arrow(pa.chunked_array([column[:9], column[9:]])) for column in columns]
        slow = list(map(Cells.from_objects, columns))
        np.testing.assert_equal(read(quick, *keys), read(slow, *keys), str((columns, keys)))
        assert quick[0].empty_rows().tolist() == [not text for text in columns[0]]
        plain += quick[0].plain is not None
    assert 40 < plain < 120


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [("+010.50", "10.5"), ("-.0", "0"), ("100", "100"), ("100.", "100"), ("-00.010", "-0.01"), ("000", "0")],
)
def test_a_number_has_one_code(spelling, expected):
    assert code(spelling) == expected
