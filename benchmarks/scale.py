"""Times whole commands on generated tables, at one size and at ten times it.

    python benchmarks/scale.py logistic mlp             these cases, in all five dimensions
    python benchmarks/scale.py all --in rows            every case, in one dimension
    python benchmarks/scale.py cox --in sites --size sites=20 rows=4000       from other sizes
    python benchmarks/scale.py logistic --large rows    one large study: rows, sites or columns
    python benchmarks/scale.py match --size rows=50000 --write DIR            only write the study, to profile it

A case is one model, outcome or optional step. It is timed from reading a CSV file to the report. Each ratio is also
given net of the same case on a tiny table, so that start-up hides nothing. A fifth of the columns are categories, and
3% of the cells are gaps. The first category has `levels` levels and the others three. Ten times the sites have ten
times the rows.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.csv
import tomlkit


class Size(NamedTuple):
    rows: int = 10_000
    columns: int = 20
    sites: int = 4
    levels: int = 3
    repeats: int = 1

    def times_ten(self, dimension):
        grown = {dimension, "rows"} if dimension == "sites" else {dimension}
        return self._replace(**{name: 10 * getattr(self, name) for name in grown})

    def __str__(self):
        return ", ".join(f"{value:,} {name}" for name, value in self._asdict().items())


TINY = Size(rows=1_000, columns=6)
SMALLER = {
    "rows": Size(rows=30_000),
    "columns": Size(rows=5_000, columns=100),
    "sites": Size(rows=5_000, sites=10),
    "levels": Size(rows=20_000, levels=20),
    "repeats": Size(rows=5_000, repeats=10),
}
LARGE = {
    "rows": Size(rows=10_000_000),
    "sites": Size(rows=200_000, sites=1_000),
    "columns": Size(rows=1_000, columns=20_000),
}


class Case(NamedTuple):
    keys: dict = {}
    outcome: str = "class"
    command: tuple = ()  # what is timed, if not a plain run


def model(name, outcome="class", **keys):
    return Case({"model": {"type": name, **keys}}, outcome)


def network(*methods, outcome="class", **keys):
    keys["training"] = {"rounds": 10, "local_epochs": 1} | keys.get("training", {})
    return Case({"model": {"type": "mlp"}, "methods": {name: {} for name in methods}} | keys, outcome)


def step(key, value, outcome="class"):
    return Case({key: value} | ({"model": {"type": "cox"}} if outcome == "survival" else {}), outcome)


RUN = ("run", "study.toml", "--out", "results")
EFFECT = {"effect": {"treatment": "x5", "treated": "b", "control": "a"}, "model": None, "methods": None}
EFFECT["evaluation.repeats"] = None
FORMULA = {"type": "given", "intercept": -1.5, "coefficients": {"x1": 0.6, "x2": 0.6}}
LABS = {"path": "labs.csv", "date": "taken", "value": "result", "columns": {"lab": {"take": "last", "look_back": 30}}}
OMOP = {
    "index": {"domain": "drug", "concepts": [1]},
    "outcome": {"domain": "condition", "concepts": [2], "within": 365},
    "look_back": 365,
    "columns": {"lab": {"domain": "measurement", "concepts": [3], "take": "last", "units": {"0": 1}}},
}
CASES = {
    # Models and outcomes
    "logistic": Case(),
    "ridge": model("logistic", l2=1.0),
    "lasso": model("logistic", l1="auto"),
    "firth": model("logistic", firth=True),
    "splines": model("logistic", splines=["x1"], interactions=[["x2", "x5"]]),
    "site_intercepts": model("logistic", site_intercepts=True),
    "random_intercepts": model("logistic", site_intercepts="random"),
    "multinomial": model("logistic", "classes"),
    "ordinal": model("ordinal", "ordinal"),
    "linear": model("linear", "number"),
    "poisson": model("poisson", "count"),
    "negative_binomial": model("negative_binomial", "count"),
    "cox": model("cox", "survival"),
    "cox_shared": model("cox", "survival", baseline="shared"),
    "frailty": model("cox", "survival", baseline="shared", site_intercepts="random"),
    "competing": model("cox", "competing"),
    "naive_bayes": model("naive_bayes", kind="gaussian"),
    "boosting": model("boosting", trees=20),
    "boosting_survival": model("boosting", "survival", trees=20),
    "mlp": network("local", "pooled", "fedavg"),
    "mlp_survival": network("local", "fedavg", outcome="survival"),
    "svm": network("local", "fedavg", model={"type": "svm"}),
    # Methods
    "personal": network("fedper", "ditto", "ensemble", **{"evaluation.validation": 0.2}),
    "in_turn": network("transfer", "incremental"),
    "private": network("fedavg", privacy={"dp": {}}),
    "keep_best": network("fedavg", training={"keep_best": "auroc"}, **{"evaluation.validation": 0.2}),
    "meta": step("methods", {"meta": {}}),
    "given": Case({"methods": {"given": FORMULA | {"update": "slope"}}, "model": None}),
    "effect": Case(EFFECT),
    "effect_survival": Case(EFFECT, "survival"),
    # Optional steps
    "downsample": step("training.balance", {"method": "downsample"}),
    "match": step("training.balance", {"match": ["x1", "x2", "x5"]}),
    "smote": step("training.balance", {"method": "smote"}),
    "outliers": step("preprocess.outliers", ["iqr", "zscore"]),
    "density": step("preprocess.outliers", ["density"]),
    "correlated": step("preprocess.drop_correlated", 0.9),
    "target_codes": step("preprocess.encode", "target"),
    "multiple": step("preprocess", {"impute": "multiple", "imputations": 5}),
    "duplicates": step("data.drop_duplicates", True),
    "patients": step("data.patient", "patient"),
    "criteria": step("data.include", [{"column": "x1", "at_least": -2}]),
    "long_table": Case(
        {
            "data.patient": "patient",
            "data.columns.lab": {"type": "number"},
            "source.index_date": "admitted",
            "source.tables.labs": LABS,
        }
    ),
    "omop": Case(
        {
            "data.patient": "person_id",
            "data.columns": {"lab": {"type": "number"}},
            "data.omop": OMOP,
            "source": {"path": ".", "omop": True},
            "simulate.by": None,
        }
    ),
    "dealt": Case({"simulate.by": None, "simulate.split": "dirichlet", "simulate.alpha": 10.0}),
    "subgroups": step("evaluation.subgroups", ["x5", {"column": "x1", "cuts": [0]}]),
    "threshold": step("evaluation.threshold", "youden"),
    "classic_tests": step("evaluation.classic_tests", True),
    "final_fit": step("evaluation.final_fit", True),
    "test_sites": step("evaluation.test_sites", None),  # half of the sites
    "awkward": Case({}),  # with 60 rows a site, they have 20 to 100
    "awkward_mlp": Case({"model": {"type": "mlp"}, "methods": {"local": {}, "pooled": {}, "fedavg": {}}}),
    "leave_one_out": Case({"evaluation.leave_one_site_out": True, "evaluation.repeats": None}),
    "optimism": Case(
        {"evaluation.test": 0, "evaluation.bootstraps": 10, "evaluation.repeats": None, "methods": {"exact": {}}}
    ),
    "select": Case({"select": [{"method": "exact", "over": {"model.l2": [1.0, 100.0]}}], "evaluation.validation": 0.2}),
    "importance": step("explain.methods", ["importance"]),
    "shap": step("explain.methods", ["shap"]),
    # Other commands
    "predictions": Case(command=(*RUN, "--predictions", "predictions")),
    "check": Case(command=("check", "study.toml")),
    "init": Case(command=("init", "data.csv", "--label", "outcome", "--site-column", "hospital", "--out", "new.toml")),
    "predict": Case(command=("predict", "results/models/main/exact", "data.csv")),
}


def generated_outcome(kind, score, rng):
    """Returns the outcome's columns, and its keys of [data]."""
    rows = len(score)
    if kind == "number":
        return {"outcome": (score + rng.normal(size=rows)).round(3)}, {"outcome": kind}
    if kind == "count":
        return {"outcome": rng.poisson(np.exp(score / 2) * rng.gamma(4, 0.25, rows))}, {"outcome": kind}
    if kind in ("survival", "competing"):
        hazards = [np.full(rows, 1.0), *[np.full(rows, 0.2)] * (kind == "competing"), 0.4 * np.exp(score)]
        times = 365 * rng.exponential(size=(len(hazards), rows)) / hazards
        cells = {"outcome": times.argmin(axis=0), "days": times.min(axis=0).round(2) + 0.01}
        return cells, {"outcome": "survival", "classes": list(range(len(hazards))), "time": "days"}
    classes, cuts = (["no", "yes"], [1.5]) if kind == "class" else (["low", "middle", "high"], [0, 1.5])
    labels = pyarrow.array(classes).take(np.digitize(score + rng.logistic(size=rows), cuts))
    return {"outcome": labels}, {"outcome": "ordinal" if kind == "ordinal" else "class", "classes": classes}


