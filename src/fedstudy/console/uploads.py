"""Keeps what a browser sends: tables, and the text of TOML files."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from starlette.datastructures import UploadFile

from fedstudy.files import PARTIAL, folder_name
from fedstudy.problems import Problem, StudyError

T = TypeVar("T")


def keep_upload(upload: UploadFile, folder: Path) -> Path:
    """Stores a file in this folder, whatever its name says. It replaces none, since an approval may rest on that."""
    given = PureWindowsPath(upload.filename or "")
    # A name is cut so that it keeps its ending, which says how it is read.
    stem, ending = folder_name(given.stem[:40]) or "table", given.suffix if given.suffix[1:].isalnum() else ""
    if ending.lower() == ".toml":
        raise StudyError(Problem(given.name, "This is a file of settings.", "Choose a table, such as a CSV file."))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, suffix=PARTIAL) as scratch:
            with (arriving := Path(scratch, "upload")).open("wb") as file:
                shutil.copyfileobj(upload.file, file)
            names = (folder / f"{stem}{f'-{number}' * (number > 1)}{ending[:12]}" for number in count(1))
            return arriving.rename(next(path for path in names if not path.exists()))
    except OSError as error:
        cause = f"The file cannot be kept here: {error.strerror}."
        raise StudyError(Problem(str(folder), cause, "Ask your IT staff.")) from None


def read_as_file(content: str | bytes, name: str, read: Callable[[Path], T]) -> T:
    """Reads what was typed as a command would read it from a file. Problems call it `name`."""
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "typed.toml")).write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            return read(path)
        except StudyError as error:
            raise StudyError(*reworded(error, {str(path): name})) from None


def reworded(error: StudyError, words: Mapping[str, str]) -> list[Problem]:
    """Returns an error's problems with a page's words in place of a command's."""
    return [
        replace(
            one, where=in_words(one.where, words), cause=in_words(one.cause, words), remedy=in_words(one.remedy, words)
        )
        for one in error.problems
    ]


def in_words(text: str, words: Mapping[str, str]) -> str:
    for theirs, ours in words.items():
        text = text.replace(theirs, ours)
    return text
