"""Who may write to a results folder: only the study that it already holds, on the same data."""

import json
import platform
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from fedstudy.experiment.plan import Plan
from fedstudy.experiment.record import VariantRecord
from fedstudy.experiment.recording import variant_record
from fedstudy.experiment.run_record import FORMAT, RunRecord
from fedstudy.experiment.starts import start_digests
from fedstudy.files import PARTIAL, write_whole
from fedstudy.problems import Problem, StudyError, listing

RECORD = "run.json"
WORK = ".work"  # checkpoints and the simulated sites' stores, until the run is complete
_LOCK = ".fedstudy.lock"
_LIBRARIES = ("fedstudy", "numba", "numpy", "opacus", "pandas", "scipy", "torch", "xgboost")
_IMAGING = ("monai", "pillow", "pydicom", "simpleitk", "timm")
_ELSEWHERE = "Choose a new or empty folder with --out."


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_record(folder: Path) -> RunRecord:
    try:
        fields = json.loads((folder / RECORD).read_bytes())
        if fields["program"] == "fedstudy" and fields["format"] > FORMAT:
            raise StudyError(Problem(str(folder), "A newer fedstudy wrote this folder.", "Upgrade fedstudy."))
        return RunRecord.model_validate(fields)
    except (OSError, ValueError, KeyError, TypeError, ValidationError):
        cause = f"This is not a results folder: it has no {RECORD} that fedstudy wrote."
        raise StudyError(
            Problem(str(folder), cause, "Name a folder that `fedstudy run` made, or a new one to run in.")
        ) from None


def write_record(folder: Path, record: RunRecord) -> None:
    write_whole(folder / RECORD, record.model_dump_json(indent=1))


@contextmanager
def claimed(folder: Path, plan: Plan, beside: Collection[str] = ()) -> Iterator[RunRecord]:
    """The run that the folder holds, or a new one. `beside` names files that may be there already."""
    imaging = any(variant.schema.kind != "table" for variant in plan.study.variants)
    libraries = (*_LIBRARIES, *(_IMAGING if imaging else ()))
    fresh = RunRecord(
        status="running",
        study=plan.study.resolved(),
        study_hash=plan.study.digest(),
        variants={survey.variant.name: variant_record(survey) for survey in plan.surveys},
        libraries={"python": platform.python_version()} | {name: version(name) for name in libraries},
        starts=start_digests(plan.study),
        started=now(),
        run=secrets.token_hex(16) if plan.deployment else "",
    )
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        # Once before the lock, whose file must not land in a stranger's folder, and once under it.
        _held(folder, fresh, beside)
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise StudyError(
            Problem(str(folder), "Another run is writing to this folder.", "Wait for it, or stop it.")
        ) from None
    except OSError as error:
        raise StudyError(
            Problem(str(folder), f"This cannot be a results folder: {error.strerror}.", _ELSEWHERE)
        ) from None
    try:
        record = (_held(folder, fresh, beside) or fresh).model_copy(update={"study": fresh.study})
        write_record(folder, record)
        yield record
    finally:
        lock.release()


def _held(folder: Path, fresh: RunRecord, beside: Collection[str]) -> RunRecord | None:
    if not folder.exists():
        return None
    names = {path.name for path in folder.iterdir()} - {_LOCK, RECORD + PARTIAL, *beside}
    if not names:
        return None
    if RECORD not in names:
        raise StudyError(Problem(str(folder), f"This folder holds other files, such as {min(names)}.", _ELSEWHERE))
    held = read_record(folder)
    if held.study_hash != fresh.study_hash:
        keys = listing(
            list(_differences(held.study | {"about": {}}, fresh.study | {"about": {}})) or ["the order of its entries"],
            most=3,
        )
        raise StudyError(Problem(str(folder), f"This folder holds another study, which differs in {keys}.", _ELSEWHERE))
    if bool(held.run) != bool(fresh.run):
        cause = f"This folder holds {'a run across real hospitals' if held.run else 'a simulation'} of this study."
        raise StudyError(Problem(str(folder), cause, _ELSEWHERE))
    if swapped := [name for name, digest in fresh.starts.items() if held.starts.get(name) != digest]:
        cause = f"The weights in {listing(swapped)} have changed since this run began."
        raise StudyError(Problem(str(folder), cause, f"Restore them to resume. {_ELSEWHERE}"))
    changed = [
        site
        for name, variant in fresh.variants.items()
        for site in variant.sites | held.variants[name].sites
        if _fingerprint(variant, site) != _fingerprint(held.variants[name], site)
    ]
    if changed or any(variant.undealt != held.variants[name].undealt for name, variant in fresh.variants.items()):
        cause = f"The data of {listing(list(dict.fromkeys(changed))) or 'the source'} has changed since this run began."
        raise StudyError(Problem(str(folder), cause, f"Restore the data to resume. {_ELSEWHERE}"))
    return held


def _fingerprint(variant: VariantRecord, site: str) -> str | None:
    return variant.sites[site].fingerprint if site in variant.sites else None


def _differences(one: object, other: object, key: str = "") -> Iterator[str]:
    if isinstance(one, dict) and isinstance(other, dict):
        for name in one | other:
            yield from _differences(one.get(name), other.get(name), f"{key}.{name}")
    elif one != other:
        yield key.removeprefix(".variants.main").lstrip(".")
