"""Studies of survival, numbers, counts and ordered classes, from their files to their tables, simulated and real."""

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium
from eavesdropping import Handlers
from hospitals import Hospitals
from pandas.testing import assert_frame_equal
from studies import one, patients, rows, train, write_study

from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.pair_table import searched_bins
from fedstudy.evaluation.scoring.pairs_across import ListRanks
from fedstudy.evaluation.scoring.scores import scored_rows
from fedstudy.federation.failure import SiteError
from fedstudy.outcomes.counts import Scored
from fedstudy.outcomes.marks import Marks
from fedstudy.results.tables.metric_tables import BANDED, PARTLY_FOLLOWED, WITHHELD, WITHIN_SITES
from fedstudy.runner.fitting import Fitting
from fedstudy.testing.eavesdropper import TOTAL
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

KINDS = ["survival", "number", "count", "ordinal"]
LARGE = {"north": 400, "south": 300, "west": 300}


def settings(kind, sizes=None, **changes):
    """Returns the patients, and the keywords of a study of them."""
    evaluation = {"repeats": 2} | ({"horizons": [10]} if kind == "survival" else {}) | changes.pop("evaluation", {})
    usual = {"data": OUTCOMES[kind], "methods": {"local": {}, "fedavg": {}}, "evaluation": evaluation}
    return with_outcome(patients(sizes), kind), usual | changes


def scores_of(sites, arm):
    """Returns the arm's scores, and each site's scored rows by trial."""
    fitting = Fitting(sites.summary, sites.federation, sites.pool, sites.work, sites.work, lambda *_: 0)
    own, predictor = sites.variant.arms[arm], sites.predictors(arm)["shared"]
    each = [scored_rows(site, own, sites.trials, predictor, Part.TEST) for site in sites.sites.values()]
    return fitting.result(own, shown=False).scores, each


@pytest.mark.parametrize("kind", KINDS)
def test_all_is_the_result_of_all_records_as_one_group(tmp_path, kind):
    table, keywords = settings(kind)
    sites = Consortium(write_study(tmp_path, table, **keywords))
    (scores, each), outcome = scores_of(sites, "fedavg"), sites.variant.schema.outcome
    for found, trial in zip(scores["all"].values, zip(*each, strict=True), strict=True):
        expected = outcome.measure(Marks.of(outcome, Scored.join(trial)).count())
        assert found[0] == pytest.approx(expected[0], abs=1e-12, rel=1e-12)
        # Each site has its own risk sets and censoring.
        assert kind == "survival" or found == pytest.approx(expected, rel=0.01, abs=0.002)


def test_a_margin_is_a_share_of_the_error_so_the_unit_changes_no_verdict(tmp_path):
    table, keywords = settings("number", methods={"majority": {}, "pooled": {}, "fedavg": {}})
    keywords["evaluation"] |= {"margin": 0.1, "reference": "pooled", "classic_tests": True, "repeats": 3}
    keywords |= {"explain": {"methods": ["importance", "shap"]}, "training": {"rounds": 6}}
    grams = train(write_study(tmp_path / "g", table, **keywords))
    kilos = train(write_study(tmp_path / "kg", table.assign(outcome=table["outcome"] / 1_000), **keywords))
    assert grams.comparisons["verdict"].tolist() == kilos.comparisons["verdict"].tolist()
    assert rows(grams.comparisons, site="mean")["verdict"].tolist() == ["worse", "equivalent"]
    error = one(grams.summary, method="pooled", site="mean", metric="rmse")["mean"]
    assert one(grams.comparisons, method="fedavg", site="mean")["margin"] == pytest.approx(0.1 * error)
    assert set(grams.classic_tests["metric"]) == {"rmse"}
    for kind in ("permutation", "shap"):
        found = [rows(run.importance, method="fedavg", kind=kind).set_index("feature") for run in (grams, kilos)]
        assert found[0]["rank"]["age"] == 1
        assert found[0]["value"]["age"] == pytest.approx(1_000 * found[1]["value"]["age"], rel=0.02)


def test_a_site_whose_follow_up_is_too_short_has_no_figure_at_the_horizon(tmp_path):
    table, keywords = settings("survival", evaluation={"subgroups": ["sex"]}, explain={"methods": ["importance"]})
    short = (table["hospital"] == "west") & (table["time"] > 8)
    table.loc[short, ["time", "outcome"]] = 8, OUTCOMES["survival"]["classes"][0]
    results = train(write_study(tmp_path, table, **keywords))
    metrics = rows(results.metrics, method="fedavg", repeat=0)
    assert "does not reach time 10" in one(metrics, site="west", metric="brier_10")["note"]
    assert one(metrics, site="all", metric="brier_10")[["n", "note"]].tolist() == [24 + 16, PARTLY_FOLLOWED]
    assert one(metrics, site="mean", metric="auroc_10")["note"] == "without west"
    assert one(metrics, site="all", metric="c_index")[["n", "note"]].tolist() == [52, ""]
    assert rows(results.subgroups, method="fedavg", site="mean", metric="c_index")["mean"].between(0.5, 1).all()
    assert one(results.importance, method="fedavg", kind="permutation", rank=1)["feature"] == "age"
    assert set(rows(results.curves, site="all", curve="calibration")["class"]) == {"10"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["survival", "count"])
