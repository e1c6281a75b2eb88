"""Each test plants a patient and tries to get them back. That must fail by default, and work with the guards off."""

import numpy as np
import pandas as pd
import pytest
import tomlkit
from studies import COLUMNS, outcome_of, patients, rows

from fedstudy.testing.eavesdropper import TOTAL, numbers, numbers_in, opened

LOGISTIC = {"type": "logistic", "hidden": None}
EXACT = {"model": LOGISTIC, "methods": {"exact": {}}}
ALL_ROWS = {"test": 0, "repeats": 1}
AGE, DOSE = 71.3719, 13.8231


def planted(sizes=None, **values):
    """The first patient of west is the one to find."""
    table = patients(sizes, gaps=0)
    at = table.index[table["hospital"] == "west"][0]
    for column, value in ({"age": AGE, "dose": DOSE, "outcome": "yes"} | values).items():
        table.loc[at, column] = value
    return table, at


def sums_of(heard):
    return heard.body["arrays"]


def is_planted(record):
    return np.allclose(record, [AGE, DOSE], rtol=0, atol=0.01)


def table_one(results, site):
    """The sums of age and dose."""
    own = rows(results.cohort, site=site)
    means = [rows(own, item=name, statistic="mean")["value"].item() for name in ("age", "dose")]
    return np.array(means) * rows(own, item="included", statistic="records")["value"].item()


def in_units(row, task):
    """Age and dose, if this row of sums, with the intercept first, is one patient's."""
    centre, factor = (task.predictor.preprocessing[name][0, :2] for name in ("centre", "factor"))
    return row[1:3] / row[0] / factor + centre if abs(row[0]) > 1e-9 else np.full(2, np.nan)


def test_the_one_patient_with_a_level_from_a_regressions_sums(scene):
    table, _ = planted(stage="IV")
    stage = COLUMNS["stage"] | {"levels": ["I", "II", "III", "IV"]}
    hub = scene.run(table, data={"columns": COLUMNS | {"stage": stage}}, evaluation=ALL_ROWS, **EXACT)
    each = (in_units(row, one.task) for one in hub.of("SumRows") for row in sums_of(one)["hessian"][0])
    assert any(map(is_planted, each)) != scene.guarded

    # With or without the rules, a saved model has no matrix to take a row from.
    saved = opened((hub.results.folder / "models/main/exact/weights.safetensors").read_bytes())[1]
    assert max(array.size for array in saved["weights"].values()) <= 8
    note = rows(hub.results.coefficients, term="stage=IV")["note"].item()
    assert note.startswith("merged into III" if scene.guarded else "separation")


@pytest.mark.parametrize("attacker", ["the hub", "the other site"])
def test_a_sites_one_case_from_its_first_gradient_or_its_sums_by_class(scene, attacker):
    table, at = planted({"north": 120, "west": 60})
    table.loc[(table["hospital"] == "west") & (table.index != at), "outcome"] = "no"
    bayes = {"type": "exact", "model": {"type": "naive_bayes", "kind": "gaussian"}}
    changes = {"model": LOGISTIC, "methods": {"exact": {}, "bayes": bayes}, "evaluation": ALL_ROWS}
    hub = scene.run(table, masks=attacker != "the hub", **changes)

    cases = table.query("hospital == 'north' and outcome == 'yes'")[["age", "dose"]].to_numpy()
    known = cases if attacker == "the other site" else cases[:0]
    by_gradient, by_class = [], []
    for one in hub.of("SumRows", "exact")[:2]:
        # At the start every risk is a half, so this leaves the sum over the cases.
        sums = sums_of(one)["gradient"][0] + 2 * sums_of(one)["hessian"][0, 0]
        by_gradient.append(in_units(sums, one.task) * sums[0] - known.sum(axis=0))
    for one in hub.of("SumRows", "bayes"):
        origin = one.task.predictor.weights["origin"][0, :2]
        by_class.append(sums_of(one)["sums"][0, 1, :2] + sums_of(one)["rows"][0, 1] * origin - known.sum(axis=0))
    assert by_gradient and by_class
    assert [any(map(is_planted, found)) for found in (by_gradient, by_class)] == [not scene.guarded] * 2


