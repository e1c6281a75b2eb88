"""Guards a results folder, so that only the study that it already holds, on the same data, writes to it."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedstudy.files import PARTIAL
from fedstudy.predict.digests import changed
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.results.run_record import RECORD, RunRecord, read_record, write_record
from fedstudy.study.differences import differences
from fedstudy.study.study import Study
from fedstudy.study.study_upgrades import as_read_by
from fedstudy.version import VERSION

WORK = ".work"  # checkpoints and the simulated sites' stores, until the run is complete
_LOCK = ".fedstudy.lock"
_ELSEWHERE = "Choose a new or empty folder with --out."


@contextmanager
def claimed(folder: Path, study: Study, fresh: RunRecord, beside: Collection[str] = ()) -> Iterator[RunRecord]:
    """Locks the folder, and yields the record that it holds or else `fresh`. `beside` names files that may be there."""
    # It is checked once before the lock, whose file must not land in a stranger's folder, and once under it.
    with _usable(folder):
        _held(folder, study, fresh, beside)
    with _locked(folder):
        held = _held(folder, study, fresh, beside)
        if held is None:
            write_record(folder, fresh)
        yield _with_prose(folder, held, study) if held else fresh


def reopen(folder: Path, study: Study) -> bool:
    """Returns whether the folder holds this study's finished run across hospitals, and if so updates its [about].

    No site is needed for that. Raises StudyError where asking the sites could not make the folder usable.
    """
    if not (folder / RECORD).is_file():
        return False
    _require_study(folder, read_record(folder), study, real=True)
    with _locked(folder):
        held = read_record(folder)
        if held.status == "complete":
            require_whole(folder, _with_prose(folder, held, study))
        return held.status == "complete"


def require_whole(folder: Path, record: RunRecord) -> None:
    """Refuses a finished run that has lost files. Its checkpoints are gone, so they cannot be made again."""
    if lost := changed(folder, record.digests):
        cause = f"This run is complete, but some of its files are missing or have changed: {listing(lost, most=3)}."
        remedy = "Restore them, or run the study into a new folder with --out. `fedstudy report` needs only the tables."
        raise _refusal(folder, cause, remedy)


@contextmanager
def _usable(folder: Path) -> Iterator[None]:
    try:
        yield
    except Timeout:
        raise _refusal(folder, "Another run is writing to this folder.", "Wait for it, or stop it.") from None
    except OSError as error:
        raise _refusal(folder, f"This cannot be a results folder: {error.strerror}.") from None


def _locked(folder: Path) -> AbstractContextManager[object]:
    with _usable(folder):
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / _LOCK, timeout=0).acquire()


def _refusal(folder: Path, cause: str, remedy: str = _ELSEWHERE) -> StudyError:
    return StudyError(Problem(str(folder), cause, remedy))


def _with_prose(folder: Path, held: RunRecord, study: Study) -> RunRecord:
    """Stores the study's [about] in the record. The other settings stay those that were run."""
    if list(held.study["about"].items()) != list(study.about.items()):
        held = held.model_copy(update={"study": held.study | {"about": study.about}})
        write_record(folder, held)
    return held


def _held(folder: Path, study: Study, fresh: RunRecord, beside: Collection[str]) -> RunRecord | None:
    """Returns the folder's record, or None if it is empty. Raises StudyError if it holds anything but this run."""
    if not folder.exists():
        return None
    names = {path.name for path in folder.iterdir()} - {_LOCK, RECORD + PARTIAL, *beside}
    if not names:
        return None
    if RECORD not in names:
        raise _refusal(folder, f"This folder holds other files, such as {min(names)}.")
    held = read_record(folder)
    _require_study(folder, held, study, real=bool(fresh.run))
    if held.status != "complete":
        _require_arithmetic(folder, held, fresh)
    _require_inputs(folder, held, fresh)
    return held


def _require_study(folder: Path, held: RunRecord, study: Study, real: bool) -> None:
    unfinished = held.status != "complete"
    if unfinished and held.version != VERSION:
        cause = f"fedstudy {held.version} began this run, and {VERSION} cannot finish it: their arithmetic differs."
        remedy = f"Start again in a new folder with --out, or finish it with {held.version}. This one is untouched."
        raise _refusal(folder, cause, remedy)
    if found := differences(held.study | {"about": {}}, as_read_by(held.version, study).resolved() | {"about": {}}):
        keys = listing([one.key for one in found], most=3)
        raise _refusal(folder, f"This folder holds another study, which differs in {keys}.")
    if bool(held.run) != real:
        kind = "a run across real hospitals" if held.run else "a simulation"
        raise _refusal(folder, f"This folder holds {kind} of this study.")
    if unfinished and real and held.study_hash != study.digest():
        cause = "The hospitals began this run under another about.aim."
        raise _refusal(folder, cause, "Restore the aim to resume. It can be edited once the run is complete.")


def _require_arithmetic(folder: Path, held: RunRecord, fresh: RunRecord) -> None:
    """Refuses to resume unless the rounds to come will be computed as those in the checkpoints were."""
    before = held.libraries
    if moved := [name for name, found in fresh.libraries.items() if name != "python" and before.get(name) != found]:
        each = listing([f"{name} {before.get(name)} (now {fresh.libraries[name]})" for name in moved])
        cause = f"This run began with {each}, so its numbers could change part-way."
        raise _refusal(folder, cause, f"Install the earlier version to resume. {_ELSEWHERE}")
    for name, limits in fresh.limits.items():
        if (agreed := held.limits[name]) != limits:
            cause = (
                f"This run began under the hospitals' min_rows = {agreed.min_rows} and min_count = {agreed.min_count}, "
                f"and their policies now need {limits.min_rows} and {limits.min_count}."
            )
            raise _refusal(folder, cause)


def _require_inputs(folder: Path, held: RunRecord, fresh: RunRecord) -> None:
    if swapped := [name for name, digest in fresh.starts.items() if held.starts.get(name) != digest]:
        cause = f"The weights in {listing(swapped)} have changed since this run began."
        raise _refusal(folder, cause, f"Restore them to resume. {_ELSEWHERE}")
    moved = sorted({site for _, site, _ in _fingerprints(fresh) ^ _fingerprints(held)})
    if moved or any(variant.undealt != held.variants[name].undealt for name, variant in fresh.variants.items()):
        cause = f"The data of {listing(moved) or 'the source'} has changed since this run began."
        raise _refusal(folder, cause, f"Restore the data to resume. {_ELSEWHERE}")


def _fingerprints(record: RunRecord) -> set[tuple[str, str, str]]:
    return {(name, site, one.fingerprint) for name, own in record.variants.items() for site, one in own.sites.items()}
