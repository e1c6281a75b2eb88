"""A small count can be neither read nor worked out."""

import json
from itertools import product

import numpy as np
import pytest
from hospitals import Hospitals
from studies import COLUMNS, marks_of, one, outcome_of, patients, rows

from fedstudy.evaluation.cohort.describe import Description
from fedstudy.federation.limits import Limits
from fedstudy.federation.task import Sums
from fedstudy.federation.wire import decode
from fedstudy.outcomes.counts import FINE, Counts, Crowd
from fedstudy.privacy.small_counts import hidden_parts
from fedstudy.report.page import write_report


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    table = patients({"north": 100, "south": 100, "west": 100}, gaps=0).assign(smoker=np.arange(300) % 2)
    table.loc[:99, "sex"] = ["f"] * 50 + ["m"] * 48 + [None] * 2
    table.loc[:2, "age"] = None
    table.loc[:99, "smoker"] = [1] * 2 + [0] * 98
    table.loc[200:, "outcome"] = ["yes"] * 3 + ["no"] * 97
    table.loc[100, "outcome"] = None
    data = {"columns": COLUMNS | {"smoker": {"type": "number"}}}
    methods = {"local": {}, "fedavg": {"preprocess": {"outliers": ["iqr"]}}, "incremental": {}}
    sites, sent = Hospitals(tmp_path_factory.mktemp("small"), table, data=data, methods=methods).approve(), []
    sites.listen = lambda site, request, reply: sent.append((site, request, reply))
    return sites.run(), sent, table


def test_counts_of_50_48_and_2_leave_the_2_hidden_in_the_reply_and_in_every_total(run):
    results, sent, _ = run
    (north,) = (decode(reply, [Description]) for site, _, reply in sent if site == "north" and b"Description" in reply)
    assert (north.columns["sex"].levels, north.columns["sex"].missing) == ([None, 48], None)
    for site in ("north", "all"):
        sex = rows(results.cohort, site=site, section="feature", item="sex").set_index(["level", "statistic"])["value"]
        assert sex[[("f", "count"), ("", "missing")]].isna().all() and sex["m", "count"] >= 48
        assert np.isnan(one(results.cohort, site=site, statistic="incomplete_rows")["value"])
    # If the others said that they have no gap, the total of the training rows would be north's.
    assert rows(results.cohort, item="sex", statistic="missing")["value"].isna().all()
    assert rows(results.cohort, site="south", item="stage", statistic="count")["value"].sum() == 99


def test_no_small_count_stands_in_a_table_about_patients(run):
    results, _, _ = run
    about_columns = (
        "constant",
        "duplicated",
        "correlated",
        "constant_columns",
        "duplicated_columns",
        "correlated_pairs",
    )
    counts = results.cohort[~results.cohort["statistic"].isin(["mean", "sd", "q1", "median", "q3", *about_columns])]
    assert len(counts) > 100 and not counts["value"].between(0.1, 4.9).any()
    for site, item in product(("south", "all"), ("read", "no_label")):
        assert np.isnan(one(results.cohort, site=site, section="flow", item=item)["value"])
    labels = rows(results.cohort, section="label").set_index("site")["value"]
    assert labels.drop("all").isna().all() and labels["all"].sum() == 299
    assert rows(results.training_rows, site="west")["before"].isna().all()
    assert "west" not in set(results.confusion["site"])
    assert set(results.confusion["part"]) == {"test"}
    record = json.loads((results.folder / "run.json").read_text())["variants"]["main"]
    assert record["sites"]["west"]["patients"] == [None, None]
    assert "The number of cases is hidden at north, south and west" in str(record["notices"])


def test_means_do_not_give_away_what_they_are_divided_by_or_count(run):
    results, _, table = run
    figures = rows(results.cohort, site="north", section="feature").set_index(["item", "statistic"])["value"]
    assert figures["age", "mean"] == pytest.approx(table.loc[:99, "age"].mean(), abs=0.5)
    assert figures["age", "mean"] == round(figures["age", "mean"], 1)
    assert figures["dose", "mean"] == pytest.approx(table.loc[:99, "dose"].mean(), abs=0.005)
    assert ("smoker", "mean") not in figures.index
    # The mean of all sites, less those of the others, would be north's.
    smokers = rows(results.cohort, item="smoker", statistic="mean").set_index("site")["value"]
    assert smokers.to_dict() == {"all": pytest.approx(table.dropna(subset="outcome")["smoker"].mean(), abs=5e-4)}


def test_the_report_says_hidden(run):
    write_report(run[0])
    page = (run[0].folder / "report.html").read_text(encoding="utf-8")
    assert "A site hides small counts" in page and ">nan" not in page and " nan" not in page


def test_no_unmasked_histogram_has_a_bin_of_fewer_than_five(run):
    cells = [decode(reply, [Sums]).arrays["cells"] for _, request, reply in run[1] if b"CountScores" in request]
    bins = np.sum(Counts(np.concatenate(cells), outcome_of(), outcome_of().shared_grid(FINE)).histograms, axis=0)
    assert len(cells) == 6 and bins[bins > 0].min() >= 5
    assert rows(run[0].curves, curve="calibration").query("site != 'all'")["n"].min() * 3 >= 5


def test_a_crowd_counts_patients_and_keeps_ties_together():
    scores, people = np.array([9.0, 1, 2, 2, 3, 4, 5, 6]), np.array([5, 0, 1, 2, 3, 3, 3, 4])
    assert Crowd(people, 2).merged(scores).tolist() == pytest.approx([5.4, *[5 / 3] * 3, *[5.4] * 4])


@pytest.mark.parametrize("total", [30, 41])
def test_whoever_knows_the_rule_cannot_tell_a_small_count_from_what_is_shown(total):
    """Every table of three counts is tried. Those that look alike must differ in each small count."""
    alike = {}
    for counts in ((a, b, total - a - b) for a in range(total + 1) for b in range(total + 1 - a)):
        alike.setdefault(tuple(hidden_parts(counts, Limits(min_count=5))), []).append(counts)
    for shown, tables in alike.items():
        for at, values in enumerate(zip(*tables, strict=True)):
            if any(0 < value < 5 for value in values):
                assert shown[at] is None and set(values) >= {1, 2, 3, 4}, (shown, tables)


def test_many_records_of_one_patient_are_still_one_patient(tmp_path):
    table = patients(gaps=0)
    table.loc[:119, ["dose", "stage"]] = [np.nan, "I"]
    table.loc[:23, ["patient", "dose", "stage"]] = [["often here", 40.0 + at, "III"] for at in range(24)]
    north = Hospitals(tmp_path, table).approve().plan().summaries[0].sites["north"]
    assert north.columns["dose"].figures == {} and north.columns["dose"].missing is None
    assert north.columns["stage"].levels == [None, 0, None]
    assert north.columns["age"].figures["mean"] == pytest.approx(table.loc[:119, "age"].mean(), abs=0.005)


@pytest.mark.parametrize("classes", [2, 3])
def test_resampled_errors_that_leave_are_those_of_the_bins(classes):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(40, classes)), rng.integers(classes, size=40)
    exact = marks_of(logits, labels, np.zeros(classes), FINE, shared=True)
    by_row = exact.recount(np.eye(40))
    np.testing.assert_allclose(by_row.with_errors_of_bins().cells, by_row.cells, atol=0.01)
    merged = marks_of(logits, labels, np.zeros(classes), FINE, True, Crowd(np.arange(40), 20)).recount(np.eye(40))
    assert len(np.unique(merged.with_errors_of_bins().loss)) <= 2 * classes
