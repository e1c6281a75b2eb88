"""The reports of survival, numbers, counts and ordered classes."""

import re

import numpy as np
import pandas as pd
import pytest
from report.reading import cells, figures, labels, overall, parse, read_page, section, words
from studies import one, patients, rows, write_study

import fedstudy
from fedstudy.cli.overview import show_results
from fedstudy.report.sections.predictions.curve_sections import merged
from fedstudy.testing.sample_study import OUTCOMES, with_outcome

MODELS = {"survival": "cox", "number": "linear", "count": "negative_binomial", "ordinal": "ordinal"}
UNITS = {"survival": {"unit": "months"}, "number": {"unit": "g"}}
OF_RISKS = r"risks?|AUROC|ROC|Brier|events?"
FOREIGN = {
    "survival": r"class(es)?|cases?|odds|confusion|log loss of",
    "number": rf"class(es)?|cases?|odds|thresholds?|confusion|hazards?|{OF_RISKS}",
    "count": rf"class(es)?|cases?|odds|thresholds?|confusion|hazards?|{OF_RISKS}",
    "ordinal": r"cases?|AUROC|hazards?|rarest",
}


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    """Runs each outcome's study when it is first asked for."""
    done = {}

    def of(kind):
        if kind not in done:
            folder, table = tmp_path_factory.mktemp(kind), with_outcome(patients({"north": 250, "south": 200}), kind)
            study = write_study(
                folder,
                table,
                data=OUTCOMES[kind] | UNITS.get(kind, {}),
                model={"type": MODELS[kind], "hidden": None},
                training=None,
                methods={"local": {}, "exact": {}},
                evaluation={"repeats": 1, "subgroups": ["sex"], "horizons": [6, 12] if kind == "survival" else None},
            )
            results = fedstudy.run(study, folder / "out")
            done[kind] = table, results, read_page(results)
        return done[kind]

    return of


@pytest.mark.parametrize("kind", MODELS)
def test_no_page_speaks_of_what_the_outcome_lacks(studies, kind):
    _, results, page = studies(kind)
    # The files' descriptions are of every study, and the checklist's topics are the checklist's own.
    texts = [words(found) for found in page.iter("section") if found.get("id") not in ("files", "checklist")]
    texts += [row["Answer"] for row in cells(section(page, "checklist").find(".//table")).values()]
    texts += [label for svg in figures(page).values() for label in labels(svg)]
    texts.append(words(parse(results.folder / "models/main/exact/card.html")))
    assert re.findall(rf"(?i).{{0,40}}\b(?:{FOREIGN[kind].replace('(', '(?:')})\b.{{0,20}}", " | ".join(texts)) == []
    assert len(figures(section(page, "calibration"))) == (3 if kind == "survival" else 1)


def test_an_error_has_its_unit_and_a_margin_in_proportion_to_it(studies, capsys):
    _, results, page = studies("number")
    local, exact = (one(results.summary, method=arm, site="mean", metric="rmse")["mean"] for arm in ("local", "exact"))
    assert 100 < exact < 1_000
    assert f"RMSE was {exact:.1f} g for exact (federated) and {local:.1f} g for local" in words(overall(page))
    key = words(section(page, "answer"))
    assert f"R² was {one(results.summary, method='exact', site='mean', metric='r2')['mean']:.3f}" in key
    assert "Lower is better" in key and "within ±2% of the reference arm’s RMSE" in key
    assert "← first arm ahead" in labels(figures(page)["Differences between arms, overall"])
    show_results(results)
    printed = capsys.readouterr().out
    assert "rmse (g), overall" in printed and f" {exact:.1f} " in printed and "A lower RMSE is better" in printed


