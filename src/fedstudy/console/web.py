"""What a page is made of: its route, the request as it sees it, and its answers."""

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route

from fedstudy.console.rendering import render
from fedstudy.problems import Problem, RunError, StudyError

LARGEST_FORM, LARGEST_UPLOAD = 20_000_000, 500_000_000  # bytes
_MOST_FIELDS, _MOST_FILES = 200_000, 100
# A report keeps its origin, so that its links bring the cookie, and can run no script and send no form.
_INERT = (
    "sandbox allow-same-origin; default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
)

T = TypeVar("T")


class Page(NamedTuple):
    method: str
    path: str
    answer: Callable[..., Response]
    largest: int


class Side(NamedTuple):
    """A hub's or a site's console."""

    name: str
    pages: list[Page]
    frame: Callable[[], Mapping[str, Any]]  # the `menu` and the `status` of every page
    errors: Path  # where a traceback goes, since it may quote patients' values


@dataclass
class Visit:
    """One request, with its form read."""

    side: Side
    base: str
    request: Request
    form: FormData = field(default_factory=FormData)

    def __getitem__(self, name: str) -> str:
        """Returns a part of the address. It is only ever compared with what exists, and never made into a path."""
        return str(self.request.path_params[name])

    def texts(self, name: str) -> list[str]:
        return [one.replace("\r\n", "\n") for one in self.form.getlist(name) if isinstance(one, str)]

    def text(self, name: str) -> str:
        return next(iter(self.texts(name)), "")

    def uploads(self, name: str) -> list[UploadFile]:
        return [one for one in self.form.getlist(name) if isinstance(one, UploadFile) and one.filename]

    def show(self, template: str, /, problems: Sequence[Problem] = (), status: int = 0, **values: Any) -> Response:
        frame = {
            "base": self.base,
            "here": self.request.scope["path"].removeprefix(self.base),
            "owner": self.side.name,
            "done": self.request.query_params.get("done", ""),
            "repeatable": self.request.method == "GET",
            "largest_upload": LARGEST_UPLOAD,
        }
        page = render(template, **frame, frame=self.side.frame(), problems=problems, **values)
        return HTMLResponse(page, status or (422 if problems and self.request.method == "POST" else 200))

    def go(self, path: str, done: str = "") -> Response:
        return RedirectResponse(self.base + path + f"?done={done}" * bool(done), 303)


Answer = Callable[[Visit, T], Response]


class Pages(Generic[T]):
    """Collects pages that are each given a T. Only a POST may change anything."""

    def __init__(self) -> None:
        self._pages: list[Page] = []

    def get(self, path: str) -> Callable[[Answer[T]], Answer[T]]:
        return partial(self._add, "GET", path, 0)

    def post(self, path: str, largest: int = LARGEST_FORM) -> Callable[[Answer[T]], Answer[T]]:
        return partial(self._add, "POST", path, largest)

    def _add(self, method: str, path: str, largest: int, answer: Answer[T]) -> Answer[T]:
        self._pages.append(Page(method, path, answer, largest))
        return answer

    def at(self, home: T) -> list[Page]:
        def bound(answer: Answer[T]) -> Callable[[Visit], Response]:
            return lambda visit: answer(visit, home)

        return [page._replace(answer=bound(page.answer)) for page in self._pages]


def the(found: Iterable[T]) -> T:
    """Returns the first, or answers that there is no such page."""
    for one in found:
        return one
    raise HTTPException(404)


def inert_page(path: Path) -> Response:
    path = the(filter(Path.is_file, [path]))
    return FileResponse(path, media_type="text/html", headers={"Content-Security-Policy": _INERT})


def application(side: Side, base: str) -> Starlette:
    def route(page: Page) -> Route:
        async def endpoint(request: Request) -> Response:
            if page.method == "GET":
                return await run_in_threadpool(_answer, page, Visit(side, base, request))
            # The server holds a request to the length that it states, unless it comes in chunks.
            if "transfer-encoding" in request.headers:
                raise HTTPException(411)
            if int(request.headers.get("content-length", 0)) > page.largest:
                raise HTTPException(413, f"It is over the limit of {page.largest // 10**6} MB, so nothing was kept.")
            async with request.form(max_files=_MOST_FILES, max_fields=_MOST_FIELDS, max_part_size=LARGEST_FORM) as form:
                return await run_in_threadpool(_answer, page, Visit(side, base, request, form))

        return Route(page.path, endpoint, methods=[page.method])

    def refused(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        words = "There is no such page. What it showed may have been removed." if error.status_code == 404 else ""
        return Visit(side, base, request).show("stopped.html", status=error.status_code, words=words or error.detail)

    routes = [Mount(base, routes=list(map(route, side.pages)))]
    return Starlette(routes=routes, exception_handlers={HTTPException: refused})


def _answer(page: Page, visit: Visit) -> Response:
    try:
        return page.answer(visit)
    except StudyError as error:
        return visit.show("stopped.html", error.problems, 422, words="")
    except RunError as error:
        return visit.show("stopped.html", status=422, words=str(error))
    except HTTPException:
        raise
    except Exception:
        with visit.side.errors.open("a", encoding="utf-8") as log:
            log.write(traceback.format_exc())
        words = f"Something failed. The details may quote patients’ values, so they are only in {visit.side.errors}."
        return visit.show("stopped.html", status=500, words=words)
