"""What the sums of a linear, penalised or corrected regression could give away."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from eavesdropping import Handlers
from hospitals import Hospitals
from regressions import PREDICTORS, assert_as_statsmodels, generated, study_of, terms
from studies import COLUMNS

import fedstudy

STAGES = {"columns": COLUMNS | {"stage": COLUMNS["stage"] | {"levels": ["I", "II", "III", "IV"]}}}


@pytest.fixture
def sites():
    """The same bytes cross between processes, as the other reconstructions show."""
    return Handlers()


def with_rare_stage(family, **sites):
    table = generated(family)
    for site, count in sites.items():
        table.loc[table.index[table["hospital"] == site][:count], "stage"] = "IV"
    return table


def in_units(one, trial, row):
    """Turns a row of sums, with the intercept first, into its weight and its weighted sums of age and dose."""
    centre, factor = (one.task.predictor.preprocessing[name][trial, :2] for name in ("centre", "factor"))
    return np.append(row[0], row[1:3] / factor + centre * row[0])


def rare_rows(hub):
    """The rare stage's row of every Hessian that the hub has."""
    passes = [(one, one.body["arrays"]["hessian"]) for one in hub.of("SumRows")]
    return np.array([in_units(one, at, own[-1]) for one, hessians in passes for at, own in enumerate(hessians)])


def shows_a_patient(rows, table):
    """Whether one of these sums is a single patient's age and dose."""
    rows = rows[np.abs(rows[:, 0]) > 1e-6]
    found, records = rows[:, 1:] / rows[:, :1], table.query("stage == 'IV'")[["age", "dose"]].to_numpy()
    return bool((np.abs(found[:, None] - records).max(axis=2) < 1e-4).any())


def differences(rows, others):
    return (rows[:, None] - others).reshape(-1, 3)


def test_a_patient_from_two_trials_of_a_linear_regression(scene):
    table = with_rare_stage("linear", north=3, south=3, west=2)
    evaluation = {"test": 0.2, "repeats": 6, "final_fit": True}
    hub = scene.run(table, **study_of("linear", data=STAGES, evaluation=evaluation))
    assert shows_a_patient(differences(rare_rows(hub), rare_rows(hub)), table) != scene.guarded

    # With as many exact gradients as parameters, the Hessian would follow from their differences.
    passes = [one for one in hub.of("SumRows") if len(one.task.trials) == 6][1:]
    points = np.array([one.task.predictor.weights["parameters"][0, 0] for one in passes])
    if scene.guarded:
        gradients = np.array([one.body["arrays"]["gradient"][0] for one in passes])
        hessian = np.linalg.lstsq(np.diff(points, axis=0), -np.diff(gradients, axis=0))[0]
        assert len(passes) > 8 and np.abs(hessian - hessian.T).max() > 0.1


@pytest.mark.slow
def test_one_who_opts_out_from_two_linear_regressions(scene):
    table = with_rare_stage("linear", north=4, south=3, west=1)
    scene.prepare(table, **study_of("linear", data=STAGES))
    (scene.folder / "opt-outs.txt").write_text("")
    with (scene.folder / "west.toml").open("a") as source:
        source.write('exclude = "opt-outs.txt"\n')
    scene.sites.approve()
    before = scene.sites.run("before")
    (scene.folder / "opt-outs.txt").write_text(table.query("hospital == 'west'")["patient"].iloc[0])
    after = scene.sites.run("after")
    assert shows_a_patient(differences(rare_rows(before), rare_rows(after)), table) != scene.guarded
    assert ("approximate" in terms(after.results).loc["age", "note"]) == scene.guarded
    assert_as_statsmodels(terms(before.results), smf.ols(f"outcome ~ {PREDICTORS}", table).fit())


@pytest.mark.slow
def test_a_patient_from_two_trials_of_a_lasso_that_keeps_no_slope(scene):
    table = with_rare_stage("logistic", north=3, south=3, west=2)
    hub = scene.run(table, **study_of("logistic", {"l1": 1e3}, STAGES, evaluation={"test": 0.2, "repeats": 6}))
    rows = []
    for one in hub.of("SumRows"):
        risks = 1 / (1 + np.exp(-one.task.predictor.weights["parameters"][:, 0, 0]))
        hessians = one.body["arrays"]["hessian"] / (risks * (1 - risks))[:, None, None]
        rows += [in_units(one, at, own[-1]) for at, own in enumerate(hessians)]
    assert shows_a_patient(differences(np.array(rows), np.array(rows)), table) != scene.guarded


def test_another_sites_patient_from_what_firths_correction_sends_a_site(scene):
    table = with_rare_stage("logistic", north=9, west=1)
    hub = scene.run(table, **study_of("logistic", {"firth": True}, STAGES))
    one = [one for one in hub.of("SumRows") if one.task.predictor.weights["firth_asks"][0]][-1]
    root, slopes = (one.task.predictor.weights[name][0] for name in ("firth_root", "parameters"))
    centre, factor = (one.task.predictor.preprocessing[name][0, :2] for name in ("centre", "factor"))
    north = table.query("hospital == 'north' and stage == 'IV'")
    numbers = (north[["age", "dose"]].to_numpy() - centre) * factor
    own = np.column_stack([np.ones(9), numbers, north["sex"] == "m", np.zeros((9, 2)), np.ones(9)])
    risks = 1 / (1 + np.exp(-own @ slopes[0]))
    others = np.linalg.pinv(root @ root.T)[-1] - (risks * (1 - risks)) @ own
    assert shows_a_patient(in_units(one, 0, others)[None], table) != scene.guarded
    assert ("outside one site" in terms(hub.results).loc["stage=IV", "note"]) == scene.guarded


def test_firth_is_refused_where_the_largest_site_would_see_the_sums_of_a_few(tmp_path):
    table = generated("logistic", sizes={"north": 200, "south": 6, "west": 6})
    with pytest.raises(fedstudy.StudyError, match="need 18 training patients together"):
        Hospitals(tmp_path, table, **study_of("logistic", {"firth": True})).approve().run()
