"""Generated patients, and small studies on them."""

import subprocess
import sys

import numpy as np
import pandas as pd
import tomlkit

from fedstudy.data.schema import Schema
from fedstudy.outcomes.counts import Marks, Scored

COLUMNS = {
    "age": {"type": "number"},
    "dose": {"type": "number"},
    "sex": {"type": "category", "levels": ["f", "m"]},
    "stage": {"type": "category", "levels": ["I", "II", "III"], "ordered": True},
}

# For a test of arithmetic against a library that knows no disclosure rules.
NO_RULES = {"min_count": 1, "min_rows": 1}


def patients(sizes=None, seed=0, classes=("no", "yes"), gaps=0.05):
    """One row for each patient. Age and stage predict the outcome; `sizes` is patients by hospital."""
    sizes = sizes or {"north": 120, "south": 80, "west": 60}
    rng, rows = np.random.default_rng(seed), sum(sizes.values())
    age, stage = rng.normal(60, 10, rows).round(1), rng.integers(3, size=rows)
    risk = (age - 60) / 7 + (stage - 1) + rng.logistic(size=rows)
    edges = np.quantile(risk, np.arange(1, len(classes)) / len(classes))
    table = pd.DataFrame(
        {
            "patient": [f"P{number:05}" for number in range(rows)],
            "hospital": np.repeat(list(sizes), list(sizes.values())),
            "age": age,
            "dose": rng.gamma(2, 3, rows).round(2),
            "sex": rng.choice(["f", "m"], rows),
            "stage": np.array(["I", "II", "III"])[stage],
            "outcome": np.array(classes)[np.searchsorted(edges, risk)],
        }
    )
    for name in COLUMNS:
        table[name] = table[name].mask(rng.random(rows) < gaps)
    return table


def scorable(table):
    """Without the rows that are too empty for a saved model to give a risk."""
    return table[table[list(COLUMNS)].isna().sum(axis=1) <= 2].copy()


def write_study(folder, table=None, **changes):
    """Writes data.csv and study.toml. Each keyword is merged into its table; None removes a table or key."""
    folder.mkdir(parents=True, exist_ok=True)
    (patients() if table is None else table).to_csv(folder / "data.csv", index=False)
    study = {
        "name": "A generated study",
        "data": {"label": "outcome", "classes": ["no", "yes"], "patient": "patient", "columns": COLUMNS},
        "source": {"path": "data.csv"},
        "simulate": {"by": "hospital"},
        "model": {"type": "mlp", "hidden": [6]},
        "training": {"rounds": 3, "local_epochs": 2, "batch_size": 16, "learning_rate": 0.02},
        "methods": {"local": {}, "pooled": {}, "fedavg": {}},
        "evaluation": {"repeats": 3},
    }
    for key, value in changes.items():
        merged = study.get(key, {}) | value if isinstance(value, dict) and key != "methods" else value
        study[key] = (
            {name: inner for name, inner in merged.items() if inner is not None} if isinstance(merged, dict) else merged
        )
    text = tomlkit.dumps({key: value for key, value in study.items() if value is not None})
    (folder / "study.toml").write_text(text, encoding="utf-8")
    return folder / "study.toml"


def train(study, out=None, changes=None):
    """The results, without the time that a report takes."""
    from fedstudy.results.results_folder import read_results
    from fedstudy.runner.planning.plan import plan_file
    from fedstudy.runner.variant_run import run_plan

    out = out or study.parent / "out"
    run_plan(plan_file(study, changes or {}), out)
    return read_results(out)


def rows(table, **wanted):
    return table[(table[list(wanted)] == pd.Series(wanted)).all(axis=1)]


def one(table, **wanted):
    (row,) = (row for _, row in rows(table, **wanted).iterrows())
    return row


def fedstudy(*arguments, cwd=None):
    command = [sys.executable, "-m", "fedstudy", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def arm(method, model="mlp"):
    """An arm with what its method needs."""
    sgd = {"training": {"optimizer": "sgd", "learning_rate": 0.2}} if method == "scaffold" else {}
    return {"type": method, "model": {"type": model}} | sgd


def every_method(validating=False):
    """One arm for each method in the catalogue, with the first model that it accepts. An ensemble needs validation."""
    from fedstudy.study.catalogue import METHODS, MODELS

    return {
        name: arm(name, next(model for model, kind in MODELS.items() if issubclass(kind, method.needs)))
        for name, method in METHODS.items()
        if validating or name != "ensemble"
    }


def every_pair():
    """An arm for each method with each model for tables that it accepts."""
    from fedstudy.study.catalogue import METHODS, MODELS

    briefly = {"boosting": {"type": "boosting", "trees": 4, "learning_rate": 0.3}}
    return {
        f"{method}-{model}": arm(method, model) | {"model": briefly.get(model, {"type": model})}
        for method, kind in METHODS.items()
        for model in MODELS
        if issubclass(MODELS[model], kind.needs) and MODELS[model].takes == "table"
    }


def outcome_of(classes=2):
    return Schema(label="y", classes=list(range(classes)), columns={"x": {"type": "number"}}).outcome


def marks_of(logits, labels, bars, *binning, **more):
    return Marks.of(outcome_of(logits.shape[1]), Scored(logits, labels, bars), *binning, **more)
