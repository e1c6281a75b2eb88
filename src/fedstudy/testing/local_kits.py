"""Real sites without the network: each has a kit on disk, and every byte goes through its request handler."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fedstudy.hospital.consent.review import Review, review
from fedstudy.hospital.handler import Handler
from fedstudy.study.loading.document import read_toml
from fedstudy.testing.sample_study import write_sites


class LocalKits:
    """Writes a study, and a kit with this policy for each of its sites. It can stand in for a hub's connection."""

    def __init__(self, folder: Path, table: pd.DataFrame | None = None, policy: str = "", **changes: Any) -> None:
        self.folder, self.study = folder, write_sites(folder, table, **changes)
        self.kits = {name: folder / "kits" / name for name in read_toml(self.study)["sites"]}
        for kit in self.kits.values():
            kit.mkdir(parents=True)
            (kit / "policy.toml").write_text(policy, encoding="utf-8")
        self.handlers = {name: Handler(kit) for name, kit in self.kits.items()}

    def review(self, site: str, *changes: str, expires: date | None = None, predictions: bool = False) -> Review:
        return review(
            self.kits[site], site, self.study, list(changes), self.folder / f"{site}.toml", expires, predictions
        )

    def approve(self, *changes: str, sites: Iterable[str] = (), expires: date | None = None) -> Self:
        for site in sites or self.kits:
            self.review(site, *changes, expires=expires).draft.give(self.kits[site])
        return self

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        # The last site answers first, since replies may come in any order.
        return ((site, self.handlers[site].handle(requests[site])) for site in reversed(list(requests)))
