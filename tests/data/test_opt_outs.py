import pytest
from hospitals import Hospitals
from studies import patients, train, write_study
from typer.testing import CliRunner

from fedstudy.cli.main import app
from fedstudy.data.readers.reader import read_source
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.log.runs import account
from fedstudy.problems import StudyError
from fedstudy.results.run_record import read_record
from fedstudy.runner.planning.plan import plan_file
from fedstudy.study.loading.load import load_study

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
    return read_source(origin.data, origin.source).parsed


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


def with_ids(pattern):
    return patients().assign(patient=[pattern.format(number) for number in range(1000, 1260)])


@pytest.mark.parametrize(
    ("pattern", "listed", "left"),
    [
        ("{}", "1001\n2019/1012\nB-7", 259),
        ("N{}", "N1001\nS1002\nS1003", 259),
        ("N{}", "S1002\nS5000\nS5001", 260),
        ("01-{}", "02-1003", 260),
        ("P{}-1", "P7000-1", 260),
        ("P{}", "1003\nP1003", 259),
        ("id-{}", "id\n", 260),
        ("P{}", "", 260),
    ],
)
def test_ids_of_other_hospitals_and_of_patients_who_are_out_already_stop_nothing(tmp_path, pattern, listed, left):
    assert len(read(tmp_path, listed.encode(), with_ids(pattern)).ids) == left


@pytest.mark.parametrize(
    ("pattern", "listed", "rows"),
    [
        ("P{}", "1003", "row 1"),
        ("P{}", "P1001\n1003\n9999", "row 2"),
        ("{}", "1001\nMRN1003", "row 2"),
        ("P{}", "P1001\nID-P01003", "row 2"),
        ("P{:06}", "P001001\nP1003\n1004.0", "rows 2 and 3"),
        ("P{}", "P1001\nP001003", "row 2"),
        ("UK-07-{}", "UK-07-1001\n1003\n7-1004", "rows 2 and 3"),
        ("{}_left", "1001_left\n1003", "row 2"),
        ("病{}", "1003", "row 1"),
        ("P{}", "Patient\nPT1003\nPT1004\nPT9999", "rows 2 and 3"),
        ("P{}", "1003, 1004", "row 1"),
        ("RJ10{}", "01003\n01004", "rows 1 and 2"),
        ("440{}", "01003", "row 1"),
        ("{}", "4401003", "row 1"),
    ],
)
def test_an_id_that_would_match_but_for_a_prefix_or_zeros_is_refused_unquoted(tmp_path, pattern, listed, rows):
    with pytest.raises(StudyError, match=rf"but for a prefix, a suffix or leading zeros, in {rows}\.") as caught:
        read(tmp_path, listed.encode(), with_ids(pattern))
    assert "1003" not in str(caught.value)


@pytest.mark.parametrize(
    ("listed", "said"),
    [
        ("Patient id\nP00003\nP00007\nP77777", "out.txt lists 3 ids, of which 2 are in the data and are left out."),
        ("P77777", "out.txt lists 1 id, and none is in the data, so nobody is left out."),
    ],
)
def test_check_and_run_say_how_many_were_found_and_the_results_do_not(tmp_path, listed, said):
    study = write_study(tmp_path, source={"exclude": "out.txt"}, methods={"majority": {}})
    (tmp_path / "out.txt").write_text(listed)
    assert said in CliRunner().invoke(app, ["check", str(study)]).stdout
    assert plan_file(study, {}).remarks == [f"Opt-outs: {said}"]
    assert "Opt-outs" not in (train(study).folder / "run.json").read_text()


def test_a_hospital_is_told_at_approval_as_it_runs_and_in_its_log_and_the_hub_never(tmp_path):
    sites, replies = Hospitals(tmp_path, methods={"majority": {}}), []
    (tmp_path / "north.toml").write_text('path = "north.csv"\nexclude = "out.txt"\n')
    (tmp_path / "out.txt").write_text("P00003\nP00007\nP77777\n")
    said = "out.txt lists 3 ids, of which 2 are in the data and are left out."
    assert any(said in point for points in disclosure(sites.review("north")).values() for point in points)
    sites.listen = lambda site, request, reply: replies.append(reply)
    run = read_record(sites.approve().run().folder).run
    assert f"Opt-outs: {said}" in sites.told and any(said in line for line in account(sites.kits["north"], run))

    (tmp_path / "out.txt").write_text("P00003\nP00007\n11\n")
    with pytest.raises(StudyError, match="Site north refused: it cannot read its data"):
        sites.plan()
    assert "leading zeros, in row 3" in sites.told[-1]
    assert not any(word in reply for reply in replies for word in (b"out.txt", b"P0000", b"lists", b"row 3"))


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
