"""The result tables' statistics, worked out again from metrics.csv or from the saved models' own predictions."""

import numpy as np
import pandas as pd
import pytest
from scikit_posthocs import posthoc_dunn
from scipy import stats
from sklearn.metrics import roc_auc_score
from studies import one, outcome_of, patients, rows, train, write_study

import fedstudy
from fedstudy.evaluation.comparison.classic import classic_tests, shapiro_wilk
from fedstudy.evaluation.comparison.compare import Contrast, judge
from fedstudy.evaluation.comparison.intervals import Estimate, Evidence, estimates, metric_interval

ARMS = {"majority": {}, "local": {}, "transfer": {}, "fedavg": {}}


@pytest.fixture(scope="module")
def redrawn(tmp_path_factory):
    evaluation = {"repeats": 6, "folds": 2, "seeds": 2, "classic_tests": True}
    return train(write_study(tmp_path_factory.mktemp("redrawn"), methods=ARMS, evaluation=evaluation))


def test_the_sd_is_over_trials(redrawn):
    trials = rows(redrawn.metrics, method="fedavg", site="south", metric="brier")["value"]
    assert one(redrawn.summary, method="fedavg", site="south", metric="brier")["sd"] == pytest.approx(trials.std())


def test_holm_runs_over_all_hospitals_together_and_over_the_mean_apart(redrawn):
    table = redrawn.comparisons
    once = table[(table["note"] == "") & ~((table["method"] == "transfer") & (table["reference"] == "local"))]
    for family in (once[once["site"] == "mean"], once[once["site"] != "mean"]):
        family = family.sort_values("p")
        expected = np.minimum(np.maximum.accumulate(family["p"] * np.arange(len(family), 0, -1)), 1)
        np.testing.assert_allclose(family["p_adjusted"], expected)
    assert (len(once[once["site"] == "mean"]), len(once)) == (5, 19)


def test_references_default_to_the_baselines_and_mirror_each_other(redrawn):
    assert set(redrawn.comparisons["reference"]) == {"local", "transfer"}
    forth = one(redrawn.comparisons, site="south", method="local", reference="transfer")
    back = one(redrawn.comparisons, site="south", method="transfer", reference="local")
    assert (forth["difference"], forth["low"], forth["p"]) == (-back["difference"], -back["high"], back["p"])
    source = one(redrawn.comparisons, site="north", method="transfer", reference="local")
    assert (source["difference"], source["verdict"]) == (0, "equivalent") and "same model" in source["note"]
    assert one(redrawn.comparisons, site="mean", method="majority", reference="local")["verdict"] == "worse"


@pytest.mark.parametrize(
    ("mean", "error", "basis", "metric", "verdict"),
    [
        (0.05, 0.01, 99, "auroc", "better"),
        (-0.05, 0.01, 99, "auroc", "worse"),
        (-0.05, 0.01, 99, "brier", "better"),
        (0.05, 0.04, 99, "auroc", "unclear"),
        (0.0, 0.012, 99, "auroc", "unclear"),
        (0.0, 0.005, 99, "auroc", "equivalent"),
        (0.005, 0.001, 99, "auroc", "equivalent"),
        (0.3, 0.01, 9, "auroc", "unclear"),
        (0.0, 0.0, 15, "accuracy", "unclear"),
        (0.0, 0.0, 500, "accuracy", "equivalent"),
        (0.5, 0.0, 40, "auroc", "better"),
        (0.05, 0.0, 20, "accuracy", "unclear"),
    ],
)
def test_verdicts(mean, error, basis, metric, verdict):
    difference = Estimate(np.array([mean]), mean, error, freedom=30, basis=basis)
    assert (
        judge([Contrast("x", "a", "b", difference, same_model=False)], outcome_of(), metric, 0.02)[0].verdict == verdict
    )


