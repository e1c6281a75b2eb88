import subprocess
import sys

import pytest
from studies import COLUMNS, write_study

from fedstudy import StudyError, load_study
from fedstudy.runner.planning.plan import plan_file
from fedstudy.study.loading.document import parse_changes
from fedstudy.study.loading.source_file import load_source


def problems(study, changes=None):
    with pytest.raises(StudyError) as caught:
        load_study(study, changes)
    assert all(problem.cause and problem.remedy for problem in caught.value.problems)
    return {problem.where: f"{problem.cause} {problem.remedy}" for problem in caught.value.problems}


def column(**keys):
    return {"data": {"columns": COLUMNS | keys}}


def spelt(**keys):
    return {"source": {"columns": keys}}


MISTAKES = [
    ({"name": None}, "name", "required"),
    ({"sede": 1}, "sede", 'mean "seed"'),
    ({"trainig": {"rounds": 2}}, "trainig", 'mean "training"'),
    ({"privacy": {"secure_sums": True}}, "privacy.secure_sums", 'mean "secure_sum"'),
    ({"training": 5}, "training", "not a table"),
    ({"about": {"aim": 3}}, "about.aim", "not text"),
    ({"training": {"rouns": 2}}, "training.rouns", 'mean "rounds"'),
    ({"training": {"hidden": [2]}}, "training.hidden", "under [model]"),
    ({"evaluation": {"seed": 2}}, "evaluation.seed", "top of the file"),
    ({"training": {"rounds": "20"}}, "training.rounds", "whole number"),
    ({"training": {"rounds": True}}, "training.rounds", "whole number"),
    ({"training": {"rounds": 0}}, "training.rounds", "at least 1"),
    ({"training": {"learning_rate": float("nan")}}, "training.learning_rate", "finite"),
    ({"training": {"optimizer": "Adam"}}, "training.optimizer", 'mean "adam"'),
    ({"training": {"keep_best": "f1"}}, "training.keep_best", "evaluation.validation"),
    ({"training": {"patience": 3}}, "training.patience", "evaluation.validation"),
    ({"training": {"keep_best": "auc"}, "evaluation": {"folds": 2}}, "training.keep_best", 'mean "auroc"'),
    ({"training": {"keep_best": "f1"}, "evaluation": {"valdation": 0.1}}, "evaluation.valdation", "validation"),
    ({"model": {"type": "mpl"}}, "model.type", '"mlp"'),
    ({"model": {"type": ["mlp"]}}, "model.type", "not a model"),
    ({"model": None}, "model.type", "required"),
    ({"model": {"hidden": [4, 0]}}, "model.hidden", "at least 1"),
    ({"methods": {}}, "methods", "fedavg = {}"),
    ({"methods": {"fedavgg": {}}}, "methods.fedavgg", 'mean "fedavg"'),
    ({"methods": {"fedavg": {"mu": 1}}}, "methods.fedavg.mu", "unknown"),
    ({"methods": {"fedavg": {"trainng": {}}}}, "methods.fedavg.trainng", 'mean "training"'),
    ({"methods": {"fedavg": {"training": {"rounds": -1}}}}, "methods.fedavg.training.rounds", "at least 1"),
    ({"methods": {"exact": {}}}, "methods.exact", "or the model logistic, naive_bayes or boosting"),
    ({"methods": {"scaffold": {}}}, "methods.scaffold.training.optimizer", "plain SGD"),
    ({"methods": {"fedavg": {"model": {"type": "logistic"}}}}, "methods.fedavg", "pooled, exact or meta"),
    ({"methods": {"local": {"model": {"type": "svm", "hidden": [3]}}}}, "methods.local.model.hidden", "unknown"),
    (
        {"methods": {"exact": {"model": {"type": "naive_bayes"}}}, "preprocess": {"scale": "standard"}},
        "methods.exact.preprocess.scale",
        "no negative input",
    ),
    (
        {"methods": {"incremental": {"order": ["site2"]}}, "simulate": {"by": None, "sites": 2}},
        "methods.incremental.order",
        "leaves out site1",
    ),
    ({"methods": {"transfer": {"freeze": 2}}}, "methods.transfer.freeze", "1 stage"),
    (
        {"methods": {"transfer": {"source": "site9"}}, "simulate": {"by": None, "sites": 2}},
        "methods.transfer.source",
        "site1",
    ),
    ({"data": {"label": None, "lable": "outcome"}}, "data.lable", 'mean "label"'),
    ({"data": {"kind": "image"}}, "model.type", "table"),
    ({"data": {"classes": ["yes"]}}, "data.classes", "at least 2"),
    ({"data": {"classes": [1, "1.0"]}}, "data.classes", "the same"),
    (column(age={"type": "numbr"}), "data.columns.age.type", 'mean "number"'),
    (column(age={"type": "number", "rnge": [1, 2]}), "data.columns.age.rnge", 'mean "range"'),
    (column(age={"type": "number", "range": [9, 2]}), "data.columns.age.range", "lower bound"),
    (column(age="number"), "data.columns.age", "not a table"),
    (column(sex={"type": "category"}), "data.columns.sex", "needs its levels"),
    (column(Outcome={"type": "number"}), "data.columns.Outcome", "also data.label"),
    (column(AGE={"type": "number"}), "data.columns.AGE", "same name"),
    (spelt(dose={"from": "outcome"}), "data.columns.dose", "same column as the label"),
    (spelt(agee={"from": "Alter"}), "source.columns.agee", 'mean "age"'),
    (spelt(age={"form": "Alter"}), "source.columns.age.form", 'mean "from"'),
    (spelt(sex={"map": {"0": "female"}}), "source.columns.sex.map", "declared levels"),
    (spelt(age={"map": {"old": "high"}}), "source.columns.age.map", "not a number"),
    (spelt(stage={"cuts": [3]}), "source.columns.stage.cuts", "2 cuts"),
    (spelt(sex={"multiply": 2}), "source.columns.sex.multiply", "cuts"),
    (spelt(outcome={"absent": True}), "source.columns.outcome.absent", "Only a feature"),
    ({"source": {"sheet": 1.5}}, "source.sheet", "not text"),
    ({"simulate": None}, "sites", "no sites"),
    ({"simulate": {"sites": 3}}, "simulate", "exactly one"),
    ({"simulate": {"split": "dirichlet"}}, "simulate.split", "column decides"),
    ({"simulate": {"holdout": 2.5}}, "simulate.holdout", "neither a share nor a count"),
    ({"sites": {"a": {}}}, "simulate", "either"),
    ({"simulate": None, "sites": {"a": {}, "b": {}}}, "sites.b.path", "same file"),
    ({"simulate": None, "sites": {"Mean": {}}}, "sites", "cannot name a site"),
    (
        {"simulate": None, "sites": {"a": {}}, "evaluation": {"test_sites": ["a"]}},
        "evaluation.test_sites",
        "left to train",
    ),
    (
        {"simulate": {"only": ["north", "west"]}, "evaluation": {"test_sites": ["wst"]}},
        "evaluation.test_sites",
        '"west"',
    ),
    ({"evaluation": {"test": 20}}, "evaluation.test", "at most 1"),
    ({"evaluation": {"test": 1}}, "evaluation.test", "below 1"),
    ({"evaluation": {"test": 0.5, "validation": 0.5}}, "evaluation.validation", "no patient to train on"),
    ({"evaluation": {"folds": 5, "validation": 0.1}}, "evaluation.validation", "folds"),
    ({"evaluation": {"reference": "locl"}}, "evaluation.reference", 'mean "local"'),
    ({"evaluation": {"metric": "calibration_slope"}}, "evaluation.metric", "can be better"),
    ({"evaluation": {"repeats": 5000, "seeds": 5}}, "evaluation.repeats", "limit is 10,000"),
    ({"evaluation": {"threshold": 0.3}, "data": {"classes": [1, 2, 3]}}, "evaluation.threshold", "of two classes"),
    ({"vary": {"seed": 3}}, "vary.seed", "not a list"),
    ({"vary": {"seed": list(range(30)), "training.rounds": list(range(1, 30))}}, "vary", "limit is 500"),
    ({"vary": {"training.rounds": [1, 0]}}, "training.rounds (in training.rounds=0)", "at least 1"),
    ({"vary": {"seed": [1, 2]}, "variants": {"a": {"seed": 3}}}, "variants.a.seed", "sets this key too"),
]


