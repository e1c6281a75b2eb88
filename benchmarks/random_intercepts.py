"""Measures how often the intervals of random intercepts cover the truth on generated patients, and counts the passes.

python benchmarks/random_intercepts.py [--studies 300]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from fedstudy.arrays import pick
from fedstudy.models.mixed.random_intercepts import SD
from fedstudy.models.summed import TrainingRows
from fedstudy.study.loading.load import load_study
from fedstudy.testing.sample_study import OUTCOMES, patients, with_outcome, write_study
from fedstudy.testing.simulated_sites import SimulatedSites

SLOPE = 0.5
# The model, the number of sites, their median size, and the SD of their intercepts.
SETTINGS = [("linear", 4, 200, 0.2), ("linear", 30, 20, 0.5), ("logistic", 8, 150, 0.5), ("logistic", 30, 20, 0.7)]


def prepared(model, folder):
    """Returns a model with one input, its pipeline and a fitted preprocessing. Each study then brings its own rows."""
    table = with_outcome(patients(), "number") if model == "linear" else patients()
    study = write_study(
        folder,
        table,
        data=OUTCOMES["number" if model == "linear" else "class"] | {"columns": {"age": {"type": "number"}}},
        model={"type": model, "hidden": None, "site_intercepts": "random"},
        training=None,
        methods={"exact": {}},
    )
    run = SimulatedSites(load_study(study), folder / "work").run("exact")
    identity = {"centre": np.zeros(1), "factor": np.ones(1)}
    identity |= {"shift": np.zeros(1), "stretch": np.ones(1)} if model == "linear" else {}
    return run.arm.model, run.pipeline, pick(run.shared_preprocessing(), 0) | identity


def one_study(model, pipeline, preprocessing, sites, size, sd, rng):
    """Returns whether the slope's and the SD's intervals cover, and the passes."""
    places = np.repeat(np.arange(sites), np.ceil(size * rng.lognormal(0, 0.8, sites)).astype(int))
    count, inputs = len(places), rng.normal(size=(len(places), 1))
    linear = SLOPE * inputs[:, 0] + rng.normal(0, sd, sites)[places]
    labels, values = (linear + rng.logistic(size=count) > 1).astype(int), (linear + rng.normal(size=count))[:, None]
    rows = TrainingRows(inputs, labels, np.arange(count), places, lambda draw=0: np.ones(count), values)
    state = model.start(pipeline, preprocessing, sites)
    while not state["done"]:
        state |= model.update(state, model.summarise(state, rows))
    found = {row.term: row for row in model.coefficients(pipeline, preprocessing, state, [""] * sites)}
    return found["age"].low <= SLOPE <= found["age"].high, found[SD].low <= sd <= found[SD].high, state["passes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=300)
    studies = parser.parse_args().studies
    for name, *setting in SETTINGS:
        with tempfile.TemporaryDirectory() as folder:
            parts, rng = prepared(name, Path(folder)), np.random.default_rng(0)
        slope, sd, passes = np.array([one_study(*parts, *setting, rng) for _ in range(studies)]).T
        print(
            f"{name}, {setting[0]} sites of about {setting[1]}: slope covered {slope.mean():.3f}, "
            f"SD covered {sd.mean():.3f}, passes {passes.mean():.1f} (at most {passes.max():.0f})"
        )


if __name__ == "__main__":
    main()
