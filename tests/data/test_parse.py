"""From a site's spelling to the study's terms."""

import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from fedstudy.data.readers.reader import read_source, read_unlabelled
from fedstudy.data.records import NO_LABEL, Fault, Part
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.problems import StudyError

NUMBER = {"type": "number"}
GAP = np.nan


def category(*levels):
    return {"type": "category", "levels": list(levels)}


def study(columns, **keys):
    return Schema(label="y", classes=["no", "yes"], columns=columns, **keys)


@pytest.fixture
def table(tmp_path):
    def read(text, schema, site_column=None, labelled=True, **keys):
        (tmp_path / "ward.csv").write_text(text, encoding="utf-8")
        source = Source(path=str(tmp_path / "ward.csv"), **keys)
        reading = read_source(schema, source, site_column) if labelled else read_unlabelled(schema, source, source.path)
        return reading.parsed

    return read


@pytest.fixture
def column(table):
    def read(cells, kind=NUMBER, rule=None, separator=";", **keys):
        text = f"x{separator}y\n" + "".join(f'"{cell}"{separator}yes\n' for cell in cells)
        return table(text, study({"x": kind}), columns={"x": rule or {}}, **keys)

    return read


def assert_values(parsed, values, faults=None):
    np.testing.assert_array_equal(parsed.features[:, 0], values)
    assert parsed.faults[:, 0].tolist() == (faults or [0] * len(values))


@pytest.mark.parametrize(
    ("cells", "keys", "values"),
    [
        (["+1", "-.5", "2.", "1e-3", "007", "−3"], {}, [1, -0.5, 2, 0.001, 7, -3]),
        (["\uff11\uff12.\uff15", "\uff0d\uff13", "7"], {}, [12.5, -3, 7]),
        (["", "NA", "n/a", "NaN", "NULL", ".", "#N/A", "1"], {}, [GAP] * 7 + [1]),
        (["1,234", "0,5"], {}, [1.234, 0.5]),
        (["1.234", "0.123"], {}, [1.234, 0.123]),
        (["1.234", "987"], {"separator": ","}, [1.234, 987]),
        (["1.234", "987"], {"decimal": "."}, [1.234, 987]),
        (["1.234", "987"], {"decimal": ","}, [1234, 987]),
        (["1,234", "2,345.5"], {}, [1234, 2345.5]),
        (["1.234", "1.234.567"], {}, [1234, 1234567]),
        (["1 234,5", "1'234", "12\u202f345"], {}, [1234.5, 1234, 12345]),
        (["-99,0", "?", "1,5"], {"missing": [-99, "?"]}, [GAP, GAP, 1.5]),
        (
            ["9.999", "9.000", "9,000", "−9"],
            {"missing": [9999, 9, -9], "decimal": ","},
            [GAP, 9000, GAP, GAP],
        ),
        (["1,000", "1.000"], {"rule": {"map": {"1": 1000, "1000": 5}}, "decimal": "."}, [5, 1000]),
        (["<5", "2,5", "none"], {"rule": {"map": {"< 5": 2.125, "none": 0}}}, [2.125, 2.5, 0]),
        (["0", "1", "3"], {"rule": {"missing": [0], "map": {"1": 2}, "multiply": 10}}, [GAP, 20, 30]),
    ],
)
def test_numbers(column, cells, keys, values):
    assert_values(column(cells, **keys), values)


@pytest.mark.parametrize(
    ("cell", "keys", "kind"),
    [
        ("haemolysed", {}, "has text"),
        ("<77", {}, "starts with < or >"),
        ("77 mg", {}, "a unit or other text after the number"),
        ("77-78", {}, "a range"),
        ("(77)", {}, "brackets"),
        ("1977-02-01", {}, "a date"),
        ("-inf", {}, "infinity"),
        ("1e777", {}, "infinity"),
        ("TRUE", {}, "true or false"),
        ("7_7", {}, "other text"),
        ("7,7,7", {}, "misplaced separators"),
        ("7,777", {}, "either decimals or thousands"),
        ("7.777", {}, "either decimals or thousands"),
        ("7,777", {"separator": ","}, "either decimals or thousands"),
        ("7,7", {"decimal": "."}, "a decimal comma, though"),
        ("7.777,7", {"decimal": "."}, "misplaced separators"),
    ],
)
def test_what_is_no_number_is_described_and_never_quoted(column, cell, keys, kind):
    with pytest.raises(StudyError) as caught:
        column(["1", cell, "2"], **keys)
    (problem,) = caught.value.problems
    assert problem.where == 'ward.csv, column "x"'
    assert kind in problem.cause
    assert problem.cause.endswith("in row 3.")
    assert cell not in str(problem)


