"""[select] inside repeats and inside leave-one-site-out, where each set of test rows has its own winners."""

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium
from hospitals import Hospitals, assert_same_numbers
from studies import NO_RULES, one, patients, rows, train, write_study

import fedstudy
from fedstudy.data.records import Part
from fedstudy.runner.selection_run import Selecting
from fedstudy.runner.work import variant_work

PENALTIES = [0.3, 1.0, 8.0]
TABLE = patients({"north": 70, "south": 60, "west": 50}, gaps=0)
CHOICE = {"validation": 0.25, "metric": "brier"}
DESIGNS = {
    "repeats": CHOICE | {"repeats": 4, "test": 0.3},
    "sites": CHOICE | {"repeats": 1, "leave_one_site_out": True},
}
KEYS = {
    "model": {"type": "logistic", "hidden": None},
    "methods": {"exact": {}},
    "select": {"over": {"model.l2": PENALTIES}},
}


@pytest.fixture
def choosing(monkeypatch):
    """Keeps the chooser of each run."""
    kept = []
    monkeypatch.setattr(variant_work, "Selecting", lambda *given: kept.append(Selecting(*given)) or kept[-1])
    return kept


def positions(study, repeat, part):
    sites = Consortium(study)
    each = (
        rows(TABLE, hospital=name).index[site.rows(sites.trials[repeat], part).patients]
        for name, site in sites.sites.items()
    )
    return np.concatenate(list(each))


def misleading(at):
    """These patients keep their outcomes, and so the splits, but their columns now point the other way."""
    table = TABLE.copy()
    table.loc[at, "age"], table.loc[at, "stage"] = 120 - table["age"], table["stage"].replace({"I": "III", "III": "I"})
    return table


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_each_set_of_test_rows_gets_the_result_of_its_own_winner(tmp_path, choosing, design):
    study = write_study(tmp_path, TABLE, evaluation=DESIGNS[design], **KEYS)
    results, chosen = train(study), {outer: at for outer, (at,) in choosing[0].nested.items()}
    assert len(set(chosen.values())) > 1, "The choices must differ, or any one would do."
    plain = {
        at: train(study, tmp_path / str(at), {"select": False, "model.l2": PENALTIES[at]}) for at in {*chosen.values()}
    }
    for outer, at in chosen.items():
        own = {"repeat": outer} if design == "repeats" else {"site": outer}
        pd.testing.assert_frame_equal(rows(results.metrics, **own), rows(plain[at].metrics, **own), rtol=1e-13, atol=0)
    shares = np.bincount(list(chosen.values()), minlength=3) / len(chosen)
    np.testing.assert_allclose(results.selection["share"], shares)
    assert results.selection["test_auroc"].isna().all()


@pytest.mark.parametrize(("design", "outer"), [("repeats", 2), ("sites", "north")])
@pytest.mark.slow
def test_no_test_row_moves_the_scores_that_choose_its_model(tmp_path, choosing, design, outer):
    study = write_study(tmp_path / "a", TABLE, evaluation=DESIGNS[design], **KEYS)
    tested = positions(study, outer, Part.TEST) if design == "repeats" else rows(TABLE, hospital=outer).index
    train(study)
    train(write_study(tmp_path / "b", misleading(tested), evaluation=DESIGNS[design], **KEYS))
    for other in choosing[0].nested:
        before, after = (np.array([run._scores((at,), other) for at in range(3)]) for run in choosing)
        assert np.array_equal(before, after) == (other == outer)
    assert choosing[0].nested[outer] == choosing[1].nested[outer] and choosing[0].nested != choosing[1].nested


@pytest.mark.slow
def test_the_saved_model_is_the_first_repeats_winner_on_its_validation_rows(tmp_path):
    study = write_study(tmp_path, TABLE, evaluation=DESIGNS["repeats"], privacy=NO_RULES, **KEYS)
    results, validated = train(study), TABLE.loc[positions(study, 0, Part.VALIDATION)]
    risks = fedstudy.load_model(results.folder / "models/main/exact").predict_proba(validated)[:, 1]
    winner = one(results.selection, chosen=1)["validation"]
    assert winner == results.selection["validation"].min()
    assert winner == pytest.approx((((validated["outcome"] == "yes") - risks) ** 2).mean(), abs=1e-4)


@pytest.mark.slow
def test_winners_can_be_other_models_and_the_report_is_written(tmp_path, choosing):
    over = [
        {"methods.local.model": {"type": "logistic", "l2": 15.0}},
        {"methods.local.model": {"type": "boosting", "trees": 5, "depth": 1}},
        {"training.rounds": 4, "training.keep_best": "loss"},
    ]
    evaluation = DESIGNS["repeats"] | {"final_fit": True, "threshold": "youden", "metric": "auroc"}
    keys = {"methods": {"local": {}, "fedavg": {}}, "explain": {"methods": ["importance"]}}
    study = write_study(tmp_path, TABLE, evaluation=evaluation, select={"method": "local", "over": over}, **keys)
    results = fedstudy.run(study, tmp_path / "out")
    assert len(set(choosing[0].nested.values())) > 1 and (results.folder / "report.html").exists()
    assert rows(results.metrics, metric="auroc")["value"].notna().all()


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_real_sites_make_the_same_choices(tmp_path, choosing, design):
    table = patients({"north": 150, "south": 130, "west": 110}, seed=int(design == "sites"), gaps=0)
    sites = Hospitals(tmp_path, table, evaluation=DESIGNS[design], **KEYS).approve()
    simulated, deployed = train(sites.study), sites.run()
    assert choosing[0].nested == choosing[1].nested and len(set(choosing[0].nested.values())) > 1
    assert_same_numbers(simulated, deployed)
    pd.testing.assert_frame_equal(simulated.selection, deployed.selection)
