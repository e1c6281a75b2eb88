"""A study file as plain tables: reading it, and changing it by dotted keys."""

import copy
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedstudy.models.image_network import NAMED_WEIGHTS
from fedstudy.problems import Problem, StudyError
from fedstudy.study.findings import Findings, Table

MAX_BYTES = 5_000_000

_PATH_KEY = re.compile(r"(.*\.)?((source|sites\..+)\.(path|exclude)|model\.weights|methods\..+\.extends)")


def read_toml(path: Path) -> Table:
    try:
        if path.stat().st_size > MAX_BYTES:
            cause = f"This is over {MAX_BYTES // 1_000_000} MB, too large for a TOML file of settings."
            raise StudyError(Problem(str(path), cause, "Check that it is not the data."))
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        problem = Problem(str(path), f"This cannot be read: {error.strerror}.", "Give the path of a TOML file.")
    except UnicodeDecodeError:
        problem = Problem(str(path), "This is not UTF-8 text.", "Save it with the encoding UTF-8.")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        remedy = 'Mend that line. Text needs "straight quotes", decimals a point, and paths / in place of \\.'
        problem = Problem(str(path), f"This is not valid TOML: {error}.", remedy)
    raise StudyError(problem)


def anchored(value: Any, folder: Path, key: str = "") -> Any:
    """With every data path made absolute, wherever it stands: in [source], a site, [vary] or a variant."""
    if isinstance(value, dict):
        return {name: anchored(inner, folder, f"{key}.{name}" if key else name) for name, inner in value.items()}
    if isinstance(value, list):
        return [anchored(inner, folder, key) for inner in value]
    return str(folder / Path(value).expanduser()) if is_path(key, value) else value


def is_path(key: str, value: object) -> bool:
    named = key.endswith(".weights") and value in NAMED_WEIGHTS
    return isinstance(value, str) and bool(_PATH_KEY.fullmatch(key)) and not named


def without_folders(key: str, value: Any) -> Any:
    """As it may stand in the resolved study, which holds no path."""
    if isinstance(value, dict):
        return {name: without_folders(f"{key}.{name}".lstrip("."), inner) for name, inner in value.items()}
    return Path(value).name if is_path(key, value) else value


def parse_changes(assignments: list[str]) -> Table:
    """From the command line's KEY=TOML_VALUE."""
    changes, problems = {}, []
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals and text):
            problems.append(
                Problem(f"--set {assignment}", "This is not KEY=VALUE.", "Write it like training.rounds=5.")
            )
            continue
        try:
            changes[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            # The shell has eaten the quotes around a word.
            changes[key] = text
            if text[0] in "[{\"'":
                remedy = "Put the whole setting in single quotes, like 'evaluation.test_sites=[\"a\"]'."
                problems.append(Problem(f"--set {key}", f"{text} is not a TOML value.", remedy))
    if problems:
        raise StudyError(*problems)
    return changes


def dotted(table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A set of changes. TOML reads an unquoted a.b as a table, which means the same as "a.b"."""
    for name, value in table.items():
        if isinstance(value, dict) and value and "." not in name:
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def changed(document: Table, changes: Mapping[str, Any], findings: Findings) -> Table:
    """Each change replaces the whole value at its key."""
    document = copy.deepcopy(document)
    for key, value in changes.items():
        *path, last = _steps(key)
        table = document
        for step in path:
            table = table.setdefault(step, {}) if isinstance(table, dict) else table
        if isinstance(table, dict):
            table[last] = copy.deepcopy(value)
        else:
            findings.add(key, f"{'.'.join(path)} is not a table, so it has no keys.", "Set it as a whole.")
    return document


def _steps(key: str) -> list[str]:
    return [quoted or bare.strip() for quoted, bare in re.findall(r'"([^"]+)"|([^."]+)', key)] or [key]
