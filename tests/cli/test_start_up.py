"""What a command loads, and the process that writes a run's report. Most of a small study's time is imports."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from studies import arm, patients, write_study
from transport.processes import eventually

from fedstudy import api
from fedstudy.cli.report_process import report_process

# No table needs these, and each takes a tenth of a second or far more.
NEVER = {"scipy.stats", "scipy.ndimage", "sklearn", "torch", "matplotlib.pyplot", "nvflare", "sqlalchemy", "starlette"}
LISTING = """
import atexit, sys
atexit.register(lambda: print("\\n", *sys.modules))
from fedstudy.cli.main import main
main()
"""


def loaded(*arguments, cwd=None):
    command = [sys.executable, "-c", LISTING, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True)
    modules = set(done.stdout.splitlines()[-1].split())
    assert "fedstudy.cli.main" in modules
    return modules


def small_study(folder, method="exact", model="logistic"):
    return write_study(folder, patients(), methods={method: arm(method, model)}, evaluation={"repeats": 2})


def test_help_loads_nothing_for_data():
    assert not loaded("--help") & {"numpy", "pandas", "pydantic", "matplotlib"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "model", "needed"),
    [("fedavg", "mlp", {"numba"}), ("exact", "logistic", set()), ("exact", "naive_bayes", set())],
)
def test_a_small_study_loads_only_what_its_model_needs(tmp_path, method, model, needed):
    modules = loaded("run", small_study(tmp_path, method, model), "--jobs", 1, cwd=tmp_path)
    assert modules & {*NEVER, "numba", "xgboost", "matplotlib"} == {*needed, "matplotlib"}


@pytest.mark.slow
def test_commands_that_neither_train_nor_draw_load_nothing_for_that(tmp_path):
    api.run(study := small_study(tmp_path, "fedavg", "mlp"), tmp_path / "results")
    for arguments in (
        ["check", study],
        ["predict", "results/models/main/fedavg", "data.csv"],
        ["init", "data.csv", "--label", "outcome", "--out", "drafted.toml"],
    ):
        assert not loaded(*arguments, cwd=tmp_path) & {*NEVER, "numba", "xgboost", "matplotlib"}


@pytest.mark.slow
def test_with_more_cores_other_processes_write_the_very_same_report(tmp_path):
    def pages(folder):
        found = [path for path in folder.rglob("*") if path.suffix in (".html", ".svg")]
        return {path.relative_to(folder): path.read_bytes() for path in found}

    out = tmp_path / "résultats 1"
    assert "matplotlib" not in loaded("run", small_study(tmp_path), "--out", out.name, "--jobs", 3, cwd=tmp_path)
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns("*.html", "*.svg"))
    assert not loaded("report", copy) & {*NEVER, "numba", "xgboost"}
    assert pages(out) == pages(copy) and len(pages(copy)) > 5


@pytest.mark.slow
def test_a_run_meets_the_error_that_stopped_the_other_process(tmp_path):
    study, out = small_study(tmp_path), tmp_path / "results"
    api.run(study, out)
    (out / "report.html").unlink()
    (out / "report.html" / "in the way").mkdir(parents=True)
    with report_process(2) as reporter, pytest.raises(OSError, match=r"report\.html"):
        api.run(study, out, reporter=reporter)


@pytest.mark.slow
def test_the_other_process_ends_with_a_run_that_is_killed():
    script = "import os; from fedstudy.cli.report_process import *\nwith report_process(2): os.kill(os.getpid(), 9)"
    # The other process would inherit no pipe of ours, so it is found by its group.
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True) as run:
        assert run.wait() == -9
    eventually(lambda: not _living(run.pid))


COPIES = """
import os, signal
from fedstudy.cores import cached_property
from fedstudy.cli.shared_drawing import draw_ahead
from fedstudy.report.canvas import Picture

ours, (arrived, arrive) = os.getpid(), os.pipe()

class Drawing:
    @cached_property
    def pictures(self):
        # This process waits for the copy, so that the copy has a share.
        if os.getpid() == ours:
            os.read(arrived, 1)
        else:
            os.write(arrive, bytes(9))
            if DIES:
                os.kill(os.getpid(), signal.SIGKILL)
        return [Picture("é", "a\\nb", str(os.getpid() == ours), bytes(range(256)) * 1000, shows_patients=True)]

draw_ahead(sections := [Drawing() for _ in range(4)], 2)
found = [one for section in sections for one in section.pictures]
assert {(one.name, one.title, one.svg, one.shows_patients) for one in found} == {
    ("é", "a\\nb", bytes(range(256)) * 1000, True)
}
print(len(found), all(one.caption == "True" for one in found))
"""


@pytest.mark.slow
@pytest.mark.parametrize("dies", [False, True])
def test_a_copys_pictures_come_back_whole_and_those_of_one_that_dies_are_drawn_again(dies):
    command = [sys.executable, "-c", f"DIES = {dies}{COPIES}"]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout == f"4 {dies}\n"


def _living(group):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
