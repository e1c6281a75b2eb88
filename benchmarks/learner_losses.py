"""Compares networks and trees with Cox regression and XGBoost on pooled rows, where the truth is known.

    python benchmarks/learner_losses.py [--patients 3000]

The generated effects are strong and few patients are censored, which is where a baseline that was held at the null
model's would do most harm. The slope is that of the true log relative hazard on the predicted one: 1 is ideal, and more
means that the predictions are too timid.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost
from scipy.stats import kendalltau
from statsmodels.duration.hazard_regression import PHReg

from fedstudy.arrays import pick
from fedstudy.study.loading.load import load_study
from fedstudy.testing.sample_study import write_study
from fedstudy.testing.simulated_sites import SimulatedSites

NAMES = [f"x{at}" for at in range(6)]
ARMS = {
    "mlp, pooled": {"type": "pooled"},
    "mlp, fedavg": {"type": "fedavg"},
    "trees, exact": {"type": "exact", "model": {"type": "boosting"}},
    "trees, incremental": {"type": "incremental", "model": {"type": "boosting", "trees": 25}},
}


def generated(patients: int, strength: float, seed: int) -> pd.DataFrame:
    """Generates four sites. The true log relative hazard has an SD of about 1.3 times the strength."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(patients, len(NAMES))).round(3), columns=NAMES)
    truth = strength * (table["x0"] + 0.7 * table["x1"] - 0.4 * table["x2"])
    event, end = 100 * (rng.exponential(size=patients) / np.exp(truth)) ** 0.5, rng.exponential(1_500, patients)
    return table.assign(
        hospital=np.arange(patients) % 4, truth=truth, time=np.minimum(event, end).round(2), outcome=1 * (event < end)
    )


def predictions(train: pd.DataFrame, test: pd.DataFrame, folder: Path) -> dict[str, np.ndarray]:
    columns = {name: {"type": "number"} for name in NAMES}
    data = {"outcome": "survival", "classes": [0, 1], "time": "time", "patient": None, "columns": columns}
    evaluation = {"repeats": 1, "test": 0}
    study = write_study(
        folder, train, data=data, model={"hidden": None}, training=None, methods=ARMS, evaluation=evaluation
    )
    sites, shown = SimulatedSites(load_study(study), folder / "work"), test[NAMES].to_numpy()
    signed = xgboost.DMatrix(train[NAMES], train["time"] * (2 * train["outcome"] - 1), nthread=1)
    theirs = xgboost.train({"objective": "survival:cox", "max_depth": 3, "eta": 0.1, "nthread": 1}, signed, 100)
    found = {
        "Cox regression": shown @ PHReg(train["time"], train[NAMES], train["outcome"]).fit().params,
        "XGBoost, survival:cox": theirs.inplace_predict(test[NAMES], predict_type="margin"),
    }
    for name in ARMS:
        run, predictor = sites.run(name), sites.predictors(name)["shared"]
        inputs = run.pipeline.apply(pick(predictor.preprocessing, 0), shown).astype(np.float32)
        found[name] = predictor.logits(run.arm.model, inputs[None])[0, :, 0]
    return found


def measure(patients: int, strength: float) -> pd.DataFrame:
    train, test = generated(patients, strength, 0), generated(20_000, strength, 1)
    with tempfile.TemporaryDirectory() as folder:
        found = predictions(train, test, Path(folder))
    # Uncensored times rank as the truth plus Gumbel noise does.
    earliness = test["truth"] + np.random.default_rng(2).gumbel(size=len(test))
    rows = {
        name: {"c_index": (1 + kendalltau(own, earliness)[0]) / 2, "slope": np.polyfit(own, test["truth"], 1)[0]}
        for name, own in found.items()
    }
    return pd.DataFrame(rows).T.assign(censored=1 - train["outcome"].mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, default=3_000)
    for strength in (0.5, 1.0, 1.6):
        print(f"Strength {strength}\n{measure(parser.parse_args().patients, strength).round(3)}\n")
