"""run.json: what was run, on what, and how it went."""

from typing import Any, Literal

from pydantic import BaseModel

from fedstudy.experiment.record import VariantRecord

FORMAT = 1


class RunRecord(BaseModel):
    program: Literal["fedstudy"] = "fedstudy"
    format: int = FORMAT
    status: Literal["running", "complete"]
    study: dict[str, Any]
    study_hash: str
    variants: dict[str, VariantRecord]
    libraries: dict[str, str]
    starts: dict[str, str] = {}  # digests of the files of weights that training starts from
    started: str
    finished: str | None = None
    run: str = ""  # names a run across real hospitals in their stores and audit logs
    audit: dict[str, str] = {}  # by site: the last digest of its audit log
    seconds: dict[str, dict[str, float]] = {}  # by variant, then arm
