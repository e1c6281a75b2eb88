"""Times an exact ridge logistic regression on a wide table against scikit-learn on the pooled rows.

    python benchmarks/wide_regression.py [--rows 10000] [--columns 1000] [--sites 4] [--l2 100] [--profile]

The patients are generated. Their columns are correlated, with a spectrum that decays as a network's embeddings' does.

fedstudy's time is that of a whole study in this process, from the CSV file to the report, less that of the same study
on 200 rows and 5 columns. The fit is also timed without the reading, Table 1 and the report. It trains on all rows.
scikit-learn's is the call of `fit` with newton-cholesky, on rows that have been read and scaled. Beyond 5,000 columns
its matrix would be too large, and lbfgs takes its place.
"""

import argparse
import cProfile
import pstats
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tomlkit
from scipy.fft import dct
from sklearn.linear_model import LogisticRegression

import fedstudy
from fedstudy.results.run_record import read_record


def write_study(folder, rows, columns, sites, l2):
    rng = np.random.default_rng(0)
    factors, sizes = rng.normal(size=(rows, columns)), np.arange(1, columns + 1) ** -0.6
    inputs = dct(rng.permutation(factors * sizes, axis=1), norm="ortho")
    table = pd.DataFrame((inputs / inputs.std(axis=0)).round(4)).add_prefix("x")
    study = {
        "name": "A generated wide table",
        "data": {"label": "case", "classes": [0, 1], "columns": {name: {"type": "number"} for name in table}},
        "source": {"path": "rows.csv"},
        "simulate": {"sites": sites},
        "model": {"type": "logistic", "l2": l2},
        "methods": {"exact": {}},
        "evaluation": {"repeats": 1, "test": 0.0, "bootstraps": 0},
    }
    case = factors @ (sizes * rng.normal(size=columns)) + rng.logistic(size=rows) > 0
    folder.mkdir()
    pd.concat([table, pd.Series(case.astype(int), name="case")], axis=1).to_csv(folder / "rows.csv", index=False)
    (folder / "study.toml").write_text(tomlkit.dumps(study), encoding="utf-8")
    return table.to_numpy(), case


def timed(work, *arguments, **options):
    """Returns what it gave, and its processor and elapsed seconds."""
    began = np.array([time.process_time(), time.perf_counter()])
    return work(*arguments, **options), np.array([time.process_time(), time.perf_counter()]) - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("rows", 10_000), ("columns", 1_000), ("sites", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--l2", type=lambda text: text if text == "auto" else float(text), default=100.0)
    parser.add_argument("--profile", action="store_true")
    given, profiler = parser.parse_args(), cProfile.Profile()
    with tempfile.TemporaryDirectory() as name:
        small, wide = Path(name, "small"), Path(name, "wide")
        write_study(small, 200, 5, given.sites, given.l2)
        inputs, case = write_study(wide, given.rows, given.columns, given.sites, given.l2)
        fedstudy.run(small / "study.toml", out=small / "for imports")
        _, overhead = timed(fedstudy.run, small / "study.toml", out=small / "out")
        _, ours = timed(*[profiler.runcall] * given.profile, fedstudy.run, wide / "study.toml", out=wide / "out")
        fit_alone = read_record(wide / "out").seconds["main"]["exact"]
        found = pd.read_csv(wide / "out" / "coefficients.csv").set_index("term")["estimate"]
    if given.profile:
        pstats.Stats(profiler).strip_dirs().sort_stats("cumulative").print_stats(90)
    solver = "newton-cholesky" if given.columns <= 5_000 else "lbfgs"
    scaled, model = (inputs - inputs.mean(axis=0)) / inputs.std(axis=0), LogisticRegression(solver=solver)
    _, theirs = timed(model.set_params(C=1 / found.get("l2", given.l2), max_iter=1_000).fit, scaled, case)
    print(f"{given.rows:,} generated rows and {given.columns:,} columns, at {given.sites} sites")
    for clock, own, less, other in zip(("Processor", "Elapsed"), ours, overhead, theirs, strict=True):
        share = (own - less) / other
        print(f"{clock} seconds: fedstudy {own:.2f} less {less:.2f}, {solver} {other:.2f}, {share:.2f} times as long")
    print(f"The fit alone, elapsed seconds: {fit_alone:.2f}, {fit_alone / theirs[1]:.2f} times as long")
    slopes = found[[f"x{at}" for at in range(given.columns)]] * inputs.std(axis=0)
    difference = np.abs(slopes - model.set_params(tol=1e-10).fit(scaled, case).coef_[0]).max()
    print(f"Largest difference in a slope, once scikit-learn has converged as far: {difference:.10f}")


if __name__ == "__main__":
    main()
