"""The settings of a study that a form can change. Its text holds them all, and keeps its comments."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import tomlkit
from tomlkit.exceptions import TOMLKitError

from fedstudy.codes import code
from fedstudy.console.uploads import read_as_file
from fedstudy.console.web import Visit
from fedstudy.data.source import UNANSWERED
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.study.loading.document import read_toml
from fedstudy.study.loading.findings import Table
from fedstudy.study.loading.load import load_study
from fedstudy.study.shared_document import without_sources

TEXT = "The study’s text"
_TYPED = {"name": ["name"], "aim": ["about", "aim"], "repeats": ["evaluation", "repeats"]}


class StudyForm(NamedTuple):
    text: str
    is_readable: bool
    typed: dict[str, str]
    columns: list[str]
    arms: dict[str, str]  # each with its words, if the study is sound
    blanks: dict[str, list[str]]  # the levels of each column whose empty cells the draft asks about
    asks_patient: bool


def tables_of(text: str | bytes) -> Table:
    return read_as_file(text, TEXT, read_toml)


def form_of(text: str) -> StudyForm:
    tables: Table | None = None
    with suppress(TOMLKitError):
        tables = tomlkit.parse(text).unwrap()
    data = _table(tables, "data")
    columns = _table(data, "columns")
    typed = {name: str(_table(tables, *path[:-1]).get(path[-1], "")) for name, path in _TYPED.items()}
    blanks = {
        name: list(map(str, _table(columns, name).get("levels", [])))
        for rules in _rules(tables)
        for name in rules
        if _table(rules, name).get("blank") == UNANSWERED and name in columns
    }
    words = _arms_in_words(tables or {})
    arms = {name: words.get(name, "") for name, arm in _table(tables, "methods").items() if arm is not False}
    return StudyForm(text, bool(tables), typed, list(columns), arms, blanks, data.get("patient") == UNANSWERED)


def _arms_in_words(tables: Table) -> dict[str, str]:
    sites = {} if tables.get("sites") else {"simulate": tables.get("simulate") or {"sites": 3}}
    with suppress(StudyError):
        arms = load_study(without_sources(tables) | sites).variants[0].arms
        return {name: f"By {arm.describe_method()}. Model: {arm.model.type}." for name, arm in arms.items()}
    return {}


def edited(visit: Visit) -> str:
    """Returns the text with each field that was changed. A field that was left alone overrides no edit of the text."""
    tables_of(text := visit.text("text").removeprefix("\ufeff"))
    document = tomlkit.parse(text)
    for name, (*path, last) in _TYPED.items():
        if (value := visit.text(name).strip()) != visit.text(f"{name}-was").strip():
            if path and not _table(document, *path):
                document[path[0]] = tomlkit.table()
            if value:
                _table(document, *path)[last] = int(value) if name == "repeats" and value.isdecimal() else value
            else:
                _table(document, *path).pop(last, None)
    for name, meaning in zip(visit.texts("blank-of"), visit.texts("blank"), strict=False):
        for rule in (_table(rules, name) for rules in _rules(document)):
            if rule.get("blank") == UNANSWERED:
                rule["blank"] = meaning
    if visit.text("no-patient") and _table(document, "data").get("patient") == UNANSWERED:
        del _table(document, "data")["patient"]
    for name in set(visit.texts("column-was")) - set(visit.texts("column")):
        for table in (_table(document, "data", "columns"), *_rules(document)):
            table.pop(name, None)
    for name in set(visit.texts("arm-was")) - set(visit.texts("arm")):
        _table(document, "methods").pop(name, None)
    return tomlkit.dumps(document)


def for_hospitals(tables: Table) -> tuple[str, list[str]]:
    """Returns a study's text without its sources or simulated sites, and the sites that it names."""
    kept = without_sources(tables)
    kept.pop("simulate", None)
    sites = _table(kept, "sites")
    if not any(sites.values()):
        kept.pop("sites", None)
    return tomlkit.dumps(kept), list(sites)


def with_sites(tables: Table, ticked: Sequence[str]) -> Table:
    """Returns the study for these hospitals. With none, it is for those that it names itself."""
    named = _table(tables, "sites")
    if not (named or ticked):
        raise StudyError(Problem("Hospitals", "None is ticked.", "Tick those that should take part."))
    if named and ticked and set(map(code, named)) != set(map(code, ticked)):
        cause = f"It names {listing(list(named))} under [sites], and other hospitals are ticked."
        raise StudyError(Problem(TEXT, cause, "Make the two agree."))
    sites = named or {site: {} for site in ticked}
    # A revision holds the keys of its earlier version's sites.
    keys = {site: key for site, key in _table(tables, "keys").items() if code(site) in map(code, sites)}
    return {key: value for key, value in tables.items() if key != "simulate"} | {"sites": sites, "keys": keys}


def _table(within: Any, *path: str) -> dict[str, Any]:
    """Returns the table at this path, or an empty one, since a text that is being edited can hold anything."""
    for step in path:
        within = within.get(step) if isinstance(within, Mapping) else None
    return within if isinstance(within, dict) else {}


def _rules(tables: Any) -> Iterator[dict[str, Any]]:
    yield _table(tables, "source", "columns")
    yield from (_table(tables, "sites", site, "columns") for site in _table(tables, "sites"))
