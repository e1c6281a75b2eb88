"""Times commands on generated tables, at one size and at ten times it.

    python benchmarks/scale.py logistic mlp             these cases, in each dimension that can matter to them
    python benchmarks/scale.py all --in rows            every case, in one dimension; all five take half an hour
    python benchmarks/scale.py cox --in sites --size sites=20 rows=4000       from other sizes
    python benchmarks/scale.py logistic --large rows    one large study, as a whole command: rows, sites or columns
    python benchmarks/scale.py match --size rows=50000 --write DIR            only write the study, to profile it

A case is one model, outcome or optional step, timed from reading a CSV file. So that fixed costs hide nothing, a pair
is timed on one core in copies of a process that has imported everything, and the report is timed apart. The report
reads only result tables, so it is timed only where those grow. A fifth of the columns are categories, and 3% of the
cells are gaps. The first category has `levels` levels and the others three. Ten times the sites have ten times
the rows.
"""

import argparse
import gc
import os
import resource
import sys
import tempfile
import time
import traceback
from contextlib import chdir, nullcontext, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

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


TINY = Size(rows=600, columns=6, sites=3)
SMALLER = {
    "rows": Size(rows=10_000, columns=12),
    "columns": Size(rows=3_000, columns=12, sites=2),
    "sites": Size(rows=900, columns=6, sites=3),
    "levels": Size(rows=4_000, columns=6, sites=2, levels=10),
    "repeats": Size(rows=2_000, columns=6, sites=2, repeats=2),
}
MOST_TIME, MOST_MEMORY = 12, 10
LARGE = {
    "rows": Size(rows=10_000_000),
    "sites": Size(rows=200_000, sites=1_000),
    "columns": Size(rows=1_000, columns=20_000),
}


class Case(NamedTuple):
    keys: dict = {}
    outcome: str = "class"
    command: tuple = ()  # what is timed, if not a plain run


def model(name, outcome="class", methods=("exact",), **keys):
    return Case({"model": {"type": name, **keys}, "methods": {one: {} for one in methods}}, outcome)


def network(*methods, outcome="class", **keys):
    keys["training"] = {"rounds": 10, "local_epochs": 1} | keys.get("training", {})
    return Case({"model": {"type": "mlp"}, "methods": {name: {} for name in methods}} | keys, outcome)


def step(key, value):
    return Case({"methods": {"exact": {}}, key: value})


RUN = ("run", "study.toml", "--out", "results")
REPORT = ("report", "results")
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
    "cox": model("cox", "survival", ("local", "exact")),
    "cox_shared": model("cox", "survival", baseline="shared"),
    "frailty": model("cox", "survival", baseline="shared", site_intercepts="random"),
    "competing": model("cox", "competing"),
    "naive_bayes": model("naive_bayes", kind="gaussian"),
    "boosting": model("boosting", methods=("local", "exact"), trees=20),
    "boosting_survival": model("boosting", "survival", trees=20),
    "mlp": network("local", "pooled", "fedavg"),
    "mlp_survival": network("fedavg", outcome="survival"),
    "svm": network("fedavg", model={"type": "svm"}),
    # Methods
    "personal": network("fedper", "ditto"),
    "ensemble": network("ensemble", training={"rounds": 2}, **{"evaluation.validation": 0.2}),
    "in_turn": network("transfer", "incremental"),
    "private": network("fedavg", privacy={"dp": {}}),
    "trees_in_turn": Case({"model": {"type": "boosting", "trees": 20}, "methods": {"incremental": {}}}),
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
    "classic_tests": Case({"evaluation.classic_tests": True}),
    "final_fit": step("evaluation.final_fit", True),
    "test_sites": Case({"evaluation.test_sites": None}),  # half of the sites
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


def names_in(text):
    assert set(text.split()) <= set(CASES)
    return set(text.split())


# A dimension is left out where the case has none, or adds no work in it to that of `logistic`.
IGNORE_COLUMNS = names_in(
    "patients criteria long_table omop dealt subgroups threshold classic_tests final_fit downsample predictions given "
    "test_sites leave_one_out keep_best select awkward awkward_mlp"
)
MATTERS_TO = {
    "rows": set(CASES) - names_in("awkward awkward_mlp"),
    "columns": set(CASES) - IGNORE_COLUMNS,
    "sites": set(CASES) - names_in("predict"),
    "levels": names_in(
        "logistic lasso firth multinomial cox naive_bayes boosting mlp meta effect smote density correlated "
        "target_codes multiple importance shap check init predict"
    ),
    "repeats": names_in(
        "logistic lasso firth splines site_intercepts random_intercepts ordinal linear negative_binomial cox "
        "cox_shared frailty naive_bayes boosting mlp personal ensemble in_turn private keep_best meta given match "
        "smote target_codes multiple subgroups threshold classic_tests select importance shap predictions"
    ),
}
# These have sections of the report that grow.
REPORTED = {
    "columns": names_in("logistic multinomial cox meta effect multiple shap"),
    "sites": names_in("logistic random_intercepts linear cox meta effect test_sites leave_one_out"),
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


def forked(work, folder, timeout):
    """Returns the cost of work that is done in a copy of this process. `timeout` is in seconds of processor time."""
    began, log = time.perf_counter(), folder / "log.txt"
    if not (child := os.fork()):
        status = 1
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (timeout, timeout))
            os.chdir(folder)
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            work()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    _, status, usage = os.wait4(child, 0)
    cost = Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)
    if status:
        raise ChildProcessError(f"stopped after {cost}\n{log.read_text(encoding='utf-8')[-600:]}")
    return cost