def generated_table(size, outcome, rng, awkward=False):
    """Returns the columns, and the study's [data]. `awkward` sites differ fivefold in size, and have rare events."""
    cells, declared, score = {}, {}, np.zeros(size.rows)
    for at in range(size.columns):
        values, gaps = rng.normal(size=size.rows), rng.random(size.rows) < 0.03
        score += values * (0.6 if at < 5 else 0)
        if at % 5:
            cells[f"x{at}"] = pyarrow.array(values.round(3), mask=gaps)
            declared[f"x{at}"] = {"type": "number", "range": [-10, 10]}
        else:
            levels = ["a", "b", "c"] if at else [f"level{one}" for one in range(size.levels)]
            codes = np.digitize(values, np.quantile(values, np.arange(1, len(levels)) / len(levels)))
            cells[f"x{at}"] = pyarrow.array(levels).take(pyarrow.array(codes, mask=gaps))
            declared[f"x{at}"] = {"type": "category", "levels": levels}
    outcomes, keys = generated_outcome(outcome, score - 2.5 * awkward, rng)
    cells |= outcomes | {"hospital": np.arange(size.rows) % size.sites + 1}
    if awkward:
        ends = rng.uniform(1, 5, size.sites).cumsum()
        cells["hospital"] = np.searchsorted(ends / ends[-1] * size.rows, np.arange(size.rows), "right") + 1
    return cells, {"label": "outcome", **keys, "columns": declared}