def test_a_column_has_one_decimal_mark(column):
    with pytest.raises(StudyError, match=r"a decimal comma, while .* in row 3"):
        column(["1.5", "2,5", "3.5"])


def test_other_columns_show_a_decimal_mark_but_not_a_thousands_one(table):
    schema = study({"a": NUMBER, "b": NUMBER})
    assert table("a;b;y\n1,020;0,5;no\n", schema).features.tolist() == [[1.02, 0.5]]
    with pytest.raises(StudyError, match="`decimal`"):
        table("a;b;y\n1.020;0,5;no\n", schema)


def test_the_range_is_inclusive_and_comes_after_multiply(column):
    parsed = column(["0.49", "0.5", "1.1", "1.11", ""], {**NUMBER, "range": [50, 110]}, {"multiply": 100})
    assert_values(parsed, [GAP, 50, 110, GAP, GAP], [Fault.OUT_OF_RANGE, 0, 0, Fault.OUT_OF_RANGE, 0])


def test_cuts_include_their_upper_bound(column):
    parsed = column(["0.2", "0.21", "1.1", "1.2", ""], category("s", "m", "l"), {"cuts": [20, 110], "multiply": 100})
    assert_values(parsed, [0, 1, 1, 2, GAP])


def test_levels(column):
    parsed = column([" Non Anginal", "STRASSE", "other", "NA", ""], category("Straße", "nonanginal"))
    assert_values(parsed, [1, 0, GAP, GAP, GAP], [0, 0, Fault.UNDECLARED_LEVEL, 0, 0])


def test_a_trailing_period_makes_another_word_but_the_same_number(column):
    parsed = column(["no.", "yes.", "yes", "y.", "NA.", "."], category("no", "yes"), {"map": {"y": "yes"}})
    odd = Fault.UNDECLARED_LEVEL
    assert_values(parsed, [GAP, GAP, 1, GAP, GAP, GAP], [odd, odd, 0, odd, odd, 0])
    assert_values(column(["1.", "2.", "3.", "1.."], category(1, 2)), [0, 1, GAP, GAP], [0, 0, odd, odd])


def test_a_code_is_the_same_however_it_is_written(column):
    parsed = column(["1", "1.0", "1.00", "1,0", "1e0", "m", "0"], category("f", "m"), {"map": {"1": "f", "0": ""}})
    assert_values(parsed, [0, 0, 0, 0, 0, 1, GAP])


def test_a_map_is_applied_once(column):
    assert_values(column(["1", "2"], category(1, 2), {"map": {"1": 2, "2": 1}}), [1, 0])


def test_what_is_declared_wins_over_the_usual_gaps_but_not_over_listed_ones(column):
    assert_values(column(["None", "NA", "null"], category("none", "x"), {"map": {"NA": "x"}}), [0, 1, GAP])
    assert_values(column(["4"], category("x", "none"), {"map": {"4": "none"}}), [1])
    assert_values(column(["none"], category("none", "x"), {"missing": ["none"]}), [GAP])


@pytest.mark.parametrize("separator", ",;\t")
def test_a_header_that_starts_as_parquet_does_is_text(table, separator):
    assert_values(table("PAR1,y\n7,yes\n8,no\n".replace(",", separator), study({"PAR1": NUMBER})), [7, 8])


def test_absent_gives_gaps_even_if_the_file_has_the_column(column):
    assert_values(column(["1", "junk"], rule={"absent": True}), [GAP, GAP])


def test_label_patient_split_and_site_are_renamed_and_mapped(table):
    parsed = table(
        "nr,x,event,set,centre\n 007 ,1,1,T,1\n999,999,,Validation,Bern\n12345678901234567891,3,0,test,\n",
        study({"x": NUMBER}, patient="id", split="part"),
        site_column="site",
        missing=[999],
        columns={
            "id": {"from": "nr"},
            "y": {"from": "event", "map": {"0": "no", "1": "yes"}},
            "part": {"from": "set", "map": {"T": "train"}},
            "site": {"from": "centre", "map": {"1": "Basel"}},
        },
    )
    assert_values(parsed, [1, GAP, 3])
    assert parsed.ids.tolist() == ["007", "999", "12345678901234567891"]
    assert parsed.labels.tolist() == [1, NO_LABEL, 0]
    assert parsed.parts.tolist() == [Part.TRAIN, Part.VALIDATION, Part.TEST]
    assert parsed.sites.tolist() == ["Basel", "Bern", ""]


