"""[vary] and [variants]: the sets of changes that make each variant."""

import json
import math
from itertools import product
from pathlib import Path
from typing import Any

from fedstudy.study.loading.document import dotted, is_database_key, is_path
from fedstudy.study.loading.findings import Findings, Table, shown
from fedstudy.study.study import MAIN

MAX_VARIANTS = 500

_SAME_IN_ALL = ("name", "about", "vary", "variants")


def variant_changes(document: Table, findings: Findings) -> dict[str, Table]:
    """Returns the changes by variant name: each set under [variants], crossed with the grid under [vary]."""
    grid = {}
    for key, values in dotted(findings.table("vary", document.get("vary", {}))):
        if not isinstance(values, list) or not values:
            remedy = "List each value to try, in square brackets."
            findings.add(f"vary.{key}", f"{shown(values)} is not a list of values.", remedy)
        elif len({json.dumps(value, default=str) for value in values}) < len(values):
            findings.add(f"vary.{key}", "A value is listed twice.", "List each once.")
        else:
            grid[key] = list(zip(labels(key, values), values, strict=True))
    named = {
        name: dict(dotted(findings.table(f"variants.{name}", changes)))
        for name, changes in findings.table("variants", document.get("variants", {})).items()
    }

    for table, changes in [("vary", grid), *((f"variants.{name}", changes) for name, changes in named.items())]:
        for key in list(changes):
            if key.split(".")[0] in _SAME_IN_ALL:
                findings.add(f"{table}.{key}", "This is the same in every variant.", "Remove it.")
                del changes[key]
            elif changes is not grid and any(overlap(key, other) for other in grid):
                findings.add(f"{table}.{key}", "[vary] sets this key too.", "Keep it in one of the two.")
    count = max(len(named), 1) * math.prod(map(len, grid.values()))
    if count > MAX_VARIANTS:
        findings.add("vary", f"This makes {count:,} variants, and the limit is {MAX_VARIANTS}.", "Vary fewer values.")
        return {MAIN: {}}
    return {
        ",".join(filter(None, [name, *(label for label, _ in cell)])) or MAIN: changes
        | {key: value for key, (_, value) in zip(grid, cell, strict=True)}
        for name, changes in (named or {"": {}}).items()
        for cell in product(*grid.values())
    }


def overlap(key: str, other: str) -> bool:
    """Whether `other`, set later, would undo `key`."""
    return f"{key}.".startswith(f"{other}.")


def labels(key: str, values: list[Any], numbered: bool = True) -> list[str]:
    """Returns `key=value` for each value. A path shows as its file's name, and long or clashing values as numbers."""
    texts = [
        (Path(value).name if is_path(key, value) else value)
        if isinstance(value, str)
        else json.dumps(value, separators=(",", ":"), default=str)
        for value in values
    ]
    # A variant's name is shown and stored, and a URL may hold a password by mistake.
    tables = is_database_key(key) or any(isinstance(value, dict) for value in values)
    if numbered and (tables or len({text.casefold() for text in texts}) < len(texts) or max(map(len, texts)) > 40):
        texts = [f"#{number}" for number in range(1, len(values) + 1)]
    return [f"{key}={text}" for text in texts]
