import json
from importlib import import_module

import pytest
from studies import arm, patients, train, write_study

from fedstudy import StudyError
from fedstudy.results.results_folder import load_results
from fedstudy.runner.claim import claimed
from fedstudy.runner.planning.plan import plan_file
from fedstudy.runner.recording import new_record


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("name", "text"), [("thesis.docx", "mine"), ("run.json", "{}"), ("run.json", "[1]")])
def test_a_folder_with_other_files_is_left_alone(tmp_path, name, text):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text(text)
    with pytest.raises(StudyError, match=r"other files|not a results folder"):
        train(write_study(tmp_path))
    assert contents(tmp_path / "out") == {tmp_path / "out" / name: text.encode()}


def test_a_file_is_not_a_folder(tmp_path):
    with pytest.raises(StudyError, match="cannot be a results folder"):
        train(write_study(tmp_path), tmp_path / "data.csv")


def test_another_study_or_changed_data_is_refused_and_resaved_data_is_not(tmp_path):
    study, table = write_study(tmp_path), patients()
    before = contents(train(study).folder)
    with pytest.raises(StudyError, match=r"another study, which differs in evaluation\.repeats"):
        train(study, changes={"evaluation.repeats": 4})
    table.iloc[::-1].to_csv(tmp_path / "data.csv", sep=";", decimal=",", index=False)
    train(study)
    table.loc[250, "age"] = 61.5
    table.to_csv(tmp_path / "data.csv", index=False)
    with pytest.raises(StudyError, match="data of west has changed"):
        train(study)
    assert contents(tmp_path / "out") == before


def test_the_prose_can_be_edited_after_the_run(tmp_path):
    study = write_study(tmp_path)
    train(study)
    train(study, changes={"about.funding": "None."})
    assert json.loads((tmp_path / "out" / "run.json").read_text())["study"]["about"] == {"funding": "None."}


def test_a_run_is_not_resumed_with_other_libraries_and_a_finished_one_needs_none(tmp_path):
    study, path = write_study(tmp_path, methods={"majority": {}}), tmp_path / "out" / "run.json"
    train(study)
    record = json.loads(path.read_text())
    record["libraries"]["numpy"] = "1.26.0"
    path.write_text(json.dumps(record))
    train(study)
    path.write_text(json.dumps(record | {"status": "running"}))
    with pytest.raises(StudyError, match=r"began with numpy 1\.26\.0 \(now "):
        train(study)


def test_two_runs_cannot_share_a_folder(tmp_path):
    study = write_study(tmp_path)
    plan = plan_file(study, {})
    with (
        claimed(tmp_path / "out", plan.study, new_record(plan.study, plan.summaries)),
        pytest.raises(StudyError, match="Another run"),
    ):
        train(study)


def test_a_newer_format_or_a_lost_table_is_named(tmp_path):
    folder = train(write_study(tmp_path)).folder
    (folder / "summary.csv").write_text("edited")
    with pytest.raises(StudyError, match=r"summary\.csv"):
        load_results(folder)
    (folder / "run.json").write_text((folder / "run.json").read_text().replace('"format": 2', '"format": 3'))
    with pytest.raises(StudyError, match="Upgrade"):
        load_results(folder)


@pytest.mark.parametrize(
    ("table", "changes", "message"),
    [
        (patients().assign(outcome="no"), {}, 'is of class "no"'),
        (patients().assign(outcome=None), {}, "No site is left|label"),
        (patients(), {"preprocess": {"impute": "none"}}, "cannot take gaps"),
        (patients(), {"evaluation": {"test_sites": ["wst"]}}, 'mean "west"'),
        (patients().replace("west", "All"), {}, "cannot name a site"),
        (patients().assign(part="train"), {"data": {"split": "part"}, "training": {"patience": 2}}, "validation rows"),
    ],
)
def test_what_only_the_data_shows_is_refused_before_a_folder_is_made(tmp_path, table, changes, message):
    with pytest.raises(StudyError, match=message):
        train(write_study(tmp_path, table, **changes))
    assert not (tmp_path / "out").exists()


def test_the_record_names_only_the_libraries_that_the_study_uses(tmp_path):
    def libraries(model):
        plan = plan_file(write_study(tmp_path, methods={"own": arm("local", model)}), {})
        return new_record(plan.study, plan.summaries).libraries

    assert set(libraries("logistic")) == {"python", "fedstudy", "numpy", "pandas", "scipy"}
    assert libraries("boosting")["xgboost"] == import_module("xgboost").__version__
