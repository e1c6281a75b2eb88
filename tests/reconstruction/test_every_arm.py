"""Every method, with every model that it accepts, must keep a marked patient. Being in the catalogue is enough."""

import numpy as np
import pytest
from eavesdropping import numbers, numbers_in
from studies import COLUMNS, every_pair, patients, train

from fedstudy.study.catalogue import METHODS

pytestmark = pytest.mark.slow

ARMS = every_pair()
MARK = 7_340_033.0  # the one patient's value of a column that is 0 for all the others
LARGEST = 150


def reveals(found):
    """Whether some number is the mark, or its share of any number of patients."""
    with np.errstate(divide="ignore", over="ignore"):
        patients = MARK / np.abs(found[np.isfinite(found)])
    patients = patients[(patients > 0.5) & (patients < 3 * LARGEST)]
    return bool((np.abs(patients / patients.round() - 1) < 1e-9).any())


@pytest.fixture(scope="module")
def released(shared_scene):
    """What the hub heard, and the results of a simulation, which has every arm's models."""
    table = patients({"north": LARGEST, "south": 100, "west": 80}).assign(marker=0.0, part="train")
    table.loc[3::5, "part"], table.loc[4::5, "part"] = "validation", "test"
    table.loc[0, "marker"] = MARK
    changes = {
        "data": {"columns": COLUMNS | {"marker": {"type": "number"}}, "split": "part"},
        "preprocess": {"impute": "mean"},
        "model": {"hidden": None},
        "training": {"rounds": 1, "local_epochs": 1},
        "evaluation": {"repeats": 1, "reference": "local-mlp"},
    }
    return shared_scene.run(table, methods=ARMS, **changes), train(shared_scene.sites.study)


@pytest.mark.parametrize("name", ARMS)
def test_the_one_value_of_a_nearly_constant_column_stays_at_its_site(released, guarded, name):
    hub, simulated = released
    own = [one for one in hub.heard if getattr(one.task, "arm", "") == name]
    # The hub also knows what it sent, which holds any preprocessing that this arm shares with an earlier one.
    sent = [one.task.model_dump(context=arrays) and arrays for one in own for arrays in [{}]]
    assert bool(own) != METHODS[ARMS[name]["type"]].is_pooled
    folders = [results.folder / "models" / "main" / name for results in (hub.results, simulated)]
    assert reveals(np.concatenate([numbers([one.body for one in own] + sent), *map(numbers_in, folders)])) != guarded


def test_nor_is_it_in_a_table_or_any_other_reply(released, guarded):
    hub, _ = released
    assert reveals(numbers([one.body for one in hub.heard if not hasattr(one.task, "arm")])) != guarded
    assert reveals(numbers_in(hub.results.folder)) != guarded
