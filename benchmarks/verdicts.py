"""How often verdicts are false, gaps are found and intervals hold the truth, in generated studies.

    python benchmarks/verdicts.py [--studies 500] [--only TEXT]

Each arm learns from columns of its own. The twin's are as informative as the reference's, and two more
arms' allow an AUROC that is higher by 0.025 and by 0.05. With redrawn test sets, the truth is the learner's expected
AUROC over cohorts of that size. With a fixed test set, it is the AUROC of the models that were trained.
"""

import argparse
import gc
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binomtest
from verdicts_studies import OUTCOME, REFERENCE, TWIN, Design, Studies, only_what_verdicts_use

from fedstudy.evaluation.comparison.classic import classic_tests
from fedstudy.evaluation.comparison.intervals import ALPHA, metric_interval
from fedstudy.seeds import generator
from fedstudy.study.study import MEAN

CASES = (20, 100, 400)
# Intervals suffer most from learners that fit mainly noise, and not the same noise.
UNRELATED = {"alike": 0, "gaps": False}
DESIGNS = {
    **{f"57 repeats, {cases} cases": Design(cases, 57) for cases in CASES},
    **{f"10 repeats, {cases} cases": Design(cases, 10) for cases in CASES},
    "57 repeats, 100 cases, local": Design(100, 57, method="local", gaps=False),
    "57 repeats, 100 cases, weak": Design(100, 57, auroc=0.6, **UNRELATED),
    **{f"57 repeats, {cases} cases, noise": Design(cases, 57, auroc=0.5, **UNRELATED) for cases in (100, 400)},
    **{f"{repeats} repeats, 100 cases": Design(100, repeats, gaps=False) for repeats in (2, 3)},
    "2 repeats, 100 cases, noise": Design(100, 2, auroc=0.5, **UNRELATED),
    **{
        f"{repeats} repeats, 100 cases, {name}": Design(100, repeats, gaps=False, **changes)
        for name, changes in {
            "network": {"learner": "network"},
            "trees": {"learner": "trees"},
            "Brier score": {"metric": "brier"},
            "40 small sites": {"small_sites": True},
        }.items()
        for repeats in (2, 10)
    },
    "10 repeats, 100 cases, network, noise": Design(100, 10, auroc=0.5, learner="network", **UNRELATED),
    "10 repeats, 100 cases, trees, noise": Design(100, 10, auroc=0.5, learner="trees", **UNRELATED),
    "10 repeats, 100 cases, Brier score, noise": Design(100, 10, auroc=0.5, metric="brier", **UNRELATED),
    **{f"5 repeats, {cases} cases, singly": Design(cases, 5, singly=True, gaps=False) for cases in (40, 100)},
    **{f"fixed, {cases} cases": Design(cases) for cases in CASES},
    "fixed, 100 cases, 3 records": Design(100, records=3, gaps=False),
    "fixed, 100 cases, 5 folds": Design(100, folds=5, gaps=False),
}
CLASSIC = {
    "one-sample t": ["one-sample t"],
    "two-sample t": ["two-sample t"],
    "ANOVA or Kruskal-Wallis": ["ANOVA", "Kruskal-Wallis"],
}


def findings(studies, inputs, rng):
    """One study's results beside the truth: a row for each site and arm. The others' are less the reference's."""
    fits = {arm: studies.fits(own, rng) for arm, own in inputs.items()}
    results = {arm: studies.result(inputs[arm], own) for arm, own in fits.items()}
    true = {arm: studies.truths(arm, own, rng) for arm, own in fits.items()}
    twins = studies.analysis(results, TWIN)
    metric = studies.design.metric
    for site in (*studies.sites, MEAN):
        own = twins.figure(REFERENCE, site, metric)
        interval = dict(zip(("low", "high"), metric_interval(own, OUTCOME.metrics[metric]), strict=True))
        yield interval | {"arm": REFERENCE, "site": site, "estimate": own.mean, "truth": true[REFERENCE][site]}
    values = {arm: twins.figure(arm, MEAN, metric).values for arm in twins.available}
    classic = {name: test.p for test in classic_tests(values) for name, kinds in CLASSIC.items() if test.test in kinds}
    for arm in studies.design.arms[1:]:
        for one in studies.analysis(results, arm).comparisons():
            found = {name: getattr(one, name) for name in ("site", "low", "high", "p_adjusted", "verdict")}
            found |= {"arm": arm, "estimate": one.difference, "truth": true[arm][one.site] - true[REFERENCE][one.site]}
            yield found | (classic if (arm, one.site) == (TWIN, MEAN) else {})


