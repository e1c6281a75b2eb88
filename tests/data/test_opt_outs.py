import pytest
from studies import patients, train, write_study

from fedstudy.data.parse import parse
from fedstudy.problems import StudyError
from fedstudy.study.load import load_study

LISTS = {
    "plain": b"P00003\nP00007\n",
    "from Windows": b"\xef\xbb\xbfP00003\r\nP00007",
    "from an old Mac": b"P00003\rP00007\r",
    "typed": b"\n  p00003 \n\n\tP 00007\nP00003\nof another hospital\n",
    "copied from an email": "\u200eP00003\u200b\n\u202aP00007\u202c\n".encode(),
    "from a spreadsheet": b'Patient id;;\n"P00003";;\nP00007,\n',
}


def read(folder, listed, table=None, **source):
    study = write_study(folder, table, source={"exclude": "out.txt"} | source)
    (folder / "out.txt").write_bytes(listed)
    origin = load_study(study).variants[0].origin
    return parse(origin.data, origin.source)


@pytest.mark.parametrize("saved", LISTS)
def test_a_list_as_people_save_it_drops_its_patients(tmp_path, saved):
    assert set(patients()["patient"]) - set(read(tmp_path, LISTS[saved]).ids) == {"P00003", "P00007"}


def test_results_are_those_of_a_file_without_them_whatever_their_rows_hold(tmp_path):
    table = patients().astype({"age": object})
    clean = train(write_study(tmp_path / "clean", table.drop([3, 7]), methods={"majority": {}}))
    table.loc[3, "age"], table.loc[7, "outcome"] = "see notes", "perhaps"
    study = write_study(tmp_path, table, source={"exclude": "out.txt"}, methods={"majority": {}})
    (tmp_path / "out.txt").write_bytes(LISTS["plain"])
    results = train(study)
    assert results.metrics.equals(clean.metrics) and results.cohort.equals(clean.cohort)


def test_a_patient_with_two_ids_is_dropped_under_both(tmp_path):
    parsed = read(tmp_path, b"P00003", columns={"patient": {"map": {"P00003": "P00004"}}})
    assert len(parsed.ids) == 258 and "P00004" not in parsed.ids


def test_another_hospitals_ids_are_not_taken_apart(tmp_path):
    assert len(read(tmp_path, b"2019/12\nB-7\n", patients().assign(patient=range(260))).ids) == 260


def test_numbers_match_however_they_are_written(tmp_path):
    assert len(read(tmp_path, b"007\n12.0\n", patients().assign(patient=range(260))).ids) == 258


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        (b"P00001\nP00003, P00007\n", "among other text in row 2"),
        (b"P00003 # withdrew in May\n", "among other text in row 1"),
        (b"P00003;2030-01-01\n", "among other text in row 1"),
        (b"P 00003;2030-01-01\n", "among other text in row 1"),
        ("“P00003”\n•P00004\n(P00005)\nP00006.\nID:P00007\n".encode(), "other text in rows 1, 2, 3, 4 and 5"),
        (b"P00003/P00007\nP00010-P00012\n", "among other text in rows 1 and 2"),
        (b"P-00003\n", "only in its punctuation in row 1"),
        (b"P00003\n#REF!\n", "spreadsheet error stands in place of an id in row 2"),
        (b"{\\rtf1\\ansi\nP00003\\\nP00007}", "rich text"),
        (b"1.23457E+11\n", "lost its last digits"),
        ("P00003\n".encode("utf-16"), "not UTF-8 text"),
        ("P00003\n".encode("utf-16-le"), "not UTF-8 text"),
    ],
)
def test_a_list_that_could_be_misread_is_refused_without_quoting_it(tmp_path, listed, message):
    with pytest.raises(StudyError, match=message) as caught:
        read(tmp_path, listed)
    assert "P0000" not in str(caught.value)


def test_a_missing_list_or_patient_column_is_an_error(tmp_path):
    with pytest.raises(StudyError, match="list of opt-outs cannot be read"):
        train(write_study(tmp_path, source={"exclude": "nowhere.txt"}))
    with pytest.raises(StudyError, match=r"source\.exclude: This lists patient ids"):
        load_study(write_study(tmp_path, source={"exclude": "out.txt"}, data={"patient": None}))