def test_one_who_opts_out_from_two_table_ones_or_two_fits(scene):
    table, at = planted()
    scene.prepare(table, evaluation=ALL_ROWS, **EXACT)
    (scene.folder / "opt-outs.txt").write_text("")
    with (scene.folder / "west.toml").open("a") as source:
        source.write('exclude = "opt-outs.txt"\n')
    scene.sites.approve()
    before = scene.sites.run("before")
    (scene.folder / "opt-outs.txt").write_text(table.loc[at, "patient"])
    after = scene.sites.run("after")

    def products(one):
        """The Hessian in the columns' own units, so that two runs' can be subtracted."""
        centre, factor = (one.task.predictor.preprocessing[name][0, :2] for name in ("centre", "factor"))
        back = np.eye(sums_of(one)["hessian"].shape[-1])
        back[1:3, 0], back[[1, 2], [1, 2]] = centre, 1 / factor
        return back @ sums_of(one)["hessian"][0] @ back.T

    for site in ("west", "all"):
        assert is_planted(table_one(before.results, site) - table_one(after.results, site)) != scene.guarded
    # A level that only one of those who left has would give that one's record, whoever it is.
    records, found = table.query("hospital == 'west'")[["age", "dose"]].to_numpy(), []
    for one, other in zip(before.of("SumRows"), after.of("SumRows"), strict=False):
        gone = products(one) - products(other)
        found += [row[1:3] / row[0] for row in gone if abs(row[0]) > 1e-6]
    assert found and any(np.abs(records - one).max(axis=1).min() < 0.01 for one in found) != scene.guarded


@pytest.mark.parametrize("order", [1, -1], ids=["dropped", "added"])
def test_a_tiny_sites_patient_from_runs_with_and_without_that_site(scene, order):
    table, _ = planted({"north": 19, "south": 16, "west": 1})
    scene.prepare(table, evaluation=ALL_ROWS, methods={"local": {}})
    study, sums = tomlkit.parse(scene.sites.study.read_text()), {}
    sites = dict(study["sites"])
    for names in [["north", "south", "west"], ["north", "south"]][::order]:
        study["sites"] = {name: sites[name] for name in names}
        scene.sites.study.write_text(tomlkit.dumps(study))
        scene.sites.approve()
        results = scene.sites.run(f"of {len(names)}").results
        sums[len(names)] = table_one(results, "all")
    assert np.isfinite(sums[3] - sums[2]).all() and is_planted(sums[3] - sums[2]) != scene.guarded
    assert ("are held back at north and south" in (results.folder / "run.json").read_text()) == scene.guarded


def test_a_sites_small_counts_from_its_sums(scene):
    table = patients(gaps=0)
    west = table.index[table["hospital"] == "west"]
    table.loc[west, "stage"] = ["I"] * 37 + ["II"] * 20 + ["III"] * 3
    hub = scene.run(table, masks=False, evaluation=ALL_ROWS, **EXACT)
    shown = rows(hub.results.cohort, item="stage", statistic="count").query("site in ['north', 'south']")
    others = shown.groupby("level")["value"].sum(min_count=2).to_numpy()
    seen = [(one.site, sums_of(one)["levels"][0, -3:]) for one in hub.of("Summarise") if "recorded" in sums_of(one)]
    assert seen
    assert any((counts - others * (site == TOTAL))[2] == 3 for site, counts in seen) != scene.guarded


def test_the_middle_and_the_oldest_patient_from_the_search_for_quantiles(scene):
    table = patients({"north": 120, "south": 80, "west": 61}, gaps=0)
    table["age"] = (table["age"] + np.random.default_rng(0).uniform(0, 0.1, len(table))).round(4)
    table.loc[table["age"].idxmax(), "age"] = 104.0
    hub = scene.run(table, masks=False, preprocess={"scale": "minmax"}, evaluation=ALL_ROWS, **EXACT)
    pinned = set()
    for one in hub.of("Summarise"):
        if (points := one.task.fitted.get("search_points")) is not None:
            edges, patients_between = points[0, 0], np.diff(sums_of(one)["below"][0, 0, :-1, 0])
            narrow = (patients_between == 1) & (edges[1:] < edges[:-1] + 0.001)
            pinned |= set(edges[:-1][narrow].round(2).tolist())
    assert (round(table["age"].median(), 2) in pinned, 104 in pinned) == (not scene.guarded,) * 2


