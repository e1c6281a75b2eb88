"""What a study of many cohorts adds to the page agrees with the CSV files, and with the data."""

import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from report.reading import cells, doubts, figures, headline, hospital, labels, overall, plus, read_page, section, words
from studies import one, patients, rows, write_study

import fedstudy
from fedstudy.report.sections.fitting.training_rows_section import TrainingRows
from fedstudy.report.sections.predictions.curve_sections import case_share
from fedstudy.report.view import views_of
from fedstudy.results.results_folder import Results
from fedstudy.results.run_record import read_record

LOGISTIC = {"type": "logistic", "hidden": None}
EXTRA = ["x0", "x1", "x2"]


def rare(sizes):
    """About one case in five."""
    table = patients(sizes, classes=list("abcde"))
    table[EXTRA] = np.random.default_rng(1).normal(size=(len(table), len(EXTRA))).round(2)
    return table.assign(outcome=np.where(table["outcome"] == "e", "yes", "no"))


def three(value):
    return f"{value:z.3f}".replace("-", "−")


def table_of(part, caption):
    (found,) = (table for table in part.iter("table") if table.findtext("caption") == caption)
    return cells(found)


@pytest.fixture(scope="module")
def contest(tmp_path_factory):
    """Several models, trained at three hospitals and tested only at two others."""
    folder, table = tmp_path_factory.mktemp("contest"), rare({"a": 300, "b": 200, "c": 5, "far": 700, "near": 500})
    table.loc[table["hospital"] == "c", "outcome"] = "no"
    columns = {name: {"type": "number"} for name in ["age", "dose", *EXTRA]}
    columns["stage"] = {"type": "category", "levels": ["I", "II", "III"]}
    study = write_study(
        folder,
        table,
        data={"columns": columns},
        model=LOGISTIC,
        training={"balance": {"match": ["age"], "replace": True}},
        methods={
            "matched": {"type": "exact"},
            "whole": {"type": "exact", "training": {"balance": False}, "preprocess": {"outliers": ["iqr"]}},
            "trees": {
                "type": "exact",
                "model": {"type": "boosting", "trees": 5},
                "training": {"balance": False, "class_weights": True},
            },
        },
        evaluation={"test": 0, "test_sites": ["far", "near"], "repeats": 1, "seeds": 2},
        explain={"methods": ["importance", "shap"]},
    )
    return fedstudy.run(study, folder / "out")


@pytest.fixture(scope="module")
def left_out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("left_out")
    study = write_study(
        folder,
        patients({"a": 150, "b": 120, "c": 100, "d": 80}),
        model=LOGISTIC,
        methods={"local": {}, "exact": {}},
        evaluation={"leave_one_site_out": True, "repeats": 1, "threshold": "youden", "metric": "accuracy"},
    )
    return fedstudy.run(study, folder / "out")


def test_a_contest_opens_with_the_best_arm_and_where_it_was_tested(contest):
    page = read_page(contest)
    answer, summary = overall(page), rows(contest.summary, metric="auroc")
    ranked = rows(summary, site="mean").sort_values("mean", ascending=False)
    best, table = ranked.iloc[0], cells(section(page, "answer").find(".//table"))
    assert headline(answer) == (
        f"The best AUROC of 3 arms was {best['mean']:.3f} (95% interval {best.low:.3f} to {best.high:.3f}), for whole. "
        "Against arm matched: whole and trees did better."
    )
    assert list(table) == list(ranked["method"])
    for found in summary.query("site != 'all'").itertuples():
        assert table[found.method][found.site.replace("mean", "Overall")].startswith(f"{found.mean:.3f}")
    for found in rows(contest.comparisons, site="mean").itertuples():
        assert table[found.method]["Overall, against matched"] == f"{found.verdict} {plus(found.difference)}"
    assert "trained at 3 hospitals and tested only at far and near" in words(section(page, "answer"))
    untested = [site for site in ("a", "b", "c", "far", "near") if "no result" in headline(hospital(page, site))]
    assert untested == ["a", "b", "c"]
    assert "c has 5 patients and no case" in words(hospital(page, "c"))
    assert "still count" not in words(page)


