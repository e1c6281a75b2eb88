"""However a table is kept, it gives the same rows; what is ambiguous or damaged is refused."""

import csv
import datetime
import io
import os
import struct
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import xlwt
from hypothesis import given
from hypothesis import strategies as st

from fedstudy.data.readers.files import delimited, layout
from fedstudy.data.readers.files.table_file import read_table
from fedstudy.data.readers.parse import Parser
from fedstudy.data.readers.reader import read_source
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.problems import StudyError

NUMBER = {"type": "number"}
SCHEMA = Schema(
    label="outcome",
    classes=["no", "yes"],
    patient="patient",
    columns={"age": NUMBER, "creat": NUMBER, "sex": {"type": "category", "levels": ["female", "male"]}},
)
HEADER = ["patient", "age", "creat", "sex", "note", "outcome"]
ROWS = [
    ["P1", 61, 0.1, "female", "calm", "no"],
    ["P2", 47, 1.234, "male", "tired", "yes"],
    ["P3", 80, None, "female", "Müde", "yes"],
]
FEATURES = [[61, 0.1, 0], [47, 1.234, 1], [80, np.nan, 0]]
CLEAN = "".join(",".join("" if cell is None else str(cell) for cell in row) + "\n" for row in [HEADER, *ROWS])
BODY = CLEAN.split("\n", 1)[1]
FRAME = pd.DataFrame(ROWS, columns=HEADER)


def read(path, schema=SCHEMA, **keys):
    return read_source(schema, Source(path=str(path), **keys)).parsed


def refusal(path, schema=SCHEMA, **keys):
    with pytest.raises(StudyError) as caught:
        read(path, schema, **keys)
    return str(caught.value)


def assert_clean(parsed):
    np.testing.assert_array_equal(parsed.features, FEATURES)
    assert not parsed.faults.any()
    assert parsed.labels.tolist() == [0, 1, 1]
    assert parsed.ids.tolist() == ["P1", "P2", "P3"]


@pytest.fixture
def written(tmp_path):
    def write(content, name="ward.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def workbook(tmp_path):
    def write(change=None, **sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        if change:
            change(book.worksheets[0])
        book.save(tmp_path / "ward.xlsx")
        return tmp_path / "ward.xlsx"

    return write


SAME = {
    "clean": (CLEAN, [2, 3, 4]),
    "semicolons and decimal commas": (CLEAN.replace(",", ";").replace(".", ","), [2, 3, 4]),
    "tabs": (CLEAN.replace(",", "\t"), [2, 3, 4]),
    "bars": (CLEAN.replace(",", "|"), [2, 3, 4]),
    "spaces": (CLEAN.replace(",,", ",NA,").replace(",", "   "), [2, 3, 4]),
    "quoted decimal commas": (CLEAN.replace("0.1", '"0,1"').replace("1.234", '"1,234"'), [2, 3, 4]),
    "byte-order mark and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"), [2, 3, 4]),
    "CR": (CLEAN.replace("\n", "\r"), [2, 3, 4]),
    "no last newline": (CLEAN.rstrip(), [2, 3, 4]),
    "sep line": ("sep=;\n" + CLEAN.replace(",", ";"), [3, 4, 5]),
    "title": ("Age, sex; and outcome\nExported 2024\n\n" + CLEAN, [5, 6, 7]),
    "empty rows": (CLEAN.replace("P2", "\n,,,,,\n \nP2") + ",,\n\n", [2, 6, 7]),
    "empty columns": ("".join(f",{line},,\n" for line in CLEAN.splitlines()), [2, 3, 4]),
    "separator after the data": (CLEAN.replace("no\n", "no,\n").replace("yes\n", "yes,\n"), [2, 3, 4]),
    "separator after the header": (CLEAN.replace("outcome", "outcome,"), [2, 3, 4]),
    "case and spaces": (
        CLEAN.replace("age", " AGE").replace("male", "Male\u00a0").replace(",", " , "),
        [2, 3, 4],
    ),
    "space before a quote": (CLEAN.replace(",calm", ', "calm, awake"'), [2, 3, 4]),
    "note on several lines": (CLEAN.replace("calm", '"calm,\n\nsays ""fine"""'), [2, 5, 6]),
    "values kept as text by a formula": (CLEAN.replace("P1", '="P1"').replace("47", '"=""47"""'), [2, 3, 4]),
    "#N/A in German": (CLEAN.replace("80,", "80,#NV"), [2, 3, 4]),
    "headings above the names": (",Tests,,,,\n" + CLEAN, [3, 4, 5]),
    "mess in a note": (CLEAN.replace("calm", "5' 11\" \0").replace("tired", '"very" tired'), [2, 3, 4]),
}


