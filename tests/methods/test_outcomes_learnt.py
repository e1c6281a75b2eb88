"""What methods must get right when the outcome is a time, a number or a count. The contract suite has the rest."""

import numpy as np
import pytest
from consortium import Consortium
from hospitals import Hospitals, write_sites
from studies import arm, one, patients, rows, train, write_study

import fedstudy
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.scores import logits_of
from fedstudy.methods.refit_baseline import with_baselines
from fedstudy.models.predictor import Predictor
from fedstudy.models.trees.booster import in_state
from fedstudy.problems import StudyError
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

ONCE = {"repeats": 1}
TREES = {"type": "boosting", "trees": 15, "depth": 2, "learning_rate": 0.3}
SIZES = {"north": 400, "south": 300, "west": 200}


def study_of(folder, kind, table=None, data=(), **changes):
    table = with_outcome(patients(SIZES, gaps=0), kind) if table is None else table
    return write_study(folder, table, **{"data": OUTCOMES[kind] | dict(data), "evaluation": ONCE} | changes)


def truth_of(site, trial):
    """The generated effect of age and stage on a site's test rows."""
    features = site.rows(trial, Part.TEST).features
    return (features[:, 0] - 60) / 7 + features[:, 3] - 1


def predicted(sites, name, site):
    """The last logit of a site's test rows."""
    found, own = sites.predictors(name), sites.sites[site]
    predictor = found.get("shared") or found[site]
    return logits_of(own, sites.variant.arms[name], sites.trials, predictor, Part.TEST)[0][0, :, -1]


@pytest.mark.parametrize("kind", ["survival", "number", "count"])
def test_exact_trees_are_the_pooled_ones(tmp_path, kind):
    methods = {name: {"model": TREES | {"trees": 5}} for name in ("exact", "pooled")}
    sites = Consortium(study_of(tmp_path, kind, methods=methods))
    exact, pooled = (sites.predictors(name)["shared"] for name in methods)
    assert in_state(exact.weights) == in_state(pooled.weights) and np.array_equal(exact.shift, pooled.shift)
    assert sites.variant.arms["exact"].model.remarks(exact.weights) == []


@pytest.mark.parametrize("name", ["fedavg", "exact", "incremental"])
def test_strong_effects_are_not_shrunk_where_nobody_is_censored(tmp_path, name):
    """With the baseline held at the null model's, this slope is about 1.6."""
    table = patients({"north": 900, "south": 700}, gaps=0)
    effect = (table["age"] - 60) / 7 + table["stage"].map({"I": -1, "II": 0, "III": 1}).astype(float)
    table = table.assign(outcome="event", time=np.random.default_rng(0).exponential(np.exp(-effect)).round(3))
    trees = {"model": TREES | {"trees": 40 if name == "exact" else 20}}
    methods = {name: {"training": {"rounds": 6, "learning_rate": 0.005}} if name == "fedavg" else trees}
    sites = Consortium(study_of(tmp_path, "survival", table, {"classes": ["alive", "event"]}, methods=methods))
    slope = np.polyfit(predicted(sites, name, "north"), truth_of(sites.sites["north"], sites.trials[0]), 1)[0]
    assert slope == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("model", [{}, TREES], ids=["mlp", "trees"])
def test_a_transferred_model_learns_events_after_its_sources_follow_up_ends(tmp_path, model):
    table = with_outcome(patients({"north": 200, "south": 900}, gaps=0), "survival")
    north = table["hospital"] == "north"
    # At the source nothing predicts the time, and everyone has left before anything happens at the other site.
    table.loc[north, "age"], table.loc[north, "stage"] = 60, "II"
    table.loc[~north, "time"] += table["time"].max()
    table.loc[north, "age"] += np.random.default_rng(0).normal(0, 10, north.sum()).round(1)
    sites = Consortium(study_of(tmp_path, "survival", table, methods={"transfer": {"source": "north", "model": model}}))
    found = np.corrcoef(predicted(sites, "transfer", "south"), truth_of(sites.sites["south"], sites.trials[0]))
    assert found[0, 1] > 0.8


