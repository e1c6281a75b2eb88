"""Multiple imputation sums over the rows with and without a gap, many times. No difference of those is a patient."""

from itertools import combinations

import numpy as np
import pytest
from eavesdropping import Handlers
from gaps import COLUMNS, settings, whole

from fedstudy.preprocess.imputation.conditional_model import ModelSums, from_triangle
from fedstudy.testing.sample_study import OUTCOMES

SIZES = {"north": 150, "south": 120, "west": 100}
AGE, DOSE, PLANTED = 101.37, 33.82, 300
NUMBER = OUTCOMES["number"] | {"label": "amount"}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sites():
    """The sums are the same over the network, which other reconstructions cover."""
    return Handlers()


def planted():
    """Age and dose are the first two columns, and west's patient stands out in both."""
    table = whole(SIZES).assign(dose=np.random.default_rng(1).normal(10, 4, sum(SIZES.values())))
    table.loc[PLANTED, ["age", "dose"]] = AGE, DOSE
    return table


def run(scene, table, imputations=2, columns=COLUMNS, **changes):
    data = NUMBER | {"columns": {"age": {"type": "number"}, "dose": {"type": "number"}} | columns}
    changes = settings(data=data, model={"type": "linear"}, preprocess={"imputations": imputations}, **changes)
    return scene.run(table, **changes)


def curvatures(hub, column):
    """Yields each pass's Hessian of a column's model at a variance of 1, and the units of age and dose."""
    for one in hub.of("Summarise"):
        if f"curvature of column {column}" in one.body["arrays"]:
            sums, fitted = ModelSums.at(one.body["arrays"], column).pick(0), one.task.fitted
            hessian = from_triangle(sums.curvature, sums.gradients.shape[1])
            yield hessian * fitted[f"chain_variance of column {column}"].mean(), fitted["number_units"][0, :2]


def is_away_as_planted(away, table):
    """A model's Hessian is about each site's means, which Table 1 gives."""
    means = table.query("hospital == 'west'")[["age", "dose"]].mean()
    return np.allclose(away + means, [AGE, DOSE], rtol=0, atol=0.7)


def products(hub, arm="exact"):
    """Returns the last cross products [fit, column, column] of every set, and a way to age and dose from a row."""
    heard = hub.of("SumRows", arm)
    last = [one for one in heard if len(one.body["arrays"]["hessian"]) == len(heard[0].body["arrays"]["hessian"])][-1]
    centre, factor = (last.task.predictor.preprocessing[name][0, :2] for name in ("centre", "factor"))
    return last.body["arrays"]["hessian"], lambda row: row[1:3] / row[0] / factor + centre


def records_in(difference, record):
    return [record(row) for row in difference if abs(row[0]) > 1e-6]


def test_the_one_patient_of_a_level_who_has_a_column_from_that_columns_model(scene):
    table = planted()
    table.loc[[PLANTED, *range(10, 70, 10)], "stage"] = "IV"
    table.loc[10:60, "marker"] = np.nan
    stage = COLUMNS["stage"] | {"levels": ["I", "II", "III", "IV"]}
    hub = run(scene, table, columns=COLUMNS | {"stage": stage})
    found = [row[1:3] / row[at] * units for own, units in curvatures(hub, 2) for at, row in enumerate(own) if row[at]]
    assert found and any(is_away_as_planted(away, table) for away in found) != scene.guarded


def test_the_one_patient_by_whom_two_columns_gaps_differ_from_their_two_models(scene):
    table = planted().assign(assay=np.random.default_rng(2).normal(size=sum(SIZES.values())))
    table.loc[::7, ["marker", "assay"]] = np.nan
    table.loc[PLANTED, "assay"] = np.nan
    hub = run(scene, table, columns=COLUMNS | {"assay": {"type": "number"}})
    found = []
    for (first, units), (second, _) in zip(curvatures(hub, 2), curvatures(hub, 5), strict=True):
        gone = (first - second)[1:3, 1:3]
        found.append(gone[0] / np.sqrt(abs(gone[0, 0])) * units)
    assert len(found) == 8 and any(is_away_as_planted(away, table) for away in found) != scene.guarded


def test_the_one_patient_with_a_gap_from_two_completed_sets_or_from_an_arm_that_fills_medians(scene):
    table = planted()
    table.loc[PLANTED, "marker"] = np.nan
    hub = run(scene, table, methods={"exact": {}, "median": {"type": "exact", "preprocess": {"impute": "median"}}})
    (sets, record), (plain, _) = products(hub), products(hub, "median")
    for other in (sets[-1], plain[0]):
        found = records_in(sets[0] - other, record)
        assert any(np.allclose(one, [AGE, DOSE]) for one in found) != scene.guarded


def test_a_patient_whose_imputed_level_differs_between_two_sets(scene):
    table = planted()
    table.loc[::31, "smoker"] = np.nan
    sets, record = products(run(scene, table, imputations=30))
    lacking = table[table["smoker"].isna()][["age", "dose"]].to_numpy()
    found = [one for first, second in combinations(sets, 2) for one in records_in(first - second, record)]
    assert any(np.isclose(lacking, one).all(axis=1).any() for one in found) != scene.guarded


def test_the_one_patient_of_a_level_among_those_with_a_gap_from_many_sets(scene):
    """That level's product with the column follows the patient's imputed value, which then picks out their record."""
    table = planted()
    table.loc[PLANTED, "stage"] = "III"
    table.loc[[PLANTED, *table.query("stage == 'I' and smoker == 'no'").index[:14]], "marker"] = np.nan
    table.loc[PLANTED, "smoker"] = "no"
    sets, record = products(run(scene, table, imputations=60))
    rows = sets[:, 3] - sets[:, 3].mean(axis=0)
    assert len(sets) == 60 and rows[:, 0].std() > 1
    pull = rows[:, -1] @ rows
    found = record(np.append(pull[-1], pull[1:3])) if pull[-1] > 1e-9 else np.zeros(2)
    assert np.allclose(found, [AGE, DOSE], rtol=0, atol=[12, 5]) != scene.guarded
