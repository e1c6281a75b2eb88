"""The calculator in a real browser gives what `predict` gives, and says what it made of each entry."""

import numpy as np
import pandas as pd
import pytest
from export.exported import arms, assert_same, awkward, known, predictions, saved
from report.test_browser import browser  # noqa: F401
from studies import patients, train, write_study

from fedstudy import StudyError, load_model
from fedstudy.export.calculator import write_calculator

# Fills the fields of each row, and reads what the page then shows. Playwright's own typing would take minutes.
ENTER = """rows => rows.map(row => {
    for (const [id, value] of Object.entries(row)) {
        const field = document.getElementById(id);
        if (field) field.value = value;
    }
    document.body.dispatchEvent(new Event("input", { bubbles: true }));
    return Object.fromEntries([...document.querySelectorAll("data")].map(one => [one.dataset.column, one.value]));
})"""


@pytest.fixture
def opened(browser, tmp_path):  # noqa: F811
    """Opens a model's page. It must ask for nothing else, and the browser must have no complaint."""
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))

    def opened(model, title="A generated study", width=1280):
        write_calculator(model, title, tmp_path / "calculator.html")
        page.set_viewport_size({"width": width, "height": 640})
        page.goto((tmp_path / "calculator.html").as_uri())
        return page

    yield opened
    assert (requests, complaints) == ([page.url], [])
    page.close()


def entries(model, row):
    each = {"exposure": "" if pd.isna(row["years"]) else str(row["years"])}
    for at, (name, column) in enumerate(model.pipeline.schema.columns.items()):
        text = "" if pd.isna(row[name]) else str(row[name])
        each[f"field-{at}"] = str(column.levels.index(text)) if text in column.levels else text
    return each


@pytest.mark.slow
@pytest.mark.parametrize(("study", "name"), arms(others=False))
def test_every_regression_gives_the_columns_of_predict(opened, study, name):
    model, table = saved(study, name), awkward()
    # A list offers only the study's levels.
    for column, own in model.pipeline.schema.columns.items():
        table[column] = table[column].where(table[column].isin(own.levels)) if own.levels else table[column]
    found = pd.DataFrame(opened(model).evaluate(ENTER, [entries(model, row) for _, row in table.iterrows()]))
    expected = known(predictions(model, table))
    assert set(found) == set(expected)
    numbers = list(expected.select_dtypes(float))
    found[numbers] = found[numbers].replace("", np.nan).astype(float)
    assert_same(found, expected)


@pytest.mark.slow
def test_it_works_on_a_phone_by_keyboard_and_with_decimal_commas(opened):
    model = saved("two", "terms")
    page = opened(model, width=340)
    assert "Enter at least 4 more values" in page.inner_text("#reason")
    for keys in ("61,5", "4.5", "2011", "", "m", "IV", ""):
        page.keyboard.press("Tab")
        page.keyboard.type(keys)
        field, result = page.locator(":focus").bounding_box(), page.get_by_role("status").bounding_box()
        assert field["y"] + field["height"] <= result["y"] < result["y"] + result["height"] <= 641
    row = {"age": 61.5, "dose": 4.5, "year": 2011, "twin": np.nan, "sex": "m", "stage": "IV", "ward": None}
    (expected,) = model.predict(pd.DataFrame([row])).to_dict("records")
    assert page.inner_text("[data-column=p_yes]") == f"{expected['p_yes']:.1%}"
    assert page.inner_text("#called") == expected["predicted"]
    assert page.inner_text("#reason") == "Filled in: twin, ward."
    assert (
        f"twin = {page.inner_text('#field-3-note').removeprefix('Missing, so taken as ')[:-1]};" in expected["filled"]
    )
    assert page.inner_text("#field-5-note").endswith("counts as III.")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    assert "research model" in page.inner_text("header") and "LP = " in page.inner_text(".equation")

    age = page.get_by_label("age 18 to 110 years")
    faults = {"17": "outside 18 to 110 years", "6l": "not a number", "0x40": "not a", "61,500": "61500 or 61.500"}
    for text, fault in faults.items():
        age.fill(text)
        assert fault in page.inner_text("#field-0-note") and age.get_attribute("aria-invalid") == "true"
        assert page.inner_text("#reason") == "No result: check age." and page.is_hidden("#results")
    page.get_by_role("button", name="Clear all").press("Enter")
    assert "Enter at least 4 more values" in page.inner_text("#reason")


def test_names_stay_text_and_no_other_script_runs(opened, tmp_path):
    names = {"age": "</script><img src=x>", "dose": "__proto__", "sex": "<!--<script>{{ 7 * 7 }}"}
    levels, classes = ["<s>f", "\"'&amp;"], ["<i>no", "</data><u>yes"]
    table = patients(classes=classes).replace({"sex": dict(zip("fm", levels, strict=True))}).rename(columns=names)
    columns = {name: {"type": "number", "unit": '"><q>'} for name in names.values()}
    columns["__proto__"]["label"] = "<b>Dose"
    data = {
        "classes": classes,
        "class_labels": {classes[0]: "<em>Well"},
        "columns": columns | {names["sex"]: {"type": "category", "levels": levels, "labels": {levels[0]: "<a>Woman"}}},
    }
    keys = {"model": {"type": "logistic", "hidden": None, "splines": ["__proto__"]}, "evaluation": {"repeats": 1}}
    study = write_study(tmp_path, table, data=data, methods={"exact": {}}, training=None, **keys)
    model = load_model(train(study).folder / "models/main/exact")
    page = opened(model, title := "</title><img src=x>")
    page.get_by_label("<b>Dose").fill("4")
    page.select_option("#field-2", label=levels[1])
    assert page.title() == title
    assert page.locator("img, s, i, u, q, a, b, em").count() == 0 and page.locator("script").count() == 1
    assert all(
        name in page.inner_text("main")
        for name in (names["age"], names["sex"], "<b>Dose'", "<a>Woman", levels[1], "<em>Well", classes[1])
    )
    expected = model.predict_proba(pd.DataFrame([[np.nan, 4, levels[1]]], columns=list(names.values())))
    assert float(page.locator("data").first.get_attribute("value")) == pytest.approx(expected[0, 0], abs=1e-5)

    # The browser refuses a script that is not the one whose hash the page holds.
    text = (tmp_path / "calculator.html").read_text(encoding="utf-8")
    assert "default-src 'none'" in text
    (tmp_path / "edited.html").write_text(text.replace("const MODEL", " const MODEL"), encoding="utf-8")
    edited = page.context.browser.new_page()
    edited.goto((tmp_path / "edited.html").as_uri())
    assert edited.text_content("#reason") == ""


def test_another_model_gets_no_calculator(tmp_path):
    with pytest.raises(StudyError, match="Only a built-in regression"):
        write_calculator(saved("two", "bayes"), "A title", tmp_path / "calculator.html")
    assert not (tmp_path / "calculator.html").exists()
