"""What the coordinator knows of a variant's sites before anything is trained."""

from dataclasses import dataclass

import numpy as np

from fedstudy.data.codes import code
from fedstudy.data.cohort import Exclusions
from fedstudy.data.records import Ints, Part
from fedstudy.data.splits import Trial
from fedstudy.evaluation.describe import Describe, Description
from fedstudy.evaluation.intervals import Tested
from fedstudy.federation.task import Federation
from fedstudy.study.study import Variant


@dataclass(frozen=True)
class Survey:
    variant: Variant
    sites: dict[str, Description]
    undealt: Exclusions
    moved: int  # rows that went to their patient's main site, not the one that they name

    @property
    def training(self) -> dict[str, int]:
        """The sites that train, with their numbers of records."""
        return {name: sum(site.records) for name, site in self.sites.items() if site.has(Part.TRAIN)}

    @property
    def classes(self) -> dict[str, list[int]]:
        """The training sites' records, by class."""
        return {name: self.sites[name].records for name in self.training}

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


def surveyed(variant: Variant, federation: Federation, sites: list[str], undealt: Exclusions, moved: int) -> Survey:
    trials = variant.evaluation.trials()
    replies = federation.ask(dict.fromkeys(sites, Describe(trials=trials)))
    survey = Survey(variant, {site: replies[site] for site in sites}, undealt, moved)
    if variant.evaluation.leave_one_site_out:
        tasks = {site: Describe(trials=survey.leaving_out(site, trials[:1])) for site in survey.training}
        for site, left_out in federation.ask(tasks).items():
            both = {"tested": left_out.tested, "sizes": replies[site].sizes + left_out.sizes}
            survey.sites[site] = replies[site].model_copy(update=both)
    return survey
