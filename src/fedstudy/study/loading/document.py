"""A study file as plain tables: reading it, and changing it by dotted keys."""

import copy
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedstudy.data.cells import as_text
from fedstudy.data.database_keys import SQLITE
from fedstudy.files import folder_name
from fedstudy.models.imaging.image_network import NAMED_WEIGHTS
from fedstudy.preprocess.images.network_pin import HUB_PREFIX, names_a_path
from fedstudy.problems import Problem, StudyError
from fedstudy.study.loading.findings import Findings, Table

MAX_BYTES = 5_000_000

_PATH_KEY = re.compile(
    r"(.*\.)?((source(\.tables\..+)?|sites\..+)\.(path|exclude)|model\.weights|methods\..+\.(extends|saved))"
)
_DATABASE_KEY = re.compile(r"(.*\.)?(source(\.tables\..+)?|sites\..+)\.(url|query|password_from)")

_CURLY = "“”„‘’‚«»"  # noqa: RUF001
# The first pattern that matches explains a syntax error. It sees tomllib's message, then the line with ^^ at the fault.
_SLIPS = [
    (r"\n\^\^(\{\\rtf|```)", "This is rich text or Markdown", "Save only the settings, as plain text."),
    (r"^Cannot (overwrite|declare|mutate|redefine)|^Duplicate", "A key or table is given twice", "Keep one."),
    (
        rf"\^\^[{_CURLY}]|^(Illegal|Unterminated|Unclosed|Expected \"').*\n.*[{_CURLY}]",
        "There is a curly quote",
        'Type "straight quotes", in a plain text editor.',
    ),
    (
        r"\^\^[\u00a0\u2000-\u200f\u202a-\u202f\u2060\u3000\ufeff]",
        "There is a special space or an invisible mark",
        "Copied text brings these. Type that part of the line again.",
    ),
    (
        r'^(Unescaped|Invalid hex|Escaped character)|\\"\s*\^\^$',
        "There is a backslash inside double quotes",
        "Put a Windows path or a pattern in 'single quotes'.",
    ),
    (r"\d\^\^,\d|\d,\d+\s*\^\^", "There is a comma in a number", "Write numbers like 0.5 and 1000."),
    (r"\^\^[−–]\d", "There is a dash in place of a minus", "Type it as -."),
    (r"\d\s*\^\^%", "There is a percentage", "Write it as a share, such as 0.2."),
    (r"\^\^-?\.\d", "A number starts with its point", "Write it like 0.5."),
    (r"\b0\^\^\d", "A number starts with 0", "Put a code in quotes, or drop the zeros."),
    (r"\^\^(True|TRUE|False|FALSE)\b", "True or false has capitals", "Write it in lower case."),
    (r"^Invalid value.*\n.*\^\^\s*(#|$)", "A key has no value", "Give it one, or delete the line."),
    (r"^Invalid value.*\n.*\^\^[\w./~\\]", "There is text without quotes", 'Write it like "text".'),
    (r"^Expected '='.*\n.*\^\^:", "There is a colon in place of =", "Write key = value."),
    (
        r"^(Invalid initial|Unclosed inline).*\n.*\^\^\s*(\}|#|$)",
        "A table in { } is left open, or ends with a comma",
        "Keep it on one line, with no comma before the }.",
    ),
    (
        r"^(Expected '[=\]]'|Invalid (statement|initial)).*\n.*\^\^.*[=\]]",
        "A name has a space, an accent or a sign",
        'Put it in quotes, like "blood pressure".',
    ),
]


def read_toml(path: Path) -> Table:
    try:
        if path.stat().st_size > MAX_BYTES:
            cause = f"This is over {MAX_BYTES // 1_000_000} MB, too large for a TOML file of settings."
            raise StudyError(Problem(str(path), cause, "Check that it is not the data."))
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        problem = Problem(str(path), f"This cannot be read: {error.strerror}.", "Give the path of a TOML file.")
    except UnicodeDecodeError:
        problem = Problem(str(path), "This is not UTF-8 text.", "Save it with the encoding UTF-8.")
    except (ValueError, RecursionError) as error:
        problem = Problem(str(path), *_syntax_error(str(error), text))
    raise StudyError(problem)


def _syntax_error(message: str, text: str) -> tuple[str, str]:
    """Returns the cause and the remedy. The line is not quoted, since the file may be the data."""
    lines = text.split("\n")
    place = re.search(r"at line (\d+), column (\d+)\)$", message)
    line, column = map(int, place.groups()) if place else (len(lines), len(lines[-1]) + 1)
    marked = f"{message}\n{lines[line - 1][: column - 1][-200:]}^^{lines[line - 1][column - 1 :][:200]}"
    for pattern, cause, remedy in _SLIPS:
        if re.search(pattern, marked):
            return f"{cause} (line {line}, column {column}), which is not valid TOML.", remedy
    remedy = 'Mend that line. Text needs "straight quotes", decimals a point, and paths / in place of \\.'
    return f"This is not valid TOML: {message}.", remedy


