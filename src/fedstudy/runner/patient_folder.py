"""Guards the folder in which simulated sites write their patients' test predictions, apart from the results."""

import hashlib
from pathlib import Path

from fedstudy.files import write_whole
from fedstudy.predict.held_out import HeldOut
from fedstudy.problems import Problem, StudyError
from fedstudy.results.run_record import RunRecord
from fedstudy.runner.claim import WORK

_NOTE = "PATIENT-DATA.txt"
_WARNING = "These files hold patients' ids, outcomes and predictions. Do not share them with the results.\nRun {}\n"
_UNBROKEN = "predictions are kept"  # a file among the checkpoints, for as long as every one of them has its predictions


def require_apart(folder: Path, results: Path) -> None:
    one, other = folder.resolve(), results.resolve()
    if one.is_relative_to(other) or other.is_relative_to(one):
        cause = "Predictions are patient data, and the results folder is made to be shared."
        raise StudyError(Problem(str(folder), cause, "Choose a folder that is neither in it nor around it."))


def held_out_in(folder: Path | None, results: Path, record: RunRecord) -> HeldOut | None:
    """Claims the folder for this run. Work that is done is never tested again, so a run keeps all or nothing."""
    unbroken = results / WORK / _UNBROKEN
    if folder is None:
        unbroken.unlink(missing_ok=True)
        return None
    cohorts = [site.fingerprint for variant in record.variants.values() for site in variant.sites.values()]
    note = _WARNING.format(hashlib.sha256(repr((record.study_hash, record.started, cohorts)).encode()).hexdigest()[:16])
    complete = record.status == "complete"
    try:
        ours = (folder / _NOTE).is_file() and (folder / _NOTE).read_bytes() == note.encode()
        if (complete or (results / WORK).exists()) and not (ours and (complete or unbroken.exists())):
            cause = f"Some of this run was done without writing predictions to {folder}."
            raise StudyError(Problem(str(results), cause, "Run the study into a new folder with --out."))
        if not ours:
            if folder.exists() and any(folder.iterdir()):
                remedy = "Choose a new or empty folder with --predictions."
                raise StudyError(Problem(str(folder), "This folder holds other files, or another run's.", remedy))
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_whole(folder / _NOTE, note)
            write_whole(folder / ".gitignore", "*\n")
    except OSError as error:
        cause = f"This cannot be a folder of predictions: {error.strerror}."
        raise StudyError(Problem(str(folder), cause, "Choose another with --predictions.")) from None
    if not complete:
        write_whole(unbroken, "")
    return HeldOut(folder)
