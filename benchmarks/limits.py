"""Times how soon input just past each limit is refused.

    python benchmarks/limits.py                 all but the cases that write over a gigabyte
    python benchmarks/limits.py cells very_wide only these

The input is generated. Imports are left out, since every command pays for them once.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet

from fedstudy import api
from fedstudy.draft.init.table_study import draft_study
from fedstudy.problems import StudyError

NUMBER = {"type": "number"}


def names(count):
    return [f"x{at}" for at in range(count)]


def table(folder, rows=200, columns=2, cell="0.25"):
    """Writes a CSV file with a label, a site for each row up to 2,000, and one value in all other cells."""
    lines = [f"{at % 2},{at}{f',{cell}' * columns}\n" for at in range(min(rows, 2_000))]
    with (folder / "rows.csv").open("w") as file:
        file.write(",".join(["case", "hospital", *names(columns)]) + "\n")
        file.writelines(["".join(lines)] * (rows // len(lines)) + lines[: rows % len(lines)])
    return folder / "rows.csv"


def parquet(folder, rows, columns):
    values = pyarrow.array(np.arange(rows, dtype=np.int32) % 2)
    pyarrow.parquet.write_table(pyarrow.table(dict.fromkeys(["case", *names(columns)], values)), folder / "rows.pq")
    return folder / "rows.pq"


def sas(folder, rows):
    import pyreadstat

    pyreadstat.write_xport(pd.DataFrame(np.ones((10, 3)), columns=["case", *names(2)]), folder / "rows.xpt")
    content = (folder / "rows.xpt").read_bytes()
    (folder / "rows.xpt").write_bytes(content + content[-240:] * (rows // 10))
    return folder / "rows.xpt"


def of_size(path, size):
    with path.open("ab") as file:
        file.truncate(size)
    return path


def check(path, features=2, data=None, **keys):
    study = {
        "name": "Generated patients",
        "data": {"label": "case", "classes": [0, 1], "columns": dict.fromkeys(names(features), NUMBER)} | (data or {}),
        "source": {"path": str(path)},
        "simulate": {"sites": 4},
        "model": {"type": "logistic"},
        "methods": {"exact": {}},
    }
    return lambda: api.check(study | keys)


def init(path):
    return lambda: draft_study([path], "case", path.with_name("study.toml"))


def long_table(folder):
    return table(folder, rows=3_000_000)


CASES = {
    "columns": lambda folder: check(table(folder, columns=99_999)),
    "columns_in_parquet": lambda folder: check(parquet(folder, 20, 100_000)),
    "columns_for_init": lambda folder: init(table(folder, columns=30_000)),
    "rows": lambda folder: check(table(folder, rows=20_000_001, cell="1")),
    "rows_in_parquet": lambda folder: check(parquet(folder, 20_000_001, 2)),
    "rows_in_sas": lambda folder: check(sas(folder, 20_001_000)),
    "cells_in_parquet": lambda folder: check(parquet(folder, 1_000_000, 500), 500),
    "bytes": lambda folder: check(of_size(table(folder), 2_000_000_001)),
    "line": lambda folder: check(table(folder, rows=10, columns=1, cell="1" * 8_000_001)),
    "features": lambda folder: check(table(folder, columns=30_001), 30_001),
    "levels": lambda folder: check(
        table(folder), data={"columns": {"x0": {"type": "category", "levels": names(1_001)}}}
    ),
    "coefficients": lambda folder: check(table(folder, rows=1_000, columns=3_000), 3_000),
    "sites": lambda folder: check(long_table(folder), simulate={"sites": 1_001}),
    "sites_in_a_column": lambda folder: check(table(folder, rows=200_000), simulate={"by": "hospital"}),
    "sites_with_files": lambda folder: check(
        "", source={}, simulate=None, sites={name: {"path": str(table(folder, 20))} for name in names(1_001)}
    ),
    "repeats": lambda folder: check(long_table(folder), evaluation={"repeats": 10_001}),
    "trials": lambda folder: check(long_table(folder), evaluation={"repeats": 5_001, "seeds": 2}),
    "arms": lambda folder: check(long_table(folder), methods={name: {"type": "exact"} for name in names(101)}),
    "variants": lambda folder: check(table(folder), vary={"model.l2": [float(at) for at in range(501)]}),
    "candidates": lambda folder: check(
        table(folder), select=[{"method": "exact", "over": {"model.l2": [float(at) for at in range(101)]}}]
    ),
    "study_file": lambda folder: lambda: api.check(of_size(folder / "study.toml", 5_000_001)),
}
LARGE = {
    "cells": lambda folder: check(table(folder, rows=500_000, columns=1_000, cell="1"), 1_000),
    "very_wide": lambda folder: check(table(folder, rows=2_000, columns=120_000)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES | LARGE))
    for name in parser.parse_args().cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            attempt, said = (CASES | LARGE)[name](Path(folder)), "NOT REFUSED"
            began = np.array([time.perf_counter(), time.process_time()])
            try:
                attempt()
            except StudyError as error:
                said = error.problems[0].cause
            wall, processor = np.array([time.perf_counter(), time.process_time()]) - began
        print(f"{name}: {wall:.1f} s ({processor:.1f} s of processor time). {said}", flush=True)


if __name__ == "__main__":
    main()
