"""The cache of compiled code, which leans on Numba's own names."""

import subprocess
import sys

import pytest

KERNEL = """
import sys
import numpy as np
from fedstudy.compiling.compiler import compiled
from inner import inner

@compiled
def outer(size):
    return np.full(size, inner()).sum()

print(outer(3), "numba.cpython.heapq" in sys.modules)
"""


@pytest.mark.slow
def test_cached_code_loads_without_the_compiler_until_a_file_beside_it_changes(tmp_path):
    def run(number):
        source = f"from fedstudy.compiling.compiler import compiled\n@compiled\ndef inner():\n    return {number}\n"
        (tmp_path / "inner.py").write_text(source)
        return subprocess.check_output([sys.executable, "-B", tmp_path / "outer.py"], text=True).split()

    (tmp_path / "outer.py").write_text(KERNEL)
    assert [run(1), run(1), run(20)] == [["3", "True"], ["3", "False"], ["60", "True"]]
