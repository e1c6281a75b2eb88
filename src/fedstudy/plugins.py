"""Finds the models, methods, metrics and readers that other packages add through entry points.

A package lists them in the groups `fedstudy.models`, `fedstudy.methods`, `fedstudy.metrics` and `fedstudy.readers`.
Listing reads only the packages' metadata, and `load` imports only the one that it is asked for. Callers look among
their built-in names first, so a plug-in cannot take one of them over.
"""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from fedstudy.problems import Problem, StudyError, listing

Kind = Literal["model", "method", "metric", "reader"]


class Plugin(NamedTuple):
    """One thing that a package adds, under the name by which a study asks for it."""

    kind: Kind
    name: str
    package: str  # the distribution, as `package_name` spells it
    version: str

    def __str__(self) -> str:
        return f'the {self.kind} "{self.name}" of the plug-in {self.package} {self.version}'

    def error(self, cause: str, remedy: str = "Tell its authors.") -> StudyError:
        """Returns an error whose cause starts with this plug-in's name and goes on with `cause`."""
        return StudyError(Problem(self.package, f"T{str(self)[1:]} {cause}.", remedy))


_policy: ContextVar[tuple[Collection[str], Path] | None] = ContextVar("policy", default=None)
_imported: dict[str, str] = {}  # the version of each package at the time when this process imported it


def package_name(text: str) -> str:
    """Returns the spelling by which pip compares the names of packages."""
    return re.sub(r"[-_.]+", "-", text.strip()).lower()


def installed() -> Mapping[Plugin, EntryPoint]:
    """Lists every plug-in without importing any. The list is read again once a package is installed or removed."""
    return _listed(tuple((folder, Path(folder).stat().st_mtime_ns) for folder in sys.path if Path(folder).exists()))


@lru_cache(maxsize=1)
def _listed(search_path: object) -> dict[Plugin, EntryPoint]:
    every = entry_points()
    return {
        Plugin(kind, entry.name, package_name(entry.dist.name), entry.dist.version): entry
        for kind in get_args(Kind)
        for entry in every.select(group=f"fedstudy.{kind}s")
        if entry.dist
    }


def names(kind: Kind) -> list[str]:
    return sorted({plugin.name for plugin in installed() if plugin.kind == kind})


def find(kind: Kind, name: str) -> Plugin:
    """Returns the one plug-in of this name, without importing it. Raises StudyError if there are none or several."""
    found = sorted(plugin for plugin in installed() if (plugin.kind, plugin.name) == (kind, name))
    if not found:
        cause = f'No installed plug-in has a {kind} called "{name}".'
        raise StudyError(Problem(kind, cause, "Install the package that adds it, or mend the name."))
    if len(found) > 1:
        cause = f'The plug-ins {listing([plugin.package for plugin in found])} each have a {kind} called "{name}".'
        raise StudyError(Problem(kind, cause, "Uninstall all but one of them."))
    return found[0]


def require(recorded: Iterable[Plugin]) -> None:
    """Raises StudyError unless the plug-ins that made a stored file are installed, in any version."""
    present = {plugin[:3] for plugin in installed()} if (recorded := list(recorded)) else set()
    missing = [plugin for plugin in recorded if plugin[:3] not in present]
    if missing:
        errors = (one.error("is needed, and is not installed", f"Install {one.package}.") for one in missing)
        raise StudyError(*(error.problems[0] for error in errors))


def stale(plugin: Plugin) -> str | None:
    """Returns the other version of its package that this process has imported, if there is one."""
    return loaded if (loaded := _imported.get(plugin.package)) != plugin.version else None


def load(kind: Kind, name: str, base: type) -> Any:
    """Imports a plug-in, and returns its subclass of `base` or, for a metric, its instance. Raises StudyError."""
    plugin = find(kind, name)
    if (policy := _policy.get()) and plugin.package not in policy[0]:
        remedy = f'If you trust its code with the patients\' data, list "{plugin.package}" under plugins there.'
        raise plugin.error(f"is not allowed by {policy[1]}", remedy)
    if loaded := stale(plugin):
        cause = f"was installed while this program had version {loaded} loaded"
        raise plugin.error(cause, "Start the program again.")
    _imported[plugin.package] = plugin.version
    try:
        found = installed()[plugin].load()
    except Exception as error:
        remedy = "Install it again with all that it needs, or tell its authors."
        raise plugin.error(f"cannot be imported ({type(error).__name__}: {error})", remedy) from error
    if not (isinstance(found, base) if kind == "metric" else isinstance(found, type) and issubclass(found, base)):
        raise plugin.error(f"is not a {base.__name__} of fedstudy.extend")
    return found


@contextmanager
def only(packages: Collection[str], policy: Path) -> Iterator[None]:
    """Within this block, `load` refuses any package that a site's policy file does not name."""
    token = _policy.set((packages, policy))
    try:
        yield
    finally:
        _policy.reset(token)


def as_record(plugins: Iterable[Plugin]) -> dict[str, dict[str, Any]]:
    """Returns them as they are stored, such as {"acme": {"version": "1.0", "model": ["lda"]}}."""
    record: dict[str, dict[str, Any]] = {}
    for kind, name, package, version in sorted(set(plugins)):
        record.setdefault(package, {"version": version}).setdefault(kind, []).append(name)
    return record


def from_record(record: Mapping[str, Mapping[str, Any]]) -> list[Plugin]:
    return sorted(
        Plugin(kind, name, package, own["version"])
        for package, own in record.items()
        for kind in get_args(Kind)
        for name in own.get(kind, ())
    )
