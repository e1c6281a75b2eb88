"""The tables and figures agree with the CSV files, for studies of every shape."""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from report.reading import (
    cells,
    figures,
    headline,
    hospital,
    labels,
    overall,
    plus,
    read_page,
    section,
    with_class,
    words,
)
from sklearn.metrics import precision_recall_fscore_support
from studies import one, patients, rows

from fedstudy.report.contents import CHAPTER, CLOSING, OPENING
from fedstudy.report.sections.fitting.history_section import mean_by_round
from fedstudy.report.words import measured, p_value, percent, signed
from fedstudy.results.results_folder import TABLES


def assert_no_nan(page):
    texts = [words(page), *(label for svg in figures(page).values() for label in labels(svg))]
    assert not re.search(r"\b(nan|inf)\b", " ".join(texts), re.IGNORECASE)


def test_sections_come_in_order(usual):
    page = read_page(usual)
    assert [one.get("id") for one in page.iter("section")] == [
        "answer", "paper", "methods", "differences", "flow", "table-1", "size", "curation", "results", "roc",
        "precision", "calibration", "decision", "thresholds", "confusion", "training", "privacy", "classic", "design",
        "card", "checklist", "about", "files",
    ]  # fmt: skip
    assert "simulated on one machine" in words(page)
    assert "Ethics approval Not needed." in words(section(page, "about"))
    listed = {words(name).rstrip("/") for name in section(page, "files").iter("dt")}
    assert listed == {path.name for path in usual.folder.glob("[!.]*")} - {"report.html"}
    assert_no_nan(page)


def test_every_section_has_its_own_id_and_template_and_reads_a_table_that_exists():
    kinds = [*OPENING, *CHAPTER, *CLOSING]
    assert len({kind.id for kind in kinds}) == len(kinds)
    for kind in kinds:
        assert (Path(inspect.getfile(kind)).parent / "templates" / f"{kind.id}.html").is_file()
        assert kind.reads in ("", *(table.name for table in TABLES))


def test_the_figures_folder_holds_the_pages_figures(usual):
    saved = [path.read_bytes() for path in (usual.folder / "figures").iterdir()]
    assert len(saved) == 12
    assert sorted(saved) == sorted(figures(read_page(usual)).values())