def in_this_process(command):
    """Does a command, but leaves out a run's report."""
    from fedstudy.cli.main import app

    with nullcontext() if command == REPORT else patch("fedstudy.report.page.write_report"):
        app(command, standalone_mode=False)


def as_a_command(command):
    os.execv(sys.executable, [sys.executable, "-m", "fedstudy", *command])


def commands_of(name, reported):
    """Returns the commands that come first, and those that are timed."""
    command = CASES[name].command or RUN
    return [RUN] * (command[0] == "predict"), [command, *[REPORT] * (reported and command[0] == "run")]


def measured(name, size, timeout, do=in_this_process, reported=False):
    """Returns the cost of each timed command. Its memory is less this process's, unless it starts afresh."""
    with tempfile.TemporaryDirectory() as temporary:
        home, (first, timed) = Path(temporary), commands_of(name, reported)
        forked(partial(write_study, home / name, name, size), home, 3_600)
        held = forked(lambda: None, home, 1).memory if do is in_this_process else 0
        costs = [forked(partial(do, command), home / name, timeout) for command in first + timed]
        return [cost._replace(memory=cost.memory - held) for cost in costs[len(first) :]]


def warm_up(name, reported):
    """Runs a tiny study here, so that copies of this process have its modules, compiled code and fonts."""
    with tempfile.TemporaryDirectory() as temporary:
        write_study(folder := Path(temporary) / name, name, TINY)
        with chdir(folder), Path("log.txt").open("w") as log, redirect_stdout(log), redirect_stderr(log):
            for commands in commands_of(name, reported):
                for command in commands:
                    in_this_process(command)
    gc.freeze()


class Ratios(NamedTuple):
    time: float
    memory: float

    @property
    def is_past(self):
        return self.time > MOST_TIME or self.memory > MOST_MEMORY

    def __str__(self):
        return f"{self.time:.1f}/{self.memory:.1f}{'!' * self.is_past}"


def compared(name, dimension, size, timeout):
    """Returns the ratios of the case's command, and of any report."""
    reported = name in REPORTED.get(dimension, ())
    small, large = (measured(name, one, timeout, reported=reported) for one in (size, size.times_ten(dimension)))
    found = []
    for what, one, ten in zip((name, "  its report"), small, large, strict=False):
        found.append(Ratios(ten.processor / one.processor, ten.memory / one.memory))
        print(
            f"{what}, ten times the {dimension}: {one.processor:.1f} to {ten.processor:.1f} s, "
            f"{one.memory:.2f} to {ten.memory:.2f} GB, {found[-1]}",
            flush=True,
        )
    return found


def sweep(names, sizes, timeout):
    """Prints a table of the ratios, and returns whether every command finished."""
    os.environ.update(FEDSTUDY_JOBS="1", OMP_NUM_THREADS="1")  # a copy would wait for ever for threads that it lacks
    gc.set_threshold(10_000, 30)  # as the command does
    found, failed = {}, set()
    for name in names:
        warm_up(name, reported=not found)
        for dimension, size in sizes.items():
            try:
                if name in MATTERS_TO[dimension]:
                    found[name, dimension] = compared(name, dimension, size, timeout)
            except ChildProcessError as error:
                failed.add((name, dimension))
                print(f"{name}, ten times the {dimension}: {error}", flush=True)
    print("\nRatios of processor time/memory, and then the report's. One past the rule has a !")
    cells = {pair: " ".join(map(str, ratios)) for pair, ratios in found.items()} | dict.fromkeys(failed, "stopped")
    print(" " * 18, *(f"{dimension:18}" for dimension in sizes))
    for name in names:
        print(f"{name:18}", *(f"{cells.get((name, dimension), ''):18}" for dimension in sizes))
    within = sum(not any(one.is_past for one in ratios) for ratios in found.values())
    print(f"{within} of {len(cells)} pairs are within {MOST_TIME} times the time and {MOST_MEMORY} times the memory.")
    return not failed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"Cases: {', '.join(CASES)}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=["all", *CASES], metavar="CASE")
    parser.add_argument("--in", dest="dimensions", nargs="+", choices=SMALLER, default=list(SMALLER))
    parser.add_argument("--size", nargs="+", default=[], metavar="NAME=N", help="replaces a size, before it is grown")
    parser.add_argument("--large", choices=LARGE, help="runs one large study, and no pair")
    parser.add_argument("--write", type=Path, metavar="DIR", help="writes each case's study to DIR/CASE, and runs none")
    parser.add_argument("--timeout", type=int, default=3_600, help="the most seconds of processor time a command")
    arguments = parser.parse_args()
    given = {name: int(value) for name, value in (one.split("=") for one in arguments.size)}
    names = list(CASES) if "all" in arguments.cases else arguments.cases
    size = LARGE.get(arguments.large, Size())._replace(**given)
    if arguments.write:
        for name in names:
            write_study(arguments.write / name, name, size)
    elif arguments.large:
        for name in names:
            print(f"{name}, {size}: {measured(name, size, arguments.timeout, as_a_command)[0]}", flush=True)
    else:
        sizes = {one: SMALLER[one]._replace(**given) for one in arguments.dimensions}
        print(*(f"Ten times the {dimension} starts from {one}." for dimension, one in sizes.items()), sep="\n")
        sys.exit(not sweep(names, sizes, arguments.timeout))


if __name__ == "__main__":
    main()