def test_table_one_has_events_and_follow_up_or_the_outcome_and_its_exposure(studies):
    table, _, page = studies("survival")
    north, found = table[table["hospital"] == "north"], cells(section(page, "table-1").find(".//table"))
    events = (north["outcome"] == "event").sum()
    assert found["Outcome (outcome)", "Event (event)"]["north"] == f"{events} ({events / len(north):.1%})"
    assert ("Outcome (outcome)", "Competing event (other)") in found
    follow_up = found["Time to an event or censoring (time), months", "Mean (SD)"]["north"]
    assert follow_up == f"{north['time'].mean():#.3g} ({north['time'].std():#.3g})"
    assert f"250 patients, {events} events" in words(section(page, "answer"))

    table, _, page = studies("count")
    found = cells(section(page, "table-1").find(".//table"))
    for heading, column in {"Outcome (outcome)": "outcome", "Exposure (years)": "years"}.items():
        assert found[heading, "Mean (SD)"]["All sites together"].startswith(f"{table[column].mean():#.3g} (")


@pytest.mark.parametrize(
    ("kind", "heading", "about", "extra"),
    [
        ("survival", "Hazard ratio", "the cause-specific hazard of “event”", None),
        ("number", "Coefficient", "the mean of outcome (g)", "residual SD"),
        ("count", "Rate ratio", "the rate of outcome per unit of years", "theta"),
        ("ordinal", "Odds ratio", "the odds of a higher class of outcome", None),
    ],
)
def test_coefficients_are_shown_on_their_own_scale(studies, kind, heading, about, extra):
    _, results, page = studies(kind)
    first, second, *_ = section(page, "coefficients").iter("table")
    assert words(first.find("caption")) == f"exact (federated): {about}"
    fit = rows(results.coefficients, method="exact")
    age = rows(fit, term="age").iloc[-1]
    ends = age["estimate"] + np.array([0, -1.96, 1.96]) * age["std_error"]
    shown = cells(first)["age"]
    numbers = [float(text) for text in (shown[heading], *shown["95% interval"].split(" to "))]
    assert numbers == pytest.approx(ends if kind == "number" else np.exp(ends), rel=0.01)
    assert not any("intercept" in term for term in cells(first))
    if extra:
        estimate = cells(second)[extra]["Estimate (SE)"].split()[0]
        assert float(estimate) == pytest.approx(one(fit, term=extra)["estimate"], rel=0.01)


def test_the_methods_define_a_time_to_an_event_and_sections_add_to_them(studies):
    _, results, page = studies("survival")
    methods, answers = words(section(page, "methods")), cells(section(page, "checklist").find(".//table"))
    for said in ("censored where it was “censored”", "“other” was a competing event", "At 6 and 12 months, the"):
        assert said in methods
    assert "influence" in methods and "bootstrap" not in methods
    assert "Hazard ratios are in coefficients.csv." in answers["22"]["Answer"]
    assert "assumes proportional hazards" in words(parse(results.folder / "models/main/exact/card.html"))
    assert {"By 6 months", "By 12 months"} < set(labels(next(iter(figures(section(page, "calibration")).values()))))


@pytest.mark.parametrize("kind", MODELS)
def test_every_subgroup_shows_its_size(studies, kind):
    _, results, page = studies(kind)
    found = cells(section(page, "subgroups").find(".//table"))
    tested = one(results.cohort, site="all", section="flow", item="test")["value"]
    assert sum(float(row["Test records"]) for row in found.values()) == tested


def test_two_ordered_classes_have_a_threshold_but_no_table_of_it(run):
    data, model = {"outcome": "ordinal"}, {"type": "ordinal", "hidden": None}
    evaluation = {"repeats": 1, "threshold": 0.3}
    page = read_page(run(data=data, model=model, training=None, methods={"exact": {}}, evaluation=evaluation))
    assert section(page, "thresholds") is None and "The risk threshold is 0.3" in words(section(page, "methods"))


def test_a_small_sites_calibration_joins_neighbouring_groups_by_their_sizes():
    points = pd.DataFrame({"x": [0.4, 0.1, 0.2, 0.8], "y": [1, 0, 1, 0], "n": [1, 3, 1, 1]})
    np.testing.assert_allclose(merged(points, 2), [[0.125, 0.4, 0.8], [0.25, 1, 0]])
    np.testing.assert_allclose(merged(points, 80), [[0.1, 0.2, 0.4, 0.8], [0, 1, 1, 0]])
