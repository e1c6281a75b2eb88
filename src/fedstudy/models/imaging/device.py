"""Where networks for images run, for the whole process. Tables always use the CPU."""

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fedstudy.problems import Problem, StudyError

if TYPE_CHECKING:
    import torch

AUTO = "auto"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # in malloc.h
# This is no context variable, because a site answers on another thread than the one that was told.
_asked = [AUTO]


@contextmanager
def using_device(name: str) -> Iterator[None]:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3})?", name):
        raise StudyError(Problem("--device", f'"{name}" is not a device.', "Use auto, cpu, cuda, cuda:N or mps."))
    if name not in (AUTO, "cpu") and not find_spec("torch"):
        raise StudyError(Problem("--device", f"Only networks for images can use {name}.", "Leave this option out."))
    if name not in (AUTO, "cpu") and name not in _present():
        raise StudyError(Problem("--device", f"Torch finds no device {name} here.", "Use auto or cpu."))
    _asked.append(name)
    try:
        yield
    finally:
        _asked.pop()


def _present() -> list[str]:
    """Returns the names of this machine's devices, with the fastest first."""
    import torch

    cards = [f"cuda:{at}" for at in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    return [*["cuda"] * bool(cards), *cards, *["mps"] * torch.backends.mps.is_available(), "cpu"]


def device() -> "torch.device":
    import torch

    found = torch.device(_present()[0] if _asked[-1] == AUTO else _asked[-1])
    if found.type == "cuda":
        torch.backends.cudnn.deterministic = True
        # Otherwise float32 convolutions would keep only 10 bits.
        torch.backends.cudnn.allow_tf32 = False
    return found


@cache
def keep_freed_memory() -> None:
    """Stops glibc from returning each step's memory to the kernel. Getting it back took a fifth of the time."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in ((_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 256 << 20)):
            ctypes.CDLL(None).mallopt(setting, size)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds what torch draws by itself, such as dropout, and afterwards puts its generator back as it was."""
    import torch

    with torch.random.fork_rng(range(torch.cuda.device_count()) if device().type == "cuda" else []):
        torch.manual_seed(seed)
        yield