def test_every_problem_is_reported_at_once(table):
    text = "id,x,y,part\n,1,no,train\n1.2E+15,2,maybe,later\n" + "a,low,no,test\n" * 9
    with pytest.raises(StudyError) as caught:
        table(text, study({"x": NUMBER, "z": NUMBER}, patient="id", split="part"))
    expected = [
        ("z", "no such column"),
        ("y", "not no or yes in row 3"),
        ("part", "not train, validation or test in row 3"),
        ("x", "text in rows 4, 5, 6, 7, 8 and 4 more"),
        ("id", "lost their last digits"),
        ("id", "no patient id in row 2"),
    ]
    for problem, (name, cause) in zip(caught.value.problems, expected, strict=True):
        assert problem.where == f'ward.csv, column "{name}"'
        assert cause in problem.cause
    assert not any(value in str(caught.value) for value in ("maybe", "later", "low"))


def test_prediction_keeps_every_row_and_needs_only_the_features(table):
    schema = study({"x": NUMBER}, patient="id", split="part")
    parsed = table("id,x,y,note\na,1,junk,\n\n,,,seen\nb,NA,,\n", schema, site_column="site", labelled=False)
    assert_values(parsed, [1, GAP, GAP])
    assert parsed.ids.tolist() == ["a", "", "b"]
    assert parsed.labels.tolist() == [NO_LABEL] * 3
    assert parsed.lines.tolist() == [2, 4, 5]
    assert (parsed.parts, parsed.sites) == (None, None)

    alone = table("x\n1,5\n2\n", schema, labelled=False)
    assert_values(alone, [1.5, 2])
    assert alone.ids is None


def test_a_frame_of_any_types():
    frame = pd.DataFrame(
        {
            "Single": np.array([0.1, np.nan, 3], np.float32),
            "count": pd.array([1, None, 3], "Int64"),
            "mixed": [Decimal("1.25"), None, " 2.5"],
            "flag": pd.array([True, None, False], "boolean"),
            "grade": pd.Categorical([2.0, None, 1.0]),
            "id": [100000000000001.0, np.nan, 7.0],
            "other": [[1], {}, None],
        },
        index=[9, 9, 2],
    )
    numbers = dict.fromkeys(["single", "count", "mixed"], NUMBER)
    schema = study(numbers | {"flag": category(False, True), "grade": category(1, 2)}, patient="id")
    parsed = read_unlabelled(schema, Source(), frame).parsed
    np.testing.assert_array_equal(parsed.features, [[0.1, 1, 1.25, 1, 1], [GAP] * 5, [3, 3, 2.5, 0, 0]])
    assert parsed.ids.tolist() == ["100000000000001", "", "7"]
    assert read_unlabelled(schema, Source(), frame[:0]).parsed.features.shape == (0, 5)


def test_a_frame_s_floats_are_kept_to_the_bit():
    rng = np.random.default_rng(0)
    values = np.append(rng.normal(size=2000) * 10.0 ** rng.integers(-300, 300, 2000), [1.234, 5e-324])
    for cells in (values, values.astype(object)):
        parsed = read_unlabelled(study({"x": NUMBER}), Source(decimal=","), pd.DataFrame({"x": cells})).parsed
        assert parsed.features.tobytes() == values.tobytes()


@pytest.mark.parametrize(
    ("cells", "kind"), [([1, np.inf], "infinity"), (pd.to_datetime([None, "2020-01-01"]), "a date or time")]
)
def test_a_frame_s_problems_count_rows_from_one(cells, kind):
    with pytest.raises(StudyError, match=f"{kind} in row 2"):
        read_unlabelled(study({"x": NUMBER}), Source(), pd.DataFrame({"x": cells}))


@pytest.mark.slow
def test_reading_does_not_import_torch():
    script = (
        "import sys, fedstudy.data.readers.parse, fedstudy.draft.init.table_study; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_stroke_trial_reads_as_pandas_reads_it(real_data):
    path = real_data / "stroke_ist" / "ist.csv"
    schema = Schema(label="ID14", classes=[0, 1], columns={"EXPDD": NUMBER, "RATRIAL": category("N", "Y")})
    parsed = read_source(schema, Source(path=str(path)), "COUNTRY").parsed
    frame = pd.read_csv(path, usecols=["ID14", "EXPDD", "RATRIAL", "COUNTRY"])
    np.testing.assert_array_equal(parsed.features.T, [frame.EXPDD, frame.RATRIAL.map({"N": 0, "Y": 1})])
    assert parsed.labels.tolist() == frame.ID14.tolist()
    assert parsed.sites.tolist() == frame.COUNTRY.tolist()
