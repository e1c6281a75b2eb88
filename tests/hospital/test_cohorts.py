"""A site never answers on two cohorts that differ by a few patients."""

import os
from itertools import combinations
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from hospitals import Hospitals
from studies import COLUMNS, patients

from fedstudy.data.source import Source
from fedstudy.federation.limits import Limits
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.site_data import read_site_data
from fedstudy.problems import StudyError
from fedstudy.study.loading.load import load_study


class Registry:
    """One site's file, in which `dose` tells the patients apart."""

    def __init__(self, folder, ids=True, size=60):
        self.table = patients({"north": 200}, gaps=0).assign(dose=np.arange(200.0))
        self.sites = Hospitals(folder, self.table[:size], data={"patient": "patient" if ids else None})

    def answered(self, table, answering=True, modified=0, **changes):
        path, study = self.sites.folder / "north.csv", load_study(self.sites.study, changes)
        table.to_csv(path, index=False)
        os.utime(path, (modified, modified))
        variant, kit = study.variants[0], self.sites.kits["north"]
        held = read_site_data(variant, Source(path=str(path)), study, kit, Limits(10, 5), answering)
        self.seen = pd.DataFrame(held.cohort.records.features, columns=list(variant.schema.columns))
        return frozenset(self.seen["dose"].astype(int))


@pytest.fixture(params=[True, False], ids=["ids", "no ids"])
def registry(request, tmp_path):
    return Registry(tmp_path, request.param)


def test_one_who_leaves_takes_four_others_and_always_the_same(registry):
    everyone = registry.answered(registry.table[:60])
    rest = registry.answered(registry.table[1:60])
    assert len(everyone) == 60 and len(rest) == 55 and rest < everyone and 0 not in rest
    assert registry.answered(registry.table[1:60].sample(frac=1, random_state=0)) == rest
    assert registry.answered(registry.table[:60]) == everyone


def test_the_others_are_drawn_in_secret(tmp_path):
    kits = [Registry(tmp_path / name) for name in "ab"]
    assert len({(one.answered(one.table[:60]), one.answered(one.table[1:60])) for one in kits}) == 2


def test_newcomers_wait_until_there_are_five(registry):
    assert [len(registry.answered(registry.table[:size])) for size in (60, 61, 64, 65, 66)] == [60, 60, 60, 65, 65]


@pytest.mark.parametrize("how", ["corrected", "out of range"])
def test_a_value_that_changes_counts_as_its_patient(registry, how):
    table = registry.table[:60].copy()
    table.loc[7, "age"] = 104
    registry.answered(table)
    if how == "corrected":
        after = registry.answered(table.replace({"age": {104: 40}}))
    else:
        after = registry.answered(table, **{"data.columns.age.range": [0, 100]})
    assert len(after) == 55 and 7 not in after


@pytest.mark.parametrize("patient", ["patient", None])
def test_one_who_leaves_is_noticed_whatever_else_the_next_study_changes(registry, patient):
    registry.answered(registry.table[:60])
    columns = {"dose": COLUMNS["dose"], "height": {"type": "number"}}
    data = {"label": "died", "classes": ["no", "yes"], "columns": columns} | ({"patient": patient} if patient else {})
    table = registry.table[1:60].assign(height=170, died=["no", "yes"] * 29 + ["no"])
    assert len(registry.answered(table.assign(patient="new " + table["patient"]), data=data)) == 55


@pytest.mark.parametrize("change", ["one leaves", "a wider range"])
def test_a_column_with_gaps_differs_by_five_values_too(registry, change):
    table = registry.table[:60].assign(age=np.where(np.arange(60) % 4, np.nan, np.arange(60.0) + 30))
    registry.answered(table, **{"data.columns.age.range": [0, 85]})
    before = set(registry.seen["age"].dropna())
    if change == "one leaves":
        kept = registry.answered(table[1:], **{"data.columns.age.range": [0, 85]})
        assert len(kept) == 55 and len(before - set(registry.seen["age"])) == 5
    else:
        kept = registry.answered(table, **{"data.columns": {name: COLUMNS[name] for name in ("age", "dose")}})
        assert len(kept) == 60 and len(before) == 14 and set(registry.seen["age"].dropna()) == before