def test_sites_that_are_left_out_or_only_tested_get_intervals(tmp_path, kind):
    evaluation = {"repeats": 1, "leave_one_site_out": True, "test_sites": ["east"], "horizons": []}
    table, keywords = settings(kind, {"north": 120, "south": 90, "west": 90, "east": 80}, evaluation=evaluation)
    results = train(write_study(tmp_path, table, **keywords))
    summary = rows(results.summary, metric=results.comparisons["metric"][0])
    assert len(summary) == 12 and ((summary["low"] < summary["mean"]) & (summary["mean"] < summary["high"])).all()
    assert set(results.comparisons["test"]) == {"influence"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_real_sites_choose_and_score_as_their_simulation_does(tmp_path, kind):
    select = {"method": "fedavg", "over": {"training.learning_rate": [1e-5, 0.02]}}
    table, keywords = settings(
        kind, LARGE, evaluation={"repeats": 1, "validation": 0.2, "subgroups": ["sex"]}, select=select
    )
    sites = Hospitals(tmp_path, table, **keywords).approve()
    simulated, real = train(sites.study), sites.run()
    assert real.selection["chosen"].tolist() == [0, 1]
    assert real.selection["validation"].tolist() == pytest.approx(simulated.selection["validation"].tolist())
    both = simulated.summary.merge(real.summary, on=["method", "site", "metric"]).dropna(subset="mean_y")
    own, overall = both[both["site"].isin(LARGE)], both[both["site"] == "all"]
    assert len(own) >= 24
    assert_frame_equal(*(pd.DataFrame(own.filter(regex=end).to_numpy()) for end in ("_x$", "_y$")))
    widths = overall["high_x"] - overall["low_x"]
    assert ((overall["mean_x"] - overall["mean_y"]).abs() < 0.2 * widths).all()
    assert ((overall["high_y"] - overall["low_y"]) / widths).between(0.75, 1.3).all()
    exact = overall[overall["metric"].isin(["rmse", "mae", "r2", "deviance"])]
    assert exact["mean_y"].tolist() == pytest.approx(exact["mean_x"].tolist())
    assert set(rows(real.metrics, site="all", metric="c_index")["note"]) <= {BANDED}
    curves = [rows(run.curves, method="fedavg", site="all", curve="calibration") for run in (simulated, real)]
    predicted, observed = ([np.average(curve[axis], weights=curve["n"]) for curve in curves] for axis in "xy")
    assert predicted[1] == pytest.approx(predicted[0], rel=0.02)
    # Each site rounds its sum of outcomes, by 1.5 SDs of one patient's at most.
    spread = table["outcome"].std() if kind in ("number", "count") else 0.5
    assert observed[1] == pytest.approx(observed[0], abs=len(LARGE) * 1.5 * spread / 200)


@pytest.mark.slow
def test_small_real_sites_count_towards_the_c_index_only_together(tmp_path):
    sizes = {"north": 300} | {f"small{at}": 40 for at in range(5)}
    table, keywords = settings("survival", sizes, methods={"fedavg": {}})
    sites = Hospitals(tmp_path, table, **keywords).approve()
    simulated, real = (
        rows(run.summary, metric="c_index").set_index("site") for run in (train(sites.study), sites.run())
    )
    assert real["mean"].filter(like="small").isna().all()
    assert real["mean"][["mean", "all"]].tolist() == pytest.approx(
        simulated["mean"][["mean", "all"]].tolist(), abs=0.02
    )


@pytest.mark.slow
def test_two_real_sites_count_no_times_and_give_no_rows(tmp_path):
    table, keywords = settings("survival", {"north": 400, "south": 300}, methods={"fedavg": {}})
    sites = Hospitals(tmp_path, table, **keywords).approve()
    metrics = rows(sites.run().metrics, metric="c_index", repeat=0).set_index("site")
    assert metrics["note"]["all"] == WITHIN_SITES
    assert metrics["value"]["all"] == pytest.approx(metrics["value"]["mean"])
    federation, summary = sites.federation()
    task = ListRanks(arm="fedavg", trials=summary.variant.evaluation.trials(), predictors=[], fixed=False)
    with pytest.raises(SiteError) as refusal:
        federation.ask({"north": task})
    assert refusal.value.code == "outside-study"


@pytest.mark.slow
def test_a_real_site_with_few_events_by_a_horizon_withholds_its_results(tmp_path):
    table, keywords = settings("survival", LARGE, methods={"fedavg": {}})
    early = table.index[(table["hospital"] == "west") & (table["time"] <= 10)]
    table.loc[early, ["time", "outcome"]] = 11, OUTCOMES["survival"]["classes"][-1]
    table.loc[early[:2], "time"] = 3
    notes = Hospitals(tmp_path, table, **keywords).approve().run().metrics.groupby("site")["note"].agg(set)
    assert notes["west"] == {WITHHELD} and WITHHELD not in notes["north"]


@pytest.mark.slow
def test_each_cell_and_band_of_the_table_of_pairs_holds_enough_patients(tmp_path):
    table, keywords = settings("survival", methods={"fedavg": {}}, evaluation={"horizons": []})
    sites = Handlers()
    sites.prepare(tmp_path, table, "", **keywords)
    sites.approve()
    hub = sites.run()
    (heard,) = hub.of("CountPairs")
    assert heard.site == TOTAL and not hub.of("ListRanks")
    for events in heard.body["arrays"]["table"][:, 0].sum(axis=-1):
        assert np.count_nonzero(events) > 1 and events[events > 0].min() >= 5
    ranked = Consortium(sites.study)
    for edges, trial in zip(heard.task.edges, zip(*scores_of(ranked, "fedavg")[1], strict=True), strict=True):
        bins = searched_bins(ranked.variant.schema.outcome.ranked(Scored.join(trial)))[0]
        assert np.bincount(np.searchsorted(edges[0], bins, "right") - 1).min() >= 5