@pytest.mark.parametrize(("text", "lines"), SAME.values(), ids=SAME)
def test_text_gives_the_clean_result(written, text, lines):
    parsed = read(written(text))
    assert_clean(parsed)
    assert parsed.lines.tolist() == lines


REFUSED = {
    "long row": (CLEAN.replace("tired", "tired, weak"), "row 3 has more or fewer"),
    "short row": (CLEAN.replace(",tired", ""), "row 3 has more or fewer"),
    "unnamed first column": (CLEAN.replace("\nP", "\n7,P"), "rows 2, 3 and 4 have more or fewer"),
    "unclosed quote": (CLEAN.replace("tired", '"tired'), "row 3 is not closed"),
    "stray quotes that pair": (
        CLEAN.replace("calm", '"calm').replace("Müde", 'Müde"'),
        "row 2 is not closed",
    ),
    "repeated header": (CLEAN + CLEAN, "header comes again in row 5"),
    "totals": (CLEAN + "Total,188,1.334,,,\n", "totals or a note, in row 5"),
    "totals in French": (CLEAN + "Total général,188,1.334,,,\n", "totals or a note, in row 5"),
    "mean, then more": (CLEAN + "Mean,62,0.7,,,\nSD,16,0.8,,,\n", "totals or a note, in rows 5 and 6"),
    "units": (CLEAN.replace("P1", ",years,mg/dl,,,\nP1"), "units or more names, and no patient, in row 2"),
    "dashes from SQL": (CLEAN.replace("P1", "--,--,--,--,--,--\nP1"), "and no patient, in row 2"),
    "names in two rows": ("patient,Tests,,,,\n" + CLEAN.removeprefix("patient"), "spread over rows 1 and 2"),
    "whole lines in quotes": ("".join(f'"{line}"\n' for line in CLEAN.splitlines()), "all in one cell"),
    "error in Spanish": (CLEAN.replace("male,tired", "#¡VALOR!,tired"), "a spreadsheet error"),
    "error in Russian": (CLEAN.replace("male,tired", "#ДЕЛ/0!,tired"), "a spreadsheet error"),
    "note": (CLEAN + "Source: the registry,,,,,\n", "totals or a note, in row 5"),
    "data above the header": (BODY.replace("P", "Q") + CLEAN, "data above the header, in rows 1, 2 and 3"),
    "doubled name": (CLEAN.replace("note", "Age"), "Columns 2 and 5 all have this name"),
    "misspelt name": (CLEAN.replace("creat", "creatin"), 'Did you mean "creatin"? Then set `from`'),
    "no header": (BODY, "`header`"),
    "header only": (CLEAN.splitlines()[0], "no rows of data"),
    "blank": ("\n \n", "no rows of data"),
    "empty": ("", "It is empty"),
    "cp1252": (CLEAN.encode("cp1252"), "`encoding`"),
    "utf-16": (CLEAN.encode("utf-16"), "`encoding`"),
    "zeroed end": (CLEAN + "\0" * 40, "damaged"),
}


@pytest.mark.parametrize(("text", "says"), REFUSED.values(), ids=REFUSED)
def test_ambiguous_text_is_refused_without_its_values(written, text, says):
    message = refusal(written(text))
    assert says in message
    assert not any(value in message for value in ("P1", "P2", "tired", "female", "61"))


def test_keys_settle_what_the_file_cannot(written):
    assert_clean(read(written(CLEAN.encode("cp1252")), encoding="cp1252"))
    assert_clean(read(written(CLEAN.encode("utf-16")), encoding="utf-16"))
    assert_clean(read(written(CLEAN.replace(",", "\t")), separator=r"\t"))
    assert_clean(read(written(CLEAN.replace(",", "~")), separator="~"))
    assert_clean(read(written(CLEAN.replace("note", "Age")), columns={"age": {"from": "age"}}))


