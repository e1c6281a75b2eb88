"""The kit that a hospital's console works in, and the tables that it offers."""

from dataclasses import dataclass
from pathlib import Path

from fedstudy.console.web import Visit, the
from fedstudy.hospital.consent.approval import approvals
from fedstudy.hospital.post import inbox
from fedstudy.hospital.post.inbox import Proposal


@dataclass(frozen=True)
class SiteFolders:
    kit: Path
    site: str
    data: Path

    def proposal(self, visit: Visit) -> Proposal:
        return the(one for one in inbox.proposals(self.kit) if one.study[:16] == visit["study"])

    def tables(self) -> list[Path]:
        """Returns the files of the data folder, and those that an approval names. A form can choose no other."""
        own = sorted(path for path in self.data.glob("[!.]*") if path.suffix.lower() != ".toml")
        named = (name for one in approvals(self.kit) for name in (one.source.path, one.source.exclude) if name)
        return list(filter(Path.is_file, dict.fromkeys([*own, *map(Path, named)])))
