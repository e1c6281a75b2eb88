"""Starts runs that outlive the browser and the console, and lists them with those that a command began."""

import secrets
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import tomlkit

from fedstudy.console.hub import run_process
from fedstudy.console.hub.run_process import ALIVE, ERRORS, LAUNCH, Launch, unexplained
from fedstudy.console.hub.workspace import STUDY, Workspace
from fedstudy.consortium.jobs import Job, job_id, jobs
from fedstudy.consortium.proposals import offers
from fedstudy.consortium.turns import is_held
from fedstudy.files import write_whole
from fedstudy.problems import Problem
from fedstudy.study.study import Study

_STARTING = threading.Lock()
# A new process takes a few seconds to reach its lock. Until then, only its parent knows that it lives.
_CHILDREN: dict[Path, subprocess.Popen[bytes]] = {}


@dataclass(frozen=True)
class ShownRun:
    job: Job
    home: Path
    file: Path  # the study with which it is resumed
    is_starting: bool = False  # it has no record of its own yet, so it cannot be cancelled
    remarks: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    @property
    def state(self) -> str:
        return "starting" if self.is_starting else self.job.state

    @property
    def can_resume(self) -> bool:
        return not self.job.is_live and (self.job.state != "complete" or bool(self.job.owed))


def runs(at: Workspace) -> list[ShownRun]:
    """Returns them from the newest to the oldest."""
    # Launches are looked at first, since a process writes its job's last state before its own.
    launches = [
        (path.parent, _is_alive(path.parent), Launch.read(path)) for path in at.own.glob(f"launches/*/{LAUNCH}")
    ]
    homes = [at.own, *[at.folder] * at.has_hub]
    found = {job.id: ShownRun(job, home, job.file(home)) for home in homes for job in jobs(home)}
    for folder, alive, launch in launches:
        known = found.get(folder.name)
        if known and launch.ended and known.job.started > launch.ended:
            continue  # a command has resumed it since
        if known and (known.job.started >= launch.started or (launch.ended and not launch.problems)):
            found[folder.name] = ShownRun(known.job, known.home, known.file, False, launch.remarks, launch.problems)
            continue
        same = launch.model_dump(include={"title", "study", "out", "real", "started"})
        job = Job(id=folder.name, state="running" if alive else "failed", **same)
        problems = [] if alive else launch.problems or [unexplained(launch, folder)]
        found[folder.name] = ShownRun(job, launch.home, launch.file, alive, launch.remarks, problems)
    return sorted(found.values(), key=lambda one: one.job.started, reverse=True)


def start(at: Workspace, study: Study, real: bool, await_approvals: bool = False) -> str:
    """Returns the run's id. A second click finds the run across hospitals that the first began."""
    with _STARTING:
        for one in runs(at):
            if real and one.job.real and one.job.is_live and one.job.study == study.digest():
                return one.job.id
        out = at.own / "results" / f"{datetime.now():%Y-%m-%d-%H%M}-{secrets.token_hex(3)}"
        # It gets a copy, so that editing can go on.
        write_whole(file := _folder(at, out) / STUDY, tomlkit.dumps(study.document))
        _launch(at, study.name, study.digest(), file, out, real, await_approvals)
        return job_id(out)


def resume(at: Workspace, run: str) -> None:
    with _STARTING:
        for one in (one for one in runs(at) if one.job.id == run and one.can_resume):
            # Awaiting approvals proposes the study, which must not bring back a version that was closed.
            waits = one.job.real and any(offer.is_open and offer.study == one.job.study for offer in offers(at.hub))
            _launch(at, one.job.title, one.job.study, one.file, one.job.out, one.job.real, waits)


def _folder(at: Workspace, out: Path) -> Path:
    return at.own / "launches" / job_id(out)


def _is_alive(folder: Path) -> bool:
    return _CHILDREN[folder].poll() is None if folder in _CHILDREN else is_held(folder / ALIVE)


def _launch(at: Workspace, title: str, study: str, file: Path, out: Path, real: bool, waits: bool) -> None:
    folder, home, now = _folder(at, out), at.folder if real else at.own, datetime.now(UTC)
    launch = Launch(
        title=title, study=study, file=file, out=out, home=home, real=real, started=now, await_approvals=waits
    )
    launch.write(folder / LAUNCH)
    with (folder / ERRORS).open("ab") as log:
        _CHILDREN[folder] = subprocess.Popen(
            [sys.executable, "-P", "-m", run_process.__name__, folder],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # Either keeps the console's Ctrl-C from it, the first on POSIX and the second on Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