@pytest.mark.parametrize(("rare", "kept"), [(2, 55), (7, 60)])
def test_levels_in_another_order_cannot_add_up_to_a_hidden_count(registry, rare, kept):
    table = registry.table[:60].assign(stage=["III"] * rare + ["II"] * 30 + ["I"] * (30 - rare))
    registry.answered(table)
    assert len(registry.answered(table, **{"data.columns.stage.levels": ["II", "I", "III"]})) <= kept
    assert len(registry.seen) >= kept - 5 * (rare < 5)


def test_a_study_of_other_columns_is_held_to_the_same_patients(registry):
    table = registry.table[:60].copy()
    table.loc[7, "sex"] = None
    registry.answered(table)
    columns = {name: column for name, column in COLUMNS.items() if name != "stage"}
    after = registry.answered(table, **{"data.columns": columns, "data.max_missing": 0})
    # That patient had no value of sex, so five others go.
    assert len(after) == 54 and 7 not in after


@pytest.mark.slow
def test_any_history_of_small_changes_keeps_every_pair_apart_and_loses_few(registry):
    rng, present, cohorts, lost = np.random.default_rng(0), set(range(100)), [], 0
    for step in range(25):
        present = present - {rng.choice(sorted(present))} if rng.random() < 0.6 else present | {100 + step}
        cohorts.append(registry.answered(registry.table.iloc[sorted(present)]))
        assert cohorts[-1] <= present
        lost += len(present - cohorts[-1])
    assert lost / len(cohorts) < 20
    assert all(one == other or len(one ^ other) >= 5 for one, other in combinations(cohorts, 2))


@pytest.mark.parametrize(("size", "kept"), [(60, 55), (5, 5)])
def test_each_other_set_of_sites_costs_five_patients_where_they_can_be_spared(registry, size, kept):
    def among(*others, **changes):
        sites = {name: {"path": f"{name}.csv"} for name in ("north", *others)}
        return registry.answered(registry.table[:size], sites=sites, **changes)

    first = among("a", "b", "c")
    later = [
        among("a", "b"),
        among("a", "b", "c", "d"),
        among("a", "b", "c", **{"evaluation.leave_one_site_out": True}),
    ]
    assert len(first) == size and all(kept - 10 <= len(one) <= kept for one in later) and len(later[0]) == kept
    assert all(len(one ^ other) >= size - kept for one, other in combinations([first, *later], 2))
    assert (among("c", "b", "a"), among("a", "b"), among("a")) == (first, later[0], later[2])


def test_only_a_cohort_that_was_answered_on_is_remembered(registry):
    registry.answered(registry.table[:60], answering=False)
    assert len(registry.answered(registry.table[1:60])) == 59


def test_the_kit_holds_no_id_and_the_approval_says_who_is_held_back(tmp_path):
    registry = Registry(tmp_path)
    registry.answered(registry.table[:60])
    registry.answered(registry.table[1:60], answering=False)
    assert "no small site: 4 patients." in str(disclosure(registry.sites.review("north")))
    stored = b"".join(path.read_bytes() for path in (registry.sites.kits["north"] / "cohorts").iterdir())
    assert len(stored) > 2 * 60 * 8 and b"P000" not in stored


def test_a_site_too_small_to_hide_a_change_says_so(tmp_path):
    registry = Registry(tmp_path, size=3)
    registry.answered(registry.table[:3])
    with pytest.raises(StudyError, match="too few to hide that"):
        registry.answered(registry.table[:2])


def test_and_the_hub_is_told_why(tmp_path):
    table = patients({"north": 3, "south": 80, "west": 60})
    sites = Hospitals(tmp_path, table).approve()
    sites.plan()
    table[:2].to_csv(tmp_path / "north.csv", index=False)
    with pytest.raises(StudyError, match="Site north refused: its few patients are nearly those of an earlier run"):
        sites.plan()


@pytest.mark.parametrize(("modified", "size"), [(0, 60), (2**32, 55)])
def test_a_change_since_the_first_release_answered_is_taken_to_be_small(registry, modified, size):
    with ZipFile(Path(__file__).parents[1] / "stored" / "0.1.0.zip") as stored:
        (registry.sites.kits["north"] / "audit.log").write_bytes(stored.read("hub/kits/north/audit.log"))
    first = registry.answered(registry.table[:60], modified=modified)
    assert len(first) == size and registry.answered(registry.table[:60]) == first
