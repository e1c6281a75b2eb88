"""Whether stored files are still as fedstudy wrote them."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

# By each file's path from a folder, with forward slashes.
Digests = dict[str, str]


def digests_of(folder: Path, paths: Iterable[Path]) -> Digests:
    return {path.relative_to(folder).as_posix(): _digest(path) for path in sorted(paths)}


def changed(folder: Path, digests: Mapping[str, str]) -> list[str]:
    """The files that are missing, or no longer the same."""
    return [
        name for name, digest in digests.items() if not (folder / name).is_file() or _digest(folder / name) != digest
    ]


def _digest(path: Path) -> str:
    content = path.read_bytes()
    # Git and FTP change the line ends of text, and nothing that it says.
    return hashlib.sha256(content.replace(b"\r\n", b"\n") if path.suffix in (".csv", ".json") else content).hexdigest()
