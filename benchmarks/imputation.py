"""How often a regression's 95% intervals hold the truth under multiple imputation, and under median filling.

    python benchmarks/imputation.py [--studies 400] [--patients 600] [--imputations 10] [--only TEXT]

The patients are generated, at three sites that differ in their means. A number, a category of two levels and an ordered
one each lack about a quarter of their values, more often where the outcome is worse and the patient is older.
The disclosure rules are at their defaults.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from fedstudy.arrays import pick
from fedstudy.seeds import generator
from fedstudy.study.loading.load import load_study
from fedstudy.testing.sample_study import OUTCOMES, write_study
from fedstudy.testing.simulated_sites import SimulatedSites

SHARES = {"north": 0.42, "south": 0.33, "west": 0.25}
COLUMNS = {
    "age": {"type": "number"},
    "treated": {"type": "category", "levels": ["no", "yes"]},
    "marker": {"type": "number"},
    "smoker": {"type": "category", "levels": ["no", "yes"]},
    "stage": {"type": "category", "levels": ["I", "II", "III"], "ordered": True},
}
EFFECTS = pd.Series(
    {"age": 0.03, "treated=yes": -0.5, "marker": 0.6, "smoker=yes": 0.6, "stage=II": 0.4, "stage=III": 0.8}
)
# By model: its outcome, and what the effects are multiplied by, so that each is of a size that studies meet.
MODELS = {"logistic": ("class", 1.0), "linear": ("number", 1.0), "poisson": ("count", 0.5), "cox": ("survival", 0.7)}
MEDIAN_STUDIES = 50  # are enough to show that median filling fails


def generated(model, patients, rng):
    """Returns patients with gaps, whose outcome follows the model."""
    site = np.repeat(np.arange(3), [round(share * patients) for share in SHARES.values()])
    count, tilt = len(site), np.array([-0.6, 0.1, 0.8])[site]
    age, treated = rng.normal(60 + 4 * tilt, 10), rng.random(count) < 0.5
    marker = tilt + 0.04 * (age - 60) + rng.normal(size=count)
    smoker = rng.random(count) < expit(-0.3 - 0.5 * tilt + 0.4 * marker)
    stage = np.searchsorted([-0.6, 0.9], 0.5 * marker + 0.4 * smoker + rng.logistic(size=count))
    terms = np.column_stack([age - 60, treated, marker, smoker, stage == 1, stage == 2])
    linear = terms @ EFFECTS.to_numpy() * MODELS[model][1]
    table = pd.DataFrame({"patient": np.arange(count), "hospital": np.array(list(SHARES))[site], "age": age})
    yes = np.array(["no", "yes"])
    table = table.assign(treated=yes[1 * treated], marker=marker, smoker=yes[1 * smoker])
    table["stage"] = np.array(["I", "II", "III"])[stage]
    if model == "logistic":
        worse = rng.random(count) < expit(linear - 1)
        table["outcome"] = yes[1 * worse]
    elif model == "linear":
        worse = table["outcome"] = linear + rng.normal(0, 1.5, count)
    elif model == "poisson":
        table["years"] = rng.uniform(0.5, 2, count)
        table["outcome"] = rng.poisson(table["years"] * np.exp(linear))
        worse = np.log1p(table["outcome"])
    else:
        # Each site has its own baseline hazard.
        event = rng.exponential(np.exp(-linear - np.array([0.5, -0.5, 0.0])[site])) ** np.array([1, 0.8, 1.2])[site]
        end = rng.exponential(1.2, count)
        worse, table["time"] = event < end, np.minimum(event, end)
        table["outcome"] = np.where(worse, "died", "alive")
    worse = (worse - worse.mean()) / worse.std()
    for column, sign in (("marker", 1), ("smoker", 1), ("stage", -1)):
        lacking = expit(-1.25 + 0.7 * worse + sign * 0.03 * (age - 60) + sign * 0.3 * tilt)
        table[column] = table[column].mask(rng.random(count) < lacking)
    return table


def study_of(folder, model, table, imputations, **changes):
    data = OUTCOMES[MODELS[model][0]] | {"columns": COLUMNS}
    data |= {"classes": ["alive", "died"]} if model == "cox" else {}
    methods = {"multiple": {"type": "exact"}, "median": {"type": "exact", "preprocess": {"impute": "median"}}}
    settings = {
        "data": data,
        "preprocess": {"impute": "multiple", "imputations": imputations},
        "model": {"type": model, "hidden": None},
        "training": None,
        "methods": methods,
        "evaluation": {"test": 0, "repeats": 1, "reference": "median"},
    }
    return write_study(folder, table, **settings | changes)


def coefficients(study, arms):
    """Yields these arms' estimates and intervals."""
    sites = SimulatedSites(load_study(study), study.parent / "work")
    for name in arms:
        arm = sites.variant.arms[name]
        fit, pipeline = sites.fit(name).shared, arm.pipeline(sites.variant.schema)
        for row in arm.model.coefficients(pipeline, pick(fit.preprocessing, 0), pick(fit.weights, 0), list(SHARES)):
            if row.term in EFFECTS:
                yield name, row.term, row.estimate, row.std_error, row.low, row.high


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=400)
    parser.add_argument("--patients", type=int, default=600)
    parser.add_argument("--imputations", type=int, default=10)
    parser.add_argument("--only", default="")
    given = parser.parse_args()
    for model in (name for name in MODELS if given.only in name):
        began, found = time.process_time(), []
        for number in range(given.studies):
            table = generated(model, given.patients, generator(0, model, number))
            arms = ["multiple", "median"] if number < MEDIAN_STUDIES else ["multiple"]
            with tempfile.TemporaryDirectory() as folder:
                found += coefficients(study_of(Path(folder), model, table, given.imputations), arms)
        rows = pd.DataFrame(found, columns=["arm", "term", "estimate", "error", "low", "high"])
        truth = rows["term"].map(EFFECTS) * MODELS[model][1]
        rows = rows.assign(covers=100.0 * truth.between(rows["low"], rows["high"]), off=rows["estimate"] - truth)
        print(f"\n{model}: {given.studies} studies in {time.process_time() - began:.0f} s")
        by_term = rows.groupby(["arm", "term"], sort=False)
        sd = by_term["estimate"].std()
        figures = {"coverage %": by_term["covers"].mean(), "bias / SD": by_term["off"].mean() / sd}
        print(pd.DataFrame(figures | {"error / SD": by_term["error"].mean() / sd}).unstack("arm").round(2).to_string())
        for arm, own in rows.groupby("arm", sort=False):
            least = own.groupby("term")["covers"].mean().min()
            print(f"{model}, {arm}: covers {own['covers'].mean():.1f}% in all, and {least:.1f}% for the worst term")


if __name__ == "__main__":
    main()
