"""Where networks for images run, for the whole process. Tables always use the CPU.

That torch finds a device does not mean that it can run a network there, so each network is tried on it first.
"""

import ctypes
import platform
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fedstudy.federation.computing import DEVICE, Precision, Use, Work, note
from fedstudy.federation.failure import RefusedError, memory_code
from fedstudy.problems import Problem, StudyError

if TYPE_CHECKING:
    import torch

AUTO, CPU = "auto", "cpu"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # in malloc.h
# A missing kernel is a RuntimeError, a missing type on MPS a TypeError, and a build without CUDA an AssertionError.
_CANNOT_RUN = RuntimeError, TypeError, AssertionError

# Does the work once on a device, from blank images, and brings a result back. A GPU tells of a fault only then.
Rehearsal = Callable[["torch.device"], object]


@dataclass(frozen=True)
class _Asked:
    name: str
    tell: Callable[[str], None]
    faults: dict[Hashable, str] = field(default_factory=dict)  # by device and work; empty where it ran


# This is no context variable, because a site answers on another thread than the one that was told.
_asked = [_Asked(AUTO, warnings.warn)]


@contextmanager
def using_device(name: str, tell: Callable[[str], None] = warnings.warn) -> Iterator[None]:
    """Runs the block's networks on this device. `tell` is given a notice of each device that cannot run one."""
    if not re.fullmatch(f"{AUTO}|{DEVICE}", name):
        raise StudyError(Problem("--device", f'"{name}" is not a device.', "Use auto, cpu, cuda, cuda:N or mps."))
    if name not in (AUTO, CPU) and not find_spec("torch"):
        raise StudyError(Problem("--device", f"Only networks for images can use {name}.", "Leave this option out."))
    if name not in (AUTO, CPU) and not {name, f"{name}:0"} & set(_present()):
        raise StudyError(Problem("--device", f"Torch finds no device {name} here.", "Use auto or cpu."))
    _asked.append(_Asked(name, tell))
    try:
        with explained_faults():
            yield
    finally:
        _asked.pop()


@contextmanager
def explained_faults() -> Iterator[None]:
    """Gives the remedy where a device or its memory fails outside any site, as in `predict`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RefusedError) and error.code == "device":
            raise StudyError(Problem("--device", str(error), "Use auto or cpu.")) from error
        if (code := memory_code(error)) == "gpu-memory":
            remedy = "Stop other programs that use the GPU, or use --device cpu."
            raise StudyError(Problem("--device", "The GPU ran out of memory.", remedy)) from error
        if code:
            remedy = "Close other programs, give it fewer records at a time, or use a computer with more."
            raise StudyError(Problem("memory", "This computer ran out of memory.", remedy)) from error
        raise


def _present() -> list[str]:
    """Returns the names of this machine's devices, with the fastest first."""
    import torch

    cards = [f"cuda:{at}" for at in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    return [*cards, *["mps"] * torch.backends.mps.is_available(), CPU]


def has_gpu() -> bool:
    return _present() != [CPU]


def device_for(work: Work, network: Hashable, rehearsal: Rehearsal, mixed: bool = False) -> "torch.device":
    """Returns the first device on which the rehearsal runs, and notes its use. The CPU is not tried.

    `network` must differ wherever the rehearsal would. `mixed` says that the work takes bfloat16 where that is fast.
    """
    asked, passed_over = _asked[-1], list[str]()
    for name in _present() if asked.name == AUTO else [asked.name]:
        if name == CPU:
            break
        if (key := (name, work, network)) not in asked.faults:
            asked.faults[key] = fault = _fault(name, rehearsal)
            if fault and asked.name == AUTO:
                asked.tell(f"{name} cannot run this network for {work}, so the next device is used. {fault}")
        if not asked.faults[key]:
            break
        if asked.name != AUTO:
            raise RefusedError("device", f"{name} cannot run this network for {work}. {asked.faults[key]}")
        passed_over.append(name)
    where = _prepared(name)
    precision: Precision = "bfloat16" if mixed and has_fast_bfloat16(where) else "float32"
    note(Use(work=work, device=name, hardware=_hardware(where), precision=precision, passed_over=passed_over))
    return where


def _fault(name: str, rehearsal: Rehearsal) -> str:
    """Returns why the rehearsal fails on this device, or nothing. No patient's image is in it, so that can be shown."""
    try:
        with seeded(0):
            rehearsal(_prepared(name))
    except _CANNOT_RUN as error:
        # A GPU that is only full may be free in a minute, whereas the CPU could take days.
        if memory_code(error):
            raise
        first_sentence = re.split(r"\.(?: |$)|\n", str(error).strip())[0]
        return f"Torch says: {first_sentence}."
    return ""


def _prepared(name: str) -> "torch.device":
    import torch

    if (where := torch.device(name)).type == "cuda":
        torch.backends.cudnn.deterministic = True
        # Otherwise float32 convolutions would keep only 10 bits.
        torch.backends.cudnn.allow_tf32 = False
    return where


def _hardware(where: "torch.device") -> str:
    import torch

    return (torch.cuda.get_device_name(where) if where.type == "cuda" else platform.machine())[:100]


def has_fast_bfloat16(where: "torch.device") -> bool:
    """Returns whether the hardware has bfloat16. Where it is emulated, it is slower than float32."""
    import torch

    if where.type == "cuda":
        return torch.cuda.get_device_capability(where)[0] >= 8
    # An older torch cannot tell what the processor has, and then stays in float32.
    capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return where.type == "cpu" and bool(capabilities.get("avx512_bf16"))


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

    # Asking a GPU for its generator would start it, and it may be one that cannot be started.
    is_started: Callable[[], bool] = torch.cuda.is_initialized
    with torch.random.fork_rng(range(torch.cuda.device_count()) if is_started() else []):
        torch.manual_seed(seed)
        yield
