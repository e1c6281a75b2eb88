"""Simulation, `init`, `predict` and `report` assume nothing of Linux.

The commands run in a process that lacks what Windows lacks, under a locale that is not UTF-8. That cannot show
what only another system would: its locks on open files, its limits on paths, and its builds of the libraries.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import PureWindowsPath

import pandas as pd
import pytest
from studies import arm, patients, write_study

import fedstudy
from fedstudy import api

SITES = {"AUX": 70, "con": 70, "Łódź": 70, "北京: 1": 70}

# Runs each command of its argument in turn, and ends with their statuses.
WITHOUT_LINUX = """
import asyncio, json, os, signal, socket, subprocess, sys, warnings
# The standard library and these others choose by the system's name, so they must be imported while it still fits.
import filelock, multiprocessing.connection, threadpoolctl, xgboost, sklearn
threadpoolctl.ThreadpoolController()

for name in ("fcntl", "resource", "pwd", "grp", "termios", "tty", "pty"):
    sys.modules[name] = None
for module, names in (
    (os, "fork sched_getaffinity getuid geteuid killpg setsid mkfifo O_NOFOLLOW O_DIRECTORY"),
    (socket, "AF_UNIX"),
    (signal, "SIGKILL SIGHUP SIGALRM SIGUSR1 SIGPIPE SIGQUIT SIGCHLD alarm setitimer pthread_sigmask"),
):
    for name in names.split():
        if hasattr(module, name):
            delattr(module, name)
warnings.filterwarnings("error", category=EncodingWarning, module="fedstudy")

from fedstudy.cli.main import main

statuses = []
for command in json.loads(sys.argv[1]):
    sys.argv[1:] = command
    try:
        main()
    except SystemExit as stop:
        statuses.append(stop.code)
print(statuses)
"""


def elsewhere(folder, encoding, *commands):
    """Returns the commands' exit statuses, and all that they printed."""
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": encoding}
    words = json.dumps([shlex.split(command) for command in commands])
    program = [sys.executable, "-X", "warn_default_encoding", "-c", WITHOUT_LINUX, words]
    done = subprocess.run(program, cwd=folder, env=os.environ | locale, capture_output=True, check=False)
    printed = (done.stderr + done.stdout).decode(encoding, "replace")
    assert done.returncode == 0, printed
    return json.loads(printed.splitlines()[-1]), printed


@pytest.mark.parametrize("encoding", ["cp1252", pytest.param("ascii", marks=pytest.mark.slow)])
def test_letters_that_a_stream_lacks_are_spelt_out(tmp_path, encoding):
    write_study(tmp_path, patients(SITES).rename(columns={"patient": "患者"}), data={"patient": "患者"})
    statuses, printed = elsewhere(
        tmp_path,
        encoding,
        "check study.toml",
        "check study.toml --set data.label='\"结果\"'",
        "init data.csv --label outcome --site-column hospital --out drafted.toml",
        "harmonise study.toml data.csv",
        *(f"{command} --help" for command in ("", "run", "hub init", "site approve")),
    )
    assert statuses == [0, 2, 0, 0, 0, 0, 0, 0], printed
    assert r"\u5317\u4eac" in printed and r"\u7ed3\u679c" in printed
    assert "患者" in (tmp_path / "drafted.toml").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_study_runs_and_its_models_predict(tmp_path):
    # Under this locale Linux cannot name a file in other letters, though Windows and macOS always can.
    table = patients({"AUX": 70, "con": 70, "a:b.": 70}, classes=("否", "是"))
    trees = arm("exact") | {"model": {"type": "boosting", "trees": 2}}
    methods = {"local": {}, "NUL": arm("fedavg"), "exact": arm("exact", "logistic"), "trees": trees}
    write_study(tmp_path, table, data={"classes": ["否", "是"]}, methods=methods, evaluation={"repeats": 2})
    statuses, printed = elsewhere(
        tmp_path,
        "cp1252",
        "run study.toml",
        "report results",
        "predict results/models/main/local/%41UX data.csv",
        "explain results/models/main/trees data.csv",
        "scrub results",
    )
    assert statuses == [0] * 5, printed
    assert set(pd.read_csv(tmp_path / "predictions.csv", encoding="utf-8")["predicted"].dropna()) == {"否", "是"}
    assert "是" in (tmp_path / "results/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_every_path_of_a_run_is_one_that_windows_and_macos_allow(tmp_path):
    out, paths = tmp_path / "out", set()
    methods = {"local": {}, "PRN": arm("scaffold")}
    study = write_study(tmp_path, patients(SITES), methods=methods, evaluation={"repeats": 1}, training={"rounds": 1})
    fedstudy.run(study, out, on_event=lambda event: paths.update(path.relative_to(out) for path in out.rglob("*")))
    assert {".work", "models", "figures"} < {path.parts[0] for path in paths}
    assert len({str(path).casefold() for path in paths}) == len(paths)
    for path in paths:
        assert PureWindowsPath(path).parts == path.parts and not set(path.name) & set('<>:"|?*')
        assert path.name.split(".")[0].upper() not in ("AUX", "CON", "PRN") and not path.name.endswith((".", " "))
        # Windows allows 259 letters by default. This leaves the results folder's own path 100 of them.
        assert len(str(path)) < 159


def test_sites_whose_names_differ_only_in_case_never_share_a_folder(tmp_path):
    study = write_study(tmp_path, source=None, simulate=None, sites={name: {"path": "data.csv"} for name in ("É", "é")})
    with pytest.raises(fedstudy.StudyError, match="same"):
        fedstudy.load_study(study)
    dealt = write_study(tmp_path, patients({"North": 60, "north": 60, "south": 60}))
    assert [site.size for site in api.check(dealt).summaries[0].sites.values()] == [120, 60]
