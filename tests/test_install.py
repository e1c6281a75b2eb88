"""What a plain `pip install .` holds, and that a study on tables needs nothing more."""

import json
import os
import re
import subprocess
import sys
import zipfile
from importlib.metadata import PackageNotFoundError, packages_distributions, requires
from pathlib import Path
from tomllib import loads

import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from private import private_study
from studies import arm, patients, scorable, write_study

ROOT = Path(__file__).parents[1]
PLAIN = loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
HEAVY = re.compile(r"torch|opacus|triton|nvidia|cuda")


def needed(requirements, **platform):
    """The distributions that pip would install for these, as far as this environment knows their own needs."""
    found, waiting = set(), list(requirements)
    while waiting:
        one = Requirement(waiting.pop())
        name = canonicalize_name(one.name)
        if name not in found and (not one.marker or one.marker.evaluate({"extra": ""} | platform)):
            found.add(name)
            try:
                waiting += requires(name) or []
            except PackageNotFoundError:
                continue
    return found


@pytest.mark.parametrize(
    ("platform", "system", "build"),
    [("linux", "Linux", "xgboost-cpu"), ("win32", "Windows", "xgboost-cpu"), ("darwin", "Darwin", "xgboost")],
)
def test_each_platform_gets_one_xgboost_and_no_gpu_library(platform, system, build):
    names = needed(PLAIN, sys_platform=platform, platform_system=system)
    assert [name for name in names if "xgboost" in name] == [build]
    assert not list(filter(HEAVY.match, names))


@pytest.mark.slow
def test_a_table_study_with_privacy_runs_reports_and_predicts_without_any_extra(tmp_path):
    """Every package that a plain install lacks is hidden, and torch is not even looked for."""
    plain = needed(PLAIN) | {"fedstudy", "xgboost"}
    absent = [
        module
        for module, owners in packages_distributions().items()
        if plain.isdisjoint(map(canonicalize_name, owners))
    ]
    assert {"torch", "opacus", "sklearn"} <= set(absent)
    explain = {"methods": ["importance", "shap"]}
    private_study(tmp_path, methods={"local": {}, "fedavg": {}}, training={"batch_size": 32}, explain=explain)
    methods = {"exact": arm("exact", "logistic"), "trees": arm("pooled", "boosting")}
    write_study(tmp_path / "open", methods=methods, training={"balance": {"method": "smote", "ratio": 1}})
    scorable(patients()).to_csv(tmp_path / "new.csv", index=False)
    commands = [
        ["check", "study.toml"],
        ["run", "study.toml", "--out", "private"],
        ["report", "private"],
        ["predict", "private/models/main/fedavg", "new.csv", "--out", "risks.csv"],
        ["run", "open/study.toml", "--out", "results"],
    ]
    script = f"""
import sys
from importlib.machinery import PathFinder
sought = set()
class Plain(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        sought.add(name)
        return None if name in {absent} else super().find_spec(name, *rest)
sys.meta_path[sys.meta_path.index(PathFinder)] = Plain
from fedstudy.cli.main import app
for command in {commands}:
    assert not app(command, standalone_mode=False), command
assert "numba" in sought and not sought & {{"torch", "opacus"}}
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert pd.read_csv(tmp_path / "private/privacy.csv")["epsilon"].between(7.99, 8).all()
    assert len(pd.read_csv(tmp_path / "risks.csv")) == len(scorable(patients()))
    assert (tmp_path / "results/report.html").exists()


@pytest.mark.slow
def test_the_wheel_installs_offline_in_under_900_mb_and_runs_the_demo_and_a_private_study(tmp_path):
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PIP_COMPILE")}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=clean, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "pip", "wheel", "--wheel-dir", "wheels", ROOT)
    (wheel,) = (tmp_path / "wheels").glob("fedstudy-*.whl")
    files = (path for path in (ROOT / "src").glob("fedstudy/**/*") if "__pycache__" not in path.parts)
    with zipfile.ZipFile(wheel) as packed:
        assert {path.relative_to(ROOT / "src").as_posix() for path in files if path.is_file()} <= set(packed.namelist())

    run(sys.executable, "-m", "venv", "env")
    python = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"
    run(python, "-m", "pip", "install", "--no-index", "--find-links", "wheels", "fedstudy")
    names = [canonicalize_name(one["name"]) for one in json.loads(run(python, "-m", "pip", "list", "--format", "json"))]
    assert "numba" in names and not list(filter(HEAVY.match, names))
    assert sum(path.lstat().st_size for path in (tmp_path / "env").rglob("*") if path.is_file()) < 900e6

    run(python, "-m", "fedstudy", "demo")
    assert list((tmp_path / "fedstudy-demo").rglob("report.html"))
    run(python, "-m", "fedstudy", "run", private_study(tmp_path, training={"batch_size": 32}), "--out", "private")
    assert pd.read_csv(tmp_path / "private/privacy.csv")["epsilon"].between(7.99, 8).all()