def test_a_perfect_score_on_few_patients_keeps_a_wide_interval():
    evidence = [
        Evidence(np.ones((1, 1)), np.array([[30.0]]), np.array([6]), redrawn=None, deviations=np.zeros((1, 100)))
    ]
    found = metric_interval(estimates(evidence, np.zeros(1, int))[0], outcome_of().metrics["sensitivity"])
    assert found == pytest.approx(tuple(stats.binomtest(6, 6).proportion_ci()))


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """Two test-only sites. Every patient has three identical records, which add no information."""
    table = patients({"north": 150, "east": 90, "west": 140}, gaps=0)
    methods = {"fedavg": {}, "brief": {"type": "fedavg", "training": {"rounds": 1, "learning_rate": 0.003}}}
    evaluation = {"test": 0, "repeats": 1, "test_sites": ["east", "west"]}
    folder = tmp_path_factory.mktemp("fixed")
    results = train(write_study(folder, pd.concat([table] * 3), methods=methods, evaluation=evaluation))
    for arm in methods:
        table[arm] = fedstudy.load_model(results.folder / "models" / "main" / arm).predict_proba(table)[:, 1]
    return results, table.assign(case=table["outcome"] == "yes")


def delong(table, *arms):
    """The standard error of one AUROC, or of the difference of two (DeLong et al. 1988)."""
    wins = [
        table.loc[table["case"], arm].to_numpy()[:, None] > table.loc[~table["case"], arm].to_numpy() for arm in arms
    ]
    wins = wins[0] * 1.0 - sum(wins[1:])
    return np.sqrt(wins.mean(1).var(ddof=1) / wins.shape[0] + wins.mean(0).var(ddof=1) / wins.shape[1])


def half_width(row):
    return (row["high"] - row["low"]) / 2


def test_a_fixed_test_set_gets_a_paired_bootstrap_over_patients(fixed):
    results, table = fixed
    errors = {}
    for site in ("east", "west"):
        there = table[table["hospital"] == site]
        errors[site] = delong(there, "brief", "fedavg")
        found = one(results.comparisons, site=site, method="brief", reference="fedavg")
        expected = roc_auc_score(there["case"], there["brief"]) - roc_auc_score(there["case"], there["fedavg"])
        assert (found["difference"], found["test"]) == (pytest.approx(expected), "bootstrap")
        assert half_width(found) == pytest.approx(2 * errors[site], rel=0.1)
    overall = np.hypot(errors["east"] * 90 / 230, errors["west"] * 140 / 230)
    assert half_width(one(results.comparisons, site="mean", method="brief")) == pytest.approx(2 * overall, rel=0.1)


@pytest.mark.parametrize("site", ["west", "all"])
def test_fixed_intervals_agree_with_delong_and_the_binomial(fixed, site):
    results, table = fixed
    there = table[table["hospital"].isin(["east", "west"] if site == "all" else [site])]
    auroc, accuracy = (one(results.summary, method="fedavg", site=site, metric=name) for name in ("auroc", "accuracy"))
    assert auroc["mean"] == pytest.approx(roc_auc_score(there["case"], there["fedavg"]), abs=5e-4)
    assert half_width(auroc) == pytest.approx(1.96 * delong(there, "fedavg"), rel=0.1)
    right = ((there["fedavg"] >= 0.5) == there["case"]).mean()
    assert accuracy["mean"] == pytest.approx(right)
    assert half_width(accuracy) == pytest.approx(1.96 * np.sqrt(right * (1 - right) / len(there)), rel=0.1)


@pytest.mark.parametrize("cases", [1, 2, 4])
@pytest.mark.slow
def test_many_sites_with_few_cases_each_invent_no_certainty(tmp_path, cases):
    """On noise, a site's AUROC has the variance of the Mann-Whitney statistic."""
    sites, size = [f"s{at}" for at in range(30)], 20
    table = patients({"north": 60} | dict.fromkeys(sites, size), gaps=0)
    table["outcome"] = np.resize(["yes"] * cases + ["no"] * (size - cases), len(table))
    evaluation = {"test": 0, "repeats": 1, "test_sites": sites, "reference": "majority"}
    # North alone trains, on as few as three cases.
    methods, privacy = {"majority": {}, "pooled": {}}, {"min_count": 1, "min_rows": 1}
    results = train(write_study(tmp_path, table, methods=methods, evaluation=evaluation, privacy=privacy))
    true = 1.96 * np.sqrt((size + 1) / (12 * cases * (size - cases)) / len(sites))
    assert 0.9 * true < half_width(one(results.comparisons, site="mean")) < (2 if cases == 1 else 1.4) * true


