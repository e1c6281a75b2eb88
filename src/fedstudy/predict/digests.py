"""Whether stored files are still as fedstudy wrote them."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

# The key is a file's path from some folder, with forward slashes.
Digests = dict[str, str]
# Stands for the digest of a table from 0.1.0, which recorded none. All that can be checked is that its last line ends.
UNKNOWN = ""


def digests_of(folder: Path, paths: Iterable[Path]) -> Digests:
    return {path.relative_to(folder).as_posix(): _digest(path) for path in sorted(paths)}


def changed(folder: Path, digests: Mapping[str, str]) -> list[str]:
    """Returns the files that are missing, or no longer the same."""
    return [name for name, digest in digests.items() if not _is_whole(folder / name, digest)]


def _is_whole(path: Path, digest: str) -> bool:
    return path.is_file() and (path.read_bytes().endswith(b"\n") if digest == UNKNOWN else _digest(path) == digest)


def _digest(path: Path) -> str:
    content = path.read_bytes()
    # Git and FTP change the line ends of text, and nothing that it says.
    return hashlib.sha256(content.replace(b"\r\n", b"\n") if path.suffix in (".csv", ".json") else content).hexdigest()