@pytest.mark.parametrize(("changes", "key", "words"), MISTAKES, ids=[key for _, key, _ in MISTAKES])
def test_one_mistake_gives_one_problem_with_its_key_and_remedy(tmp_path, changes, key, words):
    found = problems(write_study(tmp_path, **changes))
    assert list(found) == [key]
    assert words in found[key]


def test_a_rejected_study_and_help_never_import_torch(tmp_path):
    study = write_study(tmp_path, training={"rouns": 1})
    for arguments in (["run", study], ["check", study], ["--help"]):
        command = [sys.executable, "-X", "importtime", "-m", "fedstudy", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False).stderr
        assert "typer" in imports and " torch" not in imports


def test_a_study_file_as_editors_save_it(tmp_path):
    study = write_study(tmp_path)
    text, digest = study.read_text(), load_study(study).digest()
    study.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_study(study).digest() == digest
    study.write_bytes(text.encode("utf-16"))
    assert "UTF-8" in problems(study)[str(study)]
    study.write_text(text.replace('"A generated study"', "“A generated study”"), encoding="utf-8")
    assert "line 1" in problems(study)[str(study)]
    assert "No such file" in problems(tmp_path / "other.toml")[str(tmp_path / "other.toml")]


SLIPS = {
    "a = “text”": "curly quote",
    'a = "text”': "curly quote",
    "a = [„x“]": "curly quote",
    "a =\u00a01": "special space",
    "\u200ba = 1": "invisible mark",
    r'path = "C:\Users\ward.csv"': "backslash",
    r'path = "data\ward.csv"': "backslash",
    r'path = "tables\"': "backslash",
    "a = 0,2": "comma in a number",
    "a = { b = 17,1 }": "comma in a number",
    "a = [−1]": "dash in place of a minus",
    "a = 20%": "percentage",
    "a = .5": "starts with its point",
    "a = [01, 02]": "starts with 0",
    "a = True": "capitals",
    "a = adam": "without quotes",
    "a = [no, yes]": "without quotes",
    "a =": "no value",
    "a: 1": "colon",
    "seed = 2": "given twice",
    "a = { b = 1, }": "ends with a comma",
    "a = { b = 1": "left open",
    "blood pressure = 1": "A name has a space",
    "Größe = 1": "an accent",
    "[sites.St Mary]": "A name has a space",
    "```toml": "Markdown",
    "{\\rtf1\\ansi": "rich text",
}


