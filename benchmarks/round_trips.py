"""Counts the round trips of a study at four real sites, for each method and for the choices that add to them.

    python benchmarks/round_trips.py [CASE ...] [--tasks]

Every byte goes through each site's own handler, without a network. The patients are generated. A network trains for 15
rounds, and every study has three repeats. A trip that serves several stages counts under each, and once in the total.
"""

import argparse
import tempfile
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.plan import plan_deployed
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.catalogue import METHODS
from fedstudy.study.loading.load import load_study
from fedstudy.testing.eavesdropper import opened
from fedstudy.testing.local_kits import LocalKits
from fedstudy.testing.sample_study import OUTCOMES, patients, with_outcome

TABLE = patients({"north": 300, "south": 290, "east": 200, "west": 120})
# Any other task of a run trains.
STAGES = {
    "check": "Begin Greet",
    "screening": "CountPatients AskStanding",
    "preprocessing": "Summarise CountClasses",
    "training": "",
    "threshold": "ChooseThreshold",
    "scoring": "Score ScoreSubgroups AddResults CountRanges CountScores AddInfluence CountPairRanges CountPairs "
    "AddPairInfluence",
    "importance": "WeighColumns CountSplits",
    "description": "SumByOutcome ShowByOutcome TabulateFollowUp CountLevels CountFollowUp DescribeFiltering",
    "saving": "Keep ShowIntercept End",
}


def alone(method, model="mlp", **keys):
    """Returns a study's tables for one arm."""
    model = {"type": model} if isinstance(model, str) else model
    return {"methods": {method: {}}, "model": {"hidden": [6] if model["type"] == "mlp" else None} | model} | keys


def wide():
    names = [f"x{at}" for at in range(300)]
    more = pd.DataFrame(np.random.default_rng(0).normal(size=(len(TABLE), len(names))).round(3), columns=names)
    columns = {name: {"type": "number"} for name in ["age", *names]}
    keys = {"table": pd.concat([TABLE, more], axis=1), "data": {"columns": columns}}
    return alone("exact", {"type": "logistic", "l2": "auto"}, **keys)


FORMULA = {"intercept": -8.5, "coefficients": {"age": 0.14}, "fill": {"age": 60}, "update": "slope"}
RATES = {"training.learning_rate": [0.01, 0.03, 0.1]}
SURVIVAL = {"table": with_outcome(TABLE, "survival"), "data": OUTCOMES["survival"]}
CASES = {name: alone(name) for name in METHODS if name != "pooled"} | {
    "scaffold": alone("scaffold", training={"optimizer": "sgd"}),
    "ensemble": alone("ensemble", evaluation={"validation": 0.15}),
    "exact": alone("exact", "logistic"),
    "meta": alone("meta", "logistic"),
    "given": {"methods": {"given": FORMULA}},
    "exact-lasso": alone("exact", {"type": "logistic", "l1": "auto"}),
    "exact-imputed": alone("exact", "logistic", preprocess={"impute": "multiple"}),
    "exact-wide": wide(),
    "exact-cox": alone("exact", "cox", **SURVIVAL),
    "exact-trees": alone("exact", {"type": "boosting", "trees": 10}),
    "youden": alone("fedavg", evaluation={"threshold": "youden"}),
    "importance": alone("fedavg", explain={"methods": ["importance"]}),
    "left-out-sites": alone("exact", "logistic", evaluation={"leave_one_site_out": True}),
    "select": alone("fedavg", evaluation={"validation": 0.15}, select={"method": "fedavg", "over": RATES}),
    "five-arms": {
        "methods": {name: {} for name in ("local", "transfer", "fedavg", "fedprox")}
        | {"exact": {"model": {"type": "logistic"}}}
    },
}


def asked(content, in_a_run=True):
    """Yields the name and the stage of each task in a request."""
    kind, body = opened(content)
    if kind == "Bundle":
        for part in body["parts"].values():
            yield from asked(part.tobytes())
    elif kind == "Request":
        yield from asked(body["message"].tobytes(), bool(body["run"]))
    elif kind == "Mask":
        yield from asked(body["task"].tobytes(), in_a_run)
    elif not in_a_run:
        yield kind, "check"
    elif kind in ("CountRanges", "CountScores") and body.get("part", 2) != 2:
        yield kind, "threshold"
    else:
        yield kind, next((stage for stage, kinds in STAGES.items() if kind in kinds.split()), "training")


class Counted(LocalKits):
    def exchange(self, requests):
        if requests:
            self.trips.append({task for request in requests.values() for task in asked(request)})
        return super().exchange(requests)


def trips_of(case):
    """Runs a study, and returns the tasks of each round trip with their stages."""
    keys = {"table": TABLE} | case | {"training": {"rounds": 15} | case.get("training", {})}
    with tempfile.TemporaryDirectory() as folder:
        sites = Counted(Path(folder), policy="allow_wide_fits = true", **keys).approve()
        sites.trips = []
        run_plan(plan_deployed(Deployment(load_study(sites.study), sites)), Path(folder) / "out")
    return sites.trips


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--tasks", action="store_true", help="also list what each trip carried")
    given = parser.parse_args()
    print(f"{'':15} total", *STAGES)
    for name in given.cases or CASES:
        trips = trips_of(CASES[name])
        counts = (f"{sum(any(stage == own for _, own in trip) for trip in trips):{len(stage)}}" for stage in STAGES)
        print(f"{name:15} {len(trips):5}", *counts, flush=True)
        if given.tasks:
            alike = groupby("+".join(sorted(dict(trip))) for trip in trips)
            print("   ", ", ".join(f"{len(list(times))} {kinds}" for kinds, times in alike))


if __name__ == "__main__":
    main()
