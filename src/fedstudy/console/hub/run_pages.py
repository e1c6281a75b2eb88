"""Runs as they go, and what they leave."""

import multiprocessing
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from starlette.responses import FileResponse, Response

from fedstudy.console.hub import launching
from fedstudy.console.hub.launching import ShownRun
from fedstudy.console.hub.workspace import Workspace
from fedstudy.console.web import Pages, Visit, inert_page, the
from fedstudy.consortium import jobs
from fedstudy.export.export_folder import export
from fedstudy.files import write_whole
from fedstudy.results.run_record import REPORT

pages = Pages[Workspace]()


def _run(visit: Visit, at: Workspace) -> ShownRun:
    return the(one for one in launching.runs(at) if one.job.id == visit["run"])


def _archive(at: Workspace, run: ShownRun) -> Path:
    # A command can run another study into the same folder, once that has been removed.
    return at.own / "exports" / f"{run.job.id}-{run.job.started.timestamp():.0f}.zip"


@pages.get("/runs")
def runs(visit: Visit, at: Workspace) -> Response:
    return visit.show("runs.html", runs=launching.runs(at))


@pages.get("/runs/{run}")
def run(visit: Visit, at: Workspace) -> Response:
    archive = _archive(at, found := _run(visit, at))
    exported = archive.with_suffix(".txt").read_text("utf-8").splitlines() if archive.exists() else None
    return visit.show("run.html", run=found, has_report=(found.job.out / REPORT).is_file(), exported=exported)


@pages.post("/runs/{run}/cancel")
def cancel(visit: Visit, at: Workspace) -> Response:
    if (found := _run(visit, at)).job.is_live and not found.is_starting:
        jobs.cancel(found.home, found.job)
    return visit.go(f"/runs/{found.job.id}", "cancelled")


@pages.post("/runs/{run}/resume")
def resume(visit: Visit, at: Workspace) -> Response:
    launching.resume(at, name := _run(visit, at).job.id)
    return visit.go(f"/runs/{name}")


@pages.get("/runs/{run}/report")
def report(visit: Visit, at: Workspace) -> Response:
    return inert_page(_run(visit, at).job.out / REPORT)


@pages.post("/runs/{run}/export")
def prepare_export(visit: Visit, at: Workspace) -> Response:
    archive = _archive(at, found := _run(visit, at))
    # Figures are drawn under settings that hold for a whole process.
    with (
        tempfile.TemporaryDirectory(dir=at.own) as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart,
    ):
        remarks = apart.submit(export, found.job.out, out := Path(scratch, "export")).result()
        write_whole(archive.with_suffix(".txt"), "\n".join(dict.fromkeys(remarks)))
        Path(shutil.make_archive(str(out), "zip", out)).replace(archive)
    return visit.go(f"/runs/{found.job.id}", "exported")


@pages.get("/runs/{run}/export")
def download_export(visit: Visit, at: Workspace) -> Response:
    return FileResponse(the(filter(Path.is_file, [_archive(at, _run(visit, at))])), filename="export.zip")
