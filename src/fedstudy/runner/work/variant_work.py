"""Opens one variant's sites for its arms and candidates, and cuts that work into assignments."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from fedstudy.cores import cached_property
from fedstudy.explain.pictures.gallery import PICTURES
from fedstudy.federation.task import Federation
from fedstudy.federation.trips.strands import together
from fedstudy.federation.wire import Message
from fedstudy.files import folder_name
from fedstudy.results.arm_result import ArmResult
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.claim import WORK
from fedstudy.runner.fitting import Fitting, Nested
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.simulation import Simulation
from fedstudy.runner.selection_run import Choices, Selecting
from fedstudy.study.study import Variant


class Assignment(Message):
    """Work that shares no file with any other: arms that build on each other, or else one candidate of [select]."""

    arms: list[str] = []
    choices: Choices = ()
    without: str | None = None  # the site that the candidate is trained without


# Yields each assignment when it is this process's turn. Another process may have filled its checkpoints by then.
Share = Callable[["VariantWork", list[Assignment]], Iterable[Assignment]]


@dataclass(frozen=True, eq=False)
class VariantWork:
    summary: SiteSummary
    sites: Simulation | Deployment
    folder: Path
    progress: Callable[[str, float], None]  # is called with an arm or candidate, and the share of it that is done
    run: str = ""  # its name at real hospitals
    share: Share = field(default=lambda work, assignments: assignments)

    def opened(self, variant: Variant, candidate: str = "", apart: Path | None = None) -> Fitting:
        """Opens the sites for the variant at one step of [select]. Their stores and the checkpoints may lie `apart`."""
        name = self.summary.variant.name
        own, stage = folder_name(name), f"stage{len(variant.step.choices)}"
        work = (apart or self.folder / WORK / own) / folder_name(variant.key.removeprefix(name) or "arms")
        models = self.folder / "selected" / own / stage if candidate else self.folder / "models" / own
        its = replace(self.summary, variant=variant)
        if isinstance(self.sites, Deployment):
            federations: tuple[Federation, Federation | None] = self.sites.open(its, self.run), None
        else:
            federations = self.sites.open(variant, work / "sites", self.folder / PICTURES / own)
        return Fitting(
            its, *federations, work / "coordinator", models, lambda arm, done: self.progress(candidate or arm, done)
        )

    @cached_property
    def selecting(self) -> Selecting | None:
        def in_turn(candidates: list[Choices], without: str | None) -> Iterable[Choices]:
            assignments = [Assignment(choices=choices, without=without) for choices in candidates]
            return (one.choices for one in self.share(self, assignments))

        return Selecting(self.summary, self.opened, in_turn) if self.summary.variant.selection else None

    @cached_property
    def fittings(self) -> tuple[Fitting, Nested]:
        """The fitting of the study's own arms, and those of the repeats or sites that have other winners."""
        return self._fittings(None)

    def _fittings(self, apart: Path | None) -> tuple[Fitting, Nested]:
        if not (selecting := self.selecting):
            return self.opened(self.summary.variant, apart=apart), {}
        choices = {selecting.choices, *selecting.nested.values()}
        winners = {own: self.opened(selecting.variant(own), apart=apart) for own in choices}
        return winners[selecting.choices], {outer: winners[own] for outer, own in selecting.nested.items()}

    def results(self) -> dict[str, ArmResult]:
        """Trains and tests every arm."""
        variant, found = self.fittings[0].summary.variant, dict[str, ArmResult]()
        assignments = self.share(self, [Assignment(arms=arms) for arms in _related(variant)])
        for own in together(self.fittings[0].federation, (partial(self._results, one.arms) for one in assignments)):
            found |= own
        return {arm: found[arm] for arm in variant.arms}

    def do_apart(self, assignment: Assignment) -> None:
        """Fills an assignment's checkpoints, while other processes work on the same study."""
        if assignment.arms:
            self._apart(assignment.arms).mkdir(parents=True, exist_ok=True)
            self._results(assignment.arms)
        elif self.selecting:
            self.selecting.validation(assignment.choices, assignment.without)

    def _results(self, arms: list[str]) -> dict[str, ArmResult]:
        # Arms go on where they were begun, whichever process resumes them.
        fitting, nested = self._fittings(apart) if (apart := self._apart(arms)).exists() else self.fittings
        works = (partial(fitting.result, fitting.summary.variant.arms[arm], nested=nested) for arm in arms)
        return dict(zip(arms, together(fitting.federation, works), strict=True))

    def _apart(self, arms: list[str]) -> Path:
        return self.folder / WORK / folder_name(self.summary.variant.name) / folder_name(f"apart {arms[0]}")


def _related(variant: Variant) -> list[list[str]]:
    """Groups the arms of which one finds a model that another has trained, so that it is trained only once."""
    groups: dict[str, list[str]] = {}
    for name, arm in variant.arms.items():
        while arm.base and arm.base.name in variant.arms:
            arm = arm.base
        groups.setdefault("" if arm.method.role in ("local", "transfer") else arm.name, []).append(name)
    return list(groups.values())
