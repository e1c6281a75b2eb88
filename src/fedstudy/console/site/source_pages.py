"""Choosing the hospital's data for a proposal, and matching its columns and codes to the study's."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import tomlkit
from starlette.responses import Response

from fedstudy.console.site.column_form import ABSENT, NAMED, ColumnForm, column_form
from fedstudy.console.site.kept_source import QUERY, KeptSource
from fedstudy.console.site.site_folders import SiteFolders
from fedstudy.console.uploads import keep_upload, read_as_file, reworded
from fedstudy.console.web import LARGEST_UPLOAD, Pages, Visit
from fedstudy.data.source import Source, SourceColumn
from fedstudy.draft.harmonise.source_draft import MatchedTable, entry_from, match_table
from fedstudy.problems import Problem, StudyError
from fedstudy.study.loading.findings import Findings
from fedstudy.study.loading.source_file import load_source

pages = Pages[SiteFolders]()

_TYPED = "sheet", "encoding", "date_order"
_READING = "header", "sheet", "encoding", "separator", "decimal"
_FIELDS = {"--encoding": "“Encoding”", "--sheet": "“Sheet”"}


def _kept(visit: Visit, at: SiteFolders) -> KeptSource:
    return KeptSource.of(at.kit, at.site, at.proposal(visit))


def _step(visit: Visit, at: SiteFolders, name: str) -> Response:
    return visit.go(f"/proposals/{at.proposal(visit).study[:16]}/{name}")


def _choices(at: SiteFolders, kept: KeptSource) -> list[str]:
    named = [kept.keys[key] for key in ("path", "exclude") if kept.keys.get(key)]
    return list(dict.fromkeys([*map(str, at.tables()), *named]))


def _table(kept: KeptSource) -> MatchedTable:
    keys = kept.keys
    if "query" in keys:
        query = tomlkit.dumps({key: keys[key] for key in QUERY if key in keys})
        return read_as_file(query, "The source", lambda path: match_table(kept.targets, path, {}))
    try:
        return match_table(kept.targets, Path(keys["path"]), {key: keys[key] for key in _READING if key in keys})
    except StudyError as error:
        raise StudyError(*reworded(error, _FIELDS)) from None


def _is_a_file(kept: KeptSource) -> bool:
    return kept.can_be_a_form and kept.keys.keys().isdisjoint(QUERY)


def _has_a_table(kept: KeptSource) -> bool:
    return kept.can_be_a_form and bool(kept.keys.keys() & {"path", "query"})


def _data_page(visit: Visit, at: SiteFolders, kept: KeptSource, problems: Sequence[Problem] = ()) -> Response:
    files = {name: Path(name).name if Path(name).parent == at.data else name for name in _choices(at, kept)}
    return visit.show("data.html", problems, proposal=at.proposal(visit), files=files, source=kept.keys, folder=at.data)


@pages.get("/proposals/{study}/data")
def data(visit: Visit, at: SiteFolders) -> Response:
    return _data_page(visit, at, kept) if _is_a_file(kept := _kept(visit, at)) else _step(visit, at, "source")


@pages.post("/proposals/{study}/data", LARGEST_UPLOAD)
def choose_data(visit: Visit, at: SiteFolders) -> Response:
    if not _is_a_file(kept := _kept(visit, at)):
        return _step(visit, at, "source")
    before, choices, findings = kept.keys, _choices(at, kept), Findings()
    given = {key: visit.text(key).strip() for key in _TYPED}
    for key in ("path", "exclude"):
        if uploads := visit.uploads(f"new-{key}"):
            given[key] = str(keep_upload(uploads[0], at.data))
        elif (chosen := visit.text(key)) in ("", *choices):
            given[key] = chosen
        else:
            raise StudyError(Problem("Your table", "The console does not offer this file.", "Choose one of its list."))
    changed = {key: value for key, value in given.items() if value != str(before.get(key, ""))}
    for key, value in changed.items():
        if value:
            kept.document[key] = value
        else:
            del kept.document[key]
    try:
        if not given["path"]:
            raise StudyError(Problem("Your table", "No file is chosen.", "Choose one, or upload it."))
        findings.settle(Source, "", kept.keys)
        if findings.problems:
            raise StudyError(*findings.problems)
        if changed.keys() & {"path", "sheet"}:
            # Another table may have other units and codes under the same names.
            kept.document.pop("decimal", None)
            for one in kept.targets:
                kept.reopen(one.name, kept.rule(one.name) or None)
        kept.document.update(_table(kept).file.decimal_key)
    except StudyError as error:
        return _data_page(visit, at, kept, error.problems)
    kept.save()
    return _step(visit, at, "columns")


def _forms(kept: KeptSource, table: MatchedTable) -> list[ColumnForm]:
    return [column_form(at, entry, table, kept) for at, entry in enumerate(table.entries)]


def _stamp(kept: KeptSource, forms: list[ColumnForm]) -> str:
    """Returns a digest of what a form shows, by which its answers are known to be about that."""
    shown = [(one.origin, one.rule, one.doubts, [each.value for each in one.codes]) for one in forms]
    return hashlib.sha256(repr((tomlkit.dumps(kept.document), shown)).encode()).hexdigest()


def _columns_page(
    visit: Visit, at: SiteFolders, kept: KeptSource, table: MatchedTable, problems: Sequence[Problem] = ()
) -> Response:
    forms = _forms(kept, table)
    return visit.show(
        "columns.html",
        problems,
        proposal=at.proposal(visit),
        forms=forms,
        asking=[one for one in forms if one.needs_tick or one.is_open],
        header=[one.name for one in table.columns],
        file=table.file.table.name,
        stamp=_stamp(kept, forms),
    )


@pages.get("/proposals/{study}/columns")
def columns(visit: Visit, at: SiteFolders) -> Response:
    if not _has_a_table(kept := _kept(visit, at)):
        return _step(visit, at, "data")
    try:
        return _columns_page(visit, at, kept, _table(kept))
    except StudyError as error:
        return (_data_page if _is_a_file(kept) else _text_page)(visit, at, kept, error.problems)


@pages.post("/proposals/{study}/columns")
def match_columns(visit: Visit, at: SiteFolders) -> Response:
    if not _has_a_table(kept := _kept(visit, at)):
        return _step(visit, at, "data")
    forms = _forms(kept, table := _table(kept))
    if visit.text("stamp") != _stamp(kept, forms):
        cause = "It or its matching changed while this page was open, so your answers were not kept."
        return _columns_page(visit, at, kept, table, [Problem("Your table", cause, "Go through them again.")])
    problems = [problem for form in forms for problem in _take(visit, form, kept, table)]
    kept.save()
    if problems:
        return _columns_page(visit, at, kept, table, problems)
    return (
        visit.go(f"/proposals/{visit['study']}/columns", "unfinished")
        if kept.undecided
        else _step(visit, at, "approve")
    )


def _take(visit: Visit, form: ColumnForm, kept: KeptSource, table: MatchedTable) -> Sequence[Problem]:
    """Keeps the answers about one column. It is decided only if none is lacking, and each doubt was confirmed."""
    name, origin = form.target.name, visit.text(f"from-{form.at}")
    if origin != form.origin:
        if origin == ABSENT and form.target.role == "feature":
            kept.decide(name, {"absent": True})
        else:
            # The person has yet to see how the other column's values would be read.
            other = next((one for one in table.columns if NAMED + one.name == origin), None)
            rule = entry_from(form.target, other, table.file).rule if other else None
            kept.reopen(name, {"from": other.name} if other and rule and rule.get("absent") else rule)
        return []
    findings = Findings()
    try:
        answered = replace(form, rule=form.answered(visit))
    except StudyError as error:
        kept.reopen(name, form.rule)
        return error.problems
    if not answered.is_open:
        findings.settle(SourceColumn, name, answered.rule)
    if findings.problems or answered.is_open or (form.needs_tick and not visit.text(f"checked-{form.at}")):
        kept.reopen(name, answered.rule)
    else:
        kept.decide(name, answered.rule)
    return findings.problems


def _text_page(
    visit: Visit, at: SiteFolders, kept: KeptSource, problems: Sequence[Problem] = (), typed: str = ""
) -> Response:
    text = typed or tomlkit.dumps(kept.document)
    return visit.show("source.html", problems, proposal=at.proposal(visit), kept=kept, text=text)


@pages.get("/proposals/{study}/source")
def source(visit: Visit, at: SiteFolders) -> Response:
    return _text_page(visit, at, _kept(visit, at))


@pages.post("/proposals/{study}/source")
def save_source(visit: Visit, at: SiteFolders) -> Response:
    kept, text = _kept(visit, at), visit.text("text").removeprefix("\ufeff")
    try:
        read_as_file(text, "The text", lambda path: [load_source(path, one, at.site) for one in kept.schemas])
        if "data" in (document := tomlkit.parse(text)):
            raise StudyError(Problem("The text", "This is a study.", "Give only the keys of its [source]."))
    except StudyError as error:
        return _text_page(visit, at, kept, error.problems, text)
    before, kept.document = kept.place, document
    if kept.place != before and _has_a_table(kept):
        # The columns that the text leaves out have yet to be compared with this table.
        for name in (one.name for one in kept.targets if kept.rule(one.name) == {}):
            kept.reopen(name, None)
    kept.save()
    return _step(visit, at, "approve")
