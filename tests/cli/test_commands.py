import contextlib
import os
import pty
import subprocess
import sys

import pytest
from hospitals import Hospitals
from studies import fedstudy, patients, rows, write_study
from typer.testing import CliRunner

import fedstudy as package
from fedstudy.cli.main import app
from fedstudy.runner.planning.withheld_notices import hidden_in_tables, withheld_results

FIVE_MISTAKES = """
name = "Five mistakes"
[data]
label = "outcome"
classes = ["no", "yes"]
[data.columns]
age = { type = "number" }
dose = { type = "number" }
sex = { type = "catgory", levels = ["f", "m"] }
[source]
path = "data.csv"
[simulate]
by = "hospital"
[model]
type = "mlp"
[training]
learnig_rate = 0.01
[methods]
local = {}
fedavrg = {}
[evaluation]
reference = "pooled"
"""


def test_five_mistakes_are_reported_at_once(tmp_path):
    table = patients().astype({"dose": object})
    table.loc[[3, 9], "dose"] = "secret"
    study = write_study(tmp_path, table)
    study.write_text(FIVE_MISTAKES)
    for command in ("check", "run"):
        done = fedstudy(command, study, cwd=tmp_path)
        assert done.returncode == 2 and "Found 5 problems" in done.stderr
        for words in (
            *("data.columns.sex.type", 'mean "category"', "training.learnig_rate", 'mean "learning_rate"'),
            *("methods.fedavrg", 'mean "fedavg"', "evaluation.reference", "local or fedavrg", "dose", "rows 5 and 11"),
        ):
            assert words in done.stderr
        assert "Traceback" not in done.stderr and "secret" not in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.csv", "study.toml"]


@pytest.mark.slow
def test_every_sites_data_problems_are_reported_together(tmp_path):
    patients().drop(columns="age").to_csv(tmp_path / "b.csv", index=False)
    sites = {"a": {"path": "lost.csv"}, "b": {"path": "b.csv"}, "c": {}}
    done = fedstudy("check", write_study(tmp_path, source=None, simulate=None, sites=sites, training={"rounds": 0}))
    assert done.returncode == 2 and "Found 4 problems" in done.stderr
    assert all(words in done.stderr for words in ("sites.a.path", "b.csv", "sites.c.path", "training.rounds"))


def test_check_shows_the_cohorts_and_the_plan_and_writes_nothing(tmp_path):
    done = fedstudy("check", write_study(tmp_path, patients({"[red]north": 100, "tiny": 3})), cwd=tmp_path)
    assert done.returncode == 0 and len(list(tmp_path.iterdir())) == 2
    north = next(line for line in done.stdout.splitlines() if "[red]north" in line).split()
    assert north[1:4] == ["100", "100", "0"] and north[-3:] == ["80", "0", "20"]
    assert "tiny" in done.stdout and "3 trials of local (6 epochs), pooled" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [{"north": 200, "south": 150, "west": 20, "east": 3}, dict.fromkeys("abcde", 25), {"a": 200, "b": 20}]
)
def test_check_foretells_what_real_sites_withhold(tmp_path, sizes):
    sites = Hospitals(tmp_path, patients(sizes)).approve()
    (real,) = sites.plan().summaries
    withheld = [*withheld_results(real), *hidden_in_tables(real)]
    foretold = CliRunner().invoke(app, ["check", str(sites.study)]).stdout.partition("At real hospitals")[2]
    assert withheld and all(text in foretold for text in withheld)


@pytest.mark.slow
def test_run_gives_the_python_functions_results_and_report_rebuilds_the_page(tmp_path):
    study, out = write_study(tmp_path), tmp_path / "out"
    done = fedstudy("run", study, "--out", out, "--set", "evaluation.repeats=2")
    assert done.returncode == 0 and "fedavg: 100%" in done.stderr and "100%" not in done.stdout
    results = package.run(package.load_study(study, {"evaluation.repeats": 2}), tmp_path / "python")
    assert (out / "metrics.csv").read_bytes() == (results.folder / "metrics.csv").read_bytes()
    assert f"{rows(results.summary, method='fedavg', site='mean', metric='auroc')['mean'].item():.3f}" in done.stdout

    page = (out / "report.html").read_bytes()
    (out / "report.html").unlink()
    (tmp_path / "data.csv").unlink()
    assert fedstudy("report", out).returncode == 0 and (out / "report.html").read_bytes() == page
    assert fedstudy("report", tmp_path).returncode == 2 and not (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_a_terminal_gets_bars_with_time_left(tmp_path):
    command = [sys.executable, "-m", "fedstudy", "run", write_study(tmp_path), "--out", tmp_path / "out"]
    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(
        command, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}
    ) as run:
        os.close(terminal)
        # Reading fails once the run has closed its end.
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert run.returncode == 0 and "━".encode() in shown and b"left" in shown


@pytest.mark.slow
def test_a_diverging_run_fails_with_status_1_and_the_remedy(tmp_path):
    study = write_study(tmp_path, training={"optimizer": "sgd", "learning_rate": 1e30})
    done = fedstudy("run", study, "--out", tmp_path / "out")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "round 1: Site north" in done.stderr and "learning_rate" in done.stderr


@pytest.mark.slow
def test_init_and_demo_overwrite_nothing(tmp_path):
    study = write_study(tmp_path)
    before = study.read_bytes()
    assert fedstudy("init", "data.csv", "--label", "outcome", cwd=tmp_path).returncode == 2
    assert fedstudy("demo", "--out", tmp_path).returncode == 2
    assert study.read_bytes() == before and len(list(tmp_path.iterdir())) == 2
