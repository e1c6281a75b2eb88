"""The reasons why a site fails or refuses. Only a code leaves it, as an error's text can hold a patient's values."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from fedstudy.federation.wire import Message
from fedstudy.problems import RunError, listing
from fedstudy.version import VERSION

Code = Literal[
    "unknown-task",
    "not-finite",
    "error",
    "cancelled",
    "overflow",
    "stale-keys",
    "lost",
    "device",
    "gpu-memory",
    "memory",
    "unapproved",
    "changed",
    "lapsed",
    "other-hub",
    "other-version",
    "expired",
    "withdrawn",
    "outside-study",
    "extra-round",
    "damaged-record",
    "unmasked",
    "peer-key",
    "unreadable",
    "other-coding",
    "data-changed",
    "too-near",
    "policy-file",
    "stricter",
    "allow_models",
    "allow_wide_fits",
    "require_secure_sum",
    "max_trials",
    "max_epsilon",
    "plugins",
    "plugin-version",
]

_APPROVE = "Ask its staff to run `fedstudy site approve` on this study file, with the same --set."
_SAME = "Install the same version of fedstudy everywhere."
_POLICY = "Change the study, or ask its staff about their policy."
_LIGHTER = "lower training.batch_size or preprocess.size, or freeze more of the network."
# Torch has a class only for CUDA's own allocator. MPS, CUDA's libraries and the CPU raise a plain RuntimeError.
_NO_GPU_MEMORY = re.compile(r"(CUDA|HIP|MPS backend)( error:)? out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED")
_NO_MEMORY = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc")

# Each code's cause and remedy, as they are shown to those who run the study.
FAULTS: dict[Code, tuple[str, str]] = {
    "unknown-task": ("it was sent a task that it does not know.", _SAME),
    "not-finite": (
        "its numbers became infinite or undefined, so they were refused.",
        "If training diverged, lower training.learning_rate or scale the features.",
    ),
    "error": ("it met an error.", "The text stays in errors.log at the site."),
    "cancelled": ("it was told to stop.", "Run again."),
    "overflow": (
        "a number is too large for a secure sum, which never clips one.",
        "Give the features smaller units, or lower training.learning_rate if training diverged.",
    ),
    "stale-keys": ("it restarted during every attempt at a secure sum.", "Ask its staff to look at its errors.log."),
    "lost": ("what it had stored for this run is damaged or gone.", "If this happens again, have its disk checked."),
    "device": (
        "the device that --device names there cannot run this network.",
        "Use --device auto or cpu. A hospital gives that to `fedstudy site start`, and its errors.log has the cause.",
    ),
    "gpu-memory": (
        "its GPU ran out of memory.",
        f"Stop other programs that use the site's GPU, or give the site --device cpu. Or {_LIGHTER}",
    ),
    "memory": (
        "it ran out of memory.",
        f"Close other programs there, or lower --jobs. For images, {_LIGHTER}",
    ),
}
OF_THE_MACHINE = "device", "gpu-memory", "memory"  # a site's own staff can mend these
REFUSALS: dict[Code, tuple[str, str]] = {
    "unapproved": ("it has not approved this study.", _APPROVE),
    "changed": ("the study has changed since the site approved it.", _APPROVE),
    "lapsed": ("it approved this study under an earlier version of fedstudy, and must approve it again.", _APPROVE),
    "other-hub": ("it approved this study for another hub.", _APPROVE),
    "other-version": ("another version of fedstudy began this run there.", "Run the study into a new folder."),
    "expired": ("its approval of this study has expired.", _APPROVE),
    "withdrawn": ("it has withdrawn its approval of this study.", "Ask its staff why, or take it out of the study."),
    "outside-study": ("the task is outside the study that it approved.", _SAME),
    "extra-round": (
        "it has trained this round from other weights, so this one is outside the study that it approved.",
        "Run the study into a new folder.",
    ),
    "damaged-record": (
        "its record of a round under differential privacy is damaged, and to train again could spend more privacy.",
        "Ask its staff to restore the kit from a backup, or run the study into a new folder.",
    ),
    "unmasked": ("the study has privacy.secure_sum, and this sum would not be masked among enough sites.", _SAME),
    "peer-key": (
        "another site's key for secure sums is not the one that it pinned, or that the study names.",
        "The sites should compare `fedstudy site peers` by phone.",
    ),
    "unreadable": ("it cannot read its data or its approval.", "Its staff will find the cause in errors.log."),
    "other-coding": (
        "much of a column is outside the study's range or levels there, so it seems to have another unit or coding.",
        "Its staff will see the detail in `fedstudy site approve`, and can set `multiply` or `map`.",
    ),
    "data-changed": ("its data or opt-outs have changed since this run began.", "Run the study into a new folder."),
    "too-near": (
        "its few patients are nearly those of an earlier run, and the difference would show them.",
        "Take it out of the study, or wait until it has more patients.",
    ),
    "policy-file": ("its policy.toml has a mistake.", "Its staff will find the cause in errors.log."),
    "stricter": ("it has raised min_rows or min_count since this run began.", "Run the study into a new folder."),
    "allow_models": (
        "its policy has allow_models = false, and transfer and incremental pass a site's own model on.",
        _POLICY,
    ),
    "allow_wide_fits": (
        "there are so few training records for each input that the gradients could give a patient's record away.",
        "A regression needs two records for each input, without the largest site. Add patients, use fewer inputs, or "
        'train a network by "adam" from a random head. Or hospitals that trust each other and the hub can all set '
        "allow_wide_fits = true in policy.toml.",
    ),
    "require_secure_sum": (
        "its policy's require_secure_sum lets sums leave only masked.",
        "Keep privacy.secure_sum = true. Where the policy says true, use three sites a total and no site_intercepts.",
    ),
    "max_trials": ("the study has more trials than its policy's max_trials.", "Lower evaluation.repeats or seeds."),
    "max_epsilon": (
        "its policy's max_epsilon requires differential privacy, within what is left of that budget.",
        "Set privacy.dp, with a lower epsilon or fewer arms and trials.",
    ),
    "plugins": (
        "its policy does not allow a plug-in that the study uses.",
        "Ask its staff to list the package under plugins in policy.toml.",
    ),
    "plugin-version": (
        "it has not approved the hub's version of a plug-in, or no longer has that version.",
        "Install the same version everywhere, restart the site, and have it approve the study again.",
    ),
}


def memory_code(error: Exception) -> Code | None:
    """Returns which memory ran out, if that is the error. It needs no torch, which a study on tables lacks."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        return "memory"
    return "gpu-memory" if type(error).__name__ == "OutOfMemoryError" or _NO_GPU_MEMORY.search(text) else None


