"""Arms and candidates in worker processes. Each run waits until a worker has work, so no test rests on timing."""

import subprocess
import sys
import threading
import time

import psutil
import pytest
from studies import patients, write_study

import fedstudy
from fedstudy.api import CancelledError, Progress

pytestmark = pytest.mark.slow

ARMS = {"local": {}, "pooled": {}, "transfer": {}, "fedavg": {}, "fedprox": {}}
LONG = {"methods": {"local": {}, "fedavg": {"training": {"rounds": 1_000}}}, "training": {"rounds": 1}}


def eventually(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def workers_of(process):
    return [child for child in process.children() if "worker_process" in " ".join(child.cmdline())]


def held_back(out, pattern, then=lambda: None):
    """Returns a watcher that waits at the first progress until a path appears, which only a worker can then make."""
    events = []

    def on_event(event):
        assert threading.current_thread() is threading.main_thread()
        if isinstance(event, Progress):
            events.append(event)
            if len(events) == 1:
                eventually(lambda: list(out.glob(pattern)))
                then()

    on_event.events = events
    return on_event


def files(folder):
    kinds = ".csv", ".safetensors", ".svg"
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.suffix in kinds}


@pytest.mark.parametrize("jobs", [2, 3])
def test_arms_in_workers_give_the_same_tables_models_and_predictions(tmp_path, jobs):
    study = write_study(tmp_path, methods=ARMS, evaluation={"final_fit": True})
    one, several = tmp_path / "one", tmp_path / "several"
    fedstudy.run(study, one / "out", predictions=one / "rows", jobs=1)
    # A worker saves an arm's model at its end, so by then it has done all of that arm.
    watcher = held_back(several, "out/models/main/fedavg/model.json")
    fedstudy.run(study, several / "out", predictions=several / "rows", jobs=jobs, on_event=watcher)
    assert files(one) == files(several) and "P000" in (several / "rows/main/north.csv").read_text()
    assert sorted(event.arm for event in watcher.events if event.done == 1) == sorted(ARMS)
    assert watcher.events[-1].overall == 1 and workers_of(psutil.Process()) == []


@pytest.mark.parametrize("design", [{"repeats": 2}, {"repeats": 1, "leave_one_site_out": True}])
def test_candidates_in_workers_give_the_same_choices(tmp_path, design):
    keys = {"select": {"over": {"training.learning_rate": [0.001, 0.02, 0.1]}, "method": "fedavg"}}
    study = write_study(tmp_path, evaluation=design | {"validation": 0.25}, **keys)
    fedstudy.run(study, tmp_path / "one", jobs=1)
    watcher = held_back(tmp_path / "two", ".work/main/*trying 2/coordinator/*")
    fedstudy.run(study, tmp_path / "two", jobs=2, on_event=watcher)
    assert files(tmp_path / "one") == files(tmp_path / "two")


def test_the_run_finishes_the_arm_of_a_worker_that_was_killed(tmp_path):
    study = write_study(tmp_path, methods={"local": {}, "fedavg": {"training": {"rounds": 60}}})
    fedstudy.run(study, tmp_path / "one", jobs=1)
    out = tmp_path / "two"
    watcher = held_back(
        out, ".work/main/apart*/*/coordinator/*/*.earlier*", lambda: workers_of(psutil.Process())[0].kill()
    )
    fedstudy.run(study, out, jobs=2, on_event=watcher)
    assert files(tmp_path / "one") == files(out)


def test_a_run_that_is_cancelled_while_it_waits_ends_its_worker_and_resumes_alone(tmp_path):
    study, out, cancel = write_study(tmp_path, **LONG), tmp_path / "out", threading.Event()
    watcher = held_back(out, ".work/main/apart*/*/coordinator/*/*.earlier*")

    def on_event(event):
        watcher(event)
        if isinstance(event, Progress) and event.arm == "fedavg" and event.done > 0.05:
            cancel.set()

    with pytest.raises(CancelledError):
        fedstudy.run(study, out, jobs=2, on_event=on_event, cancel=cancel)
    assert workers_of(psutil.Process()) == []
    cancel.clear()
    watcher.events.clear()
    with pytest.raises(CancelledError):
        fedstudy.run(study, out, jobs=1, on_event=on_event, cancel=cancel)
    assert min(event.done for event in watcher.events if event.arm == "fedavg" and event.done) > 0.04


def test_a_worker_ends_with_a_run_that_was_killed(tmp_path):
    study = write_study(
        tmp_path, methods={name: {} for name in ("local", "fedavg")}, training={"rounds": 1_000, "local_epochs": 100}
    )
    command = [sys.executable, "-m", "fedstudy", "run", study, "--out", tmp_path / "out", "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
        try:
            eventually(lambda: list(tmp_path.glob("out/.work/main/apart*")))
            (worker,) = workers_of(psutil.Process(run.pid))
        finally:
            run.kill()
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert not list(tmp_path.glob("out/models/main/fedavg"))


def test_an_arm_that_fails_in_a_worker_gives_the_usual_error(tmp_path):
    diverging = {"training": {"optimizer": "sgd", "learning_rate": 1, "rounds": 50}, "preprocess": {"scale": "none"}}
    table = patients().assign(dose=lambda table: table["dose"] * 1e30)
    study, errors = write_study(tmp_path, table, methods={"majority": {}, "fedavg": diverging}), []
    for jobs, watcher in (1, None), (2, held_back(tmp_path / "2", ".work/main/apart*")):
        with pytest.raises(fedstudy.RunError) as error:
            fedstudy.run(study, tmp_path / str(jobs), jobs=jobs, on_event=watcher)
        errors.append(str(error.value))
    assert errors[0] == errors[1] and "too large for a secure sum" in errors[0]