def generated_history(cells, rng):
    """Returns five results for each row, as a long table."""
    whose = np.repeat(np.arange(len(cells["patient"])), 5)
    taken = cells["admitted"][whose] - rng.integers(0, 60, len(whose))
    return {"patient": cells["patient"][whose], "taken": taken, "result": rng.normal(size=len(whose)).round(3)}


def generated_cdm(cells, rng):
    """Returns the tables of an OMOP CDM, with one person for each row."""
    people, index = np.arange(len(cells["admitted"])) + 1, cells["admitted"]
    history, ill = generated_history(cells | {"patient": people}, rng), rng.random(len(people)) < 0.25
    tables = {
        "person": {"person_id": people, "year_of_birth": 1950, "month_of_birth": 1, "day_of_birth": 1},
        "observation_period": {
            "person_id": people,
            "observation_period_start_date": index - 400,
            "observation_period_end_date": index + 400,
        },
        "drug_exposure": {"person_id": people, "drug_concept_id": 1, "drug_exposure_start_date": index},
        "condition_occurrence": {
            "person_id": people[ill],
            "condition_concept_id": 2,
            "condition_start_date": index[ill] + 30,
        },
        "measurement": {
            "person_id": history["patient"],
            "measurement_concept_id": 3,
            "measurement_date": history["taken"],
            "value_as_number": history["result"],
            "unit_concept_id": 0,
        },
        "death": {"person_id": people[:1], "death_date": index[:1] + 400},
        "concept": {
            "concept_id": [1, 2, 3],
            "concept_name": ["A drug", "An illness", "A test"],
            "domain_id": ["Drug", "Condition", "Measurement"],
            "standard_concept": "S",
        },
        "concept_ancestor": {"ancestor_concept_id": [1, 2, 3], "descendant_concept_id": [1, 2, 3]},
    }
    tables["person"]["gender_concept_id"] = 8532
    return {name: dict(zip(table, np.broadcast_arrays(*table.values()), strict=True)) for name, table in tables.items()}


