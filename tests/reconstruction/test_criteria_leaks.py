"""Two studies whose inclusion criteria differ by a patient or two give those patients away only with the guards off."""

import numpy as np
import pytest
import tomlkit
from eavesdropping import Handlers
from reconstruction.test_known_leaks import AGE, ALL_ROWS, is_planted, planted, table_one
from studies import rows

from fedstudy.evaluation.cohort.census import Tallies, table_sizes
from fedstudy.study.loading.load import load_study

pytestmark = pytest.mark.slow

SMALL = {"model": {"type": "logistic", "hidden": None}, "methods": {"exact": {}}, "evaluation": ALL_ROWS}
WOMEN = {"column": "sex", "one_of": ["f"]}


@pytest.fixture
def sites():
    """The guard is in the handler, so real processes would only take longer."""
    return Handlers()


def under(scene, name, *criteria):
    study = tomlkit.parse(scene.sites.study.read_text())
    study["data"]["include"] = list(criteria)
    scene.sites.study.write_text(tomlkit.dumps(study))
    scene.sites.approve()
    return scene.sites.run(name)


def counted_for_the_hub(hub, study):
    """The totals by criterion, as the hub receives them before anything is hidden."""
    counts = hub.of("CountCohort")[-1].body["arrays"]["tallies"][0]
    sizes = table_sizes(load_study(study).variants[0].schema.described)
    return np.array(Tallies(sizes, counts).by_table(counts)["criteria/records"])


@pytest.mark.parametrize("order", [1, -1], ids=["narrowed", "widened"])
def test_the_patient_between_two_bounds_from_two_table_ones(scene, order):
    scene.prepare(planted()[0], **SMALL)
    sums = {}
    for key in ["at_most", "below"][::order]:
        sums[key] = table_one(under(scene, key, {"column": "age", key: AGE}).results, "all")
    assert np.isfinite(sums["at_most"] - sums["below"]).all()
    assert is_planted(sums["at_most"] - sums["below"]) != scene.guarded


@pytest.mark.parametrize("order", [1, -1], ids=["narrowed", "widened"])
def test_that_patients_sex_from_the_count_of_the_next_criterion(scene, order):
    scene.prepare(planted(sex="m")[0], **SMALL)
    left = {}
    for key in ["at_most", "below"][::order]:
        hub = under(scene, key, {"column": "age", key: AGE}, WOMEN)
        flow = rows(hub.results.cohort, site="all", section="flow", statistic="records").set_index("item")["value"]
        shown = flow[["criterion_1", "criterion_2"]].to_numpy()
        counts = counted_for_the_hub(hub, scene.sites.study) if scene.guarded else shown
        left[key] = flow["included"] + np.cumsum([0, *counts[::-1]])
    # Those who are included, who are young enough, and who were read.
    apart = np.rint(left["at_most"] - left["below"]).tolist()
    assert all(one == 0 or abs(one) >= 5 for one in apart) if scene.guarded else apart == [0, 1, 0]
    again = under(scene, "again", {"column": "age", key: AGE}, WOMEN)
    assert again.results.cohort.equals(hub.results.cohort)


@pytest.mark.parametrize("order", [1, -1], ids=["narrowed", "widened"])
def test_that_patients_sex_from_whether_the_cohort_of_women_changes(scene, order):
    """With the guards on, a man between the bounds has the effect that a woman would have."""
    table, at = planted()
    table.loc[table["hospital"] == "west", "sex"] = "f"
    table.loc[at, "sex"] = "f" if order < 0 else "m"
    scene.prepare(table, **SMALL)
    sizes = set()
    for key in ["at_most", "below"][::order]:
        cohort = under(scene, key, WOMEN, {"column": "age", key: AGE}).results.cohort
        sizes.add(rows(cohort, site="west", item="included", statistic="records")["value"].item())
    assert (len(sizes) == 2) == ((order > 0) == scene.guarded)


def test_a_small_count_from_the_size_in_a_study_with_no_criteria(scene):
    table, at = planted()
    table.loc[[at, at + 1], "age"] = 15
    scene.prepare(table, **SMALL)
    narrow = under(scene, "narrow", {"column": "age", "at_least": 18}, WOMEN).results
    whole, found = under(scene, "whole").results, []
    for site in ("west", "all"):
        ours, theirs = (
            rows(one.cohort, site=site, statistic="records").set_index("item")["value"] for one in (narrow, whole)
        )
        found += [ours["criterion_1"], theirs["included"] - ours["included"] - ours["criterion_2"]]
    assert np.isnan(found).all() if scene.guarded else found == [2] * 4
