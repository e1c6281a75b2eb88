"""What a small site withholds cannot be had from the totals, and the totals still answer the study."""

import json

import numpy as np
import pandas as pd
import pytest
from hospitals import Hospitals
from report.reading import read_page, section, words
from studies import one, outcome_of, patients, rows, train

from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.census import Hiding
from fedstudy.evaluation.cohort.covering import Cell, CountCohort, HiddenCells, covers
from fedstudy.evaluation.cohort.describe import Describe, Description
from fedstudy.evaluation.cohort.filtered_rows import FilteredRows
from fedstudy.evaluation.scoring.score_histograms import CountScores
from fedstudy.evaluation.scoring.scores import Score, Scores
from fedstudy.federation.coordinator import Coordinator
from fedstudy.federation.failure import SiteError
from fedstudy.federation.store import Checkpoints
from fedstudy.federation.wire import decode
from fedstudy.methods.method import Run
from fedstudy.outcomes.classes.class_metrics import TWO_CLASS_METRICS as METRICS
from fedstudy.outcomes.counts import FINE, Counts
from fedstudy.report.page import write_report
from fedstudy.runner.planning.notices import notices

EXACT = {"model": {"type": "logistic", "hidden": None}, "methods": {"exact": {}}}
NUMBERS = {"columns": {"age": {"type": "number"}, "dose": {"type": "number"}}}
RISKS = [name for name, metric in METRICS.items() if metric.needs_risks]


def with_cases(table, **cases):
    for site, count in cases.items():
        own = table.index[table["hospital"] == site]
        table.loc[own, "outcome"] = ["yes"] * count + ["no"] * (len(own) - count)
    return table


def overheard(sites):
    """The results, each reply as its site and bytes, and each total as its task and sums."""
    replies, totals, total = [], [], Coordinator.total

    def recorded(federation, tasks):
        totals.append((tasks, total(federation, tasks)))
        return dict(totals[-1][1])

    sites.listen = lambda site, request, reply: replies.append((site, reply))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Coordinator, "total", recorded)
        return sites.approve().run(), replies, totals


def said(replies, site, kind):
    marker = f'"kind": "{kind.__name__}"'.encode()
    return [decode(reply, [kind]) for name, reply in replies if name == site and marker in reply]


