"""Rare levels, values and classes: what becomes of them, and that the study says so and still runs."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from consortium import Consortium, flat
from hospitals import Hospitals
from studies import COLUMNS, NO_RULES, fedstudy, one, patients, rows, train, write_study

import fedstudy as api
from fedstudy.problems import StudyError
from fedstudy.runner.planning.plan import plan_file

LOGISTIC = {"type": "logistic", "hidden": None}
EXACT = {"model": LOGISTIC, "methods": {"exact": {}}, "evaluation": {"test": 0, "repeats": 1}}
WARD = {"type": "category", "levels": ["a", "b", "c", "d"]}
TWO = {"north": 150, "south": 100}


def with_wards(table, **counts):
    """The first patients get these wards, and the others b and c, of which c is the commoner."""
    first = [ward for ward, count in counts.items() for _ in range(count)]
    return table.assign(ward=[*first, *np.resize(["b", "c", "c"], len(table) - len(first))])


def fitted(table, formula):
    return smf.logit(f"I(1 * (outcome == 'yes')) ~ {formula}", table).fit(disp=False)


def said(study):
    return " ".join(plan_file(study, {}).summaries[0].screening)


@pytest.mark.parametrize(("ordered", "home"), [(False, "c"), (True, "b")])
def test_a_rare_first_level_joins_its_neighbour_or_the_commonest_and_the_fit_is_statsmodels(tmp_path, ordered, home):
    table = with_wards(patients(gaps=0), a=4, d=30)
    columns = {"age": COLUMNS["age"], "ward": WARD | {"ordered": ordered}}
    results = train(write_study(tmp_path, table, data={"columns": columns}, **EXACT))
    reference = fitted(table.replace({"ward": {"a": home}}), f"age + C(ward, Treatment('{home}'))")
    terms = results.coefficients.set_index("term")
    other = ({"b", "c"} - {home}).pop()
    for column, expected in (("estimate", reference.params), ("std_error", reference.bse)):
        found = terms.loc[["intercept", f"ward={other}", "ward=d", "age"], column]
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert terms.loc[f"ward={home}", "note"] == "the reference, together with a, which is too rare to stand alone"
    model = api.load_model(results.folder / "models/main/exact")
    np.testing.assert_allclose(model.predict_proba(table)[:, 1], reference.predict(), atol=1e-5)


def test_a_level_that_is_rare_at_each_of_three_sites_but_not_in_all_is_fitted(tmp_path):
    table = with_wards(patients(gaps=0))
    table.loc[[0, 1, 2, 130, 131, 132, 210, 211, 212], "ward"] = "d"
    columns = {"age": COLUMNS["age"], "ward": WARD | {"levels": ["b", "c", "d"]}}
    study = write_study(tmp_path, table, data={"columns": columns}, **EXACT)
    assert not said(study)
    found = one(train(study).coefficients, term="ward=d")["estimate"]
    assert found == pytest.approx(fitted(table, "age + ward").params["ward[T.d]"])


def test_levels_count_patients_and_not_records(tmp_path):
    table = with_wards(patients(gaps=0), a=30, d=12)
    table.loc[table["ward"] == "d", "patient"] = np.resize(["X", "Y"], 12)
    assert said(write_study(tmp_path, table, data={"columns": {"ward": WARD}}, **EXACT)).endswith(
        '"d" of ward into "c".'
    )


@pytest.mark.slow
def test_check_names_what_will_be_merged_and_left_out_without_a_count(tmp_path):
    table = with_wards(patients(gaps=0), a=30, d=3).assign(flag=[9.5] * 2 + [0] * 258)
    beds = table["hospital"].map({"north": 300, "south": 450, "west": 120})
    columns = {"ward": WARD, "flag": {"type": "number"}, "beds": {"type": "number"}}
    study = write_study(tmp_path, table.assign(beds=beds), data={"columns": columns}, **EXACT)
    checked = fedstudy("check", study).stdout
    assert '- Arm exact. Levels with under 5 training patients are merged: "d" of ward into "c".' in checked
    assert "under 5 training patients differ from the rest are left out: flag." in checked
    terms = train(study).coefficients.set_index("term")
    assert terms.loc["flag", "note"].startswith("left out") and np.isfinite(terms.loc["beds", "std_error"])
    assert terms.loc["ward=c", "note"] == "includes d"


def test_of_two_sites_each_recodes_its_own_rare_values(tmp_path):
    table = with_wards(patients(TWO, gaps=0), d=40)
    table.loc[[200, 201], "ward"] = "d"
    columns = {"age": COLUMNS["age"], "ward": WARD | {"levels": ["b", "c", "d"]}}
    study = write_study(tmp_path, table, data={"columns": columns}, **EXACT)
    assert "are recoded to common ones, in ward" in said(study)
    table.loc[[200, 201], "ward"] = "c"
    found = one(train(study).coefficients, term="ward=d")["estimate"]
    assert found == pytest.approx(fitted(table, "age + ward").params["ward[T.d]"])


@pytest.mark.parametrize(("sizes", "used"), [(TWO, ["north"]), (TWO | {"west": 80}, ["north", "south", "west"])])
def test_a_site_with_two_cases_adds_only_to_a_total_of_three(tmp_path, sizes, used):
    table = patients(sizes, gaps=0)
    table.loc[table["hospital"] == "south", "outcome"] = ["yes"] * 2 + ["no"] * 98
    study = write_study(tmp_path, table, data={"columns": {"age": COLUMNS["age"]}}, **EXACT)
    assert ("nothing is learnt from south" in said(study)) == (len(sizes) == 2)
    reference = fitted(table[table["hospital"].isin(used)], "age")
    np.testing.assert_allclose(train(study).coefficients["estimate"], reference.params, rtol=1e-6)


@pytest.mark.parametrize("sizes", [None, TWO])
def test_naive_bayes_holds_no_mean_of_a_class_in_which_one_patient_has_a_value(tmp_path, sizes):
    table = patients(sizes, gaps=0)
    cases = table.index[table["outcome"] == "yes"]
    table.loc[cases, "dose"] = 0
    changes = EXACT | {"model": {"type": "naive_bayes", "kind": "gaussian", "hidden": None}}
    risks = []
    for dose in (3, 30):
        table.loc[cases[0], "dose"] = dose
        results = train(write_study(tmp_path / str(dose), table, **changes))
        risks.append(api.load_model(results.folder / "models/main/exact").predict_proba(patients(gaps=0)))
    np.testing.assert_array_equal(*risks)


def test_a_source_hands_on_its_class_counts_only_roughly(tmp_path):
    sites = Consortium(write_study(tmp_path, methods={"transfer": {}}))
    counts = sites.predictors("transfer")["north"].preprocessing["strata"][0]
    exact = np.bincount(sites.training_rows("north").labels)
    assert not (counts % 9).any() and np.abs(counts - exact).max() <= 4


def test_a_rare_third_class_is_not_learnt(tmp_path):
    table = patients(gaps=0)
    table.loc[[0, 150], "outcome"] = "other"
    data = {"classes": ["no", "yes", "other"], "columns": {"age": COLUMNS["age"]}}
    bayes = {"type": "naive_bayes", "kind": "gaussian", "hidden": None}
    study = write_study(tmp_path, table, data=data, **EXACT | {"model": bayes})
    assert 'are not learnt, nor predicted: "other"' in said(study)
    assert api.load_model(train(study).folder / "models/main/exact").predict_proba(table)[:, 2].max() < 1e-9


@pytest.mark.parametrize(
    ("sizes", "cases", "changes", "message"),
    [
        (
            None,
            4,
            {},
            r"has \d+ records of \d+ patients. "
            "A class has under 5 training patients at all sites together. Add patients",
        ),
        (dict.fromkeys("abc", 5), 7, {}, "6 parameters need 18 training patients, .* gradients alone"),
        (
            dict.fromkeys("ab", 14),
            8,
            {"model": {"type": "naive_bayes"}, "methods": {"exact": {"type": "incremental"}}},
            "Too few sites have that",
        ),
        (dict.fromkeys("abc", 14), 12, {"methods": {"transfer": {}}, "model": {}}, "The source hands on its own model"),
    ],
)
def test_where_nothing_safe_is_left_the_study_is_refused_before_training(tmp_path, sizes, cases, changes, message):
    table = patients(sizes, gaps=0).assign(outcome="no")
    table.loc[np.linspace(0, len(table) - 1, cases).astype(int), "outcome"] = "yes"
    if changes.get("model"):
        changes = changes | {"model": changes["model"] | {"hidden": None}}
    study = write_study(tmp_path, table, **EXACT | changes)
    with pytest.raises(StudyError, match=message):
        plan_file(study, {})
    assert plan_file(study, {"privacy": NO_RULES}).summaries


def test_a_local_model_learns_from_rare_values_and_its_saved_copy_does_not(tmp_path):
    table = with_wards(patients({"north": 150, "tiny": 8}, gaps=0), a=30, d=3)
    changes = EXACT | {"methods": {"local": {}}, "evaluation": {"repeats": 2}}
    study = write_study(tmp_path, table, data={"columns": {"age": COLUMNS["age"], "ward": WARD}}, **changes)
    ruled, free = train(study), train(study, tmp_path / "free", {"privacy": NO_RULES})
    pd.testing.assert_frame_equal(rows(ruled.metrics, site="north"), rows(free.metrics, site="north"))
    assert [path.name for path in (ruled.folder / "models/main/local").iterdir()] == ["north"]
    assert "The own models of tiny are not saved" in said(study)
    model = api.load_model(ruled.folder / "models/main/local/north")
    np.testing.assert_array_equal(*(model.predict_proba(table.assign(ward=ward)) for ward in "cd"))


def test_rounds_draw_sites_only_if_each_could_be_seen_alone(tmp_path):
    methods = {"fedavg": {}, "drawn": {"type": "fedavg", "participation": 0.5}}
    for west, same in ((60, False), (8, True)):
        table = patients({"north": 120, "south": 80, "west": west}, gaps=0)
        sites = Consortium(write_study(tmp_path / str(west), table, methods=methods))
        assert np.array_equal(flat(sites.weights("fedavg")), flat(sites.weights("drawn"))) == same


def test_the_strictest_policy_holds_for_every_site(tmp_path):
    table = with_wards(patients(gaps=0), a=30, d=7)
    sites = Hospitals(tmp_path, table, data={"columns": {"ward": WARD}}, **EXACT)
    (sites.kits["west"] / "policy.toml").write_text("min_count = 8")
    note = one(sites.approve().run().coefficients, term="ward=d")["note"]
    assert note == "merged into c, as it has under 8 training patients"
    (sites.kits["west"] / "policy.toml").write_text("min_count = 5")
    summary = sites.plan().summaries[0]
    (sites.kits["west"] / "policy.toml").write_text("min_count = 9")
    with pytest.raises(StudyError, match="raised min_rows or min_count"):
        sites.plan().deployment.begin([summary], "a" * 32)


@pytest.mark.parametrize("small", [1, 3])
def test_a_rare_class_is_tested_steadily_only_where_its_ups_and_downs_would_count_it(tmp_path, small):
    table = patients({"north": 200, "south": 200} | dict.fromkeys("abc"[:small], 40), gaps=0)
    table.loc[400:, "outcome"] = np.resize(["yes"] * 2 + ["no"] * 38, 40 * small)
    sites = Consortium(write_study(tmp_path, table, evaluation={"repeats": 60}))
    tested = [2 - sites.training_rows("a", trial).labels.sum() for trial in range(60)]
    assert len(set(tested)) == 1 if small == 1 else np.mean(tested) == pytest.approx(0.4, abs=0.15)