def test_every_test_cohort_has_its_curves(contest):
    drawn, data = figures(read_page(contest)), pd.read_csv(contest.folder.parent / "data.csv")
    for title in ("ROC curves", "Precision-recall curves", "Calibration", "Decision curves"):
        assert {"far", "near", "matched", "whole", "trees"} <= set(labels(drawn[title]))
        assert "a" not in labels(drawn[title])
    for site in ("far", "near"):
        cases = data.loc[data["hospital"] == site, "outcome"] == "yes"
        assert case_share(rows(contest.curves, site=site)) == pytest.approx(cases.mean())


@pytest.mark.parametrize(("title", "curve"), [("Precision-recall curves", "pr"), ("Decision curves", "net_benefit")])
def test_a_drawn_curve_has_the_points_of_the_csv_file(contest, title, curve):
    svg = ElementTree.fromstring(figures(read_page(contest))[title])
    # The second panel, and in it the line in the first arm's colour.
    paths = svg.find(".//{*}g[@id='axes_2']").findall("./{*}g/{*}path")
    (path,) = (path for path in paths if "#0072b2" in path.get("style"))
    drawn = np.array(path.get("d").replace("M", "").replace("L", "").split(), dtype=float).reshape(-1, 2)[:15]
    points = rows(contest.curves, method="matched", site="far", curve=curve)[["x", "y"]].to_numpy()[:15]
    assert np.corrcoef(drawn[:, 0], points[:, 0])[0, 1] == pytest.approx(1)
    assert np.corrcoef(drawn[:, 1], points[:, 1])[0, 1] == pytest.approx(-1)


def test_an_unset_threshold_under_balance_is_the_share_of_cases(contest):
    page, data = read_page(contest), pd.read_csv(contest.folder.parent / "data.csv")
    part, share = section(page, "thresholds"), (data.query("hospital in ['a', 'b', 'c']")["outcome"] == "yes").mean()
    table = cells(part.find(".//table"))
    assert [table[arm]["Threshold"] for arm in ("matched", "whole")] == [f"{share:.3f}", "0.200"]
    found = one(contest.summary, method="matched", site="mean", metric="sensitivity")
    assert table["matched"]["Sensitivity"].startswith(f"{found['mean']:.3f}")
    assert "For matched, it is the risk that 0.5" in words(part) and "far apart" in words(part)


def test_the_design_and_calibration_say_how_each_arm_treats_the_classes(contest):
    page = read_page(contest)
    own = {arm: row["Its own settings"] for arm, row in cells(section(page, "design").find(".//table")).items()}
    assert ["training.balance = false" in text for text in own.values()] == [False, True, True]
    assert "training.class_weights = true" in own["trees"]
    assert "class weights, as used by trees," in words(section(page, "calibration"))
    assert "are for networks" not in words(page)


def test_training_rows_show_the_balance_reached_and_the_outliers_removed(contest):
    part, data = section(read_page(contest), "training-rows"), pd.read_csv(contest.folder.parent / "data.csv")
    matching, balanced, trimmed = map(cells, part.iter("table"))
    counts = pd.crosstab(data["hospital"], data["outcome"])
    for site in "abc":
        assert balanced[site]["Class no, balanced"].startswith(f"{counts['no'][site]} → {counts['yes'][site]}")
    ages = rows(contest.training_rows, method="matched", item="age").set_index("site")
    worst = ages["after"].drop("all").abs().idxmax()
    assert list(matching["age"].values()) == [
        three(ages["before"]["all"]),
        three(ages["after"]["all"]),
        f"{three(ages['after'][worst])} {worst}",
    ]
    kept = rows(contest.training_rows, method="whole", site="all").set_index("level")
    assert trimmed["All sites together"]["Class no, less outliers"].endswith(f"→ {kept['after']['no']:.0f}")
    assert f"left out {505 - kept['after'].sum():.0f} of 505 training records" in words(part)


def test_counts_that_a_site_hides_are_not_shown_as_numbers(contest):
    table = contest.training_rows.copy()
    table.loc[table["site"].isin(["b", "all"]), ["before", "after"]] = np.nan
    hiding = Results(contest.folder, **contest.tables | {"training_rows": table})
    (view,) = views_of(hiding, read_record(contest.folder))
    for found in TrainingRows(view).groups():
        assert not re.search(r"\bnan\b|hidden records", " ".join(found.sentences()))
        shown = {row.label: row.cells[0].text for row in found.counts().rows}
        assert [site for site, text in shown.items() if text == "hidden"] == ["b", "All sites together"]


