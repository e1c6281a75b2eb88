"""Runs what `fedstudy init` drafts, and sets its arms beside scikit-learn's cross-validated ridge on the same splits.

python benchmarks/drafts.py DATA.csv --label COLUMN --site-column COLUMN [--repeats 20]

Other options are `init`'s.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fedstudy.data.records import Part, Rows
from fedstudy.results.results_folder import load_results
from fedstudy.runner.planning.plan import plan_file

SHOWN = ["auroc", "brier", "calibration_slope", "calibration_intercept"]


def cross_validated(schema, train, test):
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    levels = OneHotEncoder(handle_unknown="ignore", drop="if_binary")
    categories = make_pipeline(SimpleImputer(strategy="most_frequent"), levels)
    inputs = make_column_transformer((numbers, schema.numbers), (categories, schema.categories))
    ridge = LogisticRegressionCV(Cs=np.logspace(-3, 2, 11), cv=5, scoring="neg_log_loss", max_iter=500)
    risks = make_pipeline(inputs, ridge).fit(train.features, train.labels).predict_proba(test.features)[:, 1]
    return roc_auc_score(test.labels, risks), brier_score_loss(test.labels, risks)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=20)
    given, drafting = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        study, out, began = Path(name) / "study.toml", Path(name) / "results", time.perf_counter()
        running = ["run", study, "--out", out, "--set", f"evaluation.repeats={given.repeats}"]
        for command in (["init", *drafting, "--out", study], running):
            subprocess.run([sys.executable, "-m", "fedstudy", *command], check=True, stdout=subprocess.DEVNULL)
        print(f"Drafted and run in {time.perf_counter() - began:.0f} s. Over all test records:")
        table = load_results(out).summary.query("site == 'all'").pivot(index="method", columns="metric", values="mean")
        plan = plan_file(study, {"evaluation.repeats": given.repeats})
        variant = plan.summaries[0].variant
        federation, _ = plan.simulations[0].open(variant, Path(name) / "sites")
        sites = [handle.__self__ for handle in federation.wires.values()]
        splits = (
            [Rows.join([site.rows(trial, part) for site in sites]) for part in (Part.TRAIN, Part.TEST)]
            for trial in variant.evaluation.trials()
        )
        table.loc["scikit-learn", SHOWN[:2]] = np.mean(
            [cross_validated(variant.schema, *own) for own in splits], axis=0
        )
    print(table[SHOWN].round(4).to_string(na_rep=""))


if __name__ == "__main__":
    main()
