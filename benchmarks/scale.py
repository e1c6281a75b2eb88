"""Times whole studies on generated tables at full size and at a tenth of it, in rows, columns and sites.

    python benchmarks/scale.py [--only rows] [--model mlp] [--keep DIR]

Each study is one `fedstudy run`, from reading a CSV file to the report, with two repeats. A fifth of the columns are
categories, and 3% of the cells are gaps.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
import tomlkit

# A tenth, then the full size: rows, columns and sites.
SIZES = {
    "rows": [(100_000, 20, 4), (1_000_000, 20, 4)],
    "columns": [(10_000, 200, 4), (10_000, 2_000, 4)],
    "sites": [(5_000, 20, 10), (50_000, 20, 100)],
}
ARMS = {
    "mlp": {"local": {}, "pooled": {}, "fedavg": {}},
    "logistic": {"local": {}, "exact": {}},
    "boosting": {"local": {}, "exact": {}},
}
LEVELS = ["a", "b", "c"]


def write_study(folder, rows, columns, sites, model):
    rng, cells, declared = np.random.default_rng(0), {}, {}
    risk = rng.logistic(size=rows) - 1.5
    for at in range(columns):
        values, gaps = rng.normal(size=rows), rng.random(rows) < 0.03
        risk += values * (0.6 if at < 5 else 0)
        if at % 5:
            cells[f"x{at}"], declared[f"x{at}"] = pyarrow.array(values.round(3), mask=gaps), {"type": "number"}
        else:
            cells[f"x{at}"] = pyarrow.array(np.array(LEVELS)[np.digitize(values, [-0.5, 0.5])], mask=gaps)
            declared[f"x{at}"] = {"type": "category", "levels": LEVELS}
    cells |= {"outcome": np.where(risk > 0, "yes", "no"), "hospital": np.arange(rows) % sites + 1}
    folder.mkdir(parents=True)
    pyarrow.csv.write_csv(pyarrow.table(cells), folder / "data.csv")
    study = {
        "name": "Generated patients",
        "data": {"label": "outcome", "classes": ["no", "yes"], "columns": declared},
        "source": {"path": "data.csv"},
        "simulate": {"by": "hospital"},
        "model": {"type": model} | ({"trees": 20} if model == "boosting" else {}),
        "training": {"rounds": 10, "local_epochs": 1},
        "methods": ARMS[model],
        "evaluation": {"repeats": 2},
    }
    (folder / "study.toml").write_text(tomlkit.dumps(study), encoding="utf-8")


def measured(folder):
    """Seconds, peak gigabytes, and the last arm's AUROC."""
    command = [sys.executable, "-m", "fedstudy", "run", "study.toml", "--out", "results"]
    began = time.perf_counter()
    with (folder / "log.txt").open("w") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log).pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit((folder / "log.txt").read_text())
    summary = pd.read_csv(folder / "results" / "summary.csv", dtype={"site": str})
    return seconds, usage.ru_maxrss / 1e6, summary.query("site == 'mean' and metric == 'auroc'")["mean"].iloc[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=SIZES)
    parser.add_argument("--model", choices=ARMS, default="mlp")
    parser.add_argument("--keep", type=Path, help="a new folder for the studies and their results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name in [arguments.only] if arguments.only else SIZES:
            figures = []
            for size in SIZES[name]:
                folder = (arguments.keep or Path(temporary)) / "-".join(map(str, size))
                write_study(folder, *size, arguments.model)
                figures.append(measured(folder))
                print(
                    "{:,} rows, {:,} columns, {} sites: {:.1f} s, {:.2f} GB, AUROC {:.3f}".format(*size, *figures[-1])
                )
            times, memory, _ = np.divide(*figures[::-1])
            print(f"Ten times the {name}: {times:.1f} times the time, {memory:.1f} times the memory\n", flush=True)


if __name__ == "__main__":
    main()
