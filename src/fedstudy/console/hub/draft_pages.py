"""Drafting a study from a table, and editing, checking and simulating it."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import get_args

from starlette.responses import Response

from fedstudy import api
from fedstudy.console.hub import launching
from fedstudy.console.hub.study_form import edited, form_of, tables_of
from fedstudy.console.hub.workspace import STUDY, DraftFile, Workspace
from fedstudy.console.uploads import in_words, keep_upload, reworded
from fedstudy.console.web import LARGEST_UPLOAD, Pages, Visit, the
from fedstudy.data.readers.files.layout import is_header
from fedstudy.draft.init.outcome_guess import Asked
from fedstudy.draft.init.table_study import draft_study
from fedstudy.draft.whole_tables import read_files, reading_keys
from fedstudy.files import write_whole
from fedstudy.outcomes.outcome import OutcomeKind
from fedstudy.overview import Overview, checked_overview
from fedstudy.problems import Problem, StudyError
from fedstudy.study.loading.load import load_study

pages = Pages[Workspace]()

_TABLES, _REMARKS = "tables", "remarks.txt"
_FIELDS = {
    "--label": "“Outcome”",
    "--site-column": "“Hospital”",
    "--patient": "“Patient”",
    "--outcome": "“Kind of outcome”",
    "--time": "“Follow-up”",
    "--exposure": "“Exposure”",
    "--encoding": "“Encoding”",
    "--sheet": "“Sheet”",
}


def draft_of(visit: Visit, at: Workspace) -> DraftFile:
    return the(one for one in at.drafts() if one.id == visit["draft"])


@pages.get("/new")
def new(visit: Visit, at: Workspace) -> Response:
    return visit.show("new_study.html", has_hub=at.has_hub)


@pages.post("/tables", LARGEST_UPLOAD)
def upload_tables(visit: Visit, at: Workspace) -> Response:
    if not (uploads := visit.uploads("table")):
        raise StudyError(Problem("Table", "No file is chosen.", "Choose one, or one for each hospital."))
    folder = at.new_draft().path.parent
    for upload in uploads:
        keep_upload(upload, folder / _TABLES)
    return visit.go(f"/tables/{folder.name}")


def unfinished(at: Workspace) -> dict[str, list[str]]:
    """Returns the names of the uploaded tables that have no study yet, by their folder's name."""
    bare = (folder for folder in at.own.glob(f"drafts/*/{_TABLES}") if not folder.with_name(STUDY).exists())
    return {folder.parent.name: sorted(path.name for path in folder.iterdir()) for folder in bare}


def _tables(visit: Visit, at: Workspace) -> tuple[DraftFile, list[Path]]:
    folder = the(one for one in at.own.glob(f"drafts/*/{_TABLES}") if one.parent.name == visit["tables"])
    return DraftFile(folder.with_name(STUDY), is_own=True), sorted(filter(Path.is_file, folder.iterdir()))


@pages.get("/tables/{tables}")
@pages.post("/tables/{tables}")
def choose_columns(visit: Visit, at: Workspace) -> Response:
    (draft, tables), header, problems = _tables(visit, at), list[str](), list[Problem]()
    encoding, sheet, label = (visit.text(name).strip() or None for name in ("encoding", "sheet", "label"))
    try:
        (file,) = read_files(tables[:1], reading_keys(encoding, sheet, []), [], {})
        # What is taken for the header may be a patient's row, and must then not be shown.
        if not is_header(file.table.header):
            cause = "Its first row does not read as the names of its columns."
            raise StudyError(Problem(file.table.name, cause, "Add a row that names each column once."))
        header = list(file.spellings.values())
        if label:
            kind = next((one for one in get_args(OutcomeKind) if one == visit.text("kind")), None)
            asked = Asked(kind, tuple(filter(None, visit.texts("time"))), visit.text("exposure") or None)
            site, patient = visit.text("site") or None, visit.text("patient") or None
            made = draft_study(tables, label, draft.path, site, patient, encoding, sheet, asked=asked)
            write_whole(draft.path.with_name(_REMARKS), "\n".join(in_words(one, _FIELDS) for one in made.remarks))
            write_whole(draft.path, made.text)
            return visit.go(f"/drafts/{draft.id}", "drafted")
    except StudyError as error:
        problems = reworded(error, _FIELDS)
    return visit.show(
        "choose_columns.html", problems, tables=tables, header=header, sent=visit, redo=draft.path.exists()
    )


@pages.post("/tables/{tables}/delete")
def delete_tables(visit: Visit, at: Workspace) -> Response:
    shutil.rmtree(_tables(visit, at)[0].path.parent)
    return visit.go("/", "deleted")


@pages.post("/drafts")
def upload_study(visit: Visit, at: Workspace) -> Response:
    if not (uploads := visit.uploads("study")):
        raise StudyError(Problem("Study file", "No file is chosen.", "Choose one whose name ends in .toml."))
    tables_of(content := uploads[0].file.read())
    write_whole((draft := at.new_draft()).path, content)
    return visit.go(f"/drafts/{draft.id}")


def _editor(
    visit: Visit,
    at: Workspace,
    draft: DraftFile,
    text: str,
    problems: Sequence[Problem] = (),
    overview: Overview | None = None,
) -> Response:
    remarks: list[str] = []
    with suppress(FileNotFoundError):
        remarks = draft.path.with_name(_REMARKS).read_text("utf-8").splitlines() if draft.is_own else []
    has_tables = draft.is_own and draft.path.with_name(_TABLES).exists()
    return visit.show(
        "draft.html",
        problems,
        draft=draft,
        form=form_of(text),
        overview=overview,
        remarks=remarks,
        has_hub=at.has_hub,
        has_tables=has_tables,
    )


@pages.get("/drafts/{draft}")
def edit(visit: Visit, at: Workspace) -> Response:
    return _editor(visit, at, draft := draft_of(visit, at), draft.path.read_text("utf-8-sig"))


@pages.post("/drafts/{draft}")
def save(visit: Visit, at: Workspace) -> Response:
    draft, text, then = draft_of(visit, at), visit.text("text"), visit.text("then")
    try:
        text = edited(visit)
        if not (draft.is_own or {"name", "data"} <= tables_of(text).keys()):
            raise StudyError(Problem(draft.path.name, "This would no longer be a study.", "Keep its name and [data]."))
        if visit.text("stamp") != draft.stamp:
            cause = "It was changed elsewhere while this page was open, so nothing was saved."
            raise StudyError(Problem(draft.title, cause, "Save again to replace it with what is here."))
        write_whole(draft.path, text)
        if then == "check":
            return _editor(visit, at, draft, text, overview=checked_overview(api.check(draft.path)))
        if then == "simulate":
            return visit.go(f"/runs/{launching.start(at, load_study(draft.path), real=False)}")
    except StudyError as error:
        return _editor(visit, at, draft, text, problems=error.problems)
    return visit.go(f"/drafts/{draft.id}/propose") if then == "propose" else visit.go(f"/drafts/{draft.id}", "saved")


@pages.post("/drafts/{draft}/delete")
def delete(visit: Visit, at: Workspace) -> Response:
    shutil.rmtree(the(one for one in [draft_of(visit, at)] if one.is_own).path.parent)
    return visit.go("/", "deleted")
