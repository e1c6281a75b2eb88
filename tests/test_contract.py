"""What every method must do with every model that it accepts. Being in the catalogue is enough to be tested."""

import numpy as np
import pytest
from consortium import Consortium
from sklearn.metrics import accuracy_score
from studies import COLUMNS, every_pair, one, patients, train, write_study

import fedstudy
from fedstudy.data.records import Part

ARMS = every_pair()
every_arm = pytest.mark.parametrize("name", ARMS)


def study_of(folder, table, classes, data=(), **changes):
    usual = {
        "data": {"classes": list(classes), "columns": COLUMNS | {"months": {"type": "number"}}} | dict(data),
        "model": {"hidden": None},
        "training": {"batch_size": 32},
        "methods": ARMS,
        # Redrawn test rows need no bootstrap, which would take longer than all the training.
        "evaluation": {"repeats": 2, "test": 0.33, "validation": 0.1, "reference": "local-mlp"},
    }
    return write_study(folder, table, **(usual | changes))


def cohort(classes):
    """With gaps, collinear columns, a site of one class, and a level that only one site has."""
    table = patients({"north": 300, "south": 150, "tiny": 6}, classes=classes)
    table.loc[table["hospital"] == "tiny", "outcome"] = classes[0]
    table.loc[table["hospital"] != "north", "sex"] = "f"
    table = table.assign(months=table["age"] * 12)
    # A saved model gives no risk for an emptier row.
    return table[table.isna().sum(axis=1) <= 2].reset_index(drop=True)


@pytest.fixture(scope="module", params=[("no", "yes"), ("low", "middle", "high")], ids=["two", "three"])
def finished(request, tmp_path_factory):
    """The results, and the first trial's test rows at one site. One report of so many arms is enough."""
    folder, table = tmp_path_factory.mktemp("contract"), cohort(request.param)
    study = study_of(folder, table, request.param)
    sites = Consortium(study)
    tested = table.iloc[sites.sites["north"].rows(sites.trials[0], Part.TEST).patients]
    return (fedstudy.run if len(request.param) == 2 else train)(study, folder / "out"), tested


@every_arm
def test_it_learns(finished, name):
    auroc = one(finished[0].summary, method=name, site="north", metric="auroc")["mean"]
    assert auroc == 0.5 if name.startswith("majority") else auroc > 0.55


@every_arm
def test_its_saved_model_gives_the_reported_result(finished, name):
    results, tested = finished
    folder = results.folder / "models" / "main" / name
    model = fedstudy.load_model(folder if (folder / "model.json").exists() else folder / "north")
    risks = model.predict_proba(tested)
    np.testing.assert_allclose(risks.sum(axis=1), 1)
    reported = one(results.metrics, method=name, site="north", metric="accuracy", repeat=0)["value"]
    assert accuracy_score(tested["outcome"], np.array(model.classes)[risks.argmax(axis=1)]) == pytest.approx(reported)


def test_no_fit_depends_on_test_rows_row_order_or_a_repeated_task(tmp_path):
    table = cohort(("no", "yes"))
    table["part"] = np.resize(["train", "train", "test"], len(table))
    fixed = {
        "data": {"split": "part"},
        "evaluation": {"repeats": 1, "seeds": 2, "validation": 0.1},
        "training": {"rounds": 2, "local_epochs": 1},
    }
    before = Consortium(study_of(tmp_path / "a", table, ("no", "yes"), **fixed)).fitted_bytes()
    other, tested = patients({"x": len(table)}, seed=7, gaps=0.3), table["part"] == "test"
    table.loc[tested, list(COLUMNS)] = other.loc[tested, list(COLUMNS)]
    twice = Consortium(study_of(tmp_path / "b", table.sample(frac=1, random_state=0), ("no", "yes"), **fixed))
    twice.tap(lambda site, request, reply: twice.sites[site].handle(request))
    assert [key for key, fitted in twice.fitted_bytes().items() if fitted != before[key]] == []
