"""Runs R, for answers that owe nothing to fedstudy. Tests that use it are slow ones, since CI has no R."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


def r(script, **frames):
    """Returns the value of the script's last expression. Each DataFrame is a data.frame of that name."""
    if not shutil.which("Rscript"):
        pytest.skip("R is not installed")
    with tempfile.TemporaryDirectory() as folder:
        for name, frame in frames.items():
            frame.to_csv(Path(folder, f"{name}.csv"), index=False)
        reading = "".join(f'{name} <- read.csv("{name}.csv", check.names = FALSE)\n' for name in frames)
        writing = 'jsonlite::write_json(answer, "answer.json", digits = NA, auto_unbox = TRUE, na = "null")'
        Path(folder, "script.R").write_text(f"{reading}answer <- {{\n{script}\n}}\n{writing}\n", encoding="utf-8")
        done = subprocess.run(["Rscript", "script.R"], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(Path(folder, "answer.json").read_text(encoding="utf-8"))
