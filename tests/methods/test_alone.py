import numpy as np
import pytest
from consortium import Consortium, flat
from studies import NO_RULES, outcome_of, patients, write_study

from fedstudy.federation.wire import decode, encode
from fedstudy.methods import method
from fedstudy.methods.alone import TrainAlone
from fedstudy.methods.network.best import Best
from fedstudy.models.training import Training
from fedstudy.study.catalogue import TASKS

OVERFITS = {"rounds": 25, "local_epochs": 1, "learning_rate": 0.1}


def test_transfer_trains_the_source_once_and_tunes_behind_its_preprocessing(tmp_path):
    sites, trained = Consortium(write_study(tmp_path, methods={"local": {}, "transfer": {"freeze": 1}})), []
    local = sites.predictors("local")
    # What a source hands on has its class counts rounded.
    local["north"].preprocessing["strata"] = np.rint(local["north"].preprocessing["strata"] / 9) * 9
    sites.tap(
        lambda site, request, reply: trained.append(site) if isinstance(decode(request, TASKS), TrainAlone) else 0
    )
    tuned = sites.predictors("transfer")
    assert sorted(trained) == ["south"] * 3 + ["west"] * 3
    assert encode(tuned["north"]) == encode(local["north"])
    for site in ("south", "west"):
        np.testing.assert_equal(tuned[site].preprocessing, local["north"].preprocessing)
        np.testing.assert_array_equal(tuned[site].weights["0.weight"], local["north"].weights["0.weight"])
        assert not np.array_equal(tuned[site].weights["2.weight"], local["north"].weights["2.weight"])


def test_transfer_from_a_named_site_needs_no_local_arm(tmp_path):
    study = write_study(tmp_path, methods={"transfer": {"source": "West"}, "local": {}})
    source = Consortium(study, work="a").weights("transfer", "west")
    np.testing.assert_array_equal(flat(source), flat(Consortium(study, work="b").weights("local", "west")))


def test_arms_that_differ_share_no_model(tmp_path):
    methods = {"local": {}, "slow": {"type": "local", "training": {"learning_rate": 0.001}}}
    sites = Consortium(write_study(tmp_path, methods=methods))
    assert not np.array_equal(flat(sites.weights("local", "west")), flat(sites.weights("slow", "west")))


def test_rounds_do_not_show_in_a_model_trained_alone(tmp_path):
    study = write_study(tmp_path, training={"lr_decay": 0.9})
    whole = Consortium(study, work="a", training__rounds=1, training__local_epochs=6).weights("pooled")
    np.testing.assert_array_equal(flat(Consortium(study, work="b").weights("pooled")), flat(whole))


def test_many_simulated_sites_train_several_rounds_to_a_task_and_resume_to_the_same_models(tmp_path, monkeypatch):
    study, asked = write_study(tmp_path, methods={"local": {}}, training={"rounds": 7}), []
    plain = Consortium(study, work="plain").weights("local", "west")
    monkeypatch.setattr(method, "_SITES_TO_A_ROUND", 1)

    def note(site, request, reply):
        if site == "west" and isinstance(task := decode(request, TASKS), TrainAlone):
            asked.append(task.round)
            if asked == [1, 4]:
                raise KeyboardInterrupt

    (stopped := Consortium(study)).tap(note)
    with pytest.raises(KeyboardInterrupt):
        stopped.fit("local")
    (resumed := Consortium(study)).tap(note)
    np.testing.assert_array_equal(flat(resumed.weights("local", "west")), flat(plain))
    assert asked == [1, 4, 4, 7]


def test_majority_predicts_the_training_shares(tmp_path):
    table = patients().assign(outcome=np.resize(["yes", "no", "no", "no"], 260))
    sites = Consortium(write_study(tmp_path, table, methods={"majority": {}}, privacy=NO_RULES))
    np.testing.assert_allclose(np.exp(sites.weights("majority")["logits"]), [[0.75, 0.25]] * 3)


@pytest.mark.slow
@pytest.mark.parametrize(("arm", "site", "key"), [("local", "south", "south"), ("fedavg", "shared", "all")])
def test_keep_best_keeps_the_weights_of_the_best_epoch_and_patience_stops(tmp_path, arm, site, key):
    study = write_study(tmp_path, training=OVERFITS, evaluation={"validation": 0.2})
    patient = Consortium(study, training__keep_best="loss", training__patience=3)
    losses, kept = patient.fit(arm).history[key]["validation/loss"], patient.fit(arm).kept[key]
    assert kept.tolist() == (np.nanargmin(losses, axis=0) + 1).tolist() and len(set(kept)) > 1
    assert (~np.isnan(losses)).sum(axis=0).tolist() == (kept + 3).tolist()
    for trial, epochs in enumerate(kept.tolist()):
        plain = Consortium(study, work=f"plain{trial}", training__rounds=epochs).weights(arm, site)
        np.testing.assert_allclose(flat(patient.weights(arm, site))[trial], flat(plain)[trial], atol=1e-5)


def test_the_loss_breaks_ties_and_stands_in_for_an_undefined_metric():
    nan = np.nan
    # Trials: F1 peaks in epoch 2; is always 0; is undefined; there are no validation rows.
    f1 = [[0.2, 0, nan, nan], [0.9, 0, nan, nan], [0.5, 0, nan, nan]]
    loss = [[0.1, 0.6, 0.3, nan], [0.7, 0.4, 0.5, nan], [0.2, 0.5, 0.6, nan]]
    best = Best.before_training({"w": np.zeros(4)}, 4)
    for epoch in (1, 2, 3):
        figures = {"validation/f1": np.array(f1[epoch - 1]), "validation/loss": np.array(loss[epoch - 1])}
        best = best.after(epoch, {"w": np.full(4, epoch)}, figures, Training(keep_best="f1"), outcome_of())
    assert best.weights["w"].tolist() == best.epoch.tolist() == [2, 2, 1, 3]
