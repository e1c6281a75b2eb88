"""What the report shows of a regression that has products, sites' intercepts, or more terms than it has room for."""

import pytest
from report.reading import cells, figures, labels, read_page, section, words
from studies import COLUMNS, patients, write_study

import fedstudy
from fedstudy.report.page import write_report
from fedstudy.report.regression import coefficient_section, equation_section

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, sex = tmp_path_factory.mktemp("terms"), COLUMNS["sex"] | {"label": "Sex", "labels": {"m": "Male"}}
    model = {"splines": ["age"], "interactions": [["sex", "age"], ["sex", "dose"]], "site_intercepts": True}
    study = write_study(
        folder,
        patients({"north": 400, "south": 300, "west": 300}),
        data={"columns": COLUMNS | {"sex": sex}},
        model={"type": "logistic", "hidden": None} | model,
        training=None,
        methods={"exact": {}},
        evaluation={"repeats": 1},
    )
    return fedstudy.run(study, folder / "out")


def listed(page):
    return list(cells(section(page, "coefficients").find(".//table")))


def test_a_product_has_its_columns_labels_and_is_not_drawn_if_it_is_part_of_a_curve(results):
    page = read_page(results)
    assert "Sex: Male × dose" in listed(page)
    (svg,) = (svg for title, svg in figures(page).items() if "Odds ratios" in title)
    assert "Sex: Male × dose" in labels(svg)
    assert [label for label in labels(svg) if "age" in label.replace("stage", "")] == []


def test_a_long_table_keeps_the_clearest_slopes_and_every_site_and_says_what_it_leaves_out(results, monkeypatch):
    whole = listed(read_page(results))
    monkeypatch.setattr(coefficient_section, "MOST_ROWS", 5)
    monkeypatch.setattr(coefficient_section, "LISTED_ROWS", 2)
    monkeypatch.setattr(equation_section, "_MOST_PRINTED", 5)
    try:
        write_report(results)
        page = read_page(results)
    finally:
        monkeypatch.undo()
        write_report(results)
    slopes, sites = results.coefficients.query("kind == 'slope'"), ["site=north", "site=south", "site=west"]
    assert whole[len(slopes) :] == sites
    assert listed(page) == [*slopes.nsmallest(2, "p")["term"], *sites]
    assert f"Of {len(slopes)} terms, these are the 2 with the clearest" in words(section(page, "coefficients"))
    assert "lines, too many to print" in words(section(page, "equation"))
    assert "The full equation" not in words(page)
