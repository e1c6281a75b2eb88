"""The tutorial's commands, as they stand, on a free port."""

import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
from engine.processes import PATIENCE, Process, free_port
from studies import one

import fedstudy

ROOT = Path(__file__).parents[2]


def test_a_hub_and_three_sites_come_up_on_one_machine(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "hospitals.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).replace("--host", f"--port {free_port()} --host")
    with ExitStack() as running:
        for at, line in enumerate(script.splitlines()):
            process = Process(tmp_path / f"{at}.out", "-m", *shlex.split(line.removesuffix("&")))
            running.callback(process.end)
            assert line.endswith("&") or process.popen.wait(4 * PATIENCE) == 0, f"{line}\n{process.output()}"
    summary = pd.read_csv(tmp_path / "across" / "summary.csv")
    assert one(summary, method="odds", site="mean", metric="auroc")["mean"] > 0.7


def test_the_hash_that_approvals_and_results_are_found_by_does_not_move():
    study = fedstudy.load_study(ROOT / "examples" / "hospitals" / "study.toml")
    assert study.digest() == "5a6955348a650771ce888d41b9d811d9a487bf9945e5d22ea882ead577b42c25"
