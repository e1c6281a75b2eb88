"""How two stored studies differ, key by key."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from fedstudy.formats import Fields

UNRECORDED = "not recorded"  # stands for a setting that an earlier format did not store. It is never compared
_ORDERED = ("columns", "methods", "variants")  # the tables whose order changes a run

_Path = tuple[str, ...]


class Difference(NamedTuple):
    key: str
    before: str
    after: str

    def __str__(self) -> str:
        if self.before.startswith("{") and self.after == _shown(None):
            return f"{self.key} was taken out"
        return f"{self.key} was {self.before}, and is now {self.after}"


def differences(before: Fields, after: Fields) -> list[Difference]:
    """Compares two results of `Study.resolved`. A difference that variants or candidates share is given once."""
    variants = before["variants"].keys() & after["variants"].keys()
    scopes: dict[Difference, list[str]] = {}
    for path, old, new in _walk(before, after, ()):
        variant = path[1] if path[0] == "variants" and len(path) > 2 else ""
        path = path[2:] if variant else path
        # Past select, its stage, candidates, the label, and tried or chosen, a candidate's keys are those of an arm.
        inherited = path[0] == "select" and Difference(".".join(("methods", *path[5:])), old, new)
        if not (inherited and variant in scopes.get(inherited, [])):
            scopes.setdefault(Difference(".".join(path), old, new), []).append(variant)
    return [
        one if set(names) in ({""}, variants) else one._replace(key=f"{one.key} (in {', '.join(names)})")
        for one, names in scopes.items()
    ]


def table_differences(key: str, before: Fields, after: Fields) -> list[Difference]:
    """Compares two tables of settings that stand under `key`."""
    return [Difference(".".join(path), old, new) for path, old, new in _walk(before, after, (key,))]


def _walk(before: Any, after: Any, path: _Path) -> Iterator[tuple[_Path, str, str]]:
    if before == UNRECORDED and path[-1] in ("base", "candidates"):
        return
    if path[-1:] == ("select",) and isinstance(before, list) and isinstance(after, list):
        before, after = ({str(at): stage for at, stage in enumerate(stages, 1)} for stages in (before, after))
    if path[-2:] == ("data", "include") and isinstance(before, list) and isinstance(after, list):
        before, after = ({str(at): one for at, one in enumerate(criteria, 1)} for criteria in (before, after))
    if path == ("keys",):
        before, after = before or {}, after or {}
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from _walk(before.get(name), after.get(name), (*path, name))
        old, new = [name for name in before if name in after], [name for name in after if name in before]
        if path and path[-1] in _ORDERED and old != new:
            yield path, f"in the order {', '.join(old)}", f"in the order {', '.join(new)}"
    elif before != after:
        yield path, _shown(before), _shown(after)


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(_without_gaps(value), ensure_ascii=False)


def _without_gaps(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {name: _without_gaps(inner) for name, inner in value.items() if inner is not None}
