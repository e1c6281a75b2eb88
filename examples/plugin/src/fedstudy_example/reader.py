"""A reader only fetches rows. fedstudy recodes and checks them, and applies opt-outs, as it does for any file."""

import json
from pathlib import Path

import pandas as pd

from fedstudy.extend import TableReader


class JsonLines(TableReader):
    """Reads a file that has one JSON object on each line."""

    # A field is a key of [source.options].
    within: str | None = None  # the key under which each line holds its record

    def discloses(self) -> str:
        return "It opens only the file, and keeps only the study's columns."

    def fetch(self, path: Path | None, columns: list[str]) -> pd.DataFrame:
        if path is None:
            raise FileNotFoundError
        with path.open(encoding="utf-8") as lines:
            objects = [json.loads(line) for line in lines if line.strip()]
        table = pd.DataFrame([one[self.within] if self.within else one for one in objects], dtype=object)
        return table[[name for name in columns if name in table]]
