"""Real sites test and update a given model as their simulation does."""

import shutil

import numpy as np
import pytest
from hospitals import Hospitals, assert_same_numbers
from pandas.testing import assert_frame_equal
from published import COLUMN, FORMULA, HAZARDS, PRINTED, followed_with_risks, keys_for, with_risks
from studies import rows, train, write_study

import fedstudy
from fedstudy.problems import StudyError


def both(folder, table, methods, **changes):
    sites = Hospitals(folder, table, **keys_for(table, methods, **changes)).approve()
    simulated, deployed = train(sites.study), sites.run()
    assert_same_numbers(simulated, deployed)
    return sites, simulated, deployed


@pytest.mark.slow
def test_a_validation_alone(tmp_path):
    _, simulated, deployed = both(tmp_path, with_risks(), {"column": COLUMN, "paper": FORMULA})
    for name in ("pooled_sites", "spread"):
        assert_frame_equal(getattr(deployed, name), getattr(simulated, name), check_exact=True)
    overall = [rows(run.summary, site="all", metric="observed_expected")["mean"] for run in (simulated, deployed)]
    np.testing.assert_allclose(*overall, atol=0.002)
    curves = [rows(run.calibration, site="all", method="paper")[3:-3] for run in (simulated, deployed)]
    np.testing.assert_allclose(*(curve[["predicted", "observed", "low", "high"]] for curve in curves), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("survival", [False, True])
@pytest.mark.parametrize("sizes", [{"north": 300, "south": 250}, {"north": 300, "south": 250, "west": 220}])
def test_updates(tmp_path, survival, sizes):
    table, formula = (followed_with_risks(sizes), PRINTED) if survival else (with_risks(sizes), FORMULA)
    methods = {way: formula | {"update": way} for way in ("intercept", "slope", "refit")}
    methods |= {"column": COLUMN, "own": COLUMN | {"update": "slope", "by_site": True}}
    methods |= {"ranks": HAZARDS} if survival else {}
    sites, simulated, deployed = both(
        tmp_path, table, methods, evaluation={"repeats": 2, "test": 0.3, "final_fit": True}
    )
    assert_frame_equal(deployed.updates, rows(simulated.updates, site="all").reset_index(drop=True), check_exact=True)
    assert deployed.updates.query("method == 'refit'")["std_error"].notna().all()
    (kept,) = sites.kits["south"].glob("studies/*/models/main/own")
    assert not (deployed.folder / "models/main/own").exists()
    homes = kept, simulated.folder / "models/main/own/south"
    assert_frame_equal(*(fedstudy.load_model(home).predict(table) for home in homes))


@pytest.mark.slow
def test_a_saved_model_is_approved_by_its_card_and_no_other_takes_its_place(tmp_path):
    def saved(seed):
        table = with_risks({"east": 100, "hill": 100}, seed)
        first = train(write_study(tmp_path / str(seed), table, **keys_for(table, {"exact": {}})))
        shutil.copytree(first.folder / "models/main/exact", tmp_path / "model", dirs_exist_ok=True)
        return {"type": "given", "saved": str(tmp_path / "model")}

    given = saved(1)
    methods = {"ours": given, "again": given | {"update": "intercept"}}
    sites, *_ = both(tmp_path / "sites", with_risks(), methods, evaluation={"test": 0.4})
    saved(2)
    with pytest.raises(StudyError, match="approv"):
        sites.run(out="other")
