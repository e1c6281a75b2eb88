"""Compiles functions with Numba. Import it late, since Numba takes about a second to load."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function, **options: Any) -> Function:
    """Compiles a function that leaves Python's lock free, and checks no index. The machine code is cached on disk."""
    compiler = partial(njit, nogil=True, no_cfunc_wrapper=True, error_model="numpy", **options)
    try:
        return cast(Function, compiler(cache=True)(function))
    except RuntimeError:
        # A service may be unable to write both beside this file and in the user's cache.
        return cast(Function, compiler()(function))
