"""Overall figures at many small sites, most of which test no case."""

from itertools import permutations, product

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium
from hospitals import Hospitals
from scipy.special import expit
from sklearn.metrics import average_precision_score
from studies import one, outcome_of, rows, train, write_study

from fedstudy.data.records import Part
from fedstudy.outcomes.classes.class_metrics import METRICS
from fedstudy.outcomes.counts import Counts
from fedstudy.problems import StudyError
from fedstudy.report.page import write_report
from fedstudy.runner.planning.plan import plan_file

STUDY = {
    "data": {"columns": {"score": {"type": "number"}, "sex": {"type": "category", "levels": ["f", "m"]}}},
    "model": {"type": "logistic", "hidden": None},
    "methods": {"exact": {}},
}


def small_sites(sites, size):
    rng, count = np.random.default_rng(0), sites * size
    score = rng.normal(size=count)
    return pd.DataFrame(
        {
            "patient": np.arange(count),
            "hospital": np.repeat([f"h{at}" for at in range(sites)], size),
            "score": score,
            "sex": rng.choice(["f", "m"], count),
            "outcome": np.where(rng.random(count) < expit(1.2 * score - 3), "yes", "no"),
        }
    )


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    evaluation = {"repeats": 8, "subgroups": ["sex"]}
    return train(write_study(tmp_path_factory.mktemp("small"), small_sites(20, 40), evaluation=evaluation, **STUDY))


def test_a_calibrated_model_is_reported_so(results):
    intercept = one(results.summary, site="mean", metric="calibration_intercept")
    with_a_case = rows(results.metrics, metric="calibration_intercept").query("site not in ['mean', 'all']")["value"]
    assert abs(intercept["mean"]) < 0.15 and with_a_case.mean() > 0.5
    overall, together = (rows(results.metrics, site=site).query("metric != 'auroc'") for site in ("mean", "all"))
    np.testing.assert_allclose(overall[["value", "n"]], together[["value", "n"]])


@pytest.mark.slow
def test_the_auroc_within_hospitals_says_what_it_rests_on(results):
    each = rows(results.metrics, metric="auroc").query("site not in ['mean', 'all']").dropna(subset="value")
    used = each.groupby("repeat")["n"].sum()
    assert rows(results.metrics, metric="auroc", site="mean")["n"].tolist() == used.tolist() and used.max() < 160
    write_report(results)
    page = (results.folder / "report.html").read_text(encoding="utf-8")
    assert f"It rests on {round(used.mean())} of the 160 test records" in page


def test_a_subgroup_has_no_mean_of_the_sites_with_a_case(results):
    women = rows(results.subgroups, site="mean", level="f").set_index("metric")["mean"]
    assert women[["auprc", "calibration_intercept"]].isna().all() and women[["auroc", "brier"]].notna().all()


@pytest.mark.slow
def test_no_model_is_trained_on_only_the_sites_with_many_cases_or_none(tmp_path):
    sites = Hospitals(tmp_path, small_sites(12, 80), evaluation={"repeats": 1}, **STUDY)
    left_out, selective = "evaluation.leave_one_site_out=true", "they are chosen by their outcomes"
    with pytest.raises(StudyError, match=selective):
        sites.approve("model.site_intercepts=true").plan("model.site_intercepts=true")
    with pytest.raises(StudyError, match=selective):
        sites.approve(left_out).plan(left_out)
    # In a simulation nobody sees a site's part, so all of them train.
    (survey,) = plan_file(sites.study, {"evaluation.leave_one_site_out": True}).summaries
    assert "can only be simulated" in survey.screening[0] and selective in survey.screening[0]
    assert not survey.variant.arms["exact"].rules.apart and survey.variant.arms["exact"].rules.min_count == 5


def test_merged_scores_give_the_mean_average_precision_over_their_orders():
    cells = [(1, 2), (3, 1), (0, 1), (2, 0)]  # controls and cases, from the highest scores down
    orders = product(*(set(permutations([0] * controls + [1] * cases)) for controls, cases in cells))
    each = [average_precision_score(np.concatenate(order), -np.arange(10)) for order in orders]
    counts = Counts(np.append(np.zeros(7), np.array(cells)[::-1].T), outcome_of(), np.arange(4.0)[None], untied=25)
    assert METRICS["auprc"].compute(counts) == pytest.approx(np.mean(each))


@pytest.mark.slow
def test_tiny_sites_test_the_true_share_of_cases(tmp_path):
    table = small_sites(60, 13)
    sites = Consortium(write_study(tmp_path, table, evaluation={"repeats": 40}, **STUDY))
    tested = np.concatenate([site.rows(one, Part.TEST).labels for site in sites.sites.values() for one in sites.trials])
    assert tested.mean() == pytest.approx((table["outcome"] == "yes").mean(), rel=0.08)


@pytest.mark.slow
def test_real_sites_come_near_the_simulation_from_cells_of_scores(tmp_path):
    sites = Hospitals(tmp_path, small_sites(16, 50), evaluation={"repeats": 8}, **STUDY).approve()
    real, simulated = (
        rows(run.summary, site="mean").set_index("metric")["mean"] for run in (sites.run(), train(sites.study))
    )
    errors = {"calibration_intercept": 0.05, "calibration_slope": 0.1, "auprc": 0.05, "brier": 0.002}
    for metric, error in errors.items():
        assert real[metric] == pytest.approx(simulated[metric], abs=error)
