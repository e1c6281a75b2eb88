"""run.json: what was run, on what, and how it went."""

from typing import Any, Literal

from pydantic import BaseModel

from fedstudy.experiment.digests import Digests
from fedstudy.experiment.record import VariantRecord
from fedstudy.experiment.run_upgrades import UPGRADES
from fedstudy.federation.limits import Limits


class RunRecord(BaseModel):
    program: Literal["fedstudy"] = "fedstudy"
    format: int = len(UPGRADES) + 1
    status: Literal["running", "complete"]
    study: dict[str, Any]  # with every setting written out
    study_hash: str  # as it was when the run began, which is how the sites' logs name it
    variants: dict[str, VariantRecord]
    libraries: dict[str, str]
    starts: dict[str, str] = {}  # digests of the files of weights that training starts from
    started: str
    finished: str | None = None
    run: str = ""  # names a run across real hospitals in their stores and audit logs
    limits: dict[str, Limits] = {}  # by variant: the strictest of the real sites' policies
    audit: dict[str, str] = {}  # by site: the last digest of its audit log
    seconds: dict[str, dict[str, float]] = {}  # by variant, then arm
    digests: Digests = {}  # of the tables and models, once the run is complete. 0.1.0 wrote none

    @property
    def version(self) -> str:
        """The release of fedstudy that made the results."""
        return self.libraries["fedstudy"]
