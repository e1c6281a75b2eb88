"""How the kernels are compiled: sums may be reordered, and NaN still spreads."""

from typing import cast

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from fedstudy.compiling import compiler
from fedstudy.compiling.compiler import Function

Singles = NDArray[np.float32]

_FREEDOMS = {"reassoc", "contract"}


def compiled(function: Function) -> Function:
    return compiler.compiled(function, fastmath=_FREEDOMS, _nrt=True)


def part(function: Function) -> Function:
    """Marks a function that only compiled ones call. It allocates nothing, so it need not count references."""
    register = register_jitable(fastmath=_FREEDOMS, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
    return cast(Function, register(function))