def write_study(folder, name, size):
    case, rng = CASES[name], np.random.default_rng(0)
    cells, data = generated_table(size, case.outcome, rng, name.startswith("awkward"))
    if "data.patient" in case.keys:  # each has two rows at one site
        cells["patient"] = np.arange(size.rows) // (2 * size.sites) * size.sites + cells["hospital"]
        cells["admitted"] = np.datetime64("2020-01-01") + rng.integers(0, 1_000, size.rows)
    tables = generated_cdm(cells, rng) if name == "omop" else {"data": cells}
    if name == "long_table":
        tables["labs"] = generated_history(cells, rng)
    study = {
        "name": "Generated patients",
        "data": data,
        "source": {"path": "data.csv"},
        "simulate": {"by": "hospital"} | ({"sites": size.sites} if "simulate.by" in case.keys else {}),
        "model": {"type": "logistic"},
        "methods": {"local": {}, "exact": {}},
        "evaluation": {"repeats": size.repeats} | ({"horizons": [180]} if "time" in data else {}),
    }
    held_out = {"evaluation.test_sites": list(range(size.sites - size.sites // 2 + 1, size.sites + 1))}
    for key, value in (case.keys | (held_out if name == "test_sites" else {})).items():
        *parents, last = key.split(".")
        table = study
        for parent in parents:
            table = table.setdefault(parent, {})
        table[last] = value
        if value is None:
            del table[last]
    folder.mkdir(parents=True)
    for stem, table in tables.items():
        pyarrow.csv.write_csv(pyarrow.table(table), folder / f"{stem}.csv")
    columns = study["data"].pop("columns")  # tomlkit takes minutes to write thousands of tables
    lines = [f"{one}.{key} = {value!r}" for one, keys in columns.items() for key, value in keys.items()]
    text = "\n".join([tomlkit.dumps(study), "[data.columns]", *lines, ""])
    (folder / "study.toml").write_text(text, encoding="utf-8")


class Cost(NamedTuple):
    wall: float  # seconds
    processor: float
    memory: float  # peak gigabytes

    def __str__(self):
        return f"{self.wall:.1f} s ({self.processor:.1f} s of processor time), {self.memory:.2f} GB"


def cost_of(folder, command, timeout):
    began = time.perf_counter()
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", "fedstudy", *command], cwd=folder, stdout=log, stderr=log)
        limit = threading.Timer(timeout, process.kill)
        limit.daemon = True
        limit.start()
        _, status, usage = os.wait4(process.pid, 0)
        limit.cancel()
    if status:
        said = (folder / "log.txt").read_text(encoding="utf-8")[-600:]
        raise ChildProcessError(f"stopped after {time.perf_counter() - began:.0f} s\n{said}")
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)


def measured(name, size, timeout):
    with tempfile.TemporaryDirectory() as temporary:
        folder, command = Path(temporary) / name, CASES[name].command or RUN
        with ProcessPoolExecutor(1) as other:  # a child's peak memory starts from its parent's
            other.submit(write_study, folder, name, size).result()
        if command[0] == "predict":
            cost_of(folder, RUN, timeout)
        return cost_of(folder, command, timeout)


def ratios(tiny, small, large):
    """A net cost of under a fifth of the tiny study's is mostly noise, and gives no ratio."""
    texts = []
    for what, fixed, one, ten in zip(("time", "processor time", "memory"), tiny, small, large, strict=True):
        net = f"{(ten - fixed) / (one - fixed):.1f}" if one > 1.2 * fixed else "too small to tell"
        texts.append(f"{what} × {ten / one:.1f} (net {net})")
    return ", ".join(texts)


def compare(name, sizes, timeout):
    tiny = measured(name, TINY, timeout)
    print(f"{name}, tiny: {tiny}", flush=True)
    for dimension, size in sizes.items():
        costs = []
        for one in (size, size.times_ten(dimension)):
            costs.append(measured(name, one, timeout))
            print(f"  {one}: {costs[-1]}", flush=True)
        print(f"{name}, ten times the {dimension}: {ratios(tiny, *costs)}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"Cases: {', '.join(CASES)}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=["all", *CASES], metavar="CASE")
    parser.add_argument("--in", dest="dimensions", nargs="+", choices=SMALLER, default=list(SMALLER))
    parser.add_argument("--size", nargs="+", default=[], metavar="NAME=N", help="replaces a size, before it is grown")
    parser.add_argument("--large", choices=LARGE, help="runs one large study, and no pair")
    parser.add_argument("--write", type=Path, metavar="DIR", help="writes each case's study to DIR/CASE, and runs none")
    parser.add_argument("--timeout", type=float, default=3_600, help="the most seconds for one command")
    arguments = parser.parse_args()
    given = {name: int(value) for name, value in (one.split("=") for one in arguments.size)}
    size, failed = LARGE.get(arguments.large, Size())._replace(**given), False
    for name in CASES if "all" in arguments.cases else arguments.cases:
        try:
            if arguments.write:
                write_study(arguments.write / name, name, size)
            elif arguments.large:
                print(f"{name}, {size}: {measured(name, size, arguments.timeout)}", flush=True)
            else:
                compare(name, {one: SMALLER[one]._replace(**given) for one in arguments.dimensions}, arguments.timeout)
        except ChildProcessError as error:
            failed = True
            print(f"{name}: {error}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
