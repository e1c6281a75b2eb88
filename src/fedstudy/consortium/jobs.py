"""The record of a run, by which another program can watch it, cancel it or resume it. Each results folder has one."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, get_args

import tomlkit
from filelock import FileLock, Timeout

from fedstudy.files import write_whole
from fedstudy.hospital.kit_files import KitFile
from fedstudy.problems import Problem, StudyError
from fedstudy.study.loading.findings import Table

_RUNS, _RECORD, _STUDY, _ALIVE, _CANCEL = "runs", "run.json", "study.toml", "alive.lock", "cancel"
_SAVE_EVERY = 0.5  # seconds
_NO_WAIT: dict[str, object] = {"busy": [], "hung": [], "offline": []}

Live = Literal["awaiting approvals", "queued", "running"]
State = Live | Literal["complete", "cancelled", "failed", "interrupted"]


class Job(KitFile):
    id: str
    title: str
    study: str  # its hash
    out: Path
    real: bool  # whether it is across hospitals
    started: datetime
    state: State = "running"
    detail: str = ""  # what it is doing, or why it stopped
    done: float = 0  # the share of the study
    owed: list[str] = []  # the sites that have yet to get the results
    # The sites that it is waiting for.
    busy: list[str] = []
    hung: list[str] = []  # connected, but doing no work on their task
    offline: list[str] = []

    @property
    def is_live(self) -> bool:
        return self.state in get_args(Live)

    def file(self, home: Path) -> Path:
        """Returns a copy of its study, with which it can be resumed."""
        return home / _RUNS / self.id / _STUDY


def job_id(out: Path) -> str:
    return hashlib.sha256(bytes(out.resolve())).hexdigest()[:16]


def _read(folder: Path) -> Job:
    # The lock is tried first, since a run writes its last state before it lets go.
    try:
        with FileLock(folder / _ALIVE, timeout=0):
            job = Job.read(folder / _RECORD)
            return job.model_copy(update={"state": "interrupted", "detail": ""} | _NO_WAIT) if job.is_live else job
    except Timeout:
        return Job.read(folder / _RECORD)


def jobs(home: Path) -> list[Job]:
    """Returns the runs that a hub's or console's folder knows, from the oldest to the newest."""
    return sorted((_read(path.parent) for path in (home / _RUNS).glob(f"*/{_RECORD}")), key=lambda one: one.started)


def job_of(home: Path, out: Path) -> Job | None:
    folder = home / _RUNS / job_id(out)
    return _read(folder) if (folder / _RECORD).exists() else None


def cancel(home: Path, job: Job) -> None:
    """Asks a run to stop. It does so within a round, and can be resumed."""
    (home / _RUNS / job.id / _CANCEL).touch()


class Recorder:
    """The running side of a job."""

    def __init__(self, folder: Path, job: Job) -> None:
        self._folder, self.job, self._saved = folder, job, 0.0

    def is_set(self) -> bool:
        """Whether another program has cancelled the run."""
        return (self._folder / _CANCEL).exists()

    def note(self, **fields: object) -> None:
        before, self.job = self.job, self.job.model_copy(update=fields)
        if not self.job.is_live:
            self.job = self.job.model_copy(update=_NO_WAIT)
        only_progress = "done" in fields and self.job.state == before.state
        if not self._saved or (self.job != before and not (only_progress and self._is_fresh())):
            self.job.write(self._folder / _RECORD)
            self._saved = time.monotonic()

    def _is_fresh(self) -> bool:
        return time.monotonic() - self._saved < _SAVE_EVERY


@contextmanager
def recorded(home: Path, title: str, study: str, document: Table, out: Path, real: bool) -> Iterator[Recorder]:
    """Keeps a run's record under `home` while the block runs."""
    folder = home / _RUNS / job_id(out)
    try:
        # One who only reads the record holds this for a moment.
        alive = FileLock(folder / _ALIVE, timeout=2).acquire()
    except Timeout:
        raise StudyError(
            Problem(str(out), "Another run is writing to this folder.", "Wait for it, or stop it.")
        ) from None
    with alive:
        (folder / _CANCEL).unlink(missing_ok=True)
        owed = Job.read(folder / _RECORD).owed if (folder / _RECORD).exists() else []
        job = Job(
            id=folder.name, title=title, study=study, out=out.resolve(), real=real, started=datetime.now(UTC), owed=owed
        )
        write_whole(folder / _STUDY, tomlkit.dumps(document))
        (recorder := Recorder(folder, job)).note()
        try:
            yield recorder
        except Exception as error:
            if recorder.job.is_live:
                recorder.note(state="failed", detail=str(error))
            raise
        recorder.note(state="complete", detail="", done=1)
