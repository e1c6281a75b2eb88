"""Differential privacy for survival, numbers and counts, whose null models may then rest on no row."""

import numpy as np
import pytest
from consortium import Consortium
from private import RANGED, private_study
from studies import one, patients, train

import fedstudy
from fedstudy.methods.method import first_weights
from fedstudy.methods.network.site_training import SiteTraining
from fedstudy.methods.refit_baseline import with_baselines
from fedstudy.models.losses.periods import RISES
from fedstudy.models.neural.network import Start
from fedstudy.problems import StudyError
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

DECLARED = {
    "survival": {"censor_at": 36},
    "number": {"range": [500, 6_000]},
    "count": {"range": [0, 60], "exposure": None},
}


def study_of(folder, kind, table=None, data=(), **changes):
    table = with_outcome(patients(), kind) if table is None else table
    keys = OUTCOMES[kind] | DECLARED[kind] | {"columns": RANGED} | dict(data)
    return private_study(folder, table, **{"data": keys, "methods": {"fedavg": {}}} | changes)


@pytest.mark.parametrize(
    ("kind", "data", "words"),
    [
        ("number", {"range": None}, r"data.range: .*Add range = \[lowest, highest\]"),
        ("count", {"range": None}, "data.range"),
        ("count", {"exposure": "years"}, r"data.exposure: .*List the column in \[data.columns\]"),
        ("survival", {"censor_at": None}, "data.censor_at: .*or evaluation.horizons"),
    ],
)
def test_an_outcome_with_no_declared_scale_is_refused(tmp_path, kind, data, words):
    with pytest.raises(StudyError, match=words):
        fedstudy.load_study(study_of(tmp_path, kind, data=data))


@pytest.mark.parametrize("kind", DECLARED)
def test_only_noised_rounds_reach_the_model(tmp_path, kind):
    predictors = []
    for seed in range(2):
        sites, asked = Consortium(study_of(tmp_path / str(seed), kind, with_outcome(patients(), kind, seed))), []
        sites.tap(lambda site, request, reply, asked=asked: asked.append(request))
        predictors.append(with_baselines(sites.run("fedavg"), sites.fit("fedavg")).shared)
        assert asked and not any(name in request for request in asked for name in (b"Summarise", b"SumHazards"))
    first, second = predictors
    assert all(np.array_equal(own, second.preprocessing[name], True) for name, own in first.preprocessing.items())
    if kind == "survival":
        # Each period of three months has the declared hazard times its learnt factor.
        levels = np.pad(first.weights[RISES][0].cumsum(axis=1), [(0, 0), (1, 0)])
        expected = np.exp(levels - levels.mean(axis=1, keepdims=True)) / 4 / 12
        np.testing.assert_allclose(np.diff(first.baseline.hazards[0]), expected, rtol=1e-5)
        assert np.ptp(levels) > 0 and first.baseline.hazard_times[0] == pytest.approx(range(0, 37, 3))


def test_another_time_alone_draws_other_batches(tmp_path):
    """Otherwise equal models would show that the patient whose time differs had not been drawn."""
    table, digests = with_outcome(patients({"north": 40}), "survival"), []
    for longest in (30.0, 31.0):
        table["time"] = np.append(np.linspace(1, 20, 39), longest)
        sites = Consortium(study_of(tmp_path / str(longest), "survival", table, evaluation={"test": 0}))
        run = sites.run("fedavg")
        rows = SiteTraining(sites.sites["north"], run.arm, run.trials, run.shared_preprocessing())
        trainer = rows.trainer(Start(first_weights(run.arm, run.schema, 0, run.trials), run.arm.training))
        digests.append(trainer._keys[0]("sampling"))
    assert digests[0] != digests[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (
            "survival",
            {"c_index": (0.68, 0.8), "observed_expected_10": (0.85, 1.15), "calibration_slope_10": (0.6, 1.4)},
        ),
        ("number", {"r2": (0.35, 0.6), "calibration_slope": (0.8, 1.2)}),
        ("count", {"calibration_slope": (0.7, 1.4), "observed_expected": (0.8, 1.4)}),
    ],
)
def test_a_private_network_learns(tmp_path, kind, expected):
    table = with_outcome(patients({"north": 1_500, "south": 1_000, "west": 700}), kind)
    training = {"rounds": 10, "local_epochs": 2, "batch_size": 64, "learning_rate": 0.003}
    # One model's calibration depends much on its noise, so several are averaged.
    evaluation = {"test": 0.3, "seeds": 8, "horizons": [10] if kind == "survival" else None}
    results = train(study_of(tmp_path, kind, table, model={"hidden": None}, training=training, evaluation=evaluation))
    for metric, (low, high) in expected.items():
        assert low < one(results.summary, site="all", metric=metric)["mean"] < high, metric
