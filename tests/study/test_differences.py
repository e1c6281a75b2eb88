"""A stored study has every setting written out, and two are compared key by key."""

from studies import COLUMNS, write_study

from fedstudy import load_study
from fedstudy.models.neural.svm import Svm
from fedstudy.models.training import Training
from fedstudy.study.differences import differences

ONCE = {"repeats": 1, "validation": 0.2}


def between(study, changes):
    return list(map(str, differences(load_study(study).resolved(), load_study(study, changes).resolved())))


def test_candidates_and_an_ensembles_base_are_written_out(tmp_path):
    select = {"over": {"model": [{"type": "mlp"}, {"type": "svm"}]}}
    study = write_study(tmp_path, methods={"ensemble": {"base": "fedprox"}}, evaluation=ONCE, select=select)
    (variant,) = load_study(study).resolved()["variants"].values()
    _, second = variant["select"][0]["candidates"].values()
    for arm in (second["tried"]["ensemble"], second["chosen"]["ensemble"]):
        assert arm["model"] == Svm(type="svm").model_dump() and arm["training"].keys() == Training.model_fields.keys()
        assert arm["base"]["mu"] > 0
    assert variant["evaluation"]["subgroups"] == [] and variant["explain"]["examples"] == 1


def test_a_difference_is_given_once_and_names_its_variants_unless_all_have_it(tmp_path):
    variants, select = {"a": {"seed": 1}, "b": {"seed": 2}}, {"over": {"model.hidden": [[2], [3]]}}
    study = write_study(tmp_path, methods={"fedavg": {}}, evaluation=ONCE, variants=variants, select=select)
    assert between(study, {"training.rounds": 4, "variants.b.seed": 3}) == [
        "methods.fedavg.training.rounds was 3, and is now 4",
        "seed (in b) was 2, and is now 3",
    ]


def test_the_order_of_columns_is_a_difference(tmp_path):
    assert between(write_study(tmp_path), {"data.columns": dict(reversed(COLUMNS.items()))}) == [
        "data.columns was in the order age, dose, sex, stage, and is now in the order stage, sex, dose, age"
    ]