def test_one_patient_from_a_cell_of_exact_trees(scene):
    table, _ = planted()
    model = {"type": "boosting", "hidden": None, "trees": 2, "depth": 3}
    hub = scene.run(table, model=model, methods={"exact": {}}, evaluation=ALL_ROWS)
    # In the first round all patients have one risk, so a cell's hessian counts them.
    first = [sums_of(one)["0"][..., 1] for one in hub.of("SumGradients") if not len(one.task.wanted[0].forest.ends)]
    each = first[0].sum() / len(table) / (2 + 2 + 3)
    counts = np.concatenate([hessians.ravel() for hessians in first]) / each
    np.testing.assert_allclose(counts, counts.round(), atol=1e-3)
    assert counts[counts > 0].round().min() == (5 if scene.guarded else 1)


@pytest.mark.slow
def test_a_hidden_count_of_cases_from_sizes_metrics_or_a_final_model(scene):
    table = patients({"north": 300, "south": 200, "west": 60}, gaps=0)
    table.loc[table["hospital"] == "west", "outcome"] = ["yes"] * 3 + ["no"] * 57
    methods, evaluation = {"majority": {}, "exact": {}}, {"test": 0.33, "repeats": 30, "final_fit": True}
    hub = scene.run(table, model=LOGISTIC, methods=methods, evaluation=evaluation)
    results = hub.results

    def from_metrics(site):
        """The majority calls everyone one class, and a stratified test part has the cohort's share of cases."""
        own = rows(results.metrics, method="majority", site=site, metric="accuracy")["value"]
        wrong = rows(results.metrics, method="majority", site=site, metric="specificity")["value"].to_numpy() == 0
        return np.where(wrong, own, 1 - own).mean() * (table["hospital"] == site).sum()

    tested = hub.of("Describe")[[one.site for one in hub.of("Describe")].index("west")].body["tested"]
    logits = opened((results.folder / "models/main/majority/weights.safetensors").read_bytes())[1]["weights"]["logits"]
    shown = rows(results.cohort, section="label", level="yes").set_index("site")["value"]
    found = {
        "Table 1": shown["west"],
        "tested": tested[1][1] if tested else np.nan,
        "its metrics": from_metrics("west"),
        "a final model": np.exp(logits[0, 1]) * len(table) - shown["north"] - shown["south"],
    }
    assert {way for way, count in found.items() if abs(count - 3) < 0.5} == (set() if scene.guarded else set(found))


def test_the_oldest_and_youngest_from_a_model_that_scales_by_minmax(scene):
    table = patients(gaps=0)
    table.loc[[5, 130], "age"] = [104.37, 17.21]
    hub = scene.run(table, preprocess={"scale": "minmax"}, methods={"fedavg": {}}, evaluation=ALL_ROWS)
    saved = opened((hub.results.folder / "models/main/fedavg/weights.safetensors").read_bytes())[1]["preprocessing"]
    low, high = saved["centre"][0, 0], saved["centre"][0, 0] + 1 / saved["factor"][0, 0]
    assert [abs(low - 17.21) < 1, abs(high - 104.37) < 1] == [not scene.guarded] * 2
    if scene.guarded:
        everything = np.append(numbers_in(hub.results.folder), numbers([one.body for one in hub.heard]))
        assert len(everything) > 500 and not np.isclose(everything[:, None], [104.37, 17.21], atol=1e-4).any()


def test_a_test_patients_risk_and_outcome_from_the_histogram_of_all_sites(scene):
    hub = scene.run(patients(gaps=0), evaluation={"repeats": 2}, **EXACT)
    histograms = [
        sums_of(one)["cells"][0, outcome_of().sums :].reshape(2, -1).sum(axis=0) for one in hub.of("CountScores")
    ]
    assert histograms and min(one[one > 0].min() for one in histograms) >= (5 if scene.guarded else 1)
    assert any((one == 1).any() for one in histograms) != scene.guarded


def test_a_lone_validation_patients_loss_from_the_training_curves(scene):
    table = pd.concat(
        [patients({"north": 200, "south": 150}, gaps=0), planted({"west": 5})[0].assign(patient=list("abcde"))]
    )
    hub = scene.run(table, methods={"fedavg": {}}, evaluation={"repeats": 1, "test": 0, "validation": 0.2})
    losses = rows(hub.results.history, part="validation", metric="loss", round=3).set_index("site")["value"]
    # West has one validation patient. Theirs is west's curve, or that of all sites less the others'.
    by_subtraction = 71 * losses["all"] - 40 * losses.get("north", np.nan) - 30 * losses.get("south", np.nan)
    assert ["west" in losses, np.isfinite(by_subtraction)] == [not scene.guarded] * 2
    assert scene.guarded or by_subtraction == pytest.approx(losses["west"])
