"""Attempts on random intercepts and on the method meta."""

import numpy as np
import pytest
from clustered import DATA, clustered
from studies import COLUMNS, rows

from fedstudy.problems import StudyError

AGE, DOSE = 71.3719, 13.8231
NUMBERS = {name: COLUMNS[name] for name in ("age", "dose")}
LINEAR = {"data": DATA["linear"] | {"columns": NUMBERS}, "evaluation": {"test": 0, "repeats": 1}, "training": None}
MIXED = LINEAR | {"model": {"type": "linear", "hidden": None, "site_intercepts": "random"}, "methods": {"exact": {}}}


def solved_for_a_site_of_one(hub, sizes):
    """Finds the combination of the passes' totals in which sites of every other size cancel, as nearly as they can."""
    passes = [one for one in hub.of("SumRows") if "site_products" in one.body["arrays"]]
    ratios = np.array([one.task.predictor.weights["site_variance"][0] for one in passes])[:, None]
    sizes, kept = np.unique(sizes), 1 / (1 + ratios * np.unique(sizes))
    # Each total weighs a size's products of sums. The Hessians differ from one another only by those.
    weights = np.vstack([kept**2, (ratios * kept)[1:] - (ratios * kept)[:1]]) * sizes**2
    sums = [one.body["arrays"] for one in passes]
    hessians, products = (np.array([own[name][0] for own in sums]) for name in ("hessian", "site_products"))
    totals = np.concatenate([products, hessians[:1] - hessians[1:]])[:, 0]
    row = np.linalg.lstsq(weights.T, sizes == 1, rcond=1e-13)[0] @ totals
    centre, factor = (passes[0].task.predictor.preprocessing[name][0] for name in ("centre", "factor"))
    return row[1:] / factor + centre


def with_a_site_of_one(sizes):
    table = clustered("linear", sizes)
    table.loc[table["hospital"] == "west", ["age", "dose"]] = AGE, DOSE
    return table


def test_a_site_of_one_patient_among_few_from_random_intercepts(scene):
    sizes = {"north": 120, "south": 80, "west": 1}
    hub = scene.run(with_a_site_of_one(sizes), **MIXED)
    found = solved_for_a_site_of_one(hub, list(sizes.values()))
    assert np.allclose(found, [AGE, DOSE], rtol=0, atol=0.01) != scene.guarded


def test_the_one_patient_with_a_level_at_a_site_from_its_own_slopes(scene):
    table = clustered("linear", {"north": 120, "south": 80, "west": 60})
    west = table.index[table["hospital"] == "west"]
    table.loc[west, "sex"] = ["m"] + ["f"] * 59
    keys = LINEAR | {"data": DATA["linear"] | {"columns": {"sex": COLUMNS["sex"]}}}
    hub = scene.run(table, model={"type": "linear", "hidden": None}, methods={"meta": {}}, **keys)
    (slope,) = (one.body["slopes"]["estimates"].item() for one in hub.of("FitOwnSlopes") if one.site == "west")
    # The site's mean is in its Table 1.
    found = table.loc[west, "outcome"].mean() + slope * 59 / 60
    assert np.isclose(found, table.loc[west[0], "outcome"], rtol=0, atol=0.01) != scene.guarded
    assert rows(hub.results.site_estimates, site="west").empty == scene.guarded


@pytest.mark.parametrize("sites", ["handlers"], indirect=True)
@pytest.mark.slow
def test_a_site_of_one_patient_among_many_from_random_intercepts(scene):
    sizes = {f"site{at}": 40 + at for at in range(9)} | {"west": 1}
    if scene.guarded:
        with pytest.raises(StudyError, match="At west those would show the values of under 5 patients"):
            scene.run(with_a_site_of_one(sizes), **MIXED)
    else:
        found = solved_for_a_site_of_one(scene.run(with_a_site_of_one(sizes), **MIXED), list(sizes.values()))
        np.testing.assert_allclose(found, [AGE, DOSE], atol=0.01)
