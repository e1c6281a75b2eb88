"""Whether a site has enough patients for its own model, or its own training curves, to be seen."""

from typing import ClassVar

from fedstudy.data.records import Part
from fedstudy.data.splits import Trial
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.methods.method import Arm, Run
from fedstudy.preprocess.rare import is_crowd


class Standing(Message):
    """Each answer is for all the trials that were named, since one for each would come near to a count."""

    alone: bool  # whether it keeps the arm's rules by itself
    recoded: list[str]  # the columns in which it then recodes rare values
    curves: list[str]  # the parts whose loss it can show


class AskStanding(Task[Standing]):
    release: ClassVar = "summary"
    leaves: ClassVar = "whether it has enough patients to be seen by itself, and which columns have rare values here"
    before_run: ClassVar = True

    arm: str
    trials: list[Trial]

    def run(self, site: Site) -> Standing:
        arm = site.arm(self.arm, Arm)
        alone, names = stands_alone(site, arm, self.trials), list(site.schema.columns)
        recoded = arm.pipeline(site.schema).sifting(site).recoded(self.trials) if alone else set()
        return Standing(
            alone=alone, recoded=[names[at] for at in sorted(recoded)], curves=curve_parts(site, self.trials)
        )


def stands_alone(site: Site, arm: Arm, trials: list[Trial]) -> bool:
    pipeline = arm.pipeline(site.schema)
    return not arm.rules.apart or all(pipeline.sifting(site).crowds(trials, pipeline.least_at_a_site))


def curve_parts(site: Site, trials: list[Trial]) -> list[str]:
    """Round after round, the loss of a few patients under known weights could be solved for their values."""
    limits, classes = site.limits, len(site.schema.classes)

    def shown(part: Part) -> bool:
        each = (site.rows(trial, part) for trial in trials if limits.min_rows * limits.min_count > 1)
        return all(not len(rows) or is_crowd(rows, classes, limits.min_rows, limits.min_count) for rows in each)

    parts = Part.TRAIN, Part.VALIDATION
    return site.remember("curve parts", tuple(trials), lambda: [part.name.lower() for part in parts if shown(part)])


def standing_alone(run: Run) -> list[str]:
    """The training sites whose own models may be passed on or saved."""
    replies = run.federation.ask(dict.fromkeys(run.sites, AskStanding(arm=run.arm.name, trials=run.trials)))
    return [site for site in run.sites if replies[site].alone]