def test_header_key(written, workbook):
    assert read(written(BODY, "ward.data"), header=HEADER).lines.tolist() == [1, 2, 3]
    assert_clean(read(written(BODY.replace(",", ";").replace(".", ",")), header=HEADER))
    assert_clean(read(written(BODY.replace("P", ",P")), header=HEADER))
    assert_clean(read(written(CLEAN), header=HEADER))
    assert_clean(read(workbook(data=ROWS), header=HEADER))
    assert "`header` names 5 columns, but the file has 6" in refusal(written(BODY), header=HEADER[:5])


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False), st.text(' a,;"\n\t')), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back_exactly(tmp_path_factory, rows, separator, quoting):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=quoting)
    writer.writerows([["x", "note", "y"], *([x, note, "yes"] for x, note in rows)])
    path = tmp_path_factory.mktemp("written") / "any.csv"
    path.write_text(text.getvalue(), newline="")
    parsed = read(path, Schema(label="y", classes=["no", "yes"], columns={"x": NUMBER}), decimal=".")
    assert parsed.features[:, 0].tolist() == [x for x, _ in rows]


FORMATS = {
    "ward.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "ward.parquet": lambda frame, path: frame.astype({"sex": "category"}).to_parquet(path),
    "single.parquet": lambda frame, path: frame.astype({"creat": "float32"}).to_parquet(path),
    "ward.SAV": lambda frame, path: pyreadstat.write_sav(frame, path),
    "ward.zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    "ward.dta": lambda frame, path: pyreadstat.write_dta(frame, path),
    "single.dta": lambda frame, path: frame.astype({"creat": "float32"}).to_stata(path, version=118),
    "ward.xpt": lambda frame, path: pyreadstat.write_xport(frame, path),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_clean_result(tmp_path, written, name):
    FORMATS[name](FRAME, tmp_path / name)
    assert_clean(read(tmp_path / name))
    whole = (tmp_path / name).read_bytes()
    assert "cannot be read as" in refusal(written(whole[:100], name))
    assert "cannot be read as" in refusal(written(CLEAN, name))
    assert "which its name does not say" in refusal(written(whole))


@pytest.fixture
def saved(tmp_path):
    """ROWS as xlwt, pyxlsbwriter, XlsxWriter, odfpy and ReadStat wrote them, some with the first age spoilt."""
    with zipfile.ZipFile(Path(__file__).with_name("saved.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["ward.xls", "ward.xlsb", "ward.xlsm", "ward.sas7bdat"])
def test_formats_that_other_programs_write(saved, written, name):
    assert_clean(read(saved / name))
    assert "cannot be read as" in refusal(written((saved / name).read_bytes()[:1500], name))


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("merged.xls", "merged in row 2"),
        ("merged.ods", "merged in row 2"),
        ("date.xls", "a date or time in row 2"),
        ("formula.xlsx", "a formula with no saved result in row 2"),
    ],
)
def test_spoilt_cells_that_other_programs_write(saved, name, says):
    assert says in refusal(saved / name)


def rewritten(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))
    return path


def test_a_formula_that_excel_worked_out_may_be_zero(saved):
    assert read(rewritten(saved / "formula.xlsx", b' fullCalcOnLoad="1"', b"")).features[0, 0] == 0


def test_an_error_cell_in_open_document(saved):
    cell = (
        b'<table:table-cell xmlns:c="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0" '
        b'office:value-type="string" office:string-value="" c:value-type="error">'
        b"<text:p>#DIV/0!</text:p></table:table-cell>"
    )
    message = refusal(rewritten(saved / "merged.ods", b"<table:covered-table-cell/>", cell))
    assert 'column "age": It should hold numbers, but has a spreadsheet error' in message and "in row 3" in message


def test_a_header_of_two_rows_with_merged_cells(workbook):
    def merge(sheet):
        for cells in ("A1:A2", "B1:C1", "D1:D2", "E1:E2", "F1:F2"):
            sheet.merge_cells(cells)

    rows = [["patient", "Tests", None, "sex", "note", "outcome"], [None, "age", "creat"], *ROWS]
    assert_clean(read(workbook(merge, data=rows)))
    assert "and no patient, in row 2" in refusal(workbook(data=rows))


