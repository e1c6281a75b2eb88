"""Before any training: what the disclosure rules will merge, leave out or withhold, and which arms they rule out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fedstudy.data.codes import code
from fedstudy.data.splits import FINAL_FIT, Trial
from fedstudy.experiment.batches import batches
from fedstudy.experiment.survey import Survey
from fedstudy.federation.task import Federation
from fedstudy.federation.wire import State
from fedstudy.methods.method import POOL, Arm
from fedstudy.methods.standing import AskStanding, Standing
from fedstudy.methods.transfer import LARGEST, Transfer
from fedstudy.preprocess.pipeline import MASKED_INSTEAD, Pipeline
from fedstudy.problems import Problem, StudyError, listing
from fedstudy.study.study import Variant

# Gives a variant's sites, and their pool if they are simulated.
Opener = Callable[[Variant], tuple[Federation, Federation | None]]


def screened(survey: Survey, opened: Opener) -> Survey:
    """With the notices about its arms. Raises StudyError for any arm or candidate that has nothing safe left."""
    problems: list[Problem] = []
    arms: dict[str, list[str]] = {}
    known: dict[str, _Screen] = {}
    for variant in survey.variant.possible:
        federation, pool = opened(variant)
        for arm in variant.every_arm.values():
            if arm.rules.min_count == 1 or (arm.method.is_pooled and not pool):
                continue
            screen = _Screen(
                replace(survey, variant=variant), arm, pool if arm.method.is_pooled and pool else federation
            )
            # Arms that prepare their rows alike get the same answers.
            screen = replace(screen, twin=known.setdefault(screen.key, screen))
            problems += screen.problems()
            for remark in screen.remarks() if variant is survey.variant and arm.name in variant.arms else ():
                arms.setdefault(remark, []).append(arm.name)
    if problems:
        raise StudyError(*problems)
    about = {remark: f"Arm{'s' * (len(names) > 1)} {listing(names, len(names))}" for remark, names in arms.items()}
    return replace(survey, screening=[f"{names}. {remark}" for remark, names in about.items()])


@dataclass(frozen=True)
class _Screen:
    survey: Survey
    arm: Arm
    federation: Federation
    twin: "_Screen | None" = None

    @property
    def key(self) -> str:
        pipeline = self._pipeline
        return f"{self.arm.preparation()} {self._shared} {pipeline.solitary} {pipeline.least_at_a_site}"

    @cached_property
    def _pipeline(self) -> Pipeline:
        return self.arm.pipeline(self.survey.variant.schema)

    @property
    def _shared(self) -> bool:
        return self.arm.method.takes_totals or self.arm.method.is_pooled

    @property
    def _batches(self) -> list[list[Trial]]:
        return batches(self.survey, self.arm) + [[FINAL_FIT]] * self.survey.variant.evaluation.final_fit

    @cached_property
    def _counts(self) -> list[State]:
        """By trial."""
        if self.twin or not self._shared:
            return self.twin._counts if self.twin else []
        sites = [POOL] if self.arm.method.is_pooled else self.survey.training
        each = (
            self._pipeline.counted(
                lambda task: self.federation.total(dict.fromkeys(sites, task)), self.arm.name, trials
            )
            for trials in self._batches
        )
        return [counts for batch in each for counts in batch]

    @cached_property
    def _standings(self) -> dict[str, list[Standing]]:
        """By site and batch."""
        if self.twin or not self.arm.rules.apart:
            return self.twin._standings if self.twin else {}
        sites = self.survey.training
        each = [
            self.federation.ask(dict.fromkeys(sites, AskStanding(arm=self.arm.name, trials=trials)))
            for trials in self._batches
        ]
        return {site: [replies[site] for replies in each] for site in sites}

    @property
    def _short(self) -> list[str]:
        return [site for site, each in self._standings.items() if not all(one.alone for one in each)]

    @property
    def _needs(self) -> str:
        least = self._pipeline.least_at_a_site
        return f"{least} training patients, and {self.arm.rules.min_count} of each class that it holds"

    def problems(self) -> list[Problem]:
        method, sites = self.arm.method, 1 + self.survey.variant.evaluation.leave_one_site_out
        if isinstance(method, Transfer):
            able = [code(site) for site in self.survey.training if site not in self._short]
            if len(able) < sites or (method.source != LARGEST and code(method.source) not in able):
                cause = f"The source hands on its own model, so it needs {self._needs}."
                remedy = "Name a larger source." if len(able) >= sites else MASKED_INSTEAD
                return [Problem(f"methods.{self.arm.name}", cause, remedy)]
        return list(self._pipeline.shortfalls(self._counts, self.arm.name, sites))[:1]

    def remarks(self) -> Iterator[str]:
        screening, rules = self._pipeline.screening, self.arm.rules
        assert screening
        if self.arm.method.fixed_model is None:
            yield from screening.remarks([screening.decided(counts) for counts in self._counts])
            recoded = {name for each in self._standings.values() for one in each for name in one.recoded}
            if names := [name for name in screening.schema.columns if name in recoded]:
                yield (
                    f"A site's part can be seen by itself, so a value that under {rules.min_count} of its training "
                    f"patients have is recoded there to a common one, in {listing(names, most=30)}."
                )
        if short := listing(self._short, most=20):
            what = "is tested but not saved" if self.arm.method.is_solitary else "would be seen by itself"
            then = "" if self.arm.method.is_solitary else ", and it adds nothing in the trials where it falls short"
            whose = "own model" if self.arm.method.is_solitary else "part"
            yield f"At {short}, the site's {whose} {what}{then}. A site needs {self._needs}."
        validated = (screening.decided(counts)["validates"] for counts in self._counts[: len(self.survey.repeats)])
        if self.arm.training.watched and self.arm.method.takes_totals and not all(validated):
            yield (
                f"The last round is kept, since choosing one needs {rules.min_rows} validation patients at all sites "
                f"together, and {rules.min_count} of each class. Raise evaluation.validation."
            )