def as_toml(value: Any, key: str = "") -> Any:
    """Returns a copy of a Python value as a TOML file would give it. A key that is None is left out."""
    if isinstance(value, Mapping):
        named = ((as_text(name), inner) for name, inner in value.items() if inner is not None)
        return {name: as_toml(inner, f"{key}.{name}".lstrip(".")) for name, inner in named}
    if isinstance(value, np.generic | np.ndarray | pd.Index | pd.api.extensions.ExtensionArray):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [as_toml(inner, key) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | int | float):
        return value
    remedy = "Give it with data=." if isinstance(value, pd.DataFrame) else "Use text, numbers, lists and dicts."
    raise StudyError(Problem(key, f"A study cannot hold a value of type {type(value).__name__}.", remedy))


def anchored(value: Any, folder: Path, key: str = "") -> Any:
    """Makes every path absolute, wherever it stands: in [source], a site, [vary] or a variant."""
    if isinstance(value, dict):
        return {name: anchored(inner, folder, f"{key}.{name}" if key else name) for name, inner in value.items()}
    if isinstance(value, list):
        return [anchored(inner, folder, key) for inner in value]
    if is_database_key(key) and isinstance(value, str) and (found := SQLITE.fullmatch(value)):
        return found[1] + str(anchored(found[2], folder, "source.path"))
    if _names_network(key, value) and not names_a_path(value) and os.path.exists(folder / value):  # noqa: PTH110
        if "/" in value:
            remedy = f'Write "./{value}" for the folder, or "{HUB_PREFIX}{value}" for the Hub.'
            raise StudyError(Problem(key, "This names a folder here, and could name a network on the Hub.", remedy))
    elif not is_path(key, value):
        return value
    if re.search(r"[\0\b\t\n\f\r]", value):
        cause = "In double quotes, a backslash and the letter after it, such as \\n or \\t, are a control character."
        raise StudyError(Problem(key, cause, "Put the path in 'single quotes', or write / in place of \\."))
    # A study from Windows has the other slash. Path.expanduser would raise on a name such as ~ward.csv.
    return str(folder / os.path.expanduser(value.replace("\\", "/")))  # noqa: PTH111


def with_kept_cards(value: Any, folder: Path, key: str = "") -> Any:
    """Points each saved model at the copy of its card that is kept under this folder."""
    if isinstance(value, dict):
        return {name: with_kept_cards(inner, folder, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
    if isinstance(value, list):
        return [with_kept_cards(inner, folder, key) for inner in value]
    found = re.fullmatch(r"(.*\.)?methods\.(.+)\.saved", key)
    return str(folder / kept_card(found[2], Path(value))) if found and isinstance(value, str) else value


def kept_card(arm: str, saved: Path) -> Path:
    """Returns the folder, relative to a hospital's copy of the study, that holds the card of an arm's saved model."""
    return Path("given", folder_name(arm), saved.name.replace("..", "%2E%2E") or "%")


def _names_network(key: str, value: object) -> bool:
    return isinstance(value, str) and bool(value) and f".{key}".endswith(".preprocess.embedding")


def is_path(key: str, value: object) -> bool:
    if _names_network(key, value):
        return names_a_path(str(value))
    named = key.endswith(".weights") and value in NAMED_WEIGHTS
    return isinstance(value, str) and bool(_PATH_KEY.fullmatch(key)) and not named


def is_database_key(key: str) -> bool:
    return bool(_DATABASE_KEY.fullmatch(key))


def without_folders(key: str, value: Any) -> Any:
    """Cuts each path down to its file's name, since the resolved study holds no path."""
    if isinstance(value, dict):
        return {name: without_folders(f"{key}.{name}".lstrip("."), inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [without_folders(key, inner) for inner in value]
    return Path(value).name if is_path(key, value) else value


def parse_changes(assignments: list[str]) -> Table:
    """Turns the command line's KEY=TOML_VALUE into changes by dotted key."""
    changes, problems = {}, []
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            remedy = "Write it like training.rounds=5."
            problems.append(Problem(f"--set {assignment}", "This is not KEY=VALUE.", remedy))
            continue
        try:
            changes[key] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            # The shell has eaten the quotes around a word.
            changes[key] = text
            if text[0] in _CURLY:
                problems.append(Problem(f"--set {key}", "This has curly quotes.", 'Type "straight quotes".'))
            elif text[0] in "[{\"'":
                remedy = "Put the whole setting in single quotes, like 'evaluation.test_sites=[\"a\"]'."
                problems.append(Problem(f"--set {key}", f"{text} is not a TOML value.", remedy))
    if problems:
        raise StudyError(*problems)
    return changes


def dotted(table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a set of changes by dotted key. TOML reads an unquoted a.b as a table, which means the same as "a.b"."""
    for name, value in table.items():
        if isinstance(value, dict) and value and "." not in name:
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def changed(document: Table, changes: Mapping[str, Any], findings: Findings) -> Table:
    """Returns a copy of the document in which each change has replaced the whole value at its key."""
    document = copy.deepcopy(document)
    for key, value in changes.items():
        *path, last = steps_of(key)
        table = document
        for step in path:
            table = table.setdefault(step, {}) if isinstance(table, dict) else table
        if isinstance(table, dict):
            table[last] = copy.deepcopy(value)
        else:
            findings.add(key, f"{'.'.join(path)} is not a table, so it has no keys.", "Set it as a whole.")
    return document


def steps_of(key: str) -> list[str]:
    """Splits a dotted key into its names."""
    return [quoted or bare.strip() for quoted, bare in re.findall(r'"([^"]+)"|([^."]+)', key)] or [key]
