"""Only a plug-in that a study names is imported, and a faulty one harms no other study."""

import sys

import pytest
from studies import train, write_study

from fedstudy import StudyError, load_study, plugins
from fedstudy.models.neural.mlp import Mlp

CENTROIDS = {"model": {"type": "centroids", "hidden": None}, "methods": {"exact": {}}}
METHOD = """
from typing import ClassVar
from fedstudy.extend import FedAvg, Sums, Task, Trial

class {task}(Task[Sums]):
    release: ClassVar = "sum"
    leaves: ClassVar = "{leaves}"
    arm: str
    trials: list[Trial]
    def run(self, site): ...

class Own(FedAvg):
    tasks: ClassVar = (*FedAvg.tasks, {task})
"""


def test_listing_imports_nothing_and_a_study_imports_only_what_it_names(tmp_path, start, example):
    start(example)
    assert [plugins.names(kind) for kind in ("model", "metric")] == [["centroids"], ["f2"]]
    plain = load_study(write_study(tmp_path))
    assert "fedstudy_example" not in sys.modules and "f2" not in plain.variants[0].schema.outcome.metrics
    assert load_study(write_study(tmp_path, **CENTROIDS)).plugins == [("model", "centroids", "fedstudy-example", "1.0")]
    assert [name for name in sys.modules if name.startswith("fedstudy_example.")] == ["fedstudy_example.model"]
    start()
    assert load_study(write_study(tmp_path)).digest() == plain.digest()


@pytest.mark.parametrize(
    "changes",
    [
        {"evaluation": {"metric": "f2"}},
        {"evaluation": {"more_metrics": ["f2"]}},
        {"evaluation": {"validation": 0.1}, "methods": {"fedavg": {"training": {"keep_best": "f2"}}}},
        {"evaluation": {"validation": 0.1, "repeats": 1}, "select": {"over": {"training.keep_best": ["f1", "f2"]}}},
    ],
)
def test_a_metric_is_measured_wherever_the_study_names_it(tmp_path, start, example, changes):
    start(example)
    study = load_study(write_study(tmp_path, **changes))
    assert {list(variant.schema.outcome.metrics)[-1] for variant in study.possible} == {"f2"}
    assert study.resolved()["variants"]["main"]["plugins"] == {"fedstudy-example": {"version": "1.0", "metric": ["f2"]}}
    start()
    with pytest.raises(StudyError, match='"f2" is not a metric'):
        load_study(tmp_path / "study.toml")


def test_a_built_in_name_cannot_be_taken_over(tmp_path, start, package):
    names = {"models": {"mlp": "x"}, "methods": {"fedavg": "x"}, "metrics": {"auroc": "x"}}
    start(package("plugin_rival", "raise ImportError", **names))
    study = load_study(write_study(tmp_path, evaluation={"metric": "auroc"}))
    assert type(study.variants[0].arms["fedavg"].model) is Mlp and not study.plugins


@pytest.mark.parametrize(
    ("code", "name", "said"),
    [
        ("import absent_library", "own", r"plugin-faulty 2\.0 cannot be imported \(ModuleNotFoundError: .*absent_lib"),
        ("Own = 3", "own", "is not a Method of fedstudy.extend"),
        ("Own = 3", "one_shot", 'plug-ins fedstudy-example and plugin-faulty each have a method called "one_shot"'),
        (METHOD.format(task="Score", leaves="a sum"), "own", "has a task called Score, as fedstudy has"),
        (METHOD.format(task="Silent", leaves=""), "own", "does not say.*what its task Silent gives out"),
        (METHOD.format(task="FitOnce", leaves="a sum"), "own", "also has a task called FitOnce"),
    ],
    ids=["import", "class", "two packages", "built-in task", "silent task", "another plug-in's task"],
)
def test_a_faulty_plugin_is_named_and_harms_no_other_study(tmp_path, start, example, package, code, name, said):
    start(example, package("plugin_faulty", code, methods={name: "Own"}))
    load_study(write_study(tmp_path, **CENTROIDS))
    methods = {"first": {"type": "one_shot", "model": {"type": "centroids"}}, "second": {"type": name}}
    with pytest.raises(StudyError, match=rf"methods\.second.*{said}"):
        load_study(write_study(tmp_path, methods=methods))


def test_an_upgrade_under_a_running_program_is_not_taken_for_the_new_version(tmp_path, start, example, upgraded):
    start(example)
    load_study(write_study(tmp_path, **CENTROIDS))
    sys.path[0] = str(upgraded)
    with pytest.raises(StudyError, match=r"1\.1 was installed while this program had version 1\.0 loaded"):
        load_study(tmp_path / "study.toml")


METRIC = """
from dataclasses import replace
from fedstudy.outcomes.classes.class_metrics import METRICS
Own = replace(METRICS["{like}"], {changes})
"""


@pytest.mark.parametrize(
    ("like", "changes", "said"),
    [
        ("auroc", "needs_scores=False", "reads the histograms"),
        ("auroc", "gradient=None", "reads the histograms"),
        ("accuracy", "gradient=METRICS['auroc'].gradient", "nothing but the histograms"),
        ("brier", "needs_risks=False", "reads the patients' risks"),
        ("calibration_slope", "needs_risks=False", "reads the patients' risks"),
    ],
)
def test_a_metric_that_reads_what_it_does_not_declare_is_refused(tmp_path, start, package, like, changes, said):
    start(package("plugin_metric", METRIC.format(like=like, changes=changes), metrics={"own": "Own"}))
    with pytest.raises(StudyError, match=said):
        load_study(write_study(tmp_path, evaluation={"more_metrics": ["own"]}))


def test_a_metric_that_mirrors_auroc_gets_its_intervals(tmp_path, start, package):
    mirror = "direction=-1, compute=lambda counts: 1 - METRICS['auroc'].compute(counts), "
    mirror += "gradient=lambda *given: [-side for side in METRICS['auroc'].gradient(*given)]"
    start(package("plugin_metric", METRIC.format(like="auroc", changes=mirror), metrics={"own": "Own"}))
    study = write_study(tmp_path, methods={"local": {}}, evaluation={"more_metrics": ["own"], "repeats": 3})
    summary = train(study).summary.set_index(["metric", "site"])
    assert "all" in summary.loc["own"].index
    # Over several sites, each metric has its own 400 random draws.
    assert summary.loc["own", "low"].tolist() == pytest.approx((1 - summary.loc["auroc", "high"]).tolist(), abs=0.005)
