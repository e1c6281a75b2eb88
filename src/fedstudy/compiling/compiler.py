"""Compiles functions with Numba. Import it late, since Numba is slow to load."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])


@cache
def _sources(folder: Path) -> bytes:
    paths = [*sorted(folder.glob("*.py")), Path(__file__).with_name("lanes.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._folder = Path(function.__code__.co_filename).parent

    def _index_key(self, signature: Any, generator: Any) -> Any:
        # Numba watches only a function's own file, and it may call those of the files beside it, and the lanes.
        return super()._index_key(signature, generator), _sources(self._folder)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first load its whole compiler, which takes longer than a small study's training.
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def compiled(function: Function, **options: Any) -> Function:
    """Compiles a function of numbers and arrays that leaves Python's lock free, and checks no index.

    The machine code is cached on disk.
    """
    dispatcher: Any = njit(nogil=True, no_cfunc_wrapper=True, error_model="numpy", **options)(function)
    # A service may be unable to write both beside the source and in the user's cache.
    with suppress(RuntimeError):
        dispatcher._cache = _Cache(function)
    return cast(Function, dispatcher)