@pytest.mark.parametrize("model", [{}, TREES], ids=["mlp", "trees"])
def test_a_transferred_model_reaches_numbers_that_its_source_never_had(tmp_path, model):
    table = with_outcome(patients({"north": 400, "south": 300}, gaps=0), "number")
    table.loc[table["hospital"] == "south", "outcome"] += 2_500
    sites = Consortium(study_of(tmp_path, "number", table, methods={"transfer": {"model": model}}))
    expected = 5_500 + 200 * truth_of(sites.sites["south"], sites.trials[0])
    assert np.sqrt(np.mean((predicted(sites, "transfer", "south") - expected) ** 2)) < 200


def test_a_source_keeps_its_grid_and_a_site_that_sits_out_gets_its_baseline(tmp_path):
    table = with_outcome(patients({"north": 300, "west": 8}), "survival")
    sites, released = Consortium(study_of(tmp_path, "survival", table, methods={"transfer": {}})), []
    sites.tap(lambda site, request, reply: released.append(reply) if b"ReleasePredictor" in request else None)
    fitted = with_baselines(sites.run("transfer"), sites.fit("transfer"))
    north, west = (sites.sites[site].store.read(fitted.own[site], Predictor) for site in ("north", "west"))
    assert np.array_equal(west.baseline.hazards, north.baseline.hazards) and north.baseline.hazards.any()
    (reply,) = released
    assert b"group_ends" not in reply and north.preprocessing["hazards"].tobytes() not in reply


@pytest.mark.parametrize("name", ["fedavg", "scaffold", "exact"])
def test_huge_exposures_do_not_wreck_training(tmp_path, name):
    table, rng = patients(SIZES, gaps=0), np.random.default_rng(0)
    years = np.append([1e9, 1e8], rng.lognormal(5, 2, len(table) - 2))
    effect = (table["age"] - 60) / 7 + table["stage"].map({"I": -1, "II": 0, "III": 1}).astype(float)
    table = table.assign(years=years, outcome=rng.poisson(years * 0.01 * np.exp(0.4 * effect)))
    own = {"model": TREES | {"trees": 30}} if name == "exact" else {"training": arm(name).get("training", {})}
    sites = Consortium(study_of(tmp_path, "count", table, methods={name: own}))
    found, truth = predicted(sites, name, "west"), truth_of(sites.sites["west"], sites.trials[0])
    assert np.sqrt(np.mean((found - np.log(0.01) - 0.4 * truth) ** 2)) < 0.35


def test_incremental_training_skips_a_site_with_no_event_and_says_so(tmp_path):
    table = with_outcome(patients(SIZES), "survival")
    table.loc[table["hospital"] == "west", "outcome"] = OUTCOMES["survival"]["classes"][0]
    fitted = Consortium(study_of(tmp_path, "survival", table, methods={"incremental": {}})).fit("incremental")
    assert fitted.remarks == ["It skips west, as it does any site that has no event."]
    assert set(fitted.history) == {"north", "south"}


def test_the_null_model_of_a_number_is_its_mean(tmp_path):
    sites = Consortium(study_of(tmp_path, "number", methods={"majority": {}}))
    numbers = np.concatenate([sites.training_rows(site).values[:, 0] for site in SIZES])
    np.testing.assert_allclose(predicted(sites, "majority", "west"), numbers.mean(), atol=0.001 * numbers.std())


def test_copies_of_a_number_vote_by_the_inverse_of_their_error(tmp_path):
    evaluation = ONCE | {"validation": 0.2}
    sites = Consortium(study_of(tmp_path, "number", methods={"ensemble": {}}, evaluation=evaluation))
    fitted, north = sites.fit("ensemble"), sites.sites["north"]
    copy = fitted.base.with_weights(fitted.shared.copies[0])
    logits, inputs = logits_of(north, sites.variant.arms["ensemble"], sites.trials, copy, Part.VALIDATION)
    scores, votes = fitted.tally.scores, fitted.tally.votes
    assert scores["north"][0, 0] == pytest.approx(np.sqrt(np.mean((logits - inputs.values) ** 2)))
    np.testing.assert_allclose(votes["all"], 1 / scores["all"] / (1 / scores["all"]).sum())