def test_a_patient_counts_for_every_class_among_their_records(tmp_path):
    table = patients({"north": 480, "south": 480}).assign(patient=np.arange(960) // 8)
    results = train(write_study(tmp_path, table, evaluation={"repeats": 1}))
    assert set(results.comparisons["note"]) == {""}


@pytest.mark.slow
def test_repeats_do_not_narrow_the_interval_at_a_test_only_site(tmp_path):
    study = write_study(tmp_path, methods={"pooled": {}, "fedavg": {}}, evaluation={"test_sites": ["west"]})
    few, many = (train(study, tmp_path / str(count), {"evaluation.repeats": count}) for count in (2, 12))
    widths = [half_width(one(results.summary, method="fedavg", site="west", metric="brier")) for results in (few, many)]
    assert widths[1] == pytest.approx(widths[0], rel=0.2)
    assert dict(zip(many.comparisons["site"], many.comparisons["test"], strict=True)) == {
        "north": "influence",
        "south": "influence",
        "west": "bootstrap",
        "mean": "influence + bootstrap",
    }


def test_classic_tests_take_anova_for_normal_samples_and_kruskal_wallis_otherwise():
    bell = stats.norm.ppf(np.linspace(0.02, 0.98, 30))
    samples = {name: np.random.default_rng(at).permutation(bell) + at / 2 for at, name in enumerate("abc")}
    found = {test[:3]: test.p for test in classic_tests(samples)}
    assert found["one-sample t", "c", "a"] == pytest.approx(stats.ttest_rel(samples["c"], samples["a"]).pvalue)
    assert found["ANOVA", "", ""] == pytest.approx(stats.f_oneway(*samples.values()).pvalue)
    assert found["Bonferroni", "c", "a"] == pytest.approx(3 * found["two-sample t", "c", "a"])

    skewed = {name: np.exp(2 * values) for name, values in samples.items()}
    found = {test[:3]: test.p for test in classic_tests(skewed)}
    assert ("ANOVA", "", "") not in found
    assert found["Kruskal-Wallis", "", ""] == pytest.approx(stats.kruskal(*skewed.values()).pvalue)
    long = pd.DataFrame(skewed).melt()
    assert found["Dunn", "c", "a"] == pytest.approx(posthoc_dunn(long, "value", "variable", "bonferroni").loc["c", "a"])


@pytest.mark.filterwarnings("ignore:Precision loss")
def test_classic_tests_are_scipys_with_ties_gaps_and_constant_arms():
    tied = np.random.default_rng(0).integers(4, size=(2, 12)) / 4
    samples = {"a": tied[0], "b": np.where(np.arange(12) < 9, tied[1], np.nan), "c": np.ones(12), "d": np.zeros(12)}
    found, known = {test[:3]: test[3:] for test in classic_tests(samples)}, {"nan_policy": "omit"}
    assert found["Kruskal-Wallis", "", ""] == pytest.approx(stats.kruskal(*samples.values(), **known))
    for later, earlier in ["ba", "cb", "dc"]:
        pair = samples[later], samples[earlier]
        assert found["one-sample t", later, earlier] == pytest.approx(tuple(stats.ttest_rel(*pair, **known)))
        assert found["two-sample t", later, earlier] == pytest.approx(tuple(stats.ttest_ind(*pair, **known)))


@pytest.mark.parametrize("size", [3, 4, 5, 6, 11, 12, 57, 1_000])
def test_shapiro_wilk_is_scipys(size):
    bell = np.random.default_rng(size).normal(size=size)
    for values in (bell, np.exp(bell), np.arange(size) / 7, np.append(np.zeros(size - 1), 1)):
        assert shapiro_wilk(values) == pytest.approx(stats.shapiro(values).pvalue, abs=1e-6)


def test_the_classic_appendix_covers_every_pair_and_five_metrics(redrawn):
    paired = rows(redrawn.classic_tests, site="mean", test="one-sample t")
    assert set(paired["metric"]) == {"auroc", "accuracy", "precision", "recall", "f1"}
    assert len(rows(paired, metric="auroc")) == 6


def test_a_difference_s_interval_stays_within_what_the_metric_can_differ_by():
    two_cases = Estimate(np.array([-0.1]), mean=-0.1, error=0.55, freedom=1, basis=2)
    [found] = judge(
        [Contrast("isle", "fedavg", "local", two_cases, same_model=False)], outcome_of(), "auroc", margin=0.02
    )
    assert (found.low, found.high, found.verdict) == (-1, 1, "unclear")
