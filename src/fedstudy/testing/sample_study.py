"""Generated patients, and small studies on them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tomlkit

from fedstudy.outcomes.outcome import OutcomeKind
from fedstudy.results.results_folder import Results, load_results
from fedstudy.runner.planning.plan import plan_file
from fedstudy.runner.variant_run import run_plan

COLUMNS: dict[str, dict[str, Any]] = {
    "age": {"type": "number"},
    "dose": {"type": "number"},
    "sex": {"type": "category", "levels": ["f", "m"]},
    "stage": {"type": "category", "levels": ["I", "II", "III"], "ordered": True},
}
_STATUSES = ["censored", "other", "event"]
# The keys of [data] for each kind of generated outcome.
OUTCOMES: dict[OutcomeKind, dict[str, Any]] = {
    "class": {"classes": ["no", "yes"]},
    "survival": {"outcome": "survival", "classes": _STATUSES, "time": "time"},
    "number": {"outcome": "number", "classes": None},
    "count": {"outcome": "count", "classes": None, "exposure": "years"},
    "ordinal": {"outcome": "ordinal", "classes": ["low", "middle", "high"]},
}
NO_RULES = {"min_count": 1, "min_rows": 1}  # the [privacy] that switches the disclosure rules off


def patients(
    sizes: Mapping[str, int] | None = None, seed: int = 0, classes: Sequence[str] = ("no", "yes"), gaps: float = 0.05
) -> pd.DataFrame:
    """Generates one row for each patient. Age and stage predict the outcome, and `sizes` is patients by hospital."""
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


def with_outcome(table: pd.DataFrame, kind: OutcomeKind, seed: int = 0) -> pd.DataFrame:
    """Gives generated patients an outcome of this kind, which age and stage predict. OUTCOMES has its keys."""
    rng, rows = np.random.default_rng(seed), len(table)
    stage = table["stage"].map({"I": -1, "II": 0, "III": 1}).astype(float)
    effect = ((table["age"].fillna(60) - 60) / 7 + stage.fillna(0)).to_numpy()
    if kind == "survival":
        event, other, end = (rng.exponential(mean, rows) for mean in (20 * np.exp(-0.6 * effect), 100, 50))
        ends = np.array([end, other, event])
        return table.assign(outcome=np.array(_STATUSES)[ends.argmin(axis=0)], time=ends.min(axis=0).round(2))
    if kind == "count":
        years = rng.uniform(0.5, 2, rows).round(2)
        return table.assign(
            outcome=rng.poisson(years * np.exp(0.5 + 0.4 * effect) * rng.gamma(5, 0.2, rows)), years=years
        )
    noisy = effect + rng.logistic(size=rows)
    if kind == "number":
        return table.assign(outcome=(3_000 + 200 * noisy).round(1))
    classes = np.array(OUTCOMES[kind]["classes"])
    return table.assign(outcome=classes[np.searchsorted(np.linspace(-3, 3, len(classes) + 1)[1:-1], noisy)])


def write_study(folder: Path, table: pd.DataFrame | None = None, **changes: Any) -> Path:
    """Writes data.csv and study.toml. Each keyword is merged into its table, and None removes a table or key."""
    folder.mkdir(parents=True, exist_ok=True)
    (patients() if table is None else table).to_csv(folder / "data.csv", index=False)
    study: dict[str, Any] = {
        "name": "A generated study",
        "data": {"label": "outcome", "classes": ["no", "yes"], "patient": "patient", "columns": COLUMNS},
        "source": {"path": "data.csv"},
        "simulate": {"by": "hospital"},
        "model": {"type": "mlp", "hidden": [6]},
        "training": {"rounds": 3, "local_epochs": 2, "batch_size": 16, "learning_rate": 0.02},
        "methods": {"local": {}, "pooled": {}, "fedavg": {}},
        "evaluation": {"repeats": 3, "bootstraps": 0},
    }
    for key, value in changes.items():
        merged = study.get(key, {}) | value if isinstance(value, dict) and key != "methods" else value
        study[key] = (
            {name: inner for name, inner in merged.items() if inner is not None} if isinstance(merged, dict) else merged
        )
    text = tomlkit.dumps({key: value for key, value in study.items() if value is not None})
    (folder / "study.toml").write_text(text, encoding="utf-8")
    return folder / "study.toml"


def write_sites(folder: Path, table: pd.DataFrame | None = None, **changes: Any) -> Path:
    """Writes a study whose sites have a file each, and beside each file a source file with the same salt."""
    table = patients() if table is None else table
    folder.mkdir(parents=True, exist_ok=True)
    sites = {}
    for name, own in table.groupby("hospital", sort=False):
        own.to_csv(folder / f"{name}.csv", index=False)
        sites[name] = {"path": f"{name}.csv", "salt": f"the salt of {name}"}
        (folder / f"{name}.toml").write_text(tomlkit.dumps(sites[name]), encoding="utf-8")
    return write_study(folder, table, source=None, simulate=None, sites=sites, **changes)


def train(study: Path, out: Path | None = None, changes: Mapping[str, Any] | None = None) -> Results:
    """Simulates the study, without spending time on a report."""
    out = out or study.parent / "out"
    run_plan(plan_file(study, changes or {}), out)
    return load_results(out)
