"""Times exact trees across four sites against XGBoost's `hist` on the pooled rows. The rows are generated.

    python benchmarks/exact_trees.py [--rows 200000] [--columns 20] [--trees 100] [--depth 6] [--repeats 3]

Both are timed from rows in memory to a finished booster, so both times include finding the bins. fedstudy's also
includes every message as bytes, and its checkpoints. Its sites share all cores. XGBoost runs on one thread and on
all, and the ratio is to the faster. Each time is the least of the repeats, which take turns.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import tomlkit
import xgboost
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedstudy import load_study
from fedstudy.cores import using_jobs
from fedstudy.federation.store import Checkpoints
from fedstudy.methods.method import Run
from fedstudy.runner.planning.plan import plan

SITES = {"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1}


def generated(rows, columns, rng):
    """Normal inputs with 2% gaps. Six bear on the outcome, some of them jointly."""
    inputs = rng.normal(size=(rows, columns)).round(4)
    a, b, c, d, e, f = inputs.T[:6]
    labels = rng.random(rows) < expit(a - 0.7 * b + c * d + np.sin(2 * e) + (f > 1) - 1.5)
    inputs[rng.random(inputs.shape) < 0.02] = np.nan
    return inputs, labels.astype(int)


def planned_study(folder, inputs, labels, model, rng):
    table = pd.DataFrame(inputs).add_prefix("x")
    study = {
        "name": "Generated rows",
        "data": {"label": "y", "classes": [0, 1], "columns": {name: {"type": "number"} for name in table}},
        "source": {"path": "rows.csv"},
        "simulate": {"by": "site"},
        "model": {"type": "boosting"} | model,
        "methods": {"exact": {}},
        "evaluation": {"test": 0, "repeats": 1},
    }
    sites = rng.choice(list(SITES), len(table), p=list(SITES.values()))
    table.assign(y=labels, site=sites).to_csv(folder / "rows.csv", index=False)
    (folder / "study.toml").write_text(tomlkit.dumps(study), encoding="utf-8")
    return plan(load_study(folder / "study.toml"))


def exact(planned):
    """On new sites and an empty store, so that nothing is left from an earlier repeat."""
    variant = planned.study.variants[0]
    arm = variant.arms["exact"]
    with tempfile.TemporaryDirectory() as work, using_jobs(None):
        federation, pool = planned.simulations[0].open(variant, Path(work) / "sites")
        run = Run(
            arm=arm,
            schema=variant.schema,
            seed=variant.origin.seed,
            trials=variant.evaluation.trials(),
            federation=federation,
            strata=planned.summaries[0].strata,
            pool=pool,
            checkpoints=Checkpoints(Path(work) / "coordinator"),
        )
        predictor = arm.method.fit(run).shared
    return lambda rows: predictor.logits(arm.model, rows[None])[0, :, 1]


def hist(inputs, labels, model, threads):
    settings = {"objective": "binary:logistic", "tree_method": "hist", "max_bin": model.bins, "nthread": threads}
    rows = xgboost.QuantileDMatrix(inputs, labels, max_bin=model.bins, nthread=threads)
    return xgboost.train(settings | model.xgboost_settings(), rows, model.trees).inplace_predict


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"rows": 200_000, "columns": 20, "trees": 100, "depth": 6, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given, rng = parser.parse_args(), np.random.default_rng(0)
    if given.columns < 6:
        parser.error("The outcome needs six columns.")
    inputs, labels = generated(given.rows, given.columns, rng)
    unseen, truth = generated(50_000, given.columns, rng)
    with tempfile.TemporaryDirectory() as folder:
        planned = planned_study(Path(folder), inputs, labels, {"trees": given.trees, "depth": given.depth}, rng)
    model, ours = planned.study.variants[0].arms["exact"].model, "fedstudy exact, four sites"
    fits = {ours: partial(exact, planned)} | {
        f"XGBoost hist, threads: {threads}": partial(hist, inputs.astype(np.float32), labels, model, threads)
        for threads in sorted({1, os.cpu_count()})
    }
    timings = []
    for _ in range(given.repeats):
        for name, fit in fits.items():
            began, worked = time.perf_counter(), time.process_time()
            score = fit()
            wall, cpu = time.perf_counter() - began, time.process_time() - worked
            timings.append((name, wall, cpu, roc_auc_score(truth, score(unseen.astype(np.float32)))))
    table = pd.DataFrame(timings, columns=["fit", "wall s", "CPU s", "AUROC on new rows"]).groupby("fit").min()
    print(f"{given.rows:,} generated rows of {given.columns} columns; {given.trees} trees of depth {given.depth}\n")
    print(table.round(4).rename_axis(None), end="\n\n")
    ratios = table.loc[ours] / table.drop(ours).min()
    print(f"fedstudy takes {ratios['wall s']:.1f} times XGBoost's time, and {ratios['CPU s']:.1f} times its CPU time")


if __name__ == "__main__":
    main()
