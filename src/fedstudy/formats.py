"""Stored files are upgraded as they are read, so the rest of the code sees only the newest format of each."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedstudy.problems import Problem, StudyError

Fields = dict[str, Any]
Upgrade = Callable[[Fields], Fields]


def upgraded(fields: Fields, upgrades: Sequence[Upgrade], path: Path) -> Fields:
    """The fields of the file at `path` in the newest format. `upgrades[N - 1]` turns format N into N + 1.

    Raises KeyError, TypeError or ValueError if they are of no format at all.
    """
    found, newest = fields["format"], len(upgrades) + 1
    if found > newest:
        raise StudyError(Problem(str(path), "A newer version of fedstudy wrote this.", "Upgrade fedstudy."))
    if found < 1:
        raise ValueError("Formats are numbered from 1")
    for upgrade in upgrades[found - 1 :]:
        fields = upgrade(fields)
    return fields | {"format": newest}
