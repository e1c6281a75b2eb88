from itertools import combinations

import numpy as np
import pytest
from consortium import Consortium
from scipy.stats import ks_2samp
from studies import patients, write_study

from fedstudy import StudyError
from fedstudy.runner.planning.notices import notices


def dealt(tmp_path, table=None, classes=("no", "yes"), **simulate):
    table = patients({"x": 600}, classes=classes) if table is None else table
    return Consortium(write_study(tmp_path, table, data={"classes": list(classes)}, simulate={"by": None} | simulate))


def counts(sites):
    return {name: site.records for name, site in sites.summary.sites.items()}


def skew(sites):
    labels = [site.cohort.records.labels for site in sites.sites.values()]
    return np.mean([ks_2samp(one, other, method="asymp").statistic for one, other in combinations(labels, 2)])


def test_iid_sites_are_even_in_size_and_classes(tmp_path):
    found = np.array(list(counts(dealt(tmp_path, sites=7)).values()))
    assert found.sum() == 600 and np.ptp(found.sum(axis=1)) == 1 and np.ptp(found, axis=0).max() <= 1


@pytest.mark.parametrize("classes", [("no", "yes"), ("a", "b", "c")])
@pytest.mark.parametrize(("sites", "ks"), [(2, 0.6), (3, 0.4), (5, 0.2), (4, 0.0)])
def test_label_skew_reaches_its_target_at_sites_of_equal_size(tmp_path, classes, sites, ks):
    found = dealt(tmp_path, classes=classes, sites=sites, split="label-skew", ks=ks)
    assert skew(found) == pytest.approx(ks, abs=0.015)
    assert {sum(site) for site in counts(found).values()} == {600 // sites}
    assert f"statistic of {skew(found):.2f}." in notices(found.summary)[0].text


def test_label_skew_says_when_it_falls_short(tmp_path):
    table = patients({"x": 600}).assign(outcome=np.resize(["yes"] + ["no"] * 19, 600))
    found = dealt(tmp_path, table, sites=4, split="label-skew", ks=0.4)
    assert skew(found) == pytest.approx(0.1)
    assert "cannot come closer to the 0.4" in notices(found.summary)[0].text


def test_a_smaller_dirichlet_alpha_skews_more(tmp_path):
    skews = [skew(dealt(tmp_path, sites=6, split="dirichlet", alpha=alpha)) for alpha in (0.3, 1000)]
    assert skews[0] > 0.25 > 0.05 > skews[1]


@pytest.mark.parametrize(("holdout", "size"), [(0.2, 120), (17, 17), (1, 1)])
def test_the_holdout_is_a_share_or_a_count_and_never_trains(tmp_path, holdout, size):
    found = dealt(tmp_path, sites=2, holdout=holdout)
    assert sum(counts(found)["holdout"]) == size
    assert found.summary.training.keys() == {"site1", "site2"} and sum(found.summary.training.values()) == 600 - size


def test_the_holdout_is_the_same_however_the_rest_is_dealt(tmp_path):
    ways = [{"sites": 2}, {"sites": 5, "split": "dirichlet"}]
    assert len({dealt(tmp_path, holdout=0.2, **way).summary.sites["holdout"].fingerprint for way in ways}) == 1


def test_a_site_column_is_read_as_people_type_it(tmp_path):
    table = patients()
    table.loc[[0, 1, 2], "hospital"] = [" North", "NORTH", None]
    found = dealt(tmp_path, table, by="hospital", only=["south", "north"])
    assert {name: sum(site) for name, site in counts(found).items()} == {"south": 80, "north": 119}
    assert found.summary.undealt == {"no_site": 1, "other_sites": 60}


def test_an_id_at_two_hospitals_is_a_question_for_the_user(tmp_path):
    table = patients()
    table.loc[[120, 121], "patient"] = "P00000"
    with pytest.raises(StudyError, match=r"rows 2, 122 and 123.*repeated_ids"):
        dealt(tmp_path, table, by="hospital")
    for choice, sizes in {"one-patient": [119, 81, 60], "different-patients": [120, 80, 60]}.items():
        assert list(dealt(tmp_path, table, by="hospital", repeated_ids=choice).summary.training.values()) == sizes
    assert notices(dealt(tmp_path, table, by="hospital", repeated_ids="one-patient").summary)[0].text.startswith(
        "1 row moved"
    )


def test_a_real_site_called_holdout_is_not_replaced(tmp_path):
    with pytest.raises(StudyError, match="already has a site"):
        dealt(tmp_path, patients().replace("west", "Holdout"), by="hospital", holdout=0.1)


def test_a_key_with_no_effect_is_pointed_out(tmp_path):
    assert "simulate.alpha is set, but has no effect" in notices(dealt(tmp_path, sites=2, alpha=0.1).summary)[0].text


@pytest.mark.parametrize(
    ("simulate", "message"),
    [
        ({"by": "hospital", "only": ["nort"]}, 'Did you mean "north"'),
        ({"sites": 261}, "260 patients for 261 sites"),
        ({"sites": 2, "holdout": 260}, "sets aside 260 of 260"),
    ],
)
def test_an_impossible_deal_is_named(tmp_path, simulate, message):
    with pytest.raises(StudyError, match=message):
        dealt(tmp_path, patients(), **simulate)
