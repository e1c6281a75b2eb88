"""The part of a study file that every hospital may see."""

from pathlib import Path
from typing import Any

from fedstudy.data.source import Source
from fedstudy.study.loading.document import anchored, steps_of, without_folders
from fedstudy.study.loading.findings import Table, keys_of


def without_sources(document: Table) -> Table:
    """Removes every key that says where or how a site's data is kept. Those can hold paths and secret salts."""
    kept = _without(document, ())
    if isinstance(variants := kept.get("variants"), dict):
        kept["variants"] = {
            name: _without(changes, (), dotted=True) if isinstance(changes, dict) else changes
            for name, changes in variants.items()
        }
    if isinstance(kept.get("vary"), dict):
        kept["vary"] = _without(kept["vary"], (), dotted=True)
    return kept


def _without(table: Table, within: tuple[str, ...], dotted: bool = False) -> Table:
    kept = {}
    for name, value in table.items():
        path = (*within, *(steps_of(name) if dotted else [name]))
        if path[0] != "source" and not (path[0] == "sites" and path[2:] and path[2] in keys_of(Source)):
            kept[name] = _inside(value, path)
    return kept


def _inside(value: Any, path: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_inside(one, path) for one in value]
    return _without(value, path) if isinstance(value, dict) else value


def shared(document: Table) -> Table:
    """Also cuts each remaining path down to a file's name."""
    cut: Table = without_folders("", anchored(without_sources(document), Path()))
    return cut
