"""Writing files so that a crash loses nothing, and a user's text stays text."""

import csv
import hashlib
import io
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fedstudy.problems import Problem, StudyError

if TYPE_CHECKING:
    import pandas as pd

PARTIAL = ".partial"

# What a spreadsheet would run as a formula, bar plain numbers. A leading quote is doubled, as reading removes one.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)[=+\-@\t\r']")
_UNSAFE_IN_NAME = re.compile(r'[\x00-\x1f<>:"/\\|?*%]|\A\.|[. ]\Z')
# The first letter of a Windows device's name, and the dot of a name that one of fedstudy's own files could have.
_TAKEN = re.compile(
    r"\A(?=(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|\Z)).|\.(?=(html|json|safetensors|svg|partial)\Z)",
    re.IGNORECASE,
)
_LONGEST_NAME, _START_OF_NAME = 255, 60  # bytes. A longer name becomes its start and a hash


def write_whole(path: Path, content: bytes | str) -> None:
    """Writes a file so that after a crash it holds either what it held before or all of `content`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        raise


def _replace(partial: Path, path: Path) -> None:
    """Renames a file, and retries for a second, since Windows refuses while a virus scanner has either open."""
    for _ in range(10):
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(0.1)
    partial.replace(path)


def write_new(path: Path, content: str) -> None:
    """Writes a file that the user has named, and refuses to replace one."""
    if path.exists():
        raise StudyError(Problem(str(path), "This exists already.", "Choose another name with --out, or remove it."))
    with writable(path):
        write_whole(path, content)


@contextmanager
def writable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"This cannot be written: {error.strerror}."
        raise StudyError(Problem(str(path), cause, "Choose another --out.")) from None


def folder_name(name: str) -> str:
    """Turns a name into one path component that any system takes. Different names stay different.

    Letter case is kept, since a study refuses names that differ only in that.
    """
    safe = _escaped(_TAKEN, _escaped(_UNSAFE_IN_NAME, name)).encode()
    if len(safe) > _LONGEST_NAME:
        safe = safe[:_START_OF_NAME] + b"%~" + hashlib.sha256(safe).hexdigest()[:16].encode()
    return safe.decode(errors="ignore")


def named_folder(parent: Path, name: str) -> Path:
    """Returns the folder for a name. If release 0.1.0, which escaped less, made one already, it is that one."""
    former = parent / _escaped(_UNSAFE_IN_NAME, name)
    return former if os.path.isdir(former) else parent / folder_name(name)  # noqa: PTH112  Path raises on a long name


def _escaped(letters: re.Pattern[str], name: str) -> str:
    return letters.sub(lambda found: f"%{ord(found[0]):02X}", name)


def write_table(path: Path, table: "pd.DataFrame") -> None:
    """Writes a CSV file, with a quote before any text that a spreadsheet would run as a formula."""
    guarded = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        texts = table[name].dropna().unique()
        if risky := {text: f"'{text}" for text in texts if _FORMULA.match(str(text))}:
            guarded[name] = table[name].map(risky).fillna(table[name])
    write_whole(path, guarded.to_csv(index=False, lineterminator="\n"))


def read_header(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return next(csv.reader(file), [])


def read_table(path: Path, columns: list[str], numbers: list[str]) -> "pd.DataFrame":
    """Reads what `write_table` wrote. Text stays text, even a site called NA or 007."""
    import pandas as pd

    content, texts = path.read_bytes(), [name for name in columns if name not in numbers]
    table = pd.read_csv(
        io.BytesIO(content),
        usecols=columns,
        dtype=dict.fromkeys(texts, str),
        keep_default_na=False,
        na_values={name: [""] for name in columns if name in numbers},
    )
    for name in texts if b"'" in content else ():
        table[name] = table[name].str.removeprefix("'")
    for column, kind in table.dtypes.items():
        if column in numbers and kind.kind not in "if":
            table[column] = pd.to_numeric(table[column])
    return table
