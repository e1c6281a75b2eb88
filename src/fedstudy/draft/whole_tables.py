"""Reads whole tables to draft from, and gives the keys of [source] that read them the same way again."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedstudy.codes import code
from fedstudy.data.readers.files.layout import Wanted
from fedstudy.data.readers.files.table_file import read_table
from fedstudy.data.source import Source
from fedstudy.draft.roles import File
from fedstudy.problems import Problem, StudyError


def check_encoding(encoding: str | None) -> list[Problem]:
    try:
        Source(encoding=encoding)
    except ValidationError:
        return [Problem("--encoding", "There is no such encoding.", 'Try "cp1252" or "utf-16".')]
    return []


def reading_keys(encoding: str | None, sheet: str | None) -> dict[str, Any]:
    return ({"encoding": encoding} if encoding else {}) | ({"sheet": sheet} if sheet else {})


def read_files(
    data: Sequence[Path], reading: dict[str, Any], likely: Iterable[str], needed: Mapping[str, str]
) -> list[File]:
    """Reads the files, finding each header by the `likely` names. `needed` maps options to the columns they name."""
    files: list[File] = []
    problems: list[Problem] = []
    wanted = Wanted(set(map(code, likely)), everything=True)
    for path in data:
        try:
            files.append(File.of(read_table(Source(path=str(path.absolute()), **reading), wanted)))
        except StudyError as error:
            problems += map(_with_options, error.problems)
            continue
        problems += files[-1].table.problems
        problems += [problem for option, name in needed.items() for problem in files[-1].lacks(name, option)]
    if problems:
        raise StudyError(*problems)
    return files


def _with_options(problem: Problem) -> Problem:
    """Names options in place of keys, since there is no study file yet to set keys in."""
    cause, remedy = (re.sub("`(encoding|sheet)`", r"--\1", text) for text in (problem.cause, problem.remedy))
    return Problem(problem.where, cause, remedy)


def decimal_key(file: File) -> dict[str, Any]:
    # Written out wherever the evidence for it might lie in a column that the study leaves out.
    stated = file.decimal == "," or (file.decimal is not None and file.table.regional)
    return {"decimal": file.decimal} if stated else {}


def relative(path: Path, out: Path) -> str:
    whole = path.parent.resolve() / path.name
    try:
        return Path(os.path.relpath(whole, out.parent.resolve())).as_posix()
    except ValueError:  # on another drive
        return whole.as_posix()