def notes(results):
    return json.loads((results.folder / "run.json").read_text())["variants"]["main"]["notices"]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Two large sites, one with two cases, and one of three patients."""
    table = patients({"large": 300, "middle": 161, "small": 22, "tiny": 3}, gaps=0)
    table = with_cases(table, middle=62, small=2, tiny=0)
    methods = {"fedavg": {"training": {"rounds": 1, "balance": {"match": ["age"]}}}}
    evaluation = {"repeats": 12, "validation": 0.1}
    sites = Hospitals(tmp_path_factory.mktemp("uneven"), table, methods=methods, evaluation=evaluation)
    return *overheard(sites), table


def test_a_site_of_three_says_nothing_but_its_size(uneven):
    (tiny,) = said(uneven[1], "tiny", Description)
    counts = [*tiny.records, *tiny.patients, *tiny.trainable, *tiny.excluded.values()]
    for column in tiny.columns.values():
        counts += [*column.levels, column.missing, column.out_of_range, column.undeclared]
        assert not column.figures and not column.signed
    found = tiny.curation
    counts += [found.incomplete_rows, found.duplicate_rows, *found.outlying_rows.values()]
    counts += [count for each in found.outlying_values.values() for count in each.values()]
    assert set(counts) == {None} and tiny.tested is None and tiny.people == 3
    assert not (found.constant or found.duplicated or found.correlated)
    assert "no case" not in str(notes(uneven[0]))


@pytest.mark.parametrize("site", ["small", "tiny"])
def test_a_small_sites_scores_and_balance_hold_nothing_of_its_patients(uneven, site):
    (scores,), (filtered,) = said(uneven[1], site, Scores), said(uneven[1], site, FilteredRows)
    assert np.isnan(scores.values).all() and np.isnan(scores.confusion).all() and not scores.summed
    assert not scores.holds.any() and not scores.flagged.any()
    assert not any(np.nan_to_num(part).any() for part in filtered.figures.values())


def test_table_one_is_whole_for_all_sites_and_less_those_that_show_theirs_is_of_three(uneven):
    results, *_, table = uneven
    cohort = results.cohort[results.cohort["section"].isin(["label", "feature"])]
    found = cohort.pivot(index=["item", "level", "statistic"], columns="site", values="value")
    for column in ("outcome", "sex", "stage"):
        expected = table[column].value_counts().to_dict()
        assert found["all"][column].xs("count", level="statistic").to_dict() == expected
    for column in ("age", "dose"):
        assert found["all"][column, ""][["mean", "sd"]].tolist() == pytest.approx(
            table[column].agg(["mean", "std"]).tolist(), abs=table[column].std() / 200
        )
    telling = found[found["all"] > 0]
    assert len(telling) == 11 and telling["large"].notna().all()
    assert telling[["middle", "small", "tiny"]].isna().all(axis=None)


def test_a_covering_site_keeps_its_results_and_nothing_counts_its_cases(uneven):
    results, replies, *_ = uneven
    assert rows(results.summary, site="middle", metric="auroc")["mean"].notna().all()
    (middle,), (scores,) = said(replies, "middle", Description), said(replies, "middle", Scores)
    # With 62 cases, a free draw tests 12 or 13, and their mean over repeats is 62 x 32 / 161.
    (tested,) = set(scores.confusion[:, Part.TEST, 1].sum(axis=1))
    assert middle.tested.by_stratum[1] == tested * middle.tested.patients // 32
    assert np.isnan(scores.confusion[:, : Part.TEST]).all()
    assert rows(results.training_rows, site="middle")[["before", "after"]].isna().all(axis=None)
    assert set(results.confusion.query("site != 'large'")["part"]) == {"test"}
    record = json.loads((results.folder / "run.json").read_text())["variants"]["main"]
    assert record["sites"]["middle"]["tested_patients"] == record["sites"]["middle"]["patients"] == [None, None]
    assert record["size"]["events"]["middle"] is None and record["size"]["total"] > 100


def test_two_small_sites_are_in_no_test_total(uneven):
    results, _, totals, _ = uneven
    tested = [tasks for tasks, _ in totals if getattr(next(iter(tasks.values())), "part", None) == Part.TEST]
    assert tested and all(set(tasks) == {"large", "middle"} for tasks in tested)
    assert set(rows(results.metrics, site="all")["n"]) == {60 + 32}
    assert set(rows(results.metrics, site="mean", metric="auroc")["note"]) == {"without small and tiny"}
    assert sum("The test rows of small and tiny are left out" in notice["text"] for notice in notes(results)) == 1


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """One large site, and six that can show nothing of their own."""
    sizes = {"large": 100} | {f"s{at}": 30 + 2 * at for at in range(6)}
    sites = Hospitals(
        tmp_path_factory.mktemp("small"),
        patients(sizes, gaps=0),
        data=NUMBERS,
        evaluation={"repeats": 1, "seeds": 1},
        **EXACT | {"methods": {"exact": {}, "majority": {}}},
    )
    return *overheard(sites), train(sites.study)


def test_small_sites_count_in_the_mean_together(small):
    real, *_, simulated = small
    found = rows(simulated.metrics, method="exact", metric="auroc").set_index("site")
    group = found.loc[[f"s{at}" for at in range(6)]]
    assert rows(real.metrics, metric="auroc").set_index("site").loc[group.index, "value"].isna().all()
    weights = [found["n"]["large"], group["n"].sum()]
    mean = one(real.summary, method="exact", site="mean", metric="auroc")
    assert mean["mean"] == pytest.approx(np.average(found["value"][:7], weights=found["n"][:7]), abs=0.001)
    # The small sites are resampled as sites, so their part of the variance is that of a mean of six values.
    large = one(simulated.summary, method="exact", site="large", metric="auroc")
    errors = np.array([(large["high"] - large["low"]) / 2 / 2.26, group["value"].sem()]) * weights / sum(weights)
    assert 2 < (mean["high"] - mean["low"]) / 2 / np.hypot(*errors) < 2.8
    assert one(real.comparisons, site="mean", method="majority")["verdict"] == "worse"


def test_the_groups_sums_have_no_digits_or_weights_that_name_a_site(small):
    sums = [total for tasks, total in small[2] if type(next(iter(tasks.values()))).__name__ == "AddResults"]
    values = np.concatenate([total["values"].ravel() for total in sums if "values" in total])
    assert values.any() and np.allclose(values, values.round(2), rtol=0, atol=1e-9)
    assert max(total["sites"].max() for total in sums if "sites" in total) == 6


def test_no_total_histogram_shows_a_patient_or_exact_errors(small):
    real, _, totals, simulated = small
    asked = [(next(iter(tasks.values())), total) for tasks, total in totals]
    cells = [(task, total["cells"]) for task, total in asked if isinstance(task, CountScores)]
    assert len(cells) == 4
    for task, found in cells:
        counts = Counts(found, outcome_of(), np.zeros(task.edges.shape[1:]))
        assert np.sum(counts.histograms, axis=0).min() >= 5 and not counts.loss.any()
    both = [rows(run.summary, method="exact", site="all").set_index("metric")["mean"] for run in (real, simulated)]
    assert both[0]["accuracy"] == both[1]["accuracy"] and 0 < abs(both[0]["loss"] - both[1]["loss"]) < 0.03
    assert both[0]["auroc"] == pytest.approx(both[1]["auroc"], abs=0.03)


@pytest.mark.slow
def test_the_report_leads_with_the_overall_answer_and_names_the_small_sites_once(small):
    write_report(small[0])
    page = read_page(small[0])
    answer = words(section(page, "answer"))
    assert answer.count("No results of their own are shown for s0, s1") == 1 and "95% interval" in answer
    assert "masked totals" in words(section(page, "table-1")) and "weigh alike" in words(section(page, "methods"))


def test_a_site_that_hides_its_cases_joins_no_group_whose_other_counts_are_known(tmp_path):
    table = with_cases(patients({"a": 40, "b": 40, "c": 40, "few": 40, "y": 200, "z": 200}), few=2)
    summary = Hospitals(tmp_path, table, **EXACT).approve().plan().summaries[0]
    # The group's cases, less those of a, b and c in Table 1, would be the two.
    assert summary.withholding == ["a", "b", "c", "few"] and summary.grouped == ["a", "b", "c"]
    assert [site for site, found in summary.sites.items() if None in found.records] == ["few", "y", "z"]


def test_a_site_that_is_tested_whole_cannot_both_cover_and_show_its_results(tmp_path):
    table = with_cases(patients({"few": 40, "x": 100, "y": 120, "z": 140}), few=2)
    evaluation = {"repeats": 1, "test_sites": ["few", "x", "y"]}
    summary = Hospitals(tmp_path, table, evaluation=evaluation, methods={"local": {}}).approve().plan().summaries[0]
    # Z covers first, since it can still show its results.
    assert [site for site, found in summary.sites.items() if None in found.records] == ["few", "x", "z"]
    assert summary.showing == ["y", "z"] and not summary.grouped


def test_no_total_holds_a_small_site_that_the_training_sums_leave_out(tmp_path):
    table = patients({"one": 1, "x": 100, "y": 120, "z": 140}, gaps=0)
    sites, asked = Hospitals(tmp_path, table, evaluation={"leave_one_site_out": True}, **EXACT).approve(), []
    sites.listen = lambda site, request, reply: asked.append(request)
    # The means of all sites, less the sums that x, y and z train with, would be the one patient's record.
    summary = sites.plan().summaries[0]
    assert summary.overall is None and not any(
        b"SumNumbers" in request or b"CountCohort" in request for request in asked
    )
    assert summary.showing == ["x", "y", "z"]


def test_small_sites_that_lack_a_metric_leave_no_trace_of_which_they_are(tmp_path):
    sizes = {f"s{at}": 20 + 5 * at for at in range(5)}
    table = with_cases(patients(sizes, gaps=0), s0=0)
    sites = Hospitals(tmp_path, table, data=NUMBERS, evaluation={"repeats": 2}, **EXACT)
    real, _, totals = overheard(sites)
    (weights,) = (total["weights"] for _, total in totals if "weights" in total)
    # The test sizes are 4 to 8, so a sum of 26 would name s0 as the site without a case.
    assert weights[:, [list(METRICS).index(name) for name in ("auroc", "accuracy")]].tolist() == [[4, 0]] * 2
    each = rows(train(sites.study).metrics, metric="auroc").query("site in @sizes").groupby("repeat")["value"].mean()
    assert rows(real.metrics, site="mean", metric="auroc")["value"].tolist() == pytest.approx(each, abs=0.005)


def test_with_two_sites_no_total_has_what_one_hides(tmp_path):
    table = patients({"north": 100, "south": 100}, gaps=0)
    table.loc[:99, "stage"] = ["I"] * 50 + ["II"] * 48 + ["III"] * 2
    results = Hospitals(tmp_path, table, evaluation={"repeats": 1}, **EXACT).approve().run()
    # South could take its own count from the total.
    overall = rows(results.cohort, site="all", item="stage", statistic="count").set_index("level")["value"]
    assert overall[["I", "III"]].isna().all() and overall["II"] == (table["stage"] == "II").sum()
    assert rows(results.summary, metric="auroc")["mean"].notna().all()


@pytest.mark.slow
def test_sites_that_are_too_small_even_together_get_a_report_that_says_so(tmp_path):
    sites = Hospitals(tmp_path, patients({"north": 40, "south": 40}), methods={"local": {}, "fedavg": {}}).approve()
    assert any("No test result can be shown" in notice.text for notice in notices(sites.plan().summaries[0]))
    results = sites.run()
    assert results.metrics["value"].isna().all() and results.metrics["note"].str.startswith("withheld").all()
    write_report(results)
    assert "too few test patients for any result" in words(section(read_page(results), "answer"))


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    """West has one case among its test rows."""
    table = patients({"north": 120, "south": 120, "west": 80}, gaps=0)
    table["part"] = np.resize(["train", "test"], len(table))
    tested = table.index[(table["hospital"] == "west") & (table["part"] == "test")]
    table.loc[tested, "outcome"] = ["yes"] + ["no"] * 39
    data, methods = NUMBERS | {"split": "part"}, {"exact": {}, "local": {}}
    folder = tmp_path_factory.mktemp("lone")
    sites = Hospitals(folder, table, data=data, evaluation={"repeats": 1}, **EXACT | {"methods": methods})
    return *overheard(sites), train(sites.study)


def test_a_lone_test_patients_risk_is_in_no_metric_and_the_rest_are_the_simulations(lone):
    real, replies, _, simulated = lone
    hidden = real.summary["metric"].isin(RISKS) & (real.summary["site"] == "west")
    assert real.summary[hidden]["mean"].isna().all()
    # An exact mean, less the other sites' figures, would be west's. So it comes from the cells of all sites.
    overall, together = (
        rows(real.summary, site=site).set_index("metric")["mean"][list(RISKS)] for site in ("mean", "all")
    )
    assert overall.tolist() == together.tolist()
    from_cells = (real.summary["site"] == "mean") & real.summary["metric"].isin([*RISKS, "auprc", "accuracy"])
    shown = ~hidden & ~from_cells & (real.summary["site"] != "all")
    pd.testing.assert_frame_equal(real.summary[shown], simulated.summary[shown], check_exact=True)
    for scores in said(replies, "west", Scores):
        assert not scores.summed["deviations"][:, [list(METRICS).index(name) for name in RISKS]].any()
    # Without its loss, nothing shows that two models are the same.
    assert "same model" not in " ".join(real.comparisons["note"])
    assert rows(real.confusion, method="exact", site="west", part="test", true="yes")["count"].sum() == 1


def test_one_metrics_resamples_say_nothing_of_anothers_and_arms_stay_paired(lone):
    first, second = (scores.summed["deviations"] for scores in said(lone[1], "north", Scores))
    at = {name: place for place, name in enumerate(METRICS)}
    # In the order in which they were drawn, the Brier score and the loss would move as one.
    assert abs(np.corrcoef(first[:, at["brier"]], first[:, at["loss"]])[0, 1]) < 0.12
    assert np.corrcoef(first[:, at["brier"]], second[:, at["brier"]])[0, 1] > 0.7


def test_a_site_withholds_by_itself_whatever_the_hub_says(tmp_path):
    table = with_cases(patients({"north": 100, "south": 100, "west": 100}), west=2)
    sites = Hospitals(
        tmp_path, table, policy="require_secure_sum = false", privacy={"secure_sum": False}, methods={"local": {}}
    ).approve()
    federation, summary = sites.federation()
    trials = summary.variant.evaluation.trials()
    assert federation.ask({"west": Describe(trials=trials, hiding=Hiding())})["west"].records == [None, None]
    counting = CountScores(arm="local", trials=trials, predictors=[], part=Part.TEST, bins=FINE)
    for task, code in ((CountCohort(), "outside-study"), (counting, "unmasked")):
        with pytest.raises(SiteError) as refusal:
            federation.total({"west": task})
        assert refusal.value.code == code
    arm, checkpoints = summary.variant.arms["local"], Checkpoints(tmp_path / "work")
    run = Run(arm, summary.variant.schema, 0, trials, federation, summary.strata, None, checkpoints, lambda done: None)
    task = Score(arm="local", trials=trials, predictors=[arm.method.fit(run).own["west"]], bootstrap=False)
    assert np.isnan(federation.ask({"west": task})["west"].values).all()


@pytest.mark.parametrize(
    ("cells", "covering"),
    [
        ("HLLL", "bc"),  # the two smallest of the others
        ("HEEL", "bd"),  # one of them with a large count
        ("HHHL", "d"),  # three small counts could add up to three
        ("LLLL", ""),
    ],
)
def test_a_hidden_count_is_hidden_at_three_sites_of_which_one_has_many(cells, covering):
    states = {"H": Cell.HIDDEN, "L": Cell.LARGE, "E": Cell.EMPTY}
    plans = {
        site: HiddenCells(cells={"column x/levels": [states[cell]]}, people=20 + at, keeps_results=True)
        for at, (site, cell) in enumerate(zip("abcd", cells, strict=True))
    }
    assert "".join(site for site, topics in covers(plans, {}).items() if topics) == covering


def test_a_rare_fault_is_told_without_naming_its_site(tmp_path):
    table = patients(gaps=0)
    table.loc[0, "sex"] = "unknown"
    summary = Hospitals(tmp_path, table).approve().plan().summaries[0]
    (told,) = (notice.text for notice in notices(summary) if notice.topic == "values")
    assert told.startswith("All sites together: some values of sex outside the levels")


def test_two_subgroup_columns_that_differ_by_one_patient_are_not_both_shown(tmp_path):
    table = patients({"north": 200, "south": 200}, gaps=0)
    table["part"], table["twin"] = np.resize(["train", "test"], 400), table["sex"]
    table.loc[1, "twin"] = {"f": "m", "m": "f"}[table.loc[1, "sex"]]
    sex = {"type": "category", "levels": ["f", "m"]}
    data = {"split": "part", "columns": NUMBERS["columns"] | {"sex": sex, "twin": sex}}
    evaluation = {"repeats": 1, "subgroups": ["sex", "twin"]}
    sites = Hospitals(tmp_path, table, data=data, evaluation=evaluation, methods={"local": {}}).approve()
    shown = rows(sites.run().subgroups, metric="loss", level="f").set_index(["site", "column"])["mean"].notna()
    assert shown["north"].to_dict() == {"sex": True, "twin": False} and shown["south"].all()


@pytest.mark.slow
def test_a_threshold_and_a_best_round_are_chosen_from_cells_as_in_a_simulation(tmp_path):
    table = patients({"north": 80, "south": 60, "west": 50, "tiny": 9}, gaps=0)
    evaluation = {"repeats": 2, "validation": 0.2, "threshold": "youden"}
    training = {"keep_best": "auroc", "rounds": 2}
    sites = Hospitals(tmp_path, table, methods={"fedavg": {}}, evaluation=evaluation, training=training)
    real, _, totals = overheard(sites)
    simulated = train(sites.study)
    pd.testing.assert_frame_equal(real.thresholds, simulated.thresholds, check_exact=True)
    watched = [rows(run.history, site="all", metric="auroc")["value"].tolist() for run in (real, simulated)]
    assert watched[0] == watched[1] and len(watched[0]) == 4
    chosen_by = [(task, total) for tasks, total in totals if isinstance(task := tasks.get("tiny"), CountScores)]
    assert len(chosen_by) == 3
    for task, total in chosen_by:
        cells = np.sum(Counts(total["cells"], outcome_of(), np.zeros(task.edges.shape[1:])).histograms, axis=0)
        assert cells[cells > 0].min() >= 5
