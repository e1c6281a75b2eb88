"""The penalty of l2 = "auto" against scikit-learn's cross-validated ridge, on the same splits of a study's data.

python benchmarks/ridge.py STUDY.toml [--repeats 10]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from fedstudy.data.records import Part, Rows
from fedstudy.experiment.plan import plan_file
from fedstudy.experiment.results import read_results
from fedstudy.experiment.runner import run_plan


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
    parser.add_argument("study", type=Path)
    parser.add_argument("--repeats", type=int, default=10)
    given = parser.parse_args()
    changes = {"model": {"type": "logistic", "l2": "auto"}, "training": {}, "methods": {"exact": {}}}
    plan = plan_file(given.study, changes | {"evaluation": {"repeats": given.repeats}})
    variant = plan.surveys[0].variant
    with tempfile.TemporaryDirectory() as folder:
        run_plan(plan, Path(folder) / "results")
        ours = read_results(Path(folder) / "results").summary.query("site == 'all'").set_index("metric")["mean"]
        federation, _ = plan.simulations[0].open(variant, Path(folder) / "sites")
        sites = [handle.__self__ for handle in federation._send.values()]
        splits = (
            [Rows.join([site.rows(trial, part) for site in sites]) for part in (Part.TRAIN, Part.TEST)]
            for trial in variant.evaluation.trials()
        )
        auroc, brier = np.mean([cross_validated(variant.schema, *split) for split in splits], axis=0)
    print(f"AUROC {ours['auroc']:.4f} against {auroc:.4f}; Brier score {ours['brier']:.4f} against {brier:.4f}")


if __name__ == "__main__":
    main()
