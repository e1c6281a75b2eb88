"""What left the hospital, and what came back."""

import io
import zipfile
from collections import deque
from datetime import datetime

from starlette.responses import PlainTextResponse, Response

from fedstudy.console.site.site_folders import SiteFolders
from fedstudy.console.web import Pages, Visit, inert_page, the
from fedstudy.hospital.log.logbook import logbook, verification
from fedstudy.hospital.log.runs import account_of, logged_runs
from fedstudy.hospital.post.returns import OWN_PAGE, Returned, returned
from fedstudy.problems import Problem, StudyError
from fedstudy.results.run_record import REPORT

pages = Pages[SiteFolders]()

_MOST_LINES = 300


@pages.get("/left")
def left(visit: Visit, at: SiteFolders) -> Response:
    runs, verdict, problems = [], "", list[Problem]()
    try:
        runs = [
            (one, datetime.fromisoformat(one.entries[0].time), sum(bool(entry.release) for entry in one.entries))
            for one in reversed(logged_runs(at.kit))
        ]
        verdict = verification(at.kit, at.site, None)
    except StudyError as error:
        problems += error.problems
    return visit.show("left.html", problems, runs=runs, verdict=verdict)


@pages.get("/left/runs/{run}")
def left_in(visit: Visit, at: SiteFolders) -> Response:
    run = the(one for one in logged_runs(at.kit) if one.name == visit["run"])
    return visit.show("left_in.html", run=run, sections=account_of(at.kit, run))


@pages.get("/left/log")
def log(visit: Visit, at: SiteFolders) -> Response:
    return visit.show("log.html", lines=deque(logbook(at.kit), _MOST_LINES), most=_MOST_LINES)


@pages.get("/left/log.txt")
def whole_log(visit: Visit, at: SiteFolders) -> Response:
    # A title or a reason must not be able to pose as a line of its own.
    lines = ("".join(one if one.isprintable() else " " for one in line) + "\n" for line in logbook(at.kit))
    return PlainTextResponse("".join(lines), headers={"Content-Disposition": 'attachment; filename="log.txt"'})


def _returned(visit: Visit, at: SiteFolders) -> Returned:
    return the(one for one in returned(at.kit) if (one.study[:16], one.run) == (visit["study"], visit["run"]))


@pages.get("/results")
def results(visit: Visit, at: SiteFolders) -> Response:
    return visit.show("results.html", results=returned(at.kit)[::-1], own_page=OWN_PAGE, report=REPORT)


@pages.get("/results/{study}/{run}/{page}")
def result_page(visit: Visit, at: SiteFolders) -> Response:
    return inert_page(_returned(visit, at).folder / the(one for one in (OWN_PAGE, REPORT) if one == visit["page"]))


@pages.get("/results/{study}/{run}/models/{model}")
def model(visit: Visit, at: SiteFolders) -> Response:
    folder = the(one for place, one in enumerate(_returned(visit, at).models) if str(place) == visit["model"])
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for path in sorted(folder.iterdir()):
            archive.write(path, f"model/{path.name}")
    headers = {"Content-Disposition": 'attachment; filename="model.zip"'}
    return Response(content.getvalue(), headers=headers, media_type="application/zip")