def test_biomarkers_are_ranked_by_kind_with_their_stability(contest):
    part = section(read_page(contest), "biomarkers")
    titles = {"permutation": "Permutation", "shap": "SHAP", "splits": "Split count", "gain": "Gain"}
    assert set(contest.importance["kind"]) == set(titles)
    for (arm, kind), written in contest.importance.groupby(["method", "kind"]):
        table = table_of(part, f"{titles[kind]}, {arm}")
        assert list(table) == list(written.sort_values("value", ascending=False, kind="stable")["feature"])
        drawn = labels(figures(part)[f"The columns that matter to {arm}"])
        assert [name for name in drawn[drawn.index(titles[kind]) :] if name in table][: len(table)] == list(table)
        for found in written.itertuples():
            rank, value, ranks, first = table[found.feature].values()
            assert float(value.split()[0].replace("−", "-")) == pytest.approx(found.value, rel=0.005)
            ranks = [int(each) for each in (rank, ranks.split()[0], ranks.split()[-1])]
            assert ranks == [found.rank, found.rank_low, found.rank_high]
            assert first == f"{found.top_five:.0%}"
    # Age is the strongest planted factor, and matching on it hides that.
    across = table_of(part, "Permutation: each arm’s ranks")
    assert (across["age"]["whole"], across["age"]["trees"], across["stage"]["matched"]) == ("1", "1", "1")
    for caution in ("Importance is not cause", "controls were matched on age", "Every trial has the same patients"):
        assert caution in words(part)


def test_a_site_left_out_is_never_said_to_train_alone(left_out):
    page = read_page(left_out)
    assert "Each of 4 hospitals was left out in turn" in words(section(page, "answer"))
    assert "for local is the mean of the metrics of the other hospitals’ own models" in doubts(page)
    for answer in (overall(page), *(hospital(page, site) for site in "abcd")):
        assert "another hospital’s own model" in headline(answer)
    assert "drawn for testing" not in words(section(page, "design"))
    assert "count twice" in words(section(page, "flow"))


def test_the_spread_is_that_of_the_sites_results(left_out):
    part = section(read_page(left_out), "spread")
    for arm, row in cells(part.find(".//table")).items():
        sites = rows(left_out.summary, method=arm, metric="accuracy").set_index("site")["mean"][list("abcd")]
        found = one(left_out.spread, method=arm, metric="accuracy")
        assert list(row.values()) == [
            "4",
            f"{sites.mean():.3f} ({sites.std():.3f})",
            f"{sites.min():.3f} {sites.idxmin()}",
            f"{sites.max():.3f} {sites.idxmax()}",
            f"{found.low:.3f} to {found.high:.3f}",
        ]
        assert row["At a new site"] in labels(figures(part)["Accuracy at each site"])


def test_a_chosen_threshold_is_shown_with_its_range_and_origin(left_out):
    page, chosen = read_page(left_out), rows(left_out.thresholds, method="exact")["threshold"]
    row = cells(section(page, "thresholds").find(".//table"))["exact"]
    assert row["Threshold"] == f"{chosen.median():.3f} {chosen.min():.3f} to {chosen.max():.3f}"
    assert row["From"] == "Youden’s index"
    assert "depends on the threshold" in words(section(page, "answer"))


@pytest.mark.slow
def test_many_sites_and_arms_are_drawn_a_few_arms_at_a_time(run):
    sites, arms = [f"h{at}" for at in range(6)], [f"arm{at}" for at in range(6)]
    methods = {arm: {"type": "majority"} for arm in arms}
    drawn = figures(section(read_page(run(patients(dict.fromkeys(sites, 40)), methods=methods)), "roc"))
    shown = {title: [name for name in labels(svg) if name in sites + arms] for title, svg in drawn.items()}
    assert shown == {
        "ROC curves": arms,
        "ROC curves at each site, arms 1 to 3": sites + arms[:3],
        "ROC curves at each site, arms 4 to 6": sites + arms[3:],
    }