@pytest.mark.parametrize(("line", "says"), SLIPS.items())
def test_a_slip_in_toml_is_named_with_its_line(tmp_path, line, says):
    (tmp_path / "study.toml").write_text(f"seed = 1\n{line}\n", encoding="utf-8")
    (message,) = problems(tmp_path / "study.toml").values()
    assert says in message and "(line 2," in message


def test_paths_as_windows_writes_them(tmp_path):
    study = write_study(tmp_path)
    text = study.read_text()
    for written, meant in [(r"'data\new.csv'", "data/new.csv"), ('"~ward.csv"', "~ward.csv")]:
        study.write_text(text.replace('"data.csv"', written))
        assert load_study(study).variants[0].origin.source.path == str(tmp_path / meant)
    study.write_text(text.replace('"data.csv"', r'"data\new.csv"'))
    assert "single quotes" in problems(study)["source.path"]


def test_a_name_with_a_point_needs_quotes(tmp_path):
    study = write_study(tmp_path, **column(bp={"sys": {"type": "number"}}), **spelt(age={"map": {"0": {"5": 1}}}))
    found = problems(study)
    assert list(found) == ["data.columns.bp.sys", "source.columns.age.map.0"]
    assert '"bp.sys" in quotes' in found["data.columns.bp.sys"] and '"0.5"' in found["source.columns.age.map.0"]


def test_curly_quotes_in_set_are_not_taken_for_text():
    with pytest.raises(StudyError, match="curly quotes"):
        parse_changes(["data.label=“died”"])


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('data = "ward.csv"\n[columns]\ndose = { multiply = 2 }', "data: This key is unknown"),
        ('[data]\npath = "ward.csv"\n[columns]\ndose = { multiply = 2 }', "data: This key is unknown"),
        ("[source.columns]\ndose = { multiply = 2 }", "not under"),
    ],
)
def test_a_source_files_keys_are_never_passed_over(tmp_path, text, says):
    schema = load_study(write_study(tmp_path)).variants[0].schema
    (tmp_path / "source.toml").write_text(text)
    with pytest.raises(StudyError, match=says):
        load_source(tmp_path / "source.toml", schema)


