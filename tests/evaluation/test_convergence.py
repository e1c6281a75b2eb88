import numpy as np
import pytest
from studies import one, patients, train, write_study

import fedstudy
from fedstudy.evaluation.comparison.convergence import ending

LOGISTIC = {"model": {"type": "logistic"}}


@pytest.mark.parametrize(
    ("losses", "falling"),
    [
        (np.linspace(0.7, 0.5, 10), True),
        (np.linspace(0.7, 0.699, 10), True),
        (0.5 + 0.2 * 0.3 ** np.arange(10), False),
        ([0.7, 0.6, 0.5, 0.52, 0.55, 0.6, 0.58, 0.56, 0.54, 0.52], False),
        ([0.7, 0.6, 0.5], False),
        ([0.7, 0.6, 0.5, *[np.nan] * 7], False),
    ],
    ids=["steep", "slow but steady", "level", "past its best", "all stopped early", "this one stopped early"],
)
def test_a_curve_is_falling_if_its_last_rounds_still_gained(losses, falling):
    assert ending([({"validation/loss": np.array(losses)[:, None]}, 1)], rounds=10).falling == falling


@pytest.mark.parametrize(("last", "others", "cut_short"), [(0.008, 0.007, False), (0.3, 0.25, True), (0.3, 0.4, False)])
def test_a_training_loss_that_has_caught_up_was_not_cut_short(last, others, cut_short):
    found = ending([({"train/loss": np.geomspace(0.7, last, 10)[:, None]}, 1)], rounds=10)
    assert found.falling and found.cut_short(others) == cut_short


@pytest.mark.slow
@pytest.mark.parametrize("validation", [0, 0.2])
@pytest.mark.parametrize("rounds", [1, 4])
def test_an_arm_that_was_cut_short_is_not_called_worse(tmp_path, validation, rounds):
    methods = {"exact": LOGISTIC, "fedavg": {"training": {"rounds": rounds, "learning_rate": 1e-4}}}
    evaluation = {"validation": validation, "reference": ["exact", "fedavg"]}
    results = train(
        write_study(tmp_path, patients({"north": 400, "south": 300}), methods=methods, evaluation=evaluation)
    )
    for site in ("north", "mean"):
        for method in methods:
            found = one(results.comparisons, site=site, method=method)
            assert found["p_adjusted"] < 0.01 and found["verdict"] == "unclear"
            assert found["note"].startswith("fedavg was still improving")


def test_an_arm_that_overfits_is_called_worse_though_its_training_loss_still_falls(tmp_path):
    overfit = {"model": {"hidden": [64, 64]}, "training": {"rounds": 10, "local_epochs": 20, "learning_rate": 0.005}}
    methods, evaluation = {"exact": LOGISTIC, "local": overfit}, {"reference": "exact", "metric": "brier"}
    study = write_study(tmp_path, patients({"north": 300, "south": 300}), methods=methods, evaluation=evaluation)
    assert one(train(study).comparisons, site="mean")["verdict"] == "worse"


@pytest.mark.slow
def test_the_report_says_why_there_is_no_verdict(tmp_path):
    methods = {"local": LOGISTIC, "fedavg": {"training": {"learning_rate": 1e-4}}}
    results = fedstudy.run(
        write_study(tmp_path, patients({"north": 400, "south": 300}), methods=methods), tmp_path / "out"
    )
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    assert "got no verdict against training alone" in page and "was still improving" in page
    assert "overall comparisons (1 tested)" in page


@pytest.mark.slow
@pytest.mark.parametrize(("trees", "rate", "verdict"), [(3, 0.05, "unclear"), (60, 1.0, "worse")])
def test_too_few_trees_are_not_called_worse_but_too_many_are(tmp_path, trees, rate, verdict):
    boosting = {"type": "exact", "model": {"type": "boosting", "trees": trees, "learning_rate": rate}}
    evaluation = {"reference": "exact", "metric": "brier"}
    methods, table = {"exact": LOGISTIC, "trees": boosting}, patients({"north": 400, "south": 300})
    found = one(train(write_study(tmp_path, table, methods=methods, evaluation=evaluation)).comparisons, site="mean")
    assert found["p_adjusted"] < 0.01 and found["verdict"] == verdict
