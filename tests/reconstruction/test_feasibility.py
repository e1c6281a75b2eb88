"""A rough count, given before all sites have approved, must not undo the cover that a site gives another later."""

import pytest
from hospitals import Hospitals
from studies import patients

from fedstudy import load_study
from fedstudy.runner.planning.deployment import Deployment

KEYS = {"methods": {"majority": {}}, "evaluation": {"repeats": 1}}


def rough(sites, site):
    deployment = Deployment(load_study(sites.study), sites)
    return deployment.size_at(deployment.study.variants[0], site)


def with_cases(cases):
    table = patients(dict.fromkeys(cases, 100), gaps=0)
    return table.assign(outcome=["yes" if at < count else "no" for count in cases.values() for at in range(100)])


@pytest.mark.parametrize("guarded", [True, False])
def test_a_hidden_count_of_cases_from_the_total_less_the_rough_counts(tmp_path, guarded):
    cases = {"north": 43, "south": 39, "west": 2}
    sites = Hospitals(tmp_path, with_cases(cases), "" if guarded else "min_count = 1", **KEYS)
    early = [rough(sites.approve(sites=[site]), site) for site in ("north", "south")]
    assert [one.patients for one in early] == [100, 100]
    assert (sum(cases.values()) - sum(one.events for one in early) == 2) != guarded
    assert all(one.events % 10 == 0 for one in early) == guarded


def test_a_rough_count_is_near_proves_no_edge_and_stays_the_same_when_asked_again(tmp_path):
    sites = Hospitals(tmp_path, with_cases({f"site{at}": 44 for at in range(12)}), **KEYS).approve()
    answers = [rough(sites, site).events for site in sites.kits]
    assert {40, 50} <= set(answers) <= {30, 40, 50, 60}
    revised = sites.approve("evaluation.repeats=2")
    deployment = Deployment(load_study(revised.study, {"evaluation.repeats": 2}), revised)
    assert [deployment.size_at(deployment.study.variants[0], site).events for site in sites.kits] == answers


def test_a_tiny_site_gives_only_its_size(tmp_path):
    sites = Hospitals(tmp_path, patients({"north": 100, "tiny": 3}), **KEYS).approve(sites=["tiny"])
    assert (rough(sites, "tiny").patients, rough(sites, "tiny").events) == (3, None)


@pytest.mark.parametrize("guarded", [True, False])
def test_one_precise_age_among_whole_ones_from_a_sites_mean(tmp_path, guarded):
    table = patients({"north": 100, "south": 100, "west": 100, "island": 13}, gaps=0).round({"age": 0})
    table.loc[table.index[-1], "age"] = 88.37
    summary = Hospitals(tmp_path, table, "" if guarded else "min_count = 1", **KEYS).approve().plan().summaries[0]
    mean = summary.sites["island"].columns["age"].figures["mean"]
    assert mean == pytest.approx(table["age"][-13:].mean(), abs=0.051)
    assert (round(mean * 13 % 1, 4) == 0.37) != guarded
