"""Identifies the hub that a kit belongs to."""

from dataclasses import dataclass
from pathlib import Path

from fedstudy.transport.certificates import ROOT, fingerprint
from fedstudy.transport.folders import Hub, Kit, read_kit


@dataclass(frozen=True)
class HubName:
    address: str
    root: str  # the fingerprint of its root certificate, which no other hub has

    @classmethod
    def of(cls, folder: Hub | Kit) -> "HubName":
        return cls(f"{folder.host}:{folder.port}", fingerprint(folder.flare / ROOT))

    def __str__(self) -> str:
        return f"{self.address} (root certificate {self.root})"


def hub_of(kit: Path) -> HubName | None:
    """Returns the kit's hub, or None if the folder is no kit."""
    return HubName.of(read_kit(kit)) if (kit / Kit.file).exists() else None
