"""run.json: what was run, on what, and how it went."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from fedstudy.federation.limits import Limits
from fedstudy.files import write_whole
from fedstudy.formats import upgraded
from fedstudy.predict.digests import Digests
from fedstudy.problems import Problem, StudyError
from fedstudy.results.run_upgrades import UPGRADES
from fedstudy.results.variant_record import VariantRecord

RECORD = "run.json"


class RunRecord(BaseModel):
    program: Literal["fedstudy"] = "fedstudy"
    format: int = len(UPGRADES) + 1
    status: Literal["running", "complete"]
    study: dict[str, Any]  # with every setting written out
    study_hash: str  # as it was when the run began, which is how the sites' logs name it
    variants: dict[str, VariantRecord]
    libraries: dict[str, str]
    starts: dict[str, str] = {}  # the digests of the weights files that training starts from
    started: str
    finished: str | None = None
    run: str = ""  # names a run across real hospitals in their stores and audit logs
    limits: dict[str, Limits] = {}  # by variant: the strictest of the real sites' policies
    audit: dict[str, str] = {}  # by site: the last digest of its audit log
    seconds: dict[str, dict[str, float]] = {}  # by variant, then arm
    digests: Digests = {}  # of every table and model that was written, once the run is complete

    @property
    def version(self) -> str:
        """The release of fedstudy that made the results."""
        return self.libraries["fedstudy"]


def read_record(folder: Path) -> RunRecord:
    try:
        fields = json.loads((folder / RECORD).read_bytes())
        ours = fields["program"] == "fedstudy"
        return RunRecord.model_validate(upgraded(fields, UPGRADES, folder) if ours else fields)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        cause = f"This is not a results folder: its {RECORD} is missing, damaged or another program's."
        remedy = "Name a folder that `fedstudy run` made, or a new one to run in."
        raise StudyError(Problem(str(folder), cause, remedy)) from None


def write_record(folder: Path, record: RunRecord) -> None:
    write_whole(folder / RECORD, record.model_dump_json(indent=1))
