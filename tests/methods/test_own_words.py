"""What models and methods say of themselves, above all those from another package, as this file's are."""

import pytest
from studies import write_study

import fedstudy
from fedstudy.methods.incremental import Incremental
from fedstudy.methods.network.fedavg import FedAvg
from fedstudy.models.trees.boosting import Boosting
from fedstudy.study.catalogue import METHODS, MODELS


class Silent(FedAvg):
    trim: float = 0.2


class Spoken(FedAvg):
    keeps_dp = True

    def describe(self):
        return f"{super().describe()} of trimmed changes"


class Touring(Incremental):
    pass


class Stumps(Boosting):
    pass


def arm_of(folder, method, model):
    study = write_study(folder, model={"hidden": None} | model, methods={"arm": method})
    return fedstudy.load_study(study).variants[0].arms["arm"]


@pytest.mark.parametrize(("name", "kind"), [*METHODS.items(), *MODELS.items()])
def test_every_built_in_has_words_of_its_own(name, kind):
    assert f"“{name}”" not in kind.model_construct(type=name, name="resnet18").describe()


def test_a_subclass_that_says_nothing_is_not_described_as_its_parent():
    method = Silent(type="trimmed")
    assert method.describe().startswith("“trimmed” (") and "trim = 0.2" in method.describe()
    assert method.summary() == f"It uses {method.describe()}."
    assert Stumps(type="stumps").describe_visiting().startswith("“stumps” (trees = 100")


def test_a_subclass_can_build_on_its_parents_words_and_keeps_their_options(tmp_path):
    method = Spoken(type="trimmed", weighting="equal")
    arm = arm_of(tmp_path, {"type": "fedavg"}, {"type": "svm"}).model_copy(update={"method": method})
    assert arm.describe_method() == "federated averaging of trimmed changes, with sites weighted equally"
    assert method.summary() == "It uses federated averaging of trimmed changes."


def test_a_method_is_refused_under_dp_unless_it_vouches_for_it():
    (problem,) = Silent(type="trimmed").dp_problems()
    assert "trimmed" in problem.cause and not list(Spoken(type="trimmed").dp_problems())
    (problem,) = Touring(type="touring", order=["north", "south"]).dp_problems()
    assert "touring" in problem.cause and not list(Incremental(type="incremental", order=["north"]).dp_problems())


@pytest.mark.parametrize(
    ("method", "model", "tasks"),
    [
        ("exact", "logistic", {"SumRows", "CountForProducts", "SizeUpFit", "SetUpFit", "SumLosses", "TurnSlopesBack"}),
        ("exact", "boosting", {"KeepBins", "CountInBins", "SumGradients"}),
        ("local", "boosting", {"SumAlone", "ReleasePredictor"}),
        ("local", "svm", {"TrainAlone", "ReleasePredictor"}),
    ],
)
def test_an_arm_leads_only_to_the_tasks_that_its_model_needs(tmp_path, method, model, tasks):
    assert {task.__name__ for task in arm_of(tmp_path, {"type": method}, {"type": model}).tasks} == tasks


def test_a_site_is_told_of_its_row_in_the_totals_only_where_there_are_totals(tmp_path):
    model = {"type": "logistic", "site_intercepts": True}
    by_site, sums = arm_of(tmp_path / "exact", {"type": "exact"}, model).disclosures("north")
    assert "a row for each site" in by_site and "their products" in sums
    assert not list(arm_of(tmp_path / "local", {"type": "local"}, model).disclosures("north"))