class Failure(Message):
    code: Code
    subjects: list[str] = []  # the columns or plug-ins that it is about, as the study names them


class RefusedError(Exception):
    """Raised at a site. `detail` is for its own staff, and stays there."""

    def __init__(self, code: Code, detail: str = "", subjects: Sequence[str] = ()) -> None:
        super().__init__(detail or (FAULTS | REFUSALS)[code][0])
        self.failure = Failure(code=code, subjects=list(subjects))
        self.code = code


class OtherVersionError(RefusedError, RunError):
    """Work that one release began is never continued by another, whose arithmetic may differ."""

    def __init__(self, folder: Path, version: str) -> None:
        cause = f"fedstudy {version} began the work in {folder}, and {VERSION} cannot finish it."
        super().__init__("other-version", f"{cause} Run the study into a new folder.")


class SiteVersionError(RunError):
    def __init__(self, site: str, version: str) -> None:
        self.cause = f"Site {site} runs fedstudy {version}, and the hub runs {VERSION}."
        self.remedy = "Install the same version everywhere, and restart the site."
        super().__init__(f"{self.cause} {self.remedy}")


class SiteError(RunError):
    def __init__(self, site: str, code: Code, subjects: Sequence[str] = ()) -> None:
        self.site, self.code = site, code
        cause, self.remedy = (FAULTS | REFUSALS)[code]
        self.cause = f"Site {site} {'refused' if code in REFUSALS else 'failed'}: {cause}"
        self.cause += f" That is so of {listing(subjects)}." if subjects else ""
        super().__init__(f"{self.cause} {self.remedy}")
