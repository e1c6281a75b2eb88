"""What a reader sees with nothing unfolded: three answers, and a paper's tables and figures."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from published import COLUMN, keys_for, with_risks
from report.reading import cells, figures, labels, read_page, section, with_class, words
from report.test_browser import browser  # noqa: F401
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from studies import COLUMNS, one, patients, write_study

import fedstudy
from fedstudy.report.words import mean_and_sd


def validated(folder, table):
    return fedstudy.run(write_study(folder, table, **keys_for(table, {"score": COLUMN})), folder / "out")


def drawn(sizes, distorted=lambda linear: linear):
    """Outcomes are drawn from the risks, which are then distorted."""
    table = with_risks(sizes)
    cases = np.random.default_rng(1).random(len(table)) < table["risk"]
    return table.assign(outcome=np.where(cases, "yes", "no"), y=cases, risk=expit(distorted(logit(table["risk"]))))


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """A hundred hospitals, some of them with no case."""
    table = drawn({f"hospital {number}": 4 + number // 2 for number in range(100)})
    return table, validated(tmp_path_factory.mktemp("many"), table)


def shown(browser, results, **size):  # noqa: F811
    page = browser.new_page(viewport={"width": 1280, "height": 900} | size)
    page.goto((results.folder / "report.html").as_uri())
    return page


def quality(results):
    return words(with_class(read_page(results), "quality")[0])


def test_the_first_screen_answers_three_questions(browser, usual):  # noqa: F811
    page = shown(browser, usual)
    asked = ["How good is the model?", "Does training together help, and whom?", "What should make me doubt this?"]
    assert page.locator(".question h2").all_inner_texts() == asked
    box = page.locator(".questions").bounding_box()
    assert box["y"] + box["height"] < 900
    found = one(usual.summary, method="fedavg", site="mean", metric="auroc")
    assert f"AUROC was {found['mean']:.3f} (95% interval {found.low:.3f} to {found.high:.3f})" in quality(usual)
    assert all(f"{heading}." in quality(usual) for heading in ("Discrimination", "Calibration", "Net benefit"))


@pytest.mark.slow
def test_what_is_on_show_does_not_grow_with_the_sites(browser, usual, many):  # noqa: F811
    few, lots = (shown(browser, results).inner_text("body") for results in (usual, many[1]))
    assert len(few.split()) < 1_500 and len(lots.split()) < 1_500
    assert lots.count("hospital ") < 15 and len(many[1].summary["site"].unique()) > 100
    texts = labels(figures(section(read_page(many[1]), "paper"))["Figure 3. Results at each hospital, for score"])
    assert "AUROC against size" in texts and not any(text.startswith("hospital") for text in texts)


@pytest.mark.slow
def test_a_hospital_finds_its_answer_in_two_clicks(browser, many):  # noqa: F811
    (table, results), name = many, "hospital 97"
    page, own = shown(browser, results, width=360), table[table["hospital"] == name]
    auroc = f"AUROC was {roc_auc_score(own['y'], own['risk']):.3f}"
    assert auroc not in page.inner_text("body")
    page.get_by_text("Find your hospital’s answer").click()
    page.get_by_role("heading", name=name, exact=True).click()
    assert auroc in page.inner_text("details.hospital[open]")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distorted", "said"),
    [
        (lambda linear: linear, "Risks agreed with what was observed."),
        (lambda linear: linear + 1, "Risks were too high."),
        (lambda linear: linear - 1, "Risks were too low."),
        (lambda linear: linear / 2, "too close to the average."),
        (lambda linear: linear * 2, "too extreme."),
    ],
)
def test_calibration_is_put_in_words(tmp_path, distorted, said):
    assert said in quality(validated(tmp_path, drawn({"north": 3_000}, distorted)))


@pytest.mark.slow
def test_the_range_in_which_a_model_helps_is_that_of_its_net_benefit(many):
    table, results = many
    low, *_, high = re.findall(r"([\d.]+)%", quality(results).partition("Net benefit")[2])
    for threshold in (float(low) / 100, float(high) / 100):
        odds, called = threshold / (1 - threshold), table["risk"] >= threshold
        benefit, of_all = ((np.where(table["y"], 1, -odds) * treated).mean() for treated in (called, 1))
        assert benefit > max(of_all, 0)
    assert float(low) < 25 and float(high) > 60


def test_table_one_is_by_outcome_with_labels_and_units(run):
    columns = COLUMNS | {"age": {"type": "number", "label": "Age at entry", "unit": "years"}}
    columns["sex"] = COLUMNS["sex"] | {"label": "Sex", "labels": {"f": "Female", "m": "Male"}}
    table = patients(gaps=0)
    results = run(table, data={"columns": columns}, methods={"majority": {}}, evaluation={"repeats": 1})
    part = section(read_page(results), "paper")
    found, cases = cells(part.find(".//table")), table[table["outcome"] == "yes"]
    assert found["Age at entry (years)"]["outcome: yes"] == f"{cases['age'].mean():.1f} ({cases['age'].std():#.3g})"
    women = (cases["sex"] == "f").sum()
    assert found["Sex", "Female"]["outcome: yes"] == f"{women} ({women / len(cases):.1%})"


def test_the_flow_diagram_counts_the_records(usual):
    texts = labels(figures(section(read_page(usual), "paper"))["Figure 1. Patient flow"])
    assert texts[:4] == ["Records read: 653", "Left out", "No outcome: 5", "Included: 648, at 4 sites"]


@pytest.mark.slow
def test_a_notebook_gets_the_answer_and_the_figures(usual, browser):  # noqa: F811
    results = fedstudy.load_results(usual.folder)
    found = one(results.summary, method="fedavg", site="mean", metric="auroc")
    assert results.answer().startswith(f"How good is the model?\n  AUROC was {found['mean']:.3f}")
    assert "What should make me doubt this?" in results.answer() and isinstance(results.summary, pd.DataFrame)
    drawings = results.figures()
    assert set(drawings) == {path.stem for path in (usual.folder / "figures").iterdir()}
    assert "Net benefit" in [text.get_text() for text in drawings["risks"].texts]
    page = browser.new_page()
    page.set_content(results._repr_html_())
    assert f"{found['mean']:.3f}" in page.frame_locator("iframe").locator(".quality .headline").inner_text()
    with pytest.raises(KeyError, match="main"):
        results.answer("mian")


@pytest.mark.slow
def test_the_funnel_holds_most_hospitals_when_they_do_not_differ(many):
    funnel = many[1].figures()["hospitals"].axes[-1]
    sizes, values = funnel.lines[0].get_data()
    outline = funnel.collections[0].get_paths()[0]
    inside = outline.contains_points(np.column_stack([sizes, np.minimum(values, 1 - 1e-9)]))
    assert len(values) > 80 and 0.88 < inside.mean() < 1


def test_with_no_test_rows_the_stated_threshold_is_the_models(run):
    table = patients({"north": 300}).assign(outcome=np.resize(["yes"] + ["no"] * 9, 300))
    keys = {"model": {"type": "logistic", "hidden": None}, "training": None, "methods": {"exact": {}}}
    results = run(table, evaluation={"test": 0, "repeats": 1, "bootstraps": 5}, **keys)
    assert json.loads((results.folder / "models/main/exact/model.json").read_bytes())["threshold_risk"] == 0.1
    assert "so it is 0.1, about the share of cases" in words(section(read_page(results), "paper"))


def test_figures_that_a_site_rounded_get_no_false_digits():
    assert [mean_and_sd(*pair) for pair in [(62.4, 9.7), (9.0, 13.0), (62.43, 9.741), (3200.0, 680.0)]] == [
        "62.4 (9.7)", "9 (13)", "62.4 (9.74)", "3,200 (680)",
    ]  # fmt: skip