def simulated(name, design, count):
    with tempfile.TemporaryDirectory() as folder:
        studies = Studies(design, Path(folder))
    rows = []
    with only_what_verdicts_use():
        for at in range(count):
            # statsmodels collects garbage in each Holm adjustment, which is slow unless old objects are set aside.
            gc.freeze()
            rng = generator(0, name, at)
            rows += [row | {"study": at} for row in findings(studies, studies.inputs(rng), rng)]
    gc.unfreeze()
    table = pd.DataFrame(rows)
    if design.repeats:
        # The learner's expectation is the mean over all cohorts. Twins' are equal by symmetry.
        table["truth"] = table.groupby(["arm", "site"])["truth"].transform("mean").where(table["arm"] != TWIN, 0)
    return table.assign(margin=studies.summary.variant.evaluation.margin)


def events(table):
    """By what is measured: whether it happened in each study or, for the sites' intervals, at each site."""
    table = table.assign(
        different=table["verdict"].isin(["better", "worse"]),
        equivalent=table["verdict"] == "equivalent",
        covered=table["truth"].between(table["low"], table["high"]),
    )
    overall = dict(list(table[table["site"] == MEAN].groupby("arm", sort=False)))
    # A small site may test no case, and have no result.
    sites = dict(list(table[(table["site"] != MEAN) & table["estimate"].notna()].groupby("arm")))
    twin = overall[TWIN]
    yield "equal arms called different: mean", twin["different"]
    yield "equal arms called different: any site", sites[TWIN].groupby("study")["different"].any()
    yield from ((f"equal arms called different: {name}", twin[name] < ALPHA) for name in CLASSIC if name in twin)
    yield "equal arms called equivalent: mean", twin["equivalent"]
    for where, groups in (("mean", overall), ("each site", sites)):
        yield f"covered, an arm's result: {where}", groups[REFERENCE]["covered"]
        yield f"covered, equal arms' difference: {where}", groups[TWIN]["covered"]
    for arm in list(overall)[2:]:
        own, gap = overall[arm], f"gap of {overall[arm]['truth'].mean():.3f}"
        yield f"{gap} called better: mean", own["verdict"] == "better"
        yield f"{gap} called better: any site", (sites[arm]["verdict"] == "better").groupby(sites[arm]["study"]).any()
        yield f"{gap} covered: mean", own["covered"]
        yield f"{gap} called equivalent though past the margin: mean", own["equivalent"][own["truth"] > own["margin"]]


def widths(table):
    """The median interval, over the narrowest of one width that would have covered 95%."""
    for arm, what in ((REFERENCE, "an arm's result"), (TWIN, "equal arms' difference")):
        own = table[(table["site"] == MEAN) & (table["arm"] == arm)]
        needed = 2 * (own["estimate"] - own["truth"]).abs().quantile(1 - ALPHA)
        yield f"width over what is needed, {what}: mean", (own["high"] - own["low"]).median() / needed


def rate(happened):
    """In percent, with Wilson's 95% interval."""
    if not len(happened):
        return "never arose"
    low, high = binomtest(int(np.sum(happened)), len(happened)).proportion_ci(method="wilson")
    return f"{100 * np.mean(happened):5.1f} ({100 * low:.1f} to {100 * high:.1f}) of {len(happened):,}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=500, help="of each design")
    parser.add_argument("--only", default="", metavar="TEXT", help="the designs whose name holds this")
    given = parser.parse_args()
    names = [name for name in DESIGNS if given.only in name]
    if not names or given.studies < 1:
        parser.error(f"Ask for at least one study, of some of these designs: {'; '.join(DESIGNS)}.")
    print("Percent, with its 95% interval")
    for name in names:
        began = time.process_time()
        table = simulated(name, DESIGNS[name], given.studies)
        print(f"\n{name} ({time.process_time() - began:.1f} CPU s)")
        for measured, happened in events(table):
            print(f"  {measured:<62}{rate(happened)}", flush=True)
        for measured, times in widths(table):
            print(f"  {measured:<62}{times:5.2f}", flush=True)


if __name__ == "__main__":
    main()
