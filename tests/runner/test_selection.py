"""[select] and [[select]], on tables."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium
from hospitals import Hospitals, assert_same_numbers, assert_same_selection
from sklearn.metrics import accuracy_score
from studies import one, patients, rows, train, write_study

import fedstudy
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.describe import Describe
from fedstudy.federation.failure import SiteError
from fedstudy.problems import StudyError
from fedstudy.study.study import Step

FIXED = {"repeats": 1, "validation": 0.25, "metric": "accuracy"}
RATES = {"method": "pooled", "over": {"training.learning_rate": [1e-6, 0.03, 1e-5]}, "set": {"training.rounds": 2}}
STAGES = [
    RATES,
    {"method": "fedprox", "over": [{"methods.fedprox.mu": 1_000.0}, {"methods": {"fedprox": {"mu": 0.001}}}]},
]


@pytest.mark.slow
def test_stages_run_in_order_and_the_study_is_the_one_with_the_winners_written_in(tmp_path):
    methods = {"local": {}, "fedprox": {}}
    study = write_study(tmp_path, methods=methods, evaluation=FIXED, select=STAGES)
    results = fedstudy.run(study, tmp_path / "out")
    table = results.selection
    assert rows(table, chosen=1)["candidate"].tolist() == ["training.learning_rate=0.03", "methods.fedprox.mu=0.001"]
    assert table["epochs"].tolist() == [4, 4, 4, 6, 6]
    winners = {"select": False, "training.learning_rate": 0.03, "methods.fedprox.mu": 0.001}
    pd.testing.assert_frame_equal(results.metrics, train(study, tmp_path / "plain", winners).metrics, check_exact=True)
    assert table["test_auroc"][4] == one(results.summary, method="fedprox", site="mean", metric="auroc")["mean"]
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    assert "training.learning_rate=0.03 (chosen)" in page and "learning_rate = 0.03" in page

    sites, everyone = Consortium(study), patients()
    validated = pd.concat(
        rows(everyone, hospital=name).iloc[site.rows(sites.trials[0], Part.VALIDATION).patients]
        for name, site in sites.sites.items()
    )
    risks = fedstudy.load_model(results.folder / "selected/main/stage1/pooled").predict_proba(validated)
    assert table["validation"][1] == pytest.approx(accuracy_score(validated["outcome"] == "yes", risks[:, 1] >= 0.5))


def test_test_rows_have_no_part_in_the_choice(tmp_path):
    table = patients().assign(part=np.resize(["train", "train", "validation", "test"], 260))
    changes = {"data": {"split": "part"}, "evaluation": {"repeats": 1}, "select": RATES, "methods": {"fedavg": {}}}
    before = train(write_study(tmp_path / "a", table, **changes)).selection
    # Now the winner is the worst on test rows.
    tested = table["part"] == "test"
    table.loc[tested, ["age", "stage"]] = pd.DataFrame(
        {"age": 120 - table["age"], "stage": table["stage"].replace({"I": "III", "III": "I"})}
    )
    after = train(write_study(tmp_path / "b", table, **changes)).selection
    pd.testing.assert_frame_equal(before[["chosen", "validation"]], after[["chosen", "validation"]])
    assert before["test_auroc"].idxmax() == after["test_auroc"].idxmin() == 1


def test_a_candidate_that_does_not_go_with_an_earlier_winner_is_listed_untried(tmp_path):
    stages = [
        {"over": [{"training.learning_rate": 1e-6}, {"training.optimizer": "adam", "training.learning_rate": 0.03}]},
        {"over": {"methods.shared.type": ["fedavg", "scaffold"]}},
    ]
    changes = {"training": {"optimizer": "sgd"}, "methods": {"shared": {"type": "fedavg"}}}
    table = train(write_study(tmp_path, evaluation=FIXED, select=stages, **changes)).selection
    assert table["chosen"].tolist() == [0, 1, 1, 0] and np.isnan(table["validation"][3])
    assert "does not go with the earlier winners" in table["note"][3]


def test_patience_shows_in_the_epochs_run_and_any_model_can_be_a_candidate(tmp_path):
    over = [
        {"training.patience": 2, "training.learning_rate": 0.5, "training.rounds": 40},
        {"methods.local.model": {"type": "logistic"}},
    ]
    study = write_study(tmp_path, evaluation=FIXED, methods={"local": {}}, select={"over": over})
    network, logistic = train(study).selection.to_dict("records")
    assert (
        network["kept_epoch"] < network["epochs"] < 20 and np.isnan(logistic["epochs"]) and logistic["validation"] > 0.6
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"evaluation.validation": 0}, "chosen on validation rows"),
        ({"select.over": {"seed": [1, 2]}}, "same data and splits"),
        ({"select.over": {"model.hidden": [[4]]}}, "does not make 2 to 100 candidates"),
        ({"select.over": {"training.learning_rate": [0.1, -1.0]}}, r"\(in select, with training.learning_rate=-1.0\)"),
        ({"select.over": {"methods.fedavg.participation": [0.5, 1.0]}}, "For arm pooled, .* is the same as"),
        ({"select.over": {"methods.fedprox.mu": [0.5, 1.0]}}, "names no arm"),
        ({"select.method": "poled"}, 'Did you mean "pooled"'),
        ({"select.ovr": 1}, 'Did you mean "over"'),
        ({"training.learning_rate": 0.5}, "chooses this, so the change would do nothing"),
        ({"vary": {"training.learning_rate": [0.1, 0.2]}}, "A variant sets this key too"),
    ],
)
def test_an_unsound_selection_is_refused(tmp_path, changes, words):
    with pytest.raises(StudyError, match=words):
        fedstudy.load_study(write_study(tmp_path, evaluation=FIXED, select=RATES), changes)


@pytest.mark.slow
def test_real_sites_approve_every_candidate_and_no_other(tmp_path):
    stages = [RATES | {"method": "local"}, STAGES[1]]
    hospitals = Hospitals(
        tmp_path, methods={"fedprox": {}}, evaluation=FIXED | {"seeds": 2}, select=stages, privacy={"secure_sum": True}
    ).approve()
    simulated, deployed = train(hospitals.study), hospitals.run()
    assert_same_numbers(simulated, deployed)
    assert_same_selection(simulated, deployed)
    assert (
        json.loads((deployed.folder / "run.json").read_bytes())["variants"]["main"]["selected"]["methods"]["fedprox"][
            "method"
        ]["mu"]
        == 0.001
    )

    plan = hospitals.plan()
    for step in (Step((3,), True), Step((0,)), Step((0, 0, 0), True), Step((-1, 0))):
        stray = replace(plan.summaries[0], variant=replace(plan.summaries[0].variant, step=step))
        with pytest.raises(SiteError, match="outside the study"):
            plan.deployment.open(stray, "a" * 32).ask({"north": Describe(trials=[Trial(0, 0, 0)])})
    with pytest.raises(StudyError, match="Pooled training is unavailable"):
        hospitals.review("north", "select={method='pooled', over={'training.rounds'=[1,2]}}")