def test_an_arm_overrides_only_what_it_names_and_false_switches_off(tmp_path):
    own = {"type": "fedavg", "training": {"keep_best": False, "rounds": 9}, "model": {"hidden": []}}
    study = write_study(
        tmp_path,
        methods={"local": {}, "own": own, "pooled": False},
        training={"keep_best": "f1"},
        evaluation={"folds": 2},
    )
    arms = load_study(study).variants[0].arms
    found = {
        name: (arm.training.keep_best, arm.training.rounds, arm.training.batch_size, arm.model.hidden)
        for name, arm in arms.items()
    }
    assert found == {"local": ("f1", 3, 16, [6]), "own": (None, 9, 16, [])}


def test_a_site_overrides_the_default_source_column_by_column(tmp_path):
    source = {"missing": ["?"], "columns": {"age": {"multiply": 12}, "dose": {"from": "mg"}}}
    sites = {"a": {}, "b": {"path": "b.csv", "columns": {"age": {"from": "Alter"}}}}
    b = load_study(write_study(tmp_path, source=source, sites=sites, simulate=None)).variants[0].origin.sites["b"]
    assert (b.path, b.missing) == (str(tmp_path / "b.csv"), ["?"])
    assert (b.columns["age"].origin, b.columns["age"].multiply, b.columns["dose"].origin) == ("Alter", None, "mg")


def test_named_variants_are_crossed_with_the_grid(tmp_path):
    study = write_study(
        tmp_path,
        simulate={"by": None, "sites": 2},
        vary={"simulate.sites": [3, 4]},
        variants={"iid": {}, "skew": {"simulate": {"split": "label-skew"}, "source.path": "other.csv"}},
    )
    found = {
        v.name: (v.origin.simulate.sites, v.origin.simulate.split, v.origin.source.path)
        for v in load_study(study).variants
    }
    assert found == {
        "iid,simulate.sites=3": (3, "iid", str(tmp_path / "data.csv")),
        "iid,simulate.sites=4": (4, "iid", str(tmp_path / "data.csv")),
        "skew,simulate.sites=3": (3, "label-skew", str(tmp_path / "other.csv")),
        "skew,simulate.sites=4": (4, "label-skew", str(tmp_path / "other.csv")),
    }
    assert "would do nothing" in problems(study, {"simulate.sites": 9})["simulate.sites"]
    assert [variant.name for variant in load_study(study, {"vary": {}, "variants": {}}).variants] == ["main"]


def test_set_replaces_whole_values_and_reads_paths_from_the_working_directory(tmp_path, monkeypatch):
    study = write_study(tmp_path / "study")
    monkeypatch.chdir(tmp_path)
    assignments = ["methods={fedprox={mu=2}}", "evaluation.metric=f1", 'source.path="new.csv"', "model.hidden = [3, 2]"]
    variant = load_study(study, parse_changes(assignments)).variants[0]
    assert list(variant.arms) == ["fedprox"] and variant.arms["fedprox"].model.hidden == [3, 2]
    assert (variant.evaluation.metric, variant.origin.source.path) == ("f1", str(tmp_path / "new.csv"))
    assert "not a table" in problems(study, {"name.first": "x"})["name.first"]
    with pytest.raises(StudyError) as caught:
        parse_changes(["training.rounds", "evaluation.test_sites=[west]"])
    assert len(caught.value.problems) == 2


def test_the_hash_follows_meaning_and_leaves_out_sources_and_prose(tmp_path):
    study = write_study(tmp_path)
    same = {"about.data": "x", "source.path": "elsewhere.csv", "source.missing": ["?"], "evaluation.test": 0.2}
    assert load_study(study, same).digest() == load_study(study).digest() != load_study(study, {"seed": 1}).digest()
    assert load_study(study, {"about.aim": "x"}).digest() != load_study(study).digest()
    assert "data.csv" not in str(load_study(study).resolved())


def test_a_varied_key_that_every_arm_overrides_is_remarked_on(tmp_path):
    study = write_study(tmp_path, methods={"fedavg": {"training": {"rounds": 2}}}, vary={"training.rounds": [3, 9]})
    assert "training.rounds=3 and training.rounds=9 are the same study" in plan_file(study, {}).remarks[0]
    assert plan_file(study, {"methods.fedavg": {}}).remarks == []