def test_a_csv_file_that_a_spreadsheet_left_in_one_column(workbook):
    assert "all in one cell" in refusal(workbook(data=[[line] for line in CLEAN.splitlines()]))


def test_a_first_patient_with_only_gap_codes_is_a_patient(written):
    parsed = read(written(CLEAN.replace("P1", "P0,?,?,,,\nP1")), missing=["?"])
    assert parsed.ids.tolist() == ["P0", "P1", "P2", "P3"]


@pytest.mark.parametrize("date", ["05-Mar", "5-Mar-24", "05.03.2024"])
def test_a_level_that_a_spreadsheet_made_a_date_of(written, date):
    schema = Schema(label="y", classes=[0, 1], columns={"nodes": {"type": "category", "levels": ["0-2", "3-5"]}})
    path = written(f"nodes;y\n0-2;0\n{date};1\n")
    assert "a date or time in row 3" in refusal(path, schema)
    assert read(path, schema, columns={"nodes": {"map": {date: "3-5"}}}).features.tolist() == [[0], [1]]


def test_open_document(tmp_path):
    def cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        number = "" if value is None else f'office:value-type="float" office:value="{value}"'
        return f"<table:table-cell {number}/>"

    rows = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in [HEADER, *ROWS])
    with zipfile.ZipFile(tmp_path / "ward.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="data">{rows}</table:table>')
    assert_clean(read(tmp_path / "ward.ods"))


def test_sheet_rows_are_numbered_as_the_spreadsheet_does(workbook):
    rows = [[], [None, "Ward 3"], *([None, None, *row] for row in [HEADER, ROWS[0], [], *ROWS[1:]])]
    parsed = read(workbook(data=rows))
    assert_clean(parsed)
    assert parsed.lines.tolist() == [4, 6, 7]


def test_the_sheet_is_only_chosen_when_it_alone_has_the_columns(workbook):
    table = [HEADER, *ROWS]
    assert_clean(read(workbook(codebook=[[name, "what it means"] for name in HEADER], empty=[], data=table)))
    path = workbook(first=table[:2], second=table)
    assert "Set `sheet`" in refusal(path)
    assert_clean(read(path, sheet="Second"))
    assert_clean(read(path, sheet=2))
    assert 'Did you mean "second"?' in refusal(path, sheet="secnd")
    assert "no such sheet" in refusal(path, sheet=3)


@pytest.mark.parametrize(
    ("place", "value", "says"),
    [
        ("C3", datetime.date(2024, 2, 1), "a date or time in row 3"),
        ("D3", datetime.date(2024, 2, 1), "a date or time in row 3"),
        ("C3", "#DIV/0!", "a spreadsheet error or a formula with no saved result in row 3"),
        ("D4", "#REF!", "a spreadsheet error or a formula with no saved result in row 4"),
        ("C3", "=B3/2", "a formula with no saved result in row 3"),
        ("A2", 12345678901234567, "lost their last digits"),
        ("XFD1048576", "stray", "spans more than"),
    ],
)
def test_what_a_spreadsheet_has_done_to_a_cell_is_refused(workbook, place, value, says):
    assert says in refusal(workbook(lambda sheet: sheet.__setitem__(place, value), data=[HEADER, *ROWS]))


def test_errors_matter_only_in_the_study_s_columns(workbook):
    def spoil(sheet):
        sheet["E2"], sheet["C4"] = "#DIV/0!", "#N/A"
        sheet.merge_cells("E3:E4")

    assert_clean(read(workbook(spoil, data=[HEADER, *ROWS])))
    assert "merged in row 2" in refusal(workbook(lambda sheet: sheet.merge_cells("B2:B3"), data=[HEADER, *ROWS]))


@pytest.mark.parametrize("name", ["coded.sav", "coded.dta"])
@pytest.mark.parametrize(
    ("levels", "recoding"),
    [
        (["female", "male"], {}),
        ([1, 2], {}),
        (["f", "m"], {"Female": "f", "2": "m"}),
        ([0, 1], {"1": 0, "2": 1}),
    ],
)
def test_labelled_values_go_by_code_or_by_label(tmp_path, name, levels, recoding):
    frame = pd.DataFrame({"sex": [2, 1, 9], "y": [0, 1, 1]})
    labels = {"sex": {1: "Female", 2: "Male", 9: "Refused"}, "y": {0: "No", 1: "Yes"}}
    getattr(pyreadstat, f"write_{name[-3:]}")(frame, tmp_path / name, variable_value_labels=labels)
    schema = Schema(label="y", classes=["no", "yes"], columns={"sex": {"type": "category", "levels": levels}})
    parsed = read(tmp_path / name, schema, columns={"sex": {"map": recoding, "missing": ["refused"]}})
    np.testing.assert_array_equal(parsed.features[:, 0], [1, 0, np.nan])
    assert parsed.labels.tolist() == [0, 1, 1]
    assert not parsed.faults.any()


def test_spss_missing_values_and_labels_that_look_like_something_else(tmp_path):
    path = tmp_path / "coded.sav"
    frame = pd.DataFrame({"pain": [0, 99, 4], "y": [1, 2, 2]})
    labels = {"pain": {0: "None"}, "y": {1: "0", 2: "1"}}
    pyreadstat.write_sav(frame, path, variable_value_labels=labels, missing_ranges={"pain": [99]})
    parsed = read(path, Schema(label="y", classes=[0, 1], columns={"pain": NUMBER}))
    np.testing.assert_array_equal(parsed.features[:, 0], [0, np.nan, 4])
    assert parsed.labels.tolist() == [0, 1, 1]

    pyreadstat.write_sav(frame, path, variable_value_labels={"y": {1: "2", 2: "1"}})
    assert "either could be meant" in refusal(path, Schema(label="y", classes=[1, 2], columns={"pain": NUMBER}))


def test_what_is_not_a_readable_file(tmp_path, written):
    path = written(CLEAN)
    assert 'no such file. Did you mean "ward.csv"?' in refusal(tmp_path / "wards.csv")
    assert "Windows drive" in refusal(tmp_path / "C:/data/ward.csv")
    assert "It is a web page" in refusal(written("\ufeff<html><table>", "export.xls"))
    assert "It is a folder" in refusal(tmp_path)
    path.chmod(0)
    if not os.access(path, os.R_OK):
        assert "cannot be opened" in refusal(path)


def test_limits(written):
    path = written(CLEAN)
    os.truncate(path, layout.MAX_BYTES + 1)
    assert "limit of 2 GB" in refusal(path)
    spare = "," * layout.MAX_FILE_COLUMNS
    assert "the limit is 100,000" in refusal(written(CLEAN.replace("\n", f"{spare}\n")))


@pytest.mark.parametrize(("rows", "columns", "cause"), [(400, 3, "It has at least"), (60, 30, "30 columns")])
def test_a_file_past_a_limit_is_not_read_to_its_end(tmp_path, monkeypatch, rows, columns, cause):
    for module, limits in ((layout, {"MAX_ROWS": 100, "MAX_FILE_COLUMNS": 20}), (delimited, {"_PIECE": 500})):
        for name, limit in limits.items():
            monkeypatch.setattr(module, name, limit)
    monkeypatch.setattr(delimited, "_MAX_LINE", 1_000)
    path = tmp_path / "rows.csv"
    path.write_bytes((b",".join([b"1"] * columns) + b"\n") * rows * 20 + b"\xff is no text")
    assert cause in refusal(path)


def test_an_error_cell_in_xls(tmp_path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("data", cell_overwrite_ok=True)
    for down, row in enumerate([HEADER, *ROWS]):
        for across, value in enumerate(row):
            sheet.write(down, across, value)
    sheet.row(3).set_cell_error(2, "#N/A!")
    book.save(tmp_path / "ward.xls")
    assert_clean(read(tmp_path / "ward.xls"))
    sheet.row(2).set_cell_error(1, "#DIV/0!")
    book.save(tmp_path / "ward.xls")
    assert "a spreadsheet error or a formula with no saved result in row 3" in refusal(tmp_path / "ward.xls")


@pytest.mark.parametrize(
    ("before", "after", "says"),
    [
        (
            bytes([3, 9, 2, 0, 0, 0, 0, 0, 0, 0, 7]),
            b"",
            "a spreadsheet error or a formula with no saved result in row 4",
        ),
        (b"", b"\xb0\x01\x10" + struct.pack("<4I", 1, 2, 1, 1), "merged in row 2"),
    ],
    ids=["#DIV/0! in C4", "B2:B3 merged"],
)
def test_spoilt_cells_in_xlsb(saved, before, after, says):
    end_of_rows = b"\x92\x01\x00"
    assert says in refusal(rewritten(saved / "ward.xlsb", end_of_rows, before + end_of_rows + after))


@pytest.mark.parametrize("last", [",188,1.334,,,", ",62.7,0.667,,,"], ids=["sums", "means"])
def test_totals_with_no_label(written, last):
    assert "totals or means of the rows above, in row 5" in refusal(written(f"{CLEAN}{last}\n"))


def test_totals_under_any_label_but_no_patient_who_looks_like_them(written):
    rows = "".join(f"P{at},{40 + at},1.5,male,,no\n" for at in range(20))
    header = CLEAN.splitlines(keepends=True)[0]
    assert "in row 22" in refusal(written(f"{header}{rows}Alle,990,30,,,\n"))
    assert len(read(written(f"{header}{rows}P20,49.5,1.5,,,no\n")).labels) == 21


def test_rows_that_go_on_in_another_sheet(workbook):
    path = workbook(first=[HEADER, *ROWS], more=ROWS, notes=[["Exported", 2024]])
    assert 'go on in sheet "more", with no header' in refusal(path)
    assert_clean(read(path, sheet="first"))


def test_a_stray_cell_far_down_is_named(workbook):
    assert "row 900,000" in refusal(workbook(lambda sheet: sheet.__setitem__("H900000", "x"), data=[HEADER, *ROWS]))


@pytest.mark.parametrize(("spelt", "encoding"), [("Müde", "latin-1"), ("Müde".encode().decode("latin-1"), "utf-8")])
def test_an_old_stata_file_in_the_encoding_that_is_set(tmp_path, spelt, encoding):
    pd.DataFrame({"x": [spelt], "y": [1]}).to_stata(tmp_path / "old.dta", version=117)
    schema = Schema(label="y", classes=[0, 1], columns={"x": {"type": "category", "levels": ["wach", "müde"]}})
    assert read(tmp_path / "old.dta", schema, encoding=encoding).features.tolist() == [[1]]


@pytest.mark.parametrize(("name", "kind"), [("ward.sav", "DATE11"), ("ward.dta", "%td")])
def test_an_impossible_date_spoils_only_its_own_column(tmp_path, name, kind):
    write = getattr(pyreadstat, f"write_{name[-3:]}")
    write(FRAME.assign(seen=[1e15, 3, 4]), tmp_path / name, variable_format={"seen": kind})
    table = read_table(Source(path=str(tmp_path / name)), layout.Wanted({"outcome"}, everything=True))
    assert_clean(Parser(SCHEMA, Source(), None, labelled=True).parse(table))
    assert "a date or time" in refusal(tmp_path / name, columns={"age": {"from": "seen"}})


def test_a_stray_cell_in_other_workbooks(saved):
    row = bytes([0, 25]) + struct.pack("<I", 999_999) + bytes(21)
    cell = bytes([5, 16]) + struct.pack("<IId", 89, 0, 1)
    end_of_rows = b"\x92\x01\x00"
    assert "row 1,000,000 and column 90" in refusal(
        rewritten(saved / "ward.xlsb", end_of_rows, row + cell + end_of_rows)
    )
    rows = (
        b'<table:table-row table:number-rows-repeated="999995"><table:table-cell/></table:table-row><table:table-row>'
        b'<table:table-cell table:number-columns-repeated="89"/><table:table-cell office:value-type="float" '
        b'office:value="1"/><table:table-cell table:number-columns-repeated="900"/></table:table-row></table:table>'
    )
    assert "row 1,000,000 and column 90" in refusal(rewritten(saved / "merged.ods", b"</table:table>", rows))
