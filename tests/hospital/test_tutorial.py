"""The tutorial's commands, as they stand, on a free port."""

import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
from studies import one
from transport.processes import PATIENCE, Process, free_port

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_a_hub_and_three_sites_come_up_on_one_machine(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tutorials/across-hospitals.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("--host", f"--port {free_port()} --host")
    with ExitStack() as running:
        for at, line in enumerate(script.splitlines()):
            process = Process(tmp_path / f"{at}.out", "-m", *shlex.split(line.removesuffix("&")))
            running.callback(process.end)
            assert line.endswith("&") or process.popen.wait(4 * PATIENCE) == 0, f"{line}\n{process.output()}"
            if line.startswith("fedstudy site start"):
                process.says("Connected")
    summary = pd.read_csv(tmp_path / "across" / "summary.csv")
    assert one(summary, method="odds", site="mean", metric="auroc")["mean"] > 0.7
    assert len(list(tmp_path.glob("kits/*/studies/*/results/*/hospital.html"))) == 3