@pytest.mark.slow
def test_rebuilding_gives_the_same_bytes_and_needs_no_torch(usual, tmp_path):
    copy = shutil.copytree(usual.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("report.html", "figures"))
    (tmp_path / "matplotlibrc").write_text("font.size: 30\nsvg.fonttype: path\naxes.grid: True\n")
    script = (
        "import sys, pathlib; from fedstudy.results.results_folder import load_results;"
        "from fedstudy.report.page import write_report; write_report(load_results(pathlib.Path('copy')));"
        "assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (copy / "report.html").read_bytes() == (usual.folder / "report.html").read_bytes()


def test_each_pair_is_shown_once(usual):
    part, written = section(read_page(usual), "differences"), rows(usual.comparisons, site="mean")
    table, forest = cells(part.find(".//table")), labels(figures(part)["Differences between arms, overall"])
    assert len(table) == len({frozenset(pair) for pair in zip(written.method, written.reference, strict=True)})
    assert len(table) < len(written)
    assert list(table)[:4] == ["fedavg − local", "transfer − local", "pooled − local", "fedavg − pooled"]
    found = one(written, method="majority", reference="pooled")
    assert found.verdict == "worse"
    assert table["pooled − majority"]["Verdict"] == "better"
    at = forest.index("pooled − majority")
    assert forest[at + 1 : at + 3] == [
        f"{plus(-found.difference)} ({plus(-found.high)} to {plus(-found.low)})",
        "better",
    ]


def test_the_flow_and_table_one_count_the_data(usual):
    page, data = read_page(usual), pd.read_csv(usual.folder.parent / "data.csv")
    flow = cells(section(page, "flow").find(".//table"))["All sites together"]
    assert [flow[step] for step in ("Read", "No outcome", "Included")] == ["653", "5", "648"]
    north = data[data["hospital"] == "north"].dropna(subset="outcome")
    ages, sexes = north["age"].where(north["age"] >= 40), north["sex"].value_counts()
    table = cells(section(page, "table-1").find(".//table"))
    assert table["age (years)", "Mean (SD)"]["north"] == f"{ages.mean():.1f} ({ages.std():#.3g})"
    assert table["age (years)", "Missing"]["north"] == f"{ages.isna().sum()} ({ages.isna().mean():.1%})"
    assert table["sex", "f"]["north"] == f"{sexes['f']} ({sexes['f'] / sexes.sum():.1%})"
    assert table["age (years)", "Median (quartiles)"]["All sites together"].startswith("–")
    assert f"north: {(north['age'] < 40).sum()} values of age outside" in words(section(page, "table-1"))


def test_results_are_the_summarys_and_a_gap_has_its_reason(usual):
    part = section(read_page(usual), "results")
    table = cells(part.find(".//table"))
    for found in rows(usual.summary, metric="auroc").itertuples():
        cell = table[{"mean": "Overall", "all": "All sites together"}.get(found.site, found.site)][found.method]
        if found.site == "tiny":
            assert cell == "– [2]"
        else:
            assert cell.replace(" [1]", "") == f"{found.mean:.3f} ({found.sd:.3f}) {found.low:.3f} to {found.high:.3f}"
    assert "[2] No value: no test row of class yes." in words(part)
    assert len(cells(part.find(".//details//table"))) == usual.summary["metric"].nunique()


def test_classic_tests_come_with_their_warning(usual):
    part = section(read_page(usual), "classic")
    found = one(usual.classic_tests, site="mean", metric="f1", test="two-sample t", method="fedavg", reference="local")
    assert "overstate significance" in words(part)
    assert cells(part.find(".//details//table"))["Two-sample t", "fedavg − local"]["F1"].startswith(f"{found.p:.3f}")
    pairs = rows(usual.classic_tests, site="mean", metric="auroc", method="fedavg", reference="local")
    (p,) = pairs["p"][pairs["test"].str.contains("Dunn|Bonferroni")]
    matrix = cells(part.find(".//table"))
    assert matrix["fedavg"]["local"] == matrix["local"]["fedavg"] == p_value(p)


@pytest.mark.slow
def test_rates_by_class_agree_with_scikit_learn(run):
    classes = [f"grade {number}" for number in range(10)]
    table = patients({"north": 300, "south": 200}, classes=classes)
    results = run(table, data={"classes": classes}, methods={"fedavg": {}}, evaluation={"repeats": 1})
    page, counts = read_page(results), rows(results.confusion, site="all", part="test")
    matrix, rates = map(cells, section(page, "confusion").findall("./div//table"))
    for found in counts.itertuples():
        assert matrix[found.true][found.predicted].split()[0] == f"{found.count:.0f}"
    pairs = {"y_true": counts["true"], "y_pred": counts["predicted"], "sample_weight": counts["count"]}
    for average in ("macro", "weighted"):
        expected = precision_recall_fscore_support(**pairs, average=average, zero_division=0)[:3]
        assert list(rates[f"{average.title()} mean"].values())[:3] == [f"{value:.3f}" for value in expected]
    for name, precision in zip(classes, precision_recall_fscore_support(**pairs, zero_division=np.nan)[0], strict=True):
        assert rates[name]["Precision"].split()[0] == ("–" if np.isnan(precision) else f"{precision:.3f}")
    assert set(classes) <= set(labels(figures(page)["ROC curves of each class against the rest, all sites together"]))


@pytest.mark.slow
def test_calibration_names_the_arms_whose_loss_distorts_risks(run):
    results = run(methods={"local": {}, "fedavg": {"training": {"class_weights": True}}})
    assert "as used by fedavg, can distort" in words(section(read_page(results), "calibration"))


@pytest.mark.slow
def test_one_trial_has_no_sd_and_no_boxes(run):
    results = run(evaluation={"repeats": 1})
    part, found = (
        section(read_page(results), "results"),
        one(results.summary, method="local", site="west", metric="auroc"),
    )
    assert cells(part.find(".//table"))["west"]["local"] == f"{found['mean']:.3f} {found.low:.3f} to {found.high:.3f}"
    assert not figures(part)


def test_a_study_without_test_rows_still_describes_its_patients(run):
    page = read_page(run(evaluation={"test": 0, "repeats": 1}))
    assert headline(overall(page)) == "No patient was tested, so there is no result."
    assert [one.get("id") for one in page.iter("section")] == [
        "answer", "paper", "methods", "flow", "table-1", "size", "curation", "training", "privacy", "design", "card",
        "checklist", "files",
    ]  # fmt: skip


@pytest.mark.slow
def test_sites_with_nothing_to_test(run):
    table = patients({"north": 100, "south": 100, "single": 1, "empty": 4})
    table.loc[table["hospital"] == "empty", "outcome"] = None
    page = read_page(run(table))
    assert "single has no test rows" in words(hospital(page, "single"))
    assert "empty has no usable record" in words(hospital(page, "empty"))
    assert "The site has no records." in words(section(page, "table-1"))
    assert_no_nan(page)


def test_a_study_in_which_the_metric_never_has_a_value(run):
    page = read_page(run(patients().assign(outcome=lambda table: np.where(table["hospital"] == "west", "yes", "no"))))
    assert headline(overall(page)) == "Training together got no verdict against training alone."
    assert "no site has a value" in words(overall(page))
    assert_no_nan(page)


def test_a_stopped_trial_stays_in_the_training_curve(run):
    results = run(training={"rounds": 15, "patience": 2}, methods={"pooled": {}}, evaluation={"validation": 0.2})
    history = rows(results.history, part="validation", metric="loss")
    last = history.sort_values("round").groupby("repeat").last()
    assert last["round"].nunique() > 1
    assert mean_by_round(history)[1][-1] == pytest.approx(last["value"].mean())
    assert "a stopped trial counts with its last value" in words(section(read_page(results), "training"))


@pytest.mark.slow
def test_with_many_sites_panels_are_capped_and_tables_are_not(run):
    sites = [f"h{number:02}" for number in range(30)]
    page = read_page(
        run(patients(dict.fromkeys(sites, 40)), methods={"local": {}, "fedavg": {}}, training={"rounds": 1})
    )
    assert len(set(sites) & set(labels(figures(page)["ROC curves at each site"]))) == 20
    assert "see curves.csv for the other 10" in words(section(page, "roc"))
    assert list(cells(section(page, "results").find(".//table")))[2:] == sites
    assert sum(map(int, re.findall(r" at (\d+)", words(with_class(page, "whom")[0])))) == 30
    assert all(headline(hospital(page, site)) for site in sites)


def test_table_one_folds_the_columns_of_a_wide_table(run):
    genes = pd.DataFrame(np.random.default_rng(0).normal(size=(260, 100))).add_prefix("gene")
    columns = {name: {"type": "number"} for name in genes}
    part = section(
        read_page(run(patients().join(genes), data={"columns": columns}, methods={"majority": {}})), "table-1"
    )
    assert words(part.find(".//summary")) == "60 more columns"
    assert ("gene99", "Mean (SD)") in cells(part.find(".//details//table"))


@pytest.mark.slow
def test_variants_get_an_overview_and_figures_of_their_own(run):
    variants = {"a/b": {"training.rounds": 1}, "..": {"training.rounds": 2}, "blind": {"evaluation.test": 0}}
    results = run(variants=variants, methods={"local": {}, "fedavg": {}})
    page = read_page(results)
    assert page.find(".//section") is section(page, "overview")
    answers, scores = map(cells, section(page, "overview").iter("table"))
    for number, name in enumerate(variants, 1):
        assert answers[name]["Overall answer"] == headline(overall(section(page, f"v{number}-answer")))
    for found in rows(results.summary, site="mean", metric="auroc").itertuples():
        assert scores[found.variant][found.method].startswith(f"{found.mean:.3f}")
    assert len(list((results.folder / "figures").glob("*/roc.svg"))) == 2
    assert len(list(results.folder.rglob("*.svg"))) == len(page.findall(".//img"))


def test_names_stay_text_in_figures(hostile):
    drawn = figures(read_page(hostile))
    by_class = labels(drawn["Calibration of each class against the rest, all sites together"])
    assert {"_alone", "$\\bad$", '"><em>联邦', "<i>no", "$yes^$", "_third"} <= set(by_class)
    assert "北京协和医院" in labels(drawn["ROC curves at each site"])
    assert all(map(labels, drawn.values()))


def test_rounding_never_changes_what_a_number_says():
    assert [signed(value) for value in (0.0345, -0.0004, 0.00002, 0)] == ["+0.035", "−0.0004", "+0.00002", "0"]
    assert [p_value(p) for p in (0.0004, 0.0499, 0.05)] == ["< 0.001", "0.049", "0.050"]
    assert [percent(part, 10_000) for part in (0, 1, 9_999, 10_000)] == ["0.0%", "< 0.1%", "> 99.9%", "100.0%"]
    assert [measured(value) for value in (12345.6, 54.44, -0.00123)] == ["12,346", "54.4", "−0.00123"]


@pytest.mark.slow
def test_variants_that_differ_only_in_their_number_of_sites_share_a_panel(run):
    vary = {"simulate.sites": [2, 3], "evaluation.margin": [0.02, 0.05]}
    results = run(simulate={"by": None}, vary=vary, methods={"majority": {}}, evaluation={"repeats": 1})
    drawn = labels(figures(section(read_page(results), "overview"))["AUROC against the number of sites"])
    assert [text for text in drawn if "=" in text] == ["evaluation.margin=0.02", "evaluation.margin=0.05"]
    assert drawn.count("2") == drawn.count("3") == 2
