"""A patient's value, or a small count, from Table 1 by outcome. Each attempt must work only with the guards off."""

import numpy as np
import pytest
from published import COLUMN, keys_for, with_risks
from studies import one, patients, rows

from fedstudy.testing.eavesdropper import TOTAL

UNTRAINED = {"methods": {"majority": {}}, "evaluation": {"repeats": 1}}
THREE, TWO = {"north": 120, "south": 80, "west": 60}, {"north": 120, "west": 80}
DOSE = 13.8231


def replies(hub):
    """Yields each task with the arrays of its total, or of one site's own reply."""
    yield from ((heard, heard.body["arrays"]) for heard in hub.of("SumByOutcome"))
    yield from ((heard, heard.body["sums"]) for heard in hub.of("ShowByOutcome"))


def powers(heard, arrays, name):
    return arrays["powers"][:, list(heard.task.centres).index(name)]


def cases_at(table, site, count):
    return rows(table, hospital=site, outcome="yes").index[:count]


@pytest.mark.parametrize("sizes", [THREE, TWO])
@pytest.mark.parametrize("others", [np.nan, 0])
@pytest.mark.slow
def test_the_value_of_the_one_case_who_has_any(scene, sizes, others):
    table = patients(sizes, gaps=0)
    table.loc[table["outcome"] == "yes", "dose"] = others
    table.loc[cases_at(table, "west", 1), "dose"] = DOSE
    hub, sums = scene.run(table, **UNTRAINED), []
    for heard, arrays in replies(hub):
        if "dose" in heard.task.centres:
            (count, first, _), centre = powers(heard, arrays, "dose")[1], heard.task.centres["dose"]
            sums.append(count * centre + first * (1 + abs(centre)))
    assert np.isclose(sums, DOSE, atol=1e-4).any() != scene.guarded
    assert rows(hub.results.cohort_by_outcome, item="dose", statistic="mean")["value"].notna().any() != scene.guarded


@pytest.mark.parametrize("sizes", [THREE, TWO])
def test_the_few_cases_of_a_common_level(scene, sizes):
    table = patients(sizes, gaps=0)
    table.loc[table["outcome"] == "yes", "stage"] = np.resize(["II", "III"], (table["outcome"] == "yes").sum())
    table.loc[cases_at(table, "west", 2), "stage"] = "I"
    hub = scene.run(table, **UNTRAINED)
    counts = rows(hub.results.cohort_by_outcome, item="stage", statistic="count").pivot(
        index="level", columns="class", values="value"
    )
    level = one(hub.results.cohort, site="all", item="stage", level="I")["value"]
    cases = one(hub.results.cohort, site="all", section="label", level="yes")["value"]
    attempts = [counts["yes"]["I"], level - counts["no"]["I"], cases - counts["yes"].drop("I").sum()]
    assert [found == 2 for found in attempts] == [not scene.guarded] * 3
    assert rows(hub.results.cohort_by_outcome, item="sex")["value"].notna().all()


def test_a_sites_few_gaps_from_the_count_beside_its_sums(scene):
    table = patients(TWO, gaps=0)
    table.loc[cases_at(table, "west", 2), "age"] = np.nan
    hub, recorded = (
        scene.run(table, masks=False, **UNTRAINED),
        rows(table, hospital="west", outcome="yes")["age"].count(),
    )
    counts = [
        powers(heard, arrays, "age")[1, 0]
        for heard, arrays in replies(hub)
        if heard.site == "west" and "age" in heard.task.centres
    ]
    assert (recorded in counts) != scene.guarded


@pytest.mark.slow
def test_a_sites_few_cases_in_a_subgroup_from_the_total_less_the_other_sites(scene):
    table = with_risks()
    table.loc[cases_at(table, "west", None), "sex"] = "m"
    table.loc[cases_at(table, "west", 2), "sex"] = "f"
    hub = scene.run(table, **keys_for(table, {"column": COLUMN}, evaluation={"subgroups": ["sex"]}))
    shown = sum(heard.body["levels"][0]["patients"][0, 2] for heard in hub.of("ScoreSubgroups") if heard.site != "west")
    # The two numbers have two cells each, and then come the women.
    totals = [arrays["cells"][1, 0, 4] for heard, arrays in replies(hub) if heard.site == TOTAL]
    totals.append(one(hub.results.cohort_by_outcome, item="sex", level="f", **{"class": "yes"})["value"])
    assert shown > 0 and [total - shown == 2 for total in totals] == [not scene.guarded] * len(totals)
