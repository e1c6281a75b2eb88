"""The audit log: one line of JSON to an event, each with the hash of the line before.

A chain cannot show that its end was cut off. So a second file holds the last hash, and so do the results of a run.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, ClassVar, Literal

from pydantic import BaseModel

from fedstudy.hospital.kit_files import KitFile, changing
from fedstudy.hospital.log.audit_upgrades import UPGRADES
from fedstudy.problems import Problem, StudyError
from fedstudy.transport import HubName
from fedstudy.version import VERSION

LOG, _HEAD = "audit.log", "audit.head"
_KEEP = "Keep the file as it is, and tell your data protection officer."

Event = Literal[
    "proposed", "declined", "approved", "withdrawn", "answered", "refused", "failed", "ended", "received", "pinned",
    "unpinned",
]  # fmt: skip


class Terms(BaseModel):
    """What an approval covers, for whoever reads the log years later."""

    title: str
    aim: str
    hub: HubName | None = None
    sites: list[str]
    file: str
    source: list[str] = []  # in words: any database, query and long table
    opt_outs: str | None = None
    columns: list[str]
    images: bool
    plugins: list[str] = []  # in words, with their versions


class Entry(KitFile):
    upgrades: ClassVar = UPGRADES

    event: Event
    study: str | None = None  # its hash
    run: str | None = None
    variant: str | None = None
    arm: str | None = None
    task: str | None = None
    release: str | None = None  # the class of what left
    masked: bool | None = None
    leaves: str | None = None  # what it was, in plain words
    seen: str | None = None  # by whom, in plain words
    patients: int | None = None  # whose records the site read, as it agreed to take part
    held_back: str | None = None  # how many patients or values it then left out, to keep two runs apart
    opt_outs: str | None = None  # how many ids its list then had, and how many were found
    size: int | None = None  # of the reply, in bytes
    digest: str | None = None  # of the reply
    note: str | None = None
    by: str | None = None  # who approved, declined or withdrew
    terms: Terms | None = None  # of an approval
    version: str = VERSION
    number: int = 0
    time: str = ""
    previous: str = ""


class _Head(KitFile):
    number: int = 0
    digest: str = ""


def _hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def _parsed(kit: Path, line: bytes) -> Entry | None:
    return Entry.parse(line, kit / LOG) if line.endswith(b"\n") else None


def _last_line(log: BinaryIO) -> bytes:
    """Reads ever further back, since an approval lists every column and so a line can be of any length."""
    size, reach = log.seek(0, os.SEEK_END), 1 << 12
    while True:
        log.seek(max(size - reach, 0))
        lines = log.readlines()
        if len(lines) > 1 or reach >= size:
            return lines[-1] if lines else b""
        reach *= 16


def append(kit: Path, entry: Entry) -> str:
    """Returns the new line's hash, once it is on disk. The line chains to audit.head, so damage stays visible."""
    with changing(kit), (kit / LOG).open("a+b") as log:
        head = _Head.read_or_new(kit / _HEAD)
        last = _last_line(log)
        # A kill between the two writes leaves the head one line behind.
        if (found := _parsed(kit, last)) and found.previous == head.digest and found.number == head.number + 1:
            head = _Head(number=found.number, digest=_hash(last))
        time = datetime.now(UTC).isoformat(timespec="seconds")
        entry = entry.model_copy(update={"number": head.number + 1, "time": time, "previous": head.digest})
        line = json.dumps(entry.fields(exclude_none=True), separators=(",", ":")).encode() + b"\n"
        log.write(line if last.endswith(b"\n") or not last else b"\n" + line)
        log.flush()
        os.fsync(log.fileno())
        _Head(number=entry.number, digest=_hash(line)).write(kit / _HEAD)
    return _hash(line)


def _lines(kit: Path) -> Iterator[bytes]:
    if (kit / LOG).exists():
        with (kit / LOG).open("rb") as log:
            yield from log


def entries(kit: Path) -> Iterator[Entry | None]:
    """Returns each entry, and None for a line that cannot be read."""
    return (_parsed(kit, line) for line in _lines(kit))


def broken(kit: Path, cause: str) -> StudyError:
    return StudyError(Problem(str(kit / LOG), f"The audit log fails verification. {cause}", _KEEP))


def verify(kit: Path, witnesses: Mapping[str, str]) -> tuple[int, str]:
    """Returns the number of entries and the last hash. `witnesses` are hashes that the log must hold, by holder."""
    with changing(kit):
        head, last, number = _Head.read_or_new(kit / _HEAD), "", 0
        sought = {digest: holder for holder, digest in {_HEAD: head.digest, **witnesses}.items() if digest}
        for number, line in enumerate(_lines(kit), 1):
            entry = _parsed(kit, line)
            if entry is None:
                raise broken(kit, f"Line {number:,} is not an entry.")
            if (entry.number, entry.previous) != (number, last):
                cause = f"Line {number:,} does not follow from the one before: one was changed, moved or removed."
                raise broken(kit, cause)
            last = _hash(line)
            sought.pop(last, None)
    if number < head.number:
        raise broken(kit, f"It has {number:,} entries, and {head.number:,} were written: its end was cut off.")
    if sought:
        raise broken(kit, f"It lacks the entry that {min(sought.values())} records, so it was changed or cut short.")
    if number > head.number + 1 or (number and not head.number):
        raise broken(kit, f"It has {number:,} entries, and {_HEAD} records {head.number:,}.")
    return number, last
