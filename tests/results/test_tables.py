"""Tables, columns and metrics can be added without closing the folders that lack them."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from studies import arm, train, write_study

from fedstudy import StudyError
from fedstudy.predict.digests import digests_of
from fedstudy.results import results_folder
from fedstudy.results.results_folder import TABLES, load_results
from fedstudy.results.run_record import read_record, write_record
from fedstudy.results.tables.columns import METHOD, Column
from fedstudy.results.tables.metric_tables import SUMMARY
from fedstudy.results.tables.result_table import OVERALL, ResultTable

TIMES = ResultTable(
    "times",
    "How long each arm took.",
    [METHOD, Column("seconds", float, "The time.")],
    lambda analysis: ((name, result.seconds) for name, result in analysis.results.items()),
    OVERALL,
)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    methods = {"exact": arm("exact", "logistic"), "local": arm("local", "logistic")}
    path = write_study(tmp_path_factory.mktemp("tables"), methods=methods, evaluation={"repeats": 2})
    train(path)
    return path


@pytest.fixture
def folder(study, tmp_path):
    return shutil.copytree(study.parent / "out", tmp_path / "copy")


def test_an_empty_table_is_not_written_and_reads_with_its_columns(folder):
    results = load_results(folder)
    assert {path.stem for path in folder.glob("*.csv")} == {name for name, rows in results.tables.items() if len(rows)}
    assert (
        results.ensemble.empty
        and ",".join(results.ensemble) == "variant,method,site,copy,repeat,fold,seed,score,weight"
    )
    assert results.selection["test_auroc"].empty and results.selection["candidate"].str.startswith("a").empty
    with pytest.raises(AttributeError, match="no table 'sumary'"):
        _ = results.sumary


def test_each_column_is_of_the_type_that_its_table_declares(folder):
    results = load_results(folder)
    for table in TABLES:
        for name, column in table.header(["auroc"]).items():
            values = results.tables[table.name][name]
            assert pd.api.types.is_numeric_dtype(values) == (column.type is not str), (table.name, name)
            assert column.type is not int or (values.dropna() % 1 == 0).all(), (table.name, name)


def test_a_users_own_file_is_not_taken_for_a_table(folder):
    (folder / "ensemble.csv").write_text("method,site\nmine,mine\n", encoding="utf-8")
    assert load_results(folder).ensemble.empty


def test_a_new_table_needs_only_an_entry_and_is_empty_in_older_folders(study, folder, tmp_path, monkeypatch):
    unfit = replace(TIMES, name="unfit", applies=lambda outcome: not outcome.has_threshold)
    monkeypatch.setattr(results_folder, "TABLES", (*TABLES, TIMES, unfit))
    assert load_results(folder).times.empty
    results = train(study, tmp_path / "new")
    assert results.times["method"].tolist() == ["exact", "local"] and results.unfit.empty


def test_a_new_column_is_missing_in_older_folders(folder, monkeypatch):
    before = load_results(folder).summary
    wider = replace(SUMMARY, columns=[Column("remark", str, ""), *SUMMARY.columns, Column("median", float, "")])
    monkeypatch.setattr(results_folder, "TABLES", (wider,))
    after = load_results(folder).summary
    assert (after["remark"] == "").all() and after["median"].isna().all()
    assert_frame_equal(after.drop(columns=["remark", "median"]), before)


def test_a_metric_that_is_unknown_here_is_read_and_one_that_the_folder_lacks_is_missing(folder):
    (folder / "selection.csv").write_text(
        "variant,stage,test_auroc,test_lift,note\nmain,1,0.7,2.5,\n", encoding="utf-8"
    )
    record = read_record(folder)
    record.digests |= digests_of(folder, [folder / "selection.csv"])
    write_record(folder, record)
    selection = load_results(folder).selection
    assert selection["test_lift"].item() == 2.5 and selection["test_brier"].isna().all()


def test_a_table_that_was_written_and_then_lost_is_reported(folder, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/0.1.0.zip", tmp_path / "old")
    for lost in (folder / "coefficients.csv", tmp_path / "old/simulated/ensemble.csv"):
        lost.unlink()
        with pytest.raises(StudyError, match=f"{lost.name}: This table is missing"):
            load_results(lost.parent)
