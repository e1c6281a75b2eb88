"""The folder that the coordinator's console works in, and its drafts."""

import hashlib
import secrets
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from starlette.exceptions import HTTPException

from fedstudy.problems import StudyError
from fedstudy.study.loading.document import read_toml
from fedstudy.transport import Hub, read_hub

STUDY = "study.toml"


class DraftFile(NamedTuple):
    path: Path
    is_own: bool  # whether the console made it, and so may delete it

    @property
    def id(self) -> str:
        return hashlib.sha256(bytes(self.path)).hexdigest()[:16]

    @property
    def title(self) -> str:
        with suppress(StudyError):
            return str(read_toml(self.path).get("name") or self.path.name)
        return self.path.name

    @property
    def stamp(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()

    @property
    def changed(self) -> datetime:
        return datetime.fromtimestamp(self.path.stat().st_mtime, UTC)


@dataclass(frozen=True)
class Workspace:
    folder: Path

    @property
    def own(self) -> Path:
        """Holds all that the console writes: drafts with their tables, the records of runs, and results."""
        return self.folder / "console"

    @property
    def has_hub(self) -> bool:
        return (self.folder / Hub.file).exists()

    @property
    def hub(self) -> Hub:
        if not self.has_hub:
            raise HTTPException(404)
        return read_hub(self.folder)

    def drafts(self) -> list[DraftFile]:
        """Returns the console's drafts and the folder's own study files, the newest first."""
        found = [DraftFile(path, is_own=True) for path in (self.own / "drafts").glob(f"*/{STUDY}")]
        found += [DraftFile(path, is_own=False) for path in self.folder.glob("*.toml") if _is_study(path)]
        return sorted(found, key=lambda one: one.changed, reverse=True)

    def new_draft(self) -> DraftFile:
        return DraftFile(self.own / "drafts" / secrets.token_hex(8) / STUDY, is_own=True)


def _is_study(path: Path) -> bool:
    with suppress(StudyError):
        return {"name", "data"} <= read_toml(path).keys()
    return False
