"""Faults are planted at one site, and must be found there and nowhere else."""

import numpy as np
import pandas as pd
import pytest
from report.reading import cells, doubts, figures, labels, read_page, section, words
from scipy import stats
from studies import COLUMNS, one, patients, rows, train, write_study
from studies import fedstudy as command

import fedstudy
from fedstudy.data.cohort.admission import Cohort
from fedstudy.data.records import Records
from fedstudy.data.schema import Schema
from fedstudy.evaluation.cohort.curation import curate

NUMBER = {"type": "number"}
QUICK = {"methods": {"majority": {}}, "evaluation": {"repeats": 1}}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("planted"), np.random.default_rng(0)
    table = patients({"north": 200, "south": 150, "tiny": 3})
    north = table["hospital"] == "north"
    noise = pd.DataFrame(rng.uniform(size=(len(table), 3)))
    table.loc[7, "age"] = 987.654
    table["copy"] = table["dose"].where(north, noise[0])
    table["months"] = (table["age"] * 12 + noise[0]).where(north, noise[1])
    table["flat"] = noise[2].mask(north, 4.0)
    pd.concat([table, table.iloc[[20, 20, 21]]]).pipe(
        lambda whole: write_study(
            folder, whole, data={"columns": COLUMNS | dict.fromkeys(["copy", "months", "flat"], NUMBER)}, **QUICK
        )
    )
    return fedstudy.run(folder / "study.toml", folder / "out")


def counts(results, site):
    found = rows(results.cohort, site=site, section="curation")
    return {tuple(filter(None, key)): value for *key, value in found[["statistic", "item", "level", "value"]].values}


def test_planted_faults_are_found_at_their_site(planted):
    about_columns = {("constant", "flat"), ("duplicated", "copy", "dose"), ("correlated", "months", "age")}
    for site, expected, duplicates in (("north", about_columns, 3), ("south", set(), 0), ("tiny", set(), 0)):
        found = counts(planted, site)
        assert {key for key in found if key[0] in ("constant", "duplicated", "correlated")} == expected
        assert found["duplicate_rows",] == duplicates
    assert counts(planted, "north")["zscore", "age"] == 1 and counts(planted, "north")["density_rows",] >= 1


def test_counts_match_pandas_and_scipy(planted):
    table, total = pd.read_csv(planted.folder.parent / "data.csv"), 0
    for site in ("north", "south"):
        held, found = rows(table, hospital=site), counts(planted, site)
        numbers = held[["age", "dose", "copy", "months"]]
        low, high = numbers.quantile(0.25), numbers.quantile(0.75)
        by_iqr = (numbers < low - 1.5 * (high - low)) | (numbers > high + 1.5 * (high - low))
        assert [found.get(("iqr", name), 0) for name in numbers] == by_iqr.sum().tolist()
        assert found["iqr_rows",] == by_iqr.any(axis=1).sum()
        assert found["zscore_rows",] == (np.abs(stats.zscore(numbers, nan_policy="omit")) > 3).any(axis=1).sum()
        assert found["incomplete_rows",] == held.isna().any(axis=1).sum()
        total += by_iqr.any(axis=1).sum()
    assert counts(planted, "all")["iqr_rows",] == total > 0


def test_check_and_the_report_name_the_findings_and_no_value(planted):
    printed, part = (
        command("check", planted.folder.parent / "study.toml").stdout,
        section(read_page(planted), "curation"),
    )
    for text in (printed, words(part)):
        for finding in ("flat (at north)", "copy equals dose (at north)", "months with age (at north)", "3 (at north)"):
            assert finding in text
        assert "987" not in text
    assert cells(part.find(".//table"))["north"]["Duplicate"] == "3"
    assert "Nothing here was removed." in words(part)


@pytest.mark.slow
@pytest.mark.parametrize("ids", ["patient", None])
def test_dropping_duplicates_matches_pandas_and_warns_without_ids(tmp_path, ids):
    table = patients()
    table = pd.concat([table, table[:9], table[:2]]).sample(frac=1, random_state=0)
    data = {"columns": {name: COLUMNS[name] for name in ("sex", "stage")}, "patient": ids, "drop_duplicates": True}
    results = fedstudy.run(write_study(tmp_path, table, data=data, **QUICK), tmp_path / "out")
    expected = table.duplicated(["hospital", "sex", "stage", "outcome", *filter(None, [ids])]).sum()
    assert (expected == 11) == bool(ids)
    flow = rows(results.cohort, site="all", section="flow", statistic="records").set_index("item")["value"]
    assert flow[["read", "duplicate", "included"]].tolist() == [len(table), expected, len(table) - expected]
    page = read_page(results)
    assert f"Duplicate row: {expected}" in labels(figures(page)["Figure 1. Patient flow"])
    assert ("may be different patients" in doubts(page)) == (not ids)


def test_a_study_with_copies_dropped_is_the_study_without_them(tmp_path):
    table, arms = patients(), {"methods": {"exact": {"model": {"type": "logistic"}}}}
    clean = train(write_study(tmp_path / "clean", table, **arms))
    copied = write_study(tmp_path / "copied", pd.concat([table[::7], table]), data={"drop_duplicates": True}, **arms)
    dropped = train(copied)
    pd.testing.assert_frame_equal(dropped.metrics, clean.metrics)
    assert one(dropped.cohort, site="all", item="duplicate").value == len(table[::7])


def test_a_big_table_is_sampled_whatever_its_order():
    rng = np.random.default_rng(1)
    values = rng.standard_t(3, (30_000, 3))
    values[:, 2] = values[:, 0] + 0.1 * values[:, 2]
    schema = Schema(label="y", classes=["a", "b"], columns=dict.fromkeys("abc", NUMBER))
    labels = np.zeros(30_000, int)
    first, second = (
        curate(Cohort(Records(each, np.zeros(each.shape, np.int8), labels, np.arange(30_000), None), {}), schema)
        for each in (values, rng.permutation(values))
    )
    assert first == second
    assert (first.density_sample, first.correlation_sample, first.correlated) == (5000, 20_000, [("c", "a")])
    assert first.outlying_rows["zscore"] == (np.abs(stats.zscore(values)) > 3).any(axis=1).sum()
