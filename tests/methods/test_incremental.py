import json

import numpy as np
import pytest
from consortium import Consortium, flat
from studies import NO_RULES, patients, train, write_study

from fedstudy import StudyError
from fedstudy.federation.wire import decode
from fedstudy.methods.alone import TrainAlone
from fedstudy.study.catalogue import TASKS


def uneven():
    """South has the most cases, though north has the most patients, and west has none."""
    outcomes = ["yes"] * 20 + ["no"] * 100 + ["yes"] * 50 + ["no"] * 30 + ["no"] * 60
    return patients().assign(outcome=outcomes)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ({}, [("south", 6), ("north", 6)]),
        ({"order": ["west", "North", "south"]}, [("north", 6), ("south", 6)]),
        ({"cycles": 2}, [("south", 3), ("north", 3)] * 2),
    ],
)
def test_the_model_is_handed_on_in_order_within_the_epoch_budget(tmp_path, method, expected):
    sites, tasks = Consortium(write_study(tmp_path, uneven(), methods={"incremental": method})), []
    sites.tap(lambda site, request, reply: tasks.append((site, decode(request, TASKS))))
    final = sites.fit("incremental").shared
    visits = [(site, task) for site, task in tasks if isinstance(task, TrainAlone) and task.round == 1]
    assert [(site, task.epochs) for site, task in visits] == expected
    left = [sites.sites[site].store.read(task.name_at(sites.sites[site]), type(final)) for site, task in visits]
    for handed, taken in zip(left, [*(task.borrowed.predictor for _, task in visits[1:]), final], strict=True):
        np.testing.assert_array_equal(flat(handed.weights), flat(taken.weights))


def test_cycles_at_one_site_with_sgd_are_local_training(tmp_path):
    methods, training = {"local": {}, "incremental": {"cycles": 4}}, {"optimizer": "sgd", "lr_decay": 0.8}
    sites = Consortium(write_study(tmp_path, patients({"north": 90}), methods=methods, training=training))
    np.testing.assert_array_equal(flat(sites.weights("incremental")), flat(sites.weights("local", "north")))


def test_a_site_of_one_class_is_skipped_with_a_notice(tmp_path):
    results = train(write_study(tmp_path, uneven(), methods={"incremental": {}}))
    notices = json.loads((results.folder / "run.json").read_text())["variants"]["main"]["notices"]
    assert any("It skips west" in notice["text"] for notice in notices)
    table = patients().assign(outcome=lambda table: np.where(table["hospital"] == "north", "yes", "no"))
    with pytest.raises(StudyError, match="Every site holds one class"):
        train(write_study(tmp_path / "apart", table, methods={"incremental": {}}))


def test_a_trial_whose_only_case_is_tested_passes_the_site_by(tmp_path):
    table = patients({"north": 100, "south": 10})
    table.loc[100:, "outcome"] = ["yes"] + ["no"] * 9
    sites = Consortium(
        write_study(tmp_path, table, methods={"incremental": {}}, evaluation={"repeats": 12}, privacy=NO_RULES)
    )
    has_case = [sites.training_rows("south", trial).labels.any() for trial in range(12)]
    assert not all(has_case) and (sites.fit("incremental").kept["south"] > 0).tolist() == has_case


def test_leaving_out_the_only_site_with_both_classes_is_refused(tmp_path):
    table = patients()
    table["outcome"] = table["hospital"].map({"south": "no", "west": "yes"}).fillna(table["outcome"])
    evaluation = {"repeats": 1, "leave_one_site_out": True}
    with pytest.raises(StudyError, match="With north left out, every site holds one class"):
        train(write_study(tmp_path, table, methods={"incremental": {}}, evaluation=evaluation))


def test_the_labels_of_a_fixed_test_set_decide_neither_the_order_nor_who_is_skipped(tmp_path):
    table = patients({"north": 90, "south": 90, "west": 60})
    table["part"] = np.resize(["train", "test", "test"], len(table))
    table.loc[(table["hospital"] == "west") & (table["part"] == "train"), "outcome"] = "no"
    fits = []
    for many_cases in ("north", "south"):
        table.loc[table["part"] == "test", "outcome"] = (
            table["hospital"].isin([many_cases, "west"]).map({True: "yes", False: "no"})
        )
        study = write_study(tmp_path / many_cases, table, data={"split": "part"}, methods={"incremental": {}})
        fits.append(Consortium(study).fit("incremental"))
    np.testing.assert_array_equal(*(flat(fit.shared.weights) for fit in fits))
    assert "It skips west" in fits[0].remarks[0]
