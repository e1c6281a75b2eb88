"""run.json: what was run, on what, and how it went."""

import json
import math
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from fedstudy.federation.computing import Use
from fedstudy.federation.limits import Limits
from fedstudy.files import write_whole
from fedstudy.formats import upgraded
from fedstudy.predict.digests import Digests
from fedstudy.problems import Problem, StudyError
from fedstudy.results.run_upgrades import UPGRADES

RECORD, REPORT = "run.json", "report.html"
# Images have no parameters to count, and this many of a class is little for any network.
LEAST_IMAGES = 100
WITHOUT_THE_IMAGE = "That counts only the columns, and a model that is shown the image needs more."
FEW_EVENTS = "Cases are few", "Events are few", "Records are few"  # one begins the notice of a study that has fewer


class Notice(BaseModel):
    site: str = ""  # empty if it is about the whole study
    topic: Literal["design", "size", "values", "privacy", "effect", "effect caution"]
    text: str


class SiteRecord(BaseModel):
    fingerprint: str
    trains: bool
    test_set: Literal["redrawn", "fixed", "none"]
    people: int
    patients: list[int | None]  # by class; None where the site hides it
    tested_patients: list[int | None]  # by class, over all trials
    min_count: int = 1
    # Which of its own test results it withholds. "risks" are the metrics that rest on each patient's own risk.
    withholds: Literal["nothing", "risks", "results"] = "nothing"
    counted: bool = True  # whether its test rows, if it has any, are in the overall results


class Disclosure(BaseModel):
    """The limits that a run kept in training, and where its overall counts came from."""

    min_rows: int
    min_count: int
    totals: bool  # whether Table 1 for all sites came from masked totals


class Required(BaseModel):
    """The training records that Riley's criteria ask for."""

    criteria: dict[str, int]
    r2: float  # what a model is taken to explain
    assumed: bool  # whether that is the cautious default, as the study expects none
    share: float  # of the records that are events
    parameters: int

    @property
    def records(self) -> int:
        return max(self.criteria.values())


class SampleSize(BaseModel):
    rarest: str  # the class whose records are the events
    events: dict[str, int | None]  # by training site, in a trial's training rows; None where the site hides it
    parameters: int | None  # how many a regression on the columns would have, or None for images
    weights: dict[str, int]  # how many each arm's network has
    total: int | None = None  # over the sites, from a masked total where some hide theirs
    records: int = 0  # in a trial's training rows. Results of 0.1.0 have neither this nor the next
    required: Required | None = None

    @property
    def exact(self) -> bool:
        """Whether `known` is all the events, and not only those that sites show."""
        return self.total is not None or None not in self.events.values()

    @property
    def known(self) -> int:
        return sum(count or 0 for count in self.events.values()) if self.total is None else self.total

    @property
    def least(self) -> int:
        """The fewest events that draw no warning."""
        if self.required:
            return math.ceil(self.required.records * self.required.share - 1e-9)
        return 0 if self.parameters else LEAST_IMAGES

    def per_parameter(self, events: int) -> str:
        """Returns the events per parameter, rounded down so that they never seem to reach a floor that they miss."""
        return f"{10 * events // (self.parameters or 1) / 10:,.1f}"


class VariantRecord(BaseModel):
    sites: dict[str, SiteRecord]
    undealt: dict[str, int | None]
    references: list[str]
    trials: int
    size: SampleSize
    notices: list[Notice]
    unavailable: dict[str, str] = {}  # arms with no result, and why
    approximate: bool = False  # whether figures over all records rest on scores that were merged into cells
    kept_epochs: dict[str, dict[str, int]] = {}  # by arm, then site or "all": the median over trials
    selected: dict[str, Any] | None = None  # the resolved variant, with the winners of [select]
    disclosure: Disclosure | None = None  # None in a run of 0.1.0, which had no such rules
    rare_threshold: float | None = None  # what an unset threshold became, if a class is rare
    shareable: "VariantRecord | None" = None  # of a simulation: the same, as real hospitals would have given it
    tested_patients: list[int] | None = None  # those behind the overall results, by class, if a site hides its own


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
    devices: dict[str, dict[str, list[Use]]] = {}  # by variant, then site: what networks for images were run on
    digests: Digests = {}  # a complete run has one for each table and model file that it wrote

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
