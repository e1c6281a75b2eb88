"""The federated localized ensemble, on tables."""

import numpy as np
import pandas as pd
import pytest
from consortium import Consortium, flat
from hospitals import Hospitals, assert_same_numbers, write_sites
from sklearn.metrics import f1_score
from studies import one, patients, rows, train, write_study

import fedstudy
from fedstudy.arrays import pick
from fedstudy.data.records import Part
from fedstudy.federation.wire import decode
from fedstudy.methods.network.fedavg import TrainRound
from fedstudy.models.neural.mlp import Mlp
from fedstudy.models.predictor import ANYWHERE, Predictor
from fedstudy.problems import StudyError
from fedstudy.study.catalogue import TASKS

ONCE = {"repeats": 1, "validation": 0.25}


def test_the_weights_change_the_prediction_as_worked_out_on_paper():
    # For x = 1 the three copies give the logits 3, -1 and -1. Their own classes would always vote 2 to 1 for "no".
    copies = [{"0.weight": np.full((1, 1, 1), logit, np.float32), "0.bias": np.zeros((1, 1))} for logit in (3, -1, -1)]
    votes = {ANYWHERE: np.array([[0.2, 0.5, 0.3]]), "0": np.array([[0.4, 0.3, 0.3]])}
    predictor = Predictor(preprocessing={"strata": np.ones((1, 2))}, weights={}, copies=copies, votes=votes)
    logits = {
        place: predictor.logits(Mlp(hidden=[]), np.ones((1, 1, 1), np.float32), place)[0, 0] for place in (None, 0, 1)
    }
    np.testing.assert_allclose(logits[None], [0, 0.6 - 0.5 - 0.3])
    np.testing.assert_allclose(logits[0], [0, 1.2 - 0.3 - 0.3])
    np.testing.assert_allclose(logits[1], logits[None])


def test_votes_are_macro_f1_on_validation_rows_and_the_base_is_trained_once(tmp_path):
    methods = {"fedavg": {"participation": 0.67}, "ensemble": {"freeze": 1, "epochs": 9, "weights": "local"}}
    sites = Consortium(write_study(tmp_path, methods=methods, evaluation=ONCE))
    base, rounds = sites.weights("fedavg"), []
    sites.tap(lambda site, request, reply: rounds.append(isinstance(decode(request, TASKS), TrainRound)))
    fitted, arm = sites.fit("ensemble"), sites.variant.arms["ensemble"]
    assert rounds and not any(rounds) and fitted.kept["north"].tolist() == [9]
    for copy in fitted.shared.copies:
        assert (copy["0.weight"] == base["0.weight"]).all() and (copy["2.weight"] != base["2.weight"]).any()

    scores = []
    for site in sites.sites.values():
        own = site.rows(sites.trials[0], Part.VALIDATION)
        inputs = arm.pipeline(site.schema).apply(pick(fitted.shared.preprocessing, 0), own.features)[None]
        called = [arm.model.outputs(copy, inputs.astype(np.float32))[0, :, 0] >= 0 for copy in fitted.shared.copies]
        scores.append([f1_score(own.labels, each, average="macro") for each in called])
        np.testing.assert_allclose(fitted.shared.votes[str(site.place)][0], scores[-1] / np.sum(scores[-1]))
    assert np.ptp(scores, axis=1).max() > 0
    np.testing.assert_allclose(
        fitted.shared.votes[ANYWHERE][0], np.mean(scores, axis=0) / np.mean(scores, axis=0).sum()
    )


@pytest.mark.slow
def test_local_weights_serve_their_site_and_global_ones_any_other(tmp_path):
    table = patients({"north": 120, "south": 80, "west": 60, "new": 50})
    arms = {name: {"type": "ensemble", "weights": name, "epochs": 12} for name in ("global", "local")}
    evaluation = ONCE | {"test_sites": ["new"], "final_fit": True}
    results = fedstudy.run(write_study(tmp_path, table, methods=arms, evaluation=evaluation), tmp_path / "out")
    losses = rows(results.metrics, metric="loss").pivot(index="site", columns="method", values="value")
    assert (losses["global"] == losses["local"]).to_dict().items() >= {"new": True, "north": False}.items()
    np.testing.assert_allclose(results.ensemble.groupby(["method", "site"])["weight"].sum(), 1)
    for site, folder in (("all", "local"), ("west", "local/west")):
        saved = fedstudy.load_model(results.folder / "models" / "main" / folder).predictor
        np.testing.assert_allclose(
            saved.votes[ANYWHERE][0], rows(results.ensemble, method="local", site=site)["weight"]
        )


def test_a_site_joins_later_without_the_others_retraining(tmp_path):
    table, changes = patients({"north": 120, "south": 80, "west": 60}), {"evaluation": ONCE}
    first = train(
        write_sites(tmp_path / "first", table[table["hospital"] != "west"], methods={"ensemble": {}}, **changes)
    )
    home = first.folder / "models" / "main" / "ensemble"
    study = write_sites(tmp_path / "later", table, methods={"ensemble": {"extends": str(home)}}, **changes)
    later = train(study)
    assert set(later.history["site"]) == {"west"} and str(tmp_path) not in (later.folder / "run.json").read_text()
    before, after = (
        fedstudy.load_model(own.folder / "models" / "main" / "ensemble").predictor for own in (first, later)
    )
    assert len(after.copies) == 3 and all(
        (flat(a) == flat(b)).all() for a, b in zip(before.copies, after.copies[:2], strict=True)
    )
    assert (rows(later.ensemble, site="all")["weight"] > 0.2).all()
    assert one(later.summary, site="west", metric="auroc")["mean"] > 0.6

    for changed, words in [
        ({"seed": 1}, "another split"),
        ({"evaluation.repeats": 2}, "belongs to one split"),
        ({"evaluation.test_sites": ["south"]}, "At south, the data, salt, name or role has changed"),
        ({"sites.north.salt": "other"}, "At north"),
        ({"model.hidden": [3]}, r"another \[model\]"),
        ({"methods.ensemble.extends": str(tmp_path)}, "holds no ensemble"),
    ]:
        with pytest.raises(StudyError, match=words):
            train(study, tmp_path / "refused", changed)


@pytest.mark.slow
def test_real_sites_give_the_simulations_numbers_under_secure_sums(tmp_path):
    methods = {"ensemble": {"base": "fedprox", "weights": "local"}}
    hospitals = Hospitals(
        tmp_path, methods=methods, evaluation={"validation": 0.25}, privacy={"secure_sum": True}
    ).approve()
    simulated, deployed = train(hospitals.study), hospitals.run()
    assert_same_numbers(simulated, deployed)
    pd.testing.assert_frame_equal(simulated.ensemble, deployed.ensemble, check_exact=True)
    (hospitals.kits["west"] / "policy.toml").write_text("allow_models = false")
    with pytest.raises(StudyError, match="allow_models"):
        hospitals.run(out="refused")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"evaluation.validation": 0}, "votes come from validation rows"),
        ({"methods.ensemble.base": "local"}, "is not fedavg or one of its kin"),
        ({"methods.ensemble.base": "scaffold"}, "only for plain SGD"),
        ({"methods.ensemble.freeze": 2}, "has 1 stage to freeze"),
        ({"privacy.dp": {}}, "votes are exact figures"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, changes, words):
    with pytest.raises(StudyError, match=words):
        fedstudy.load_study(write_study(tmp_path, methods={"ensemble": {}}, evaluation=ONCE), changes)
