"""Whether a site has enough patients for its own model, or its own training curves, to be seen."""

from typing import ClassVar

from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.scores import is_limited
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message
from fedstudy.methods.method import Arm, Run
from fedstudy.preprocess.rare import are_enough


class Standing(Message):
    """A site's answers. Each is for all the named trials at once, since one for each would come near to a count."""

    alone: bool  # whether it keeps the arm's rules by itself
    rare: list[str]  # if so, the columns in which it has values to recode
    curves: list[str]  # the parts whose loss it can show


class AskStanding(Task[Standing]):
    release: ClassVar = "summary"
    leaves: ClassVar = "whether it has enough patients to be seen by itself, and which columns have rare values here"
    before_run: ClassVar = True

    arm: str
    trials: list[Trial]

    def run(self, site: Site) -> Standing:
        arm = site.arm(self.arm, Arm)
        alone = stands_alone(site, arm, self.trials)
        rare = rare_columns(site, arm, self.trials) if alone else []
        return Standing(alone=alone, rare=rare, curves=curve_parts(site, self.trials))


def stands_alone(site: Site, arm: Arm, trials: list[Trial]) -> bool:
    return all(arm.with_screening(True).pipeline(site.schema).row_filter(site).large_enough(trials))


def rare_columns(site: Site, arm: Arm, trials: list[Trial]) -> list[str]:
    pipeline = arm.with_screening(True).pipeline(site.schema)
    rare = pipeline.row_filter(site).rare(trials)
    return [name for at, name in enumerate(pipeline.schema.columns) if at in rare]


def curve_parts(site: Site, trials: list[Trial]) -> list[str]:
    """Returns the parts that have enough patients for their loss to be shown.

    Round after round, the loss of a few patients under known weights could be solved for their values. And one
    extreme number or count would make up most of a loss, however many patients it is of.
    """
    limits, outcome = site.limits, site.schema.outcome

    def shown(part: Part) -> bool:
        each = (site.rows(trial, part) for trial in trials if limits.min_rows * limits.min_count > 1)
        return all(not len(rows) or are_enough(rows, outcome, limits.min_rows, limits.min_count) for rows in each)

    def parts() -> list[str]:
        return [] if is_limited(site) else [part.name.lower() for part in (Part.TRAIN, Part.VALIDATION) if shown(part)]

    return site.remember("curve parts", tuple(trials), parts)


def standings(run: Run) -> dict[str, Standing]:
    return run.federation.ask(dict.fromkeys(run.sites, AskStanding(arm=run.arm.name, trials=run.trials)))
