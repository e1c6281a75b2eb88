"""Validates a study's tables one by one and carries on past mistakes, so that all are reported at once."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedstudy.problems import Problem, StudyError, nearest, suggest
from fedstudy.settings import Settings

S = TypeVar("S", bound=Settings)
Table = dict[str, Any]

_KINDS = {
    "int_type": ("a whole number", "Write it without quotes or a decimal point, such as 20."),
    "float_type": ("a number", "Write it without quotes, such as 0.5."),
    "finite_number": ("a finite number", "Write one such as 0.5."),
    "string_type": ("text", 'Put it in quotes, such as "text".'),
    "bool_type": ("true or false", "Write one of those, without quotes."),
    "list_type": ("a list", "Put its entries in square brackets."),
    "dict_type": ("a table", "Write it as { key = value }, or as {} for the defaults."),
    "model_type": ("a table", "Write it as { key = value }, or as {} for the defaults."),
}
_BOUNDS = {
    "greater_than": ("gt", "is too small", "a value above"),
    "greater_than_equal": ("ge", "is too small", "at least"),
    "less_than": ("lt", "is too large", "a value below"),
    "less_than_equal": ("le", "is too large", "at most"),
    "too_short": ("min_length", "has too few entries", "at least"),
    "too_long": ("max_length", "has too many entries", "at most"),
    "string_too_short": ("min_length", "has too few characters", "at least"),
    "string_too_long": ("max_length", "has too many characters", "at most"),
}


def keys_of(kind: type[Settings]) -> list[str]:
    return [field.alias or name for name, field in kind.model_fields.items()]


def joined(*steps: str) -> str:
    """Returns the dotted key of these steps, of which any may be empty."""
    return ".".join(filter(None, steps))


def shown(value: object) -> str:
    """Returns a value as TOML spells it, to start a sentence. A long one is not repeated."""
    text = f'"{value}"' if isinstance(value, str) else str(value).lower() if isinstance(value, bool) else str(value)
    return text if len(text) <= 60 else "The value"


class Findings:
    """The problems found so far in one file of settings, each under its dotted key."""

    def __init__(self, homes: Mapping[str, str] | None = None) -> None:
        self.problems: list[Problem] = []
        self._homes = homes or {}  # the table that each key belongs in, to point out a misplaced one
        self._broken: set[str] = set()

    def add(self, key: str, cause: str, remedy: str) -> None:
        self.problems.append(Problem(key, cause, remedy))
        self._broken.add(key)

    def add_all(self, problems: Iterable[Problem], under: str = "") -> None:
        """Adds problems whose keys are relative to the table `under`."""
        for problem in problems:
            self.add(joined(under, problem.where), problem.cause, problem.remedy)

    @contextmanager
    def catching(self, key: str) -> Iterator[None]:
        """Reports a StudyError from the block under this key, and carries on."""
        try:
            yield
        except StudyError as error:
            self.add_all(replace(problem, where=key) for problem in error.problems)

    def raise_any(self, path: Path) -> None:
        """Raises StudyError if the file at `path` has any problem."""
        if self.problems:
            raise StudyError(*(replace(problem, where=f"{path}, {problem.where}") for problem in self.problems))

    def sound(self, *keys: str) -> bool:
        """Whether nothing in or around these keys is wrong. A check that rests on a wrong key would only mislead."""
        return not any(
            f"{key}.".startswith(f"{broken}.") or broken.startswith(f"{key}.")
            for key in keys
            for broken in self._broken
        )

    def broken_in(self, key: str) -> set[str]:
        return {broken.removeprefix(f"{key}.") for broken in self._broken if broken.startswith(f"{key}.")}

    def choose(self, key: str, given: object, known: Iterable[str], what: str) -> bool:
        """Returns whether `given` is one of `known`, and reports it if it is not."""
        choices = list(known)
        if given not in choices:
            self.add(key, f"{shown(given)} is not {what}.", suggest(str(given), choices))
        return given in choices

    def table(self, key: str, given: object) -> Table:
        if isinstance(given, dict):
            return given
        self.add(key, f"{shown(given)} is not a table.", _KINDS["dict_type"][1])
        return {}

    def unknown(self, table: str, name: str, known: list[str]) -> None:
        """Reports an unknown key, and marks the key that was probably meant as not sound."""
        home = self._homes.get(name)
        if home is not None and home != table:
            remedy = f"Move it under [{home}]." if home else "Move it to the top of the file, above the first table."
            self._broken.add(joined(home, name))
        else:
            remedy = suggest(name, known)
            if meant := nearest(name, known):
                self._broken.add(joined(table, meant))
        self.add(joined(table, name), "This key is unknown.", remedy)

    def settle(self, kind: type[S], key: str, given: object, beside: Iterable[str] = ()) -> S | None:
        """Validates a table, with defaults in place of the wrong keys. Returns None if a required key is wrong.

        `beside` are keys of the same table that the caller has dealt with.
        """
        table = copy.deepcopy(self.table(key, given))
        while True:
            try:
                return kind.model_validate(table)
            except ValidationError as error:
                # Unknown keys first: a misspelt key then explains the missing one.
                details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
            paths = [self._report(kind, key, table, detail, beside) for detail in details]
            if () in paths:
                return None
            for path in sorted(set(paths), key=len, reverse=True):
                _inner(table, path[:-1]).pop(path[-1])

    def _report(
        self, kind: type[Settings], key: str, table: Table, detail: ErrorDetails, beside: Iterable[str]
    ) -> tuple[str, ...]:
        """Reports one of pydantic's errors. Returns the path of the key to take out before the next try."""
        path: tuple[str, ...] = ()
        for step in detail["loc"]:
            inner = _inner(table, path)
            if not isinstance(inner, dict) or step not in inner:
                break
            path += (str(step),)
        where = joined(key, *path)
        if dotted := _dotted_name(kind, path, detail):
            table_key = joined(key, *path[: -1 - (detail["type"] == "extra_forbidden")])
            self.add(where, "TOML reads the point in a name as the start of a table.", f'Write "{dotted}" in quotes.')
            self._broken.add(table_key)
        elif (
            detail["type"] == "extra_forbidden"
            and isinstance(_inner(table, path), list)
            and len(path) < len(detail["loc"])
        ):
            entry, name = get_args(_kind_at(kind, path)), str(detail["loc"][-1])
            known = keys_of(entry[0]) if entry and isinstance(entry[0], type) and issubclass(entry[0], Settings) else []
            self.add(where, f'An entry has the unknown key "{name}".', suggest(name, known) if known else "Remove it.")
        elif detail["type"] == "extra_forbidden":
            known = [*keys_of(_kind_at(kind, path[:-1])), *(() if path[:-1] else beside)]
            self.unknown(joined(key, *path[:-1]), path[-1], known)
        elif detail["type"] == "missing":
            name = str(detail["loc"][-1])
            if self.sound(joined(where, name)):
                place = f"to [{where}]" if where else "at the top of the file"
                self.add(joined(where, name), "This key is required.", f"Add {name} = ... {place}.")
        elif self.sound(where):
            self.add(where, *_explained(detail))
        return path