def test_a_site_with_few_events_does_not_rate_copies(tmp_path):
    table = with_outcome(patients({"north": 600, "west": 60}), "survival")
    evaluation = ONCE | {"validation": 0.2}
    tally = (
        Consortium(study_of(tmp_path, "survival", table, methods={"ensemble": {}}, evaluation=evaluation))
        .fit("ensemble")
        .tally
    )
    assert np.isnan(tally.scores["west"]).all() and (tally.scores["north"] > 0.6).all()


@pytest.mark.parametrize("name", ["fedavg", "pooled"])
def test_the_best_epoch_can_be_chosen_by_a_risk_at_a_horizon(tmp_path, name):
    evaluation, training = ONCE | {"validation": 0.3, "horizons": [10]}, {"keep_best": "brier_10", "local_epochs": 1}
    sites = Consortium(study_of(tmp_path, "survival", methods={name: {}}, evaluation=evaluation, training=training))
    fitted = sites.fit(name)
    curve = fitted.history["all"]["validation/brier_10"][:, 0]
    assert fitted.kept["all"].item() == curve.argmin() + 1 and 0.1 < curve.min() < 0.22


@pytest.mark.parametrize("kind", ["survival", "number", "count", "ordinal"])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"training.class_weights": True}, "training.class_weights: These are for classes"),
        ({"training.loss": "focal"}, "training.loss: The focal loss is for classes"),
        ({"model": {"type": "svm"}}, "svm cannot learn this outcome"),
        ({"model": {"type": "naive_bayes"}, "methods": {"exact": {}}}, "naive_bayes cannot learn this outcome"),
    ],
)
def test_settings_for_classes_are_refused(tmp_path, kind, changes, words):
    with pytest.raises(StudyError, match=words):
        fedstudy.load_study(study_of(tmp_path, kind, patients()), changes)


@pytest.mark.slow
def test_a_site_can_join_an_ensemble_of_survival(tmp_path):
    table = with_outcome(patients(SIZES), "survival")
    keys = {"data": OUTCOMES["survival"], "evaluation": ONCE | {"validation": 0.25, "horizons": [10]}}
    first = train(write_sites(tmp_path / "first", table[table["hospital"] != "west"], methods={"ensemble": {}}, **keys))
    methods = {"ensemble": {"extends": str(first.folder / "models/main/ensemble")}}
    joined = train(write_sites(tmp_path / "second", table, methods=methods, **keys))
    assert set(joined.ensemble["copy"]) == set(SIZES)
    assert one(joined.summary, site="all", metric="observed_expected_10")["mean"] == pytest.approx(1, abs=0.2)
    assert one(joined.summary, site="west", metric="c_index")["mean"] > 0.6


@pytest.mark.slow
def test_real_sites_that_hand_models_on_give_the_simulations_numbers(tmp_path):
    methods = {name: {} for name in ("transfer", "incremental", "ensemble", "majority")}
    methods |= {f"{name} trees": {"type": name, "model": TREES | {"trees": 3}} for name in ("transfer", "incremental")}
    table, evaluation = with_outcome(patients(SIZES), "survival"), ONCE | {"validation": 0.25, "test": 0.3}
    sites = Hospitals(tmp_path, table, data=OUTCOMES["survival"], methods=methods, evaluation=evaluation).approve()
    simulated, deployed = train(sites.study), sites.run()
    both = [
        rows(results.metrics, site="north", metric="c_index")["value"].to_numpy() for results in (simulated, deployed)
    ]
    assert len(both[0]) == len(methods) and np.isfinite(both[0]).all()
    np.testing.assert_allclose(*both, rtol=1e-9)
