"""Runs what `fedstudy init` drafts on the columns and sites of another study, and prints each arm's mean AUROC.

    python benchmarks/drafted_settings.py STUDY.toml

STUDY deals one clean CSV file out by a column, as the registry study does.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from fedstudy import load_study

origin = load_study(sys.argv[1]).variants[0].origin
label, by = origin.data.label, origin.simulate.by
table = pd.read_csv(origin.source.path, usecols=[*origin.data.columns, label, by], dtype=str)
with tempfile.TemporaryDirectory() as folder:
    table[table[by].isin(origin.simulate.only or table[by])].to_csv(Path(folder) / "data.csv", index=False)
    for command in (["init", "data.csv", "--label", label, "--site-column", by], ["run", "study.toml"]):
        subprocess.run([sys.executable, "-m", "fedstudy", *command], cwd=folder, check=True)
