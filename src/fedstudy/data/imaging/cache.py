"""One source's images, decoded once into files that are mapped into memory a batch at a time."""

import glob
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from fedstudy.arrays import Objects
from fedstudy.cores import job_count
from fedstudy.data.imaging.decoders import read_original
from fedstudy.data.imaging.embedding_cache import keep_only
from fedstudy.data.imaging.originals import Files, Rendering, Survey, UnusableError
from fedstudy.data.modalities import UNREADABLE, Kind
from fedstudy.data.source import Source
from fedstudy.files import write_whole
from fedstudy.problems import Problem, StudyError

FORMAT = 2
MAX_DAYS = 30  # a source's decoded images are deleted this long after it was last read
_PREFIX = "images-"
_MOST_THREADS = 8
_DATA_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:)(.+)", re.MULTILINE)


def usual_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("FEDSTUDY_CACHE") or user_cache_path("fedstudy"))


@contextmanager
def temporary_cache() -> Iterator[Path]:
    """Yields a folder for decoded images, and deletes it afterwards. Windows needs its files to be closed first."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        finally:
            for images in list(_OPEN):
                if images.cache == Path(folder):
                    images.close()


class Entry(NamedTuple):
    """What decoding found out about one image."""

    digest: str
    facts: dict[str, float]
    reason: str = ""  # why it cannot be used
    cause: str = ""
    remedy: str = ""
    unmasked: str = ""  # the digest of a scan without its mask
    cells: list[tuple[int, int]] | None = None  # where a whole slide's tiles are


class _Stack:
    """One rendering of every image, end to end in one file."""

    def __init__(self, path: Path, shapes: list[list[int]], dtype: str) -> None:
        # The file stays open, since another run may delete or replace it.
        self._file = path.open("rb")
        self.close = weakref.finalize(self, self._file.close)
        self.shapes, self._dtype = np.array(shapes, dtype=np.int64).reshape(-1, 3), dtype
        self._starts = np.append(0, self.shapes.prod(axis=1).cumsum())

    def read(self, slots: Sequence[int]) -> list[NDArray[Any]]:
        # A lasting map would keep every page that was ever read in the process's memory.
        whole = np.asarray(np.memmap(self._file, self._dtype, "r"))
        return [whole[self._starts[at] : self._starts[at + 1]].reshape(self.shapes[at]).copy() for at in slots]


class ImageSet:
    """One source's images, with what decoding found in each."""

    def __init__(
        self, kind: Kind, files: list[Files], renderings: Collection[Rendering], cache: Path, home: str
    ) -> None:
        """`home` names the source. Its earlier decodings are deleted, so that nobody who opted out stays in them."""
        self.kind, self.files, self.cache = kind, files, cache
        self.folder = _folder(cache, kind, home)
        libraries = [version(name) for name in ("imagecodecs", "nibabel", "pillow", "pydicom", "simpleitk", "tifffile")]
        libraries += [version("openslide-bin")] if files and files[0].cut else []
        paths = [path for one in files for path in (one.image, one.mask) if path]
        stamps = {path: _hash(_stamps(path)) for path in set(paths)}
        cuts = [repr(one.cut) for one in files if one.cut]
        self._key = _hash([FORMAT, libraries, list(map(stamps.get, paths)), cuts])
        self._stacks: dict[Rendering, _Stack] = {}
        self.entries: list[Entry] = []
        self.remembered: dict[str, Any] = {}  # what others compute from the images, such as embeddings
        _OPEN.add(self)
        with self._locked():
            _prune(cache, self.folder, self._key)
            if self._path("entries").exists():
                self.entries = [Entry(*one) for one in json.loads(self._path("entries").read_bytes())]
            if any(self._reads_now(*each) for each in zip(files, self.entries, strict=False)):
                _prune(cache, self.folder, ".")
                self.entries = []
            self._open(renderings)
            keep_only(self.folder, {entry.digest for entry in self.entries})

    def close(self) -> None:
        self.remembered.clear()
        for stack in self._stacks.values():
            stack.close()

    def _reads_now(self, files: Files, entry: Entry) -> bool:
        """Says whether an unreadable file now reads otherwise, as after a network fault or a change of permissions."""
        return entry.reason == UNREADABLE and self._decoded(files, [])[0] != entry

    def stack(self, rendering: Rendering) -> _Stack:
        if rendering not in self._stacks:
            with self._locked():
                self._open([rendering])
        return self._stacks[rendering]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.cache.mkdir(parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            with FileLock(self.folder / ".lock"):
                yield
        except OSError as error:
            cause = f"Decoded images cannot be stored here: {error.strerror}."
            raise StudyError(Problem(str(self.cache), cause, "Make room, or set FEDSTUDY_CACHE to a folder.")) from None

    def _path(self, what: Rendering | str, suffix: str = "json") -> Path:
        return self.folder / f"{self._key}-{_hash(repr(what))}.{suffix}"

    def _open(self, renderings: Collection[Rendering]) -> None:
        lacking = [one for one in renderings if not (self._path(one).exists() and self._path(one, "bin").exists())]
        if lacking or not self.entries:
            self._decode(lacking)
        for one in renderings:
            dtype = "uint8" if self.kind == "image" else "float16"
            self._stacks[one] = _Stack(self._path(one, "bin"), json.loads(self._path(one).read_bytes()), dtype)

    def _decode(self, renderings: list[Rendering]) -> None:
        entries, shapes = [], [list[tuple[int, ...]]() for _ in renderings]
        threads = min(job_count(), _MOST_THREADS)
        block = threads * (32 if self.kind == "image" else 1)
        with ExitStack() as open_files, ThreadPoolExecutor(threads) as pool:
            outputs = [open_files.enter_context(self._path(one, "bin").open("wb")) for one in renderings]
            for first in range(0, len(self.files), block):
                some = self.files[first : first + block]
                for entry, arrays in pool.map(lambda files: self._decoded(files, renderings), some):
                    entries.append(entry)
                    for output, own, array in zip(outputs, shapes, arrays, strict=True):
                        output.write(array.tobytes())
                        own.append(array.shape)
            for output in outputs:
                output.flush()
                os.fsync(output.fileno())
        if self.entries and [one.digest for one in self.entries] != [one.digest for one in entries]:
            raise StudyError(Problem("source.path", "Some images have changed since they were read.", "Run again."))
        self.entries = entries
        write_whole(self._path("entries"), json.dumps(entries))
        for one, own in zip(renderings, shapes, strict=True):
            write_whole(self._path(one), json.dumps(own))

    def _decoded(self, files: Files, renderings: list[Rendering]) -> tuple[Entry, list[NDArray[Any]]]:
        try:
            original = read_original(self.kind, files)
        except UnusableError as error:
            return Entry("", {}, error.reason, error.cause, error.remedy), [np.zeros((0, 0, 0))] * len(renderings)
        if isinstance(original, Survey):
            return Entry("", {}, cells=original.cells), []
        try:
            entry = Entry(original.digest(), original.facts(), unmasked=original.digest(False) if files.mask else "")
            return entry, [original.render(one) for one in renderings]
        except UnusableError as error:
            # The study's settings are at fault, so this is not cached as a fact about the file.
            raise StudyError(Problem(str(files.image), error.cause, error.remedy)) from None


_OPEN = weakref.WeakSet[ImageSet]()


@dataclass(frozen=True, slots=True)
class Image:
    """One record's picture or scan."""

    among: ImageSet
    slot: int
    row: int  # its row in the manifest, or 0 if it came from a folder
    curve: tuple[float, ...] = ()  # what a simulated scanner turns evenly spaced intensities into
    name: str = ""  # as its manifest or folder has it

    @property
    def entry(self) -> Entry:
        return self.among.entries[self.slot]

    @property
    def files(self) -> Files:
        return self.among.files[self.slot]


def by_set(images: Objects) -> Iterator[tuple[ImageSet, list[int], list[int]]]:
    """Groups images by their set, and gives their places among `images` and their slots in the set."""
    places: dict[ImageSet, list[int]] = {}
    for at, image in enumerate(images.tolist()):
        places.setdefault(image.among, []).append(at)
    return ((among, own, [images[at].slot for at in own]) for among, own in places.items())


def rendered(images: Objects, rendering: Rendering) -> list[NDArray[Any]]:
    arrays: dict[int, NDArray[Any]] = {}
    for among, places, slots in by_set(images):
        arrays |= zip(places, among.stack(rendering).read(slots), strict=True)
    return [arrays[at] for at in range(len(images))]


def digests(images: Objects) -> NDArray[np.bytes_]:
    return np.array([image.entry.digest for image in images.tolist()], dtype="S64")


def unmasked_digests(images: Objects) -> NDArray[np.bytes_]:
    """Returns digests that ignore masks, since one scan with two masks is two records of one patient."""
    return np.array([image.entry.unmasked or image.entry.digest for image in images.tolist()], dtype="S64")


def home_of(source: Source, surveyed: bool = False) -> str:
    """Names a source in the cache. Whole slides are `surveyed` apart from their tiles."""
    return f"{source.path} {source.sheet}" + " slides" * surveyed


def _folder(cache: Path, kind: Kind, home: str) -> Path:
    return cache / f"{_PREFIX}{_hash([kind, home])}"


def erase(cache: Path, source: Source) -> None:
    """Deletes a source's decoded images and their embeddings."""
    for kind, surveyed in product(get_args(Kind), (False, True)):
        if (folder := _folder(cache, kind, home_of(source, surveyed))).exists():
            shutil.rmtree(folder)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _stamps(path: Path) -> list[object]:
    """Returns the sizes and times of all the files that an image is read from, which change with its content."""
    try:
        parts = [path, *sorted(path.iterdir())] if path.is_dir() else [path]
        if path.suffix.lower() in (".mhd", ".nhdr"):
            named = [path.parent / os.fsdecode(name.strip()) for name in _DATA_FILE.findall(path.read_bytes())]
            # Else it is a list or a pattern of files.
            parts += [other for other in named if other.is_file()] or sorted(path.parent.iterdir())
        if path.suffix.lower() in (".mrxs", ".vms", ".vmu"):
            # These only point to the pixels, in a folder or in files of their own name.
            parts += sorted(path.with_suffix("").glob("*")) or sorted(path.parent.glob(f"{glob.escape(path.stem)}*"))
        found = (part.stat() for part in parts if part is path or part.exists())
        return [str(path), *((one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in found)]
    except (OSError, ValueError):
        return [str(path)]


def _prune(cache: Path, own: Path, key: str) -> None:
    os.utime(own)
    for path in own.iterdir():
        if not path.name.startswith((key, ".")):
            with suppress(OSError):
                path.unlink()
    for folder in cache.glob(f"{_PREFIX}{'?' * 24}"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > MAX_DAYS * 86_400:
                shutil.rmtree(folder)