def _dotted_name(kind: type[Settings], path: tuple[str, ...], detail: ErrorDetails) -> str | None:
    """Returns a name that has a point and lacks its quotes, such as the column bp.sys or the code 0.5 in `map`."""
    given = detail["input"]
    if not (isinstance(given, dict) and given):
        return None
    if detail["type"] == "string_type" and path[-2:-1] == ("map",):
        return f"{path[-1]}.{next(iter(given))}"
    if detail["type"] == "extra_forbidden" and len(path) == 3 and path[0] == "columns":
        return ".".join(path[1:]) if set(given) <= set(keys_of(_kind_at(kind, path[:-1]))) else None
    return None


def _inner(table: Table, path: tuple[str, ...]) -> Any:
    return _inner(table[path[0]], path[1:]) if path else table


def _kind_at(kind: Any, path: tuple[str, ...]) -> type[Settings]:
    for step in path:
        is_settings = isinstance(kind, type) and issubclass(kind, Settings)
        kind = kind.model_fields[step].annotation if is_settings else get_args(kind)[-1]
        if NoneType in get_args(kind):
            kind = get_args(kind)[0]
    found: type[Settings] = kind
    return found


def _explained(detail: ErrorDetails) -> tuple[str, str]:
    kind, value, context = detail["type"], shown(detail["input"]), detail.get("ctx", {})
    if kind == "value_error":
        cause, _, remedy = str(context["error"]).rpartition(". ")
        return f"{cause}.", remedy
    if kind == "literal_error":
        choices = re.findall("'(.*?)'", context["expected"])
        return f"{value} is not one of its choices.", suggest(str(detail["input"]), choices)
    if kind in _KINDS:
        return f"{value} is not {_KINDS[kind][0]}.", _KINDS[kind][1]
    if kind in _BOUNDS:
        bound, cause, wanted = _BOUNDS[kind]
        return f"{value} {cause}.", f"Give {wanted} {context[bound]:,g}."
    return f"{value} cannot be used.", f"{detail['msg']}."
