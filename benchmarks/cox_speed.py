"""Times Cox regression stratified by site against R's coxph on the pooled rows, on generated patients.

    python benchmarks/cox_speed.py [--rows 1000000] [--columns 20] [--sites 4] [--days] [--profile]

Both fit every row, with Efron's rule. Times are all different, or with --days whole numbers.

The fit alone starts from rows that have been read. fedstudy's includes screening, scaling, the grid of times and the
test of proportional hazards, and every message is encoded and decoded. R's is the call of coxph.

The whole command starts from the CSV file. fedstudy's also describes the cohort, fits the baseline hazard, makes the
Kaplan-Meier curves and writes the report. R's reads the file with read.csv, told the columns' types, and fits.
"""

import argparse
import cProfile
import pstats
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tomlkit

from fedstudy import load_study
from fedstudy.testing.simulated_sites import SimulatedSites

R_SCRIPT = """library(survival)
rows <- read.csv("rows.csv", colClasses = "numeric")
formula <- reformulate(c(grep("^x", names(rows), value = TRUE), "strata(site)"), quote(Surv(time, event)))
took <- system.time(fit <- coxph(formula, rows, control = coxph.control(timefix = FALSE)))
write.csv(data.frame(estimate = coef(fit), std_error = sqrt(diag(vcov(fit)))), "theirs.csv")
cat(took[["user.self"]] + took[["sys.self"]], took[["elapsed"]])
"""


def write_study(folder, rows, columns, sites, days):
    rng = np.random.default_rng(0)
    inputs, site = rng.normal(size=(rows, columns)).round(3), rng.integers(sites, size=rows)
    event = rng.exponential(1_000, rows) * np.exp(-inputs @ np.linspace(-0.3, 0.3, columns) - 0.2 * site)
    censored = rng.uniform(0, 2_000, rows)
    ends = np.minimum(event, censored)
    table = pd.DataFrame(inputs).add_prefix("x")
    study = {
        "name": "Generated follow-up",
        "data": {"outcome": "survival", "time": "time", "label": "event", "classes": [0, 1]},
        "source": {"path": "rows.csv"},
        "simulate": {"by": "site"},
        "model": {"type": "cox"},
        "methods": {"exact": {}},
        "evaluation": {"repeats": 1, "test": 0.0},
    }
    study["data"]["columns"] = {name: {"type": "number"} for name in table}
    table = table.assign(site=site, time=np.ceil(ends) if days else ends.round(7), event=(event < censored).astype(int))
    table.to_csv(folder / "rows.csv", index=False)
    (folder / "study.toml").write_text(tomlkit.dumps(study), encoding="utf-8")
    (folder / "fit.R").write_text(R_SCRIPT, encoding="utf-8")


def command(folder, *arguments):
    """Returns what it printed, and its processor and elapsed seconds."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    printed = subprocess.run(arguments, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return printed, (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, time.perf_counter() - began)


def fit_alone(folder, profile):
    sites = SimulatedSites(load_study(folder / "study.toml"), folder / "work")
    began = time.process_time(), time.perf_counter()
    if profile:
        profiler = cProfile.Profile(time.process_time)
        profiler.runcall(sites.fit, "exact")
        pstats.Stats(profiler).strip_dirs().sort_stats("cumulative").print_stats(60)
    else:
        sites.fit("exact")
    return time.process_time() - began[0], time.perf_counter() - began[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("rows", 1_000_000), ("columns", 20), ("sites", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--days", action="store_true")
    parser.add_argument("--profile", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_study(folder, given.rows, given.columns, given.sites, given.days)
        printed, their_command = command(folder, "Rscript", "fit.R")
        _, our_command = command(folder, sys.executable, "-m", "fedstudy", "run", "study.toml", "--out", "out")
        pairs = {
            "The fit alone": (fit_alone(folder, given.profile), [float(part) for part in printed.split()]),
            "The whole command": (our_command, their_command),
        }
        fits = [
            pd.read_csv(folder / file)[["estimate", "std_error"]] for file in ("out/coefficients.csv", "theirs.csv")
        ]
    print(f"{given.rows:,} generated rows and {given.columns} columns, at {given.sites} sites")
    for title, (ours, theirs) in pairs.items():
        for at, clock in enumerate(("processor", "elapsed")):
            share = ours[at] / max(theirs[at], 1e-3)
            print(f"{title}, {clock} seconds: fedstudy {ours[at]:.2f}, R {theirs[at]:.2f}, {share:.2f} times R's")
    print(f"Largest difference in an estimate or its error: {(fits[0] - fits[1]).abs().max(axis=None):.12f}")


if __name__ == "__main__":
    main()
