"""Measures how often the intervals of [effect] cover a known truth, for each kind of outcome.

    python benchmarks/effect_coverage.py --studies 400

Each generated study has a treatment that depends on two numbers, a category and the site. All of those
also move the outcome. The truth is taken from both potential outcomes of a million generated patients.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tomlkit
from scipy.optimize import brentq, minimize
from scipy.special import expit

from fedstudy.data.cohort.splits import FINAL_FIT
from fedstudy.federation.store import Checkpoints
from fedstudy.methods.method import Run
from fedstudy.runner.planning.simulation import Simulator
from fedstudy.study.loading.load import load_study

FOLLOW_UP = 60
OUTCOMES = {
    "class": {"label": "died", "classes": [0, 1]},
    "ordinal": {"label": "grade", "classes": [0, 1, 2, 3]},
    "number": {"label": "score"},
    "count": {"label": "visits", "exposure": "years"},
    "survival": {"label": "event", "classes": [0, 1], "time": "days"},
}
COLUMNS = {"age": {"type": "number"}, "dose": {"type": "number"}}
COLUMNS |= {name: {"type": "category", "levels": [0, 1]} for name in ("frail", "drug")}


def generate(count, sites, rng, drug=None):
    """Returns patients with their chance of treatment. They all get `drug` if it is given."""
    site, frail = rng.integers(sites, size=count), rng.random(count) < 0.3
    age, dose = rng.normal(size=count), rng.normal(size=count)
    chance = expit(-0.6 + 0.6 * age - 0.3 * dose + 0.6 * frail + np.array([0, 0.6, -0.5])[site % 3])
    given = rng.random(count) < chance if drug is None else np.full(count, drug)
    harm = 0.6 * age - 0.2 * dose + 0.5 * frail + np.array([0, 0.4, -0.3])[site % 3] - given * (0.5 + 0.2 * age)
    years, lost = rng.uniform(0.5, 2, count), np.minimum(rng.uniform(0, 2 * FOLLOW_UP, count), FOLLOW_UP)
    time = rng.exponential(60 * np.exp(-harm))
    columns = {"site": site, "age": age, "dose": dose, "frail": frail * 1, "drug": given * 1, "chance": chance}
    return pd.DataFrame(columns).assign(
        died=(rng.random(count) < expit(harm - 1)) * 1,
        grade=np.digitize(harm + rng.logistic(size=count), [-1, 0, 1]),
        score=50 + 8 * harm + rng.normal(0, 6, count),
        years=years,
        visits=rng.poisson(years * np.exp(harm / 2) * rng.gamma(3, 1 / 3, count)),
        days=np.minimum(time, lost),
        event=(time < lost) * 1,
    )


def truths(estimand, count, sites):
    """Returns each outcome's true contrasts, in the population that the estimand is about."""
    worlds = [generate(count, sites, np.random.default_rng(0), drug) for drug in (0, 1)]
    chance = worlds[0]["chance"].to_numpy()
    tilt = {"ate": np.ones(count), "att": chance, "overlap": chance * (1 - chance)}[estimand]
    (risks, scores, visits) = (
        [world[name] @ tilt / tilt.sum() for world in worlds] for name in ("died", "score", "visits")
    )
    odds = [risk / (1 - risk) for risk in risks]
    grades = np.array([np.bincount(world["grade"], tilt) for world in worlds]) / tilt.sum()

    def loss(parameters):
        below = expit(parameters[:-1] - np.array([[0], [parameters[-1]]]))
        return -(grades * np.log(np.maximum(np.diff(below, prepend=0, append=1), 1e-12))).sum()

    steps = [np.minimum(world["days"].to_numpy() * 20, 20 * FOLLOW_UP).astype(int) for world in worlds]
    ended = [
        np.bincount(own, tilt * world["event"], 20 * FOLLOW_UP + 1) for own, world in zip(steps, worlds, strict=True)
    ]
    at_risk = [np.bincount(own, tilt, 20 * FOLLOW_UP + 1)[::-1].cumsum()[::-1] for own in steps]
    # A hazard ratio that changes over time is averaged over the risk sets, in which both groups weigh the same.
    hazards = brentq(lambda ratio: ended[1].sum() - sum(ended) @ (1 / (1 + at_risk[0] / at_risk[1] / ratio)), 0.1, 10)
    early = [1 - np.prod((1 - own / left)[: 10 * FOLLOW_UP]) for own, left in zip(ended, at_risk, strict=True)]
    return {
        "class": {
            "risk_difference": risks[1] - risks[0],
            "risk_ratio": risks[1] / risks[0],
            "odds_ratio": odds[1] / odds[0],
        },
        "ordinal": {"odds_ratio": np.exp(minimize(loss, [-1, 0, 1, 0]).x[-1])},
        "number": {"mean_difference": scores[1] - scores[0]},
        "count": {"rate_ratio": visits[1] / visits[0]},
        "survival": {"hazard_ratio": hazards, "risk_difference": early[1] - early[0]},
    }


def load(folder, kind, estimand):
    study = {
        "name": "A generated study",
        "data": {"outcome": kind, "columns": COLUMNS, **OUTCOMES[kind]},
        "source": {"path": "patients.csv"},
        "simulate": {"by": "site"},
        "effect": {"treatment": "drug", "estimand": estimand},
        "evaluation": {"horizons": [FOLLOW_UP / 2] * (kind == "survival")},
    }
    (folder / "study.toml").write_text(tomlkit.dumps(study), encoding="utf-8")
    return load_study(folder / "study.toml").variants[0]


def estimate(variant, sizes, folder):
    """Returns the contrasts, under the default disclosure rules."""
    simulation = Simulator().simulation(variant.origin)
    variant = simulation.under_rules(variant)
    federation = simulation.open(variant, folder)[0]
    sites = {str(site): [size] for site, size in sizes.items()}
    run = Run(variant.effect, variant.schema, 0, [FINAL_FIT], federation, sites, None, Checkpoints(folder))
    return [one for one in variant.effect.method.estimate(run).figures if not one.group]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--studies", type=int, default=400)
    parser.add_argument("--patients", type=int, default=800)
    parser.add_argument("--sites", type=int, default=3)
    parser.add_argument("--population", type=int, default=1_000_000)
    parser.add_argument("--estimand", default="ate", choices=["ate", "att", "overlap"])
    parser.add_argument("--outcomes", nargs="+", default=list(OUTCOMES), choices=list(OUTCOMES))
    options, found = parser.parse_args(), []
    truth = truths(options.estimand, options.population, options.sites)
    with tempfile.TemporaryDirectory() as name:
        variants = {kind: load(Path(name), kind, options.estimand) for kind in options.outcomes}
        for study in range(options.studies):
            patients = generate(options.patients, options.sites, np.random.default_rng([1, study])).round(5)
            patients.to_csv(Path(name, "patients.csv"))
            for kind, variant in variants.items():
                with tempfile.TemporaryDirectory() as work:
                    figures = estimate(variant, patients["site"].value_counts(), Path(work))
                for one in (one for one in figures if one.measure in truth[kind]):
                    true = truth[kind][one.measure]
                    found.append((kind, one.measure, one.weighted, true, one.estimate, one.low <= true <= one.high))
    table = pd.DataFrame(found, columns=["outcome", "measure", "weighted", "truth", "mean", "coverage"])
    means = table.groupby(["weighted", "outcome", "measure"], sort=False).mean()
    print(means.loc[True].assign(unadjusted_coverage=means.loc[False]["coverage"]).round(3).to_string())


if __name__ == "__main__":
    main()
