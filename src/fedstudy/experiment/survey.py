"""What the coordinator knows of a variant's sites before anything is trained."""

from dataclasses import dataclass, field

import numpy as np

from fedstudy.data.codes import code
from fedstudy.data.cohort import Exclusions
from fedstudy.data.records import Ints, Part
from fedstudy.data.splits import Trial
from fedstudy.evaluation.describe import Describe, Description
from fedstudy.evaluation.intervals import Tested
from fedstudy.federation.limits import Limits
from fedstudy.federation.secure_sum import LEAST_SITES
from fedstudy.federation.task import Federation
from fedstudy.methods.method import ALL, Arm
from fedstudy.study.study import Variant


@dataclass(frozen=True)
class Survey:
    variant: Variant
    sites: dict[str, Description]
    undealt: Exclusions
    moved: int  # rows that went to their patient's main site, not the one that they name
    policies: Limits | None  # the strictest of real sites'. Simulated ones have none
    screening: list[str] = field(default_factory=list)  # what the disclosure rules change in training

    @property
    def real(self) -> bool:
        return self.policies is not None

    @property
    def training(self) -> dict[str, int]:
        """The sites that train, with their numbers of records."""
        return {name: site.size for name, site in self.sites.items() if site.has(Part.TRAIN)}

    @property
    def classes(self) -> dict[str, list[int]]:
        """The records that each site can train on, by class. Only for planning: hidden counts have stand-ins."""
        return {name: _with_stand_ins(self.sites[name]) for name in self.training}

    def lacks(self, arm: Arm, site: str) -> str:
        """Why an arm cannot be scored at a site, or with ALL on every test record, if so."""
        if not self.real:
            return ""
        if arm.method.is_pooled:
            return "unavailable on real sites, whose rows cannot be pooled"
        away = self.tested if self.variant.evaluation.leave_one_site_out else set(self.tested) - set(self.training)
        if arm.method.is_solitary and (site in away or (site == ALL and away)):
            return "unavailable on real sites, where a local model is tested only at home"
        return ""

    @property
    def unavailable(self) -> dict[str, str]:
        """The arms that have no result at all, with the reason."""
        reasons = {
            name: [self.lacks(arm, site) for site in self.tested or [ALL]] for name, arm in self.variant.arms.items()
        }
        return {name: each[0] for name, each in reasons.items() if all(each)}

    @property
    def references(self) -> list[str]:
        gone = self.unavailable
        wanted = [name for name in self.variant.references if name not in gone]
        return wanted or [name for name in self.variant.arms if name not in gone][:1]

    @property
    def approximate(self) -> bool:
        """Whether the figures over all records rest on histograms with merged bins."""
        masked = self.variant.privacy.secure_sum and len(self.tested) >= LEAST_SITES
        return len(self.tested) > 1 and not masked and any(self.sites[site].min_count > 1 for site in self.tested)

    @property
    def tested(self) -> list[str]:
        return [name for name, site in self.sites.items() if site.has(Part.TEST)]

    def leaving_out(self, site: str, trials: list[Trial]) -> list[Trial]:
        place = sorted(self.training, key=code).index(site)
        return [trial._replace(without=place) for trial in trials]

    @property
    def reported(self) -> list[str]:
        """The sites that get a row of results: those too small to have a test row get the reason."""
        draws = bool(self.variant.evaluation.tested or self.variant.schema.split)
        return list(self.sites) if draws and self.tested else self.tested

    @property
    def fixed(self) -> set[str]:
        """The sites whose test rows are the same in every trial."""
        evaluation = self.variant.evaluation
        redraws = evaluation.repeats > 1 and not self.variant.schema.split and not evaluation.leave_one_site_out
        return set(self.tested) - set(self.training if redraws else ())

    @property
    def repeats(self) -> Ints:
        """Each trial's repeat."""
        return np.array([trial.repeat for trial in self.variant.evaluation.trials()])

    def redrawn(self, sites: list[str]) -> tuple[float, float] | None:
        """Mean test and training records, over those of these sites whose test rows are redrawn."""
        fixed = self.fixed
        sizes = [
            self.sites[site].sizes.mean(axis=0)
            for site in sites
            if self.sites[site].has(Part.TEST) and site not in fixed
        ]
        return (sum(size[Part.TEST] for size in sizes), sum(size[Part.TRAIN] for size in sizes)) if sizes else None

    def tested_patients(self, sites: list[str]) -> Tested:
        tested = [self.sites[site].tested for site in sites]
        return Tested(sum(one.patients for one in tested), np.sum([one.by_class for one in tested], axis=0).tolist())


def _with_stand_ins(site: Description) -> list[int]:
    """One record for each hidden class, and the rest for the first of them."""
    counts = [1 if count is None else count for count in site.trainable]
    if None in site.trainable:
        counts[site.trainable.index(None)] += site.trainable_size - sum(counts)
    return counts


def surveyed(
    variant: Variant,
    federation: Federation,
    sites: list[str],
    undealt: Exclusions | None = None,
    moved: int = 0,
    policies: Limits | None = None,
) -> Survey:
    trials = variant.evaluation.trials()
    replies = federation.ask(dict.fromkeys(sites, Describe(trials=trials)))
    survey = Survey(variant, {site: replies[site] for site in sites}, undealt or {}, moved, policies)
    if variant.evaluation.leave_one_site_out:
        tasks = {site: Describe(trials=survey.leaving_out(site, trials[:1])) for site in survey.training}
        for site, left_out in federation.ask(tasks).items():
            both = {"tested": left_out.tested, "sizes": replies[site].sizes + left_out.sizes}
            both["patients_in"] = replies[site].patients_in + left_out.patients_in
            survey.sites[site] = replies[site].model_copy(update=both)
    return survey
