"""Finds, before any training, what the disclosure rules will merge or leave out, and which arms they rule out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from fedstudy.arrays import State
from fedstudy.codes import code
from fedstudy.cores import cached_property
from fedstudy.data.cohort.splits import FINAL_FIT
from fedstudy.data.records import Part
from fedstudy.federation.task import Federation, Sums, Task
from fedstudy.federation.trips.strands import both, together
from fedstudy.methods.gradients.concealment import looks_too_few
from fedstudy.methods.head_start.probe import as_problem_of_the_start
from fedstudy.methods.method import POOL, Arm
from fedstudy.methods.standing import AskStanding, Standing
from fedstudy.models.regression.regression import WITHOUT_PRODUCTS
from fedstudy.preprocess.fit_pipeline import count_patients
from fedstudy.preprocess.fitted import ScreenedStrata
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.preprocess.rare import describe_groups
from fedstudy.preprocess.screening import PatientCounts
from fedstudy.problems import Problem, StudyError, counted, listing
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.batches import batches
from fedstudy.runner.planning.effect_check import effect_problems
from fedstudy.runner.planning.site_checks import site_findings
from fedstudy.study.study import Variant

# It returns a variant's sites, and their pool if they are simulated.
Opener = Callable[[Variant], tuple[Federation, Federation | None]]

_MASKED_INSTEAD = (
    "Use fedavg or exact across three sites or more, with secure sums and without leave_one_site_out "
    "or site_intercepts."
)
_LOWER = "If the data's owners agree, lower privacy.min_count and privacy.min_rows."
# An arm is refused if this many sites, with over this share of the patients, would sit out for a rare class.
_MANY_SITES, _MUCH = 3, 0.2


def screened(summary: SiteSummary, opened: Opener) -> SiteSummary:
    """Adds the notices about the arms. Raises StudyError for any arm or candidate with nothing safe to train on."""
    known: dict[tuple[object, ...], _Screen] = {}
    problems: list[Problem] = []
    remarks: dict[str, Iterable[str]] = {}
    recoded, sitting_out = {}, {}
    for variant in summary.variant.possible:
        federation, pool = opened(variant)
        problems += effect_problems(summary, federation) if variant is summary.variant else []
        screens = [
            _Screen(
                replace(summary, variant=variant), arm, pool if arm.method.is_pooled and pool else federation, known
            )
            for arm in variant.every_arm.values()
            if not (arm is variant.effect or arm.rules.min_count == 1 or (arm.method.is_pooled and not pool))
        ]
        for screen, found in zip(screens, together(federation, [one.ask for one in screens]), strict=True):
            arm, own = screen.arm, screen.problems() or [one for one in found if isinstance(one, Problem)]
            problems += own if arm.is_tested else map(as_problem_of_the_start, own)
            if variant is summary.variant:
                remarks[arm.name] = [*screen.remarks(), *(one for one in found if isinstance(one, str))]
                if arm.rules.apart and arm.method.takes_totals and not arm.method.fixed_model:
                    recoded[arm.name], sitting_out[arm.name] = screen.recoded, screen.short
    if problems:
        raise StudyError(*problems)
    return replace(summary, screening=about_arms(remarks), recoded=recoded, sitting_out=sitting_out)


def about_arms(remarks: Mapping[str, Iterable[str]]) -> list[str]:
    """Returns each of the arms' remarks once, after the names of the arms that it is about."""
    arms: dict[str, list[str]] = {}
    for name, own in remarks.items():
        for remark in own:
            arms.setdefault(remark, []).append(name)
    return [f"Arm{'s' * (len(names) > 1)} {listing(names, len(names))}. {remark}" for remark, names in arms.items()]


class _Screen:
    """Applies the rules to one arm."""

    def __init__(self, summary: SiteSummary, arm: Arm, sites: Federation, known: "dict[tuple[object, ...], _Screen]"):
        self.summary, self.arm, self.federation = summary, arm, sites
        self._pipeline = arm.with_screening(True).pipeline(summary.variant.schema)
        self.batches = batches(summary, arm) + [[FINAL_FIT]] * summary.variant.evaluation.final_fit
        # Whether it has a preprocessing of its own that is fitted on all sites' rows.
        self._shared = (arm.method.takes_totals or arm.method.is_pooled) and not arm.method.has_votes
        least, few = self._pipeline.least_at_a_site, arm.rules.min_count
        groups = describe_groups(summary.variant.schema.outcome)
        self._needs = f"{least} training patients, {few} {groups}, and {few} set aside if any are"
        # Arms that prepare their rows alike get the same answers, so only the first of them asks the sites.
        self._first = known.setdefault((arm.preparation(), self._shared, least), self)

    def ask(self) -> list[Problem | str]:
        """Asks the sites all that the rules need, and returns the problems and notices of the arm's own checks."""
        if self._first is self:
            both(self.federation, lambda: self._counts, lambda: self._standings)
        return list(site_findings(self.summary, self.arm, self.federation, self.batches))

    @cached_property
    def _counts(self) -> list[PatientCounts]:
        """The counts over all sites that the rules look at, for each trial."""
        if not self._shared:
            return []
        sites = [POOL] if self.arm.method.is_pooled else self.summary.training

        def total(task: Task[Sums]) -> State:
            return self.federation.total(dict.fromkeys(sites, task))

        each = together(self.federation, [partial(count_patients, total, self.arm.name, one) for one in self.batches])
        return [counts for batch in each for counts in batch]

    @cached_property
    def _standings(self) -> dict[str, list[Standing]]:
        """Whether each site can train by itself, for each batch."""
        if not (self.arm.rules.apart or self.arm.rules.sampled):
            return {}
        sites, tasks = self.summary.training, (AskStanding(arm=self.arm.name, trials=one) for one in self.batches)
        each = together(self.federation, [partial(self.federation.ask, dict.fromkeys(sites, task)) for task in tasks])
        return {site: [replies[site] for replies in each] for site in sites}

    @property
    def short(self) -> list[str]:
        return [site for site, each in self._first._standings.items() if not all(one.alone for one in each)]

    @property
    def recoded(self) -> list[str]:
        rare = {name for each in self._first._standings.values() for one in each for name in one.rare}
        return [name for name in self._pipeline.schema.columns if name in rare]

    def problems(self) -> list[Problem]:
        method = self.arm.method
        sites = 1 + (self.summary.variant.evaluation.leave_one_site_out and not method.is_pooled)
        if method.role == "transfer":
            able = [code(site) for site in self.summary.training if site not in self.short]
            if len(able) < sites or (method.named_source and code(method.named_source) not in able):
                cause = f"The source hands on its own model, so it needs {self._needs}."
                remedy = "Name a larger source." if len(able) >= sites else _MASKED_INSTEAD
                return [Problem(f"methods.{self.arm.name}", cause, remedy)]
        found = _shortfalls(self._pipeline, self._first._counts, self.arm.name, 1 if method.is_pooled else sites)
        sizes = self.summary.sites.values()
        schema = self.summary.variant.schema
        noun = "record" if schema.has_bags else schema.modality.noun
        records, people = counted(sum(one.size for one in sizes), noun), sum(one.people for one in sizes)
        held = f"The study has {records} of {counted(people, 'patient')}."
        return [*(replace(one, cause=f"{held} {one.cause}") for one in found), *self._selective(), *self._exposed()][:1]

    def _selective(self) -> Iterator[Problem]:
        """Refuses the arm if large sites would sit out for having few of a class, leaving sites with too many."""
        if not (self._shared and self.arm.rules.apart) or self.arm.method.fixed_model:
            return
        people = {site: self.summary.sites[site].patients_in[:, Part.TRAIN].max() for site in self.summary.training}
        out = [site for site in self.short if people[site] >= self._pipeline.least_at_a_site]
        if len(out) >= _MANY_SITES and sum(people[site] for site in out) > _MUCH * sum(people.values()):
            cause = (
                f"A site's part of this arm can be seen by itself, so it needs {self._needs}. {listing(out)} would sit "
                "out, and a model of the other sites would give wrong risks, since they are chosen by their outcomes."
            )
            yield Problem(f"methods.{self.arm.name}", cause, f"{_MASKED_INSTEAD} {_LOWER}")

    def _exposed(self) -> Iterator[Problem]:
        """Refuses the arm if the largest site would be sent the other sites' second moments, and they have too few."""
        people = sorted(self.summary.sites[site].patients_in[:, Part.TRAIN].min() for site in self.summary.training)
        if self.arm.rules.sent_back and 0 < sum(people[:-1]) < (least := self._pipeline.least_patients):
            cause = (
                "With Firth's correction the largest site could work out the other sites' sums of products, so they "
                f"need {least:,} training patients together, and they have fewer."
            )
            yield Problem(f"methods.{self.arm.name}", cause, 'Use fewer columns, or l2 = "auto" in place of firth.')

    def remarks(self) -> Iterator[str]:
        screening, rules = self._pipeline.screening, self.arm.rules
        assert screening
        method, short = self.arm.method, listing(self.short, most=20)
        columns = listing(self.recoded, most=30)
        recoded = f"values that under {rules.min_count} of a site's training patients have are recoded to common ones"
        decided = [screening.decided(counts) for counts in self._first._counts]
        if self.arm.is_given:
            unused = "is not updated there" if method.is_solitary else "learns nothing from them"
            yield from [f"A site needs {self._needs}. {short} cannot always, so the model {unused}."] * bool(short)
            return
        if not method.fixed_model:
            yield from screening.remarks(decided)
        if columns and method.is_solitary:
            yield f"A site's own model is tested as it is. For the copy that is saved, {recoded}, in {columns}."
        elif columns and not method.fixed_model:
            yield f"A site's part can be seen by itself, so {recoded}, in {columns}."
        if short and method.is_solitary:
            yield f"The own models of {short} are not saved, since for that a site needs {self._needs}."
        elif short and rules.sampled:
            yield f"To be drawn for a round, a site needs {self._needs}. Where {short} cannot, all sites take part."
        elif short:
            yield (
                f"A site's part can be seen by itself, so it needs {self._needs}. "
                f"In some or all trials, nothing is learnt from {short}."
            )
        sites = [self.summary.sites[site] for site in self.summary.training]
        records = [int(one.sizes[:, Part.TRAIN].min()) for one in sites]
        patients = sum(int(one.patients_in[:, Part.TRAIN].min()) for one in sites)
        if sites and looks_too_few(self.arm, self._pipeline, records, patients):
            yield (
                "Its training records are so few for its inputs that the gradients could give one away. Real hospitals "
                "refuse that, unless each has allow_wide_fits = true in its policy."
            )
        validated = (ScreenedStrata.of(one).validates for one in decided[: len(self.summary.repeats)])
        if self.arm.training.watched and self.arm.method.takes_totals and not all(validated):
            yield (
                f"The last round is kept, since choosing one needs {rules.min_rows} validation patients at all sites "
                f"together, and {rules.min_count} {describe_groups(screening.schema.outcome)}. "
                "Raise evaluation.validation."
            )


def _shortfalls(pipeline: Pipeline, each: list[PatientCounts], arm: str, sites: int) -> Iterator[Problem]:
    """Yields why nothing safe is left to train on, in some trial. At least `sites` sites must hold each class."""
    least, key = pipeline.rules.min_count, f"methods.{arm}"
    outcome = pipeline.schema.outcome
    for counts in each:
        common = (counts.strata >= least) & (counts.sites >= sites)
        if len(outcome.strata) == 1:
            too_few, group = bool(counts.differing < least), "An outcome other than the commonest"
        elif outcome.guarded.all():
            too_few, group = bool(common.sum() < 2), "A class"
        else:
            too_few, group = not common[-1], "The event"
        if pipeline.rules.apart and too_few:
            cause = (
                f"A site's part of this arm can be seen by itself, so only a site with {pipeline.least_at_a_site} "
                f"training patients, and {least} {describe_groups(outcome)}, can train. Too few sites have that."
            )
            yield Problem(key, cause, f"{_MASKED_INSTEAD} {_LOWER}")
        elif too_few or (pipeline.balance and (counts.strata[~common] > 0).any()):
            cause = f"{group} has under {least} training patients at all sites together."
            merge = ", or merge rare classes with a `map`" * bool(len(outcome.strata) > 1 and outcome.guarded.all())
            yield Problem(key, cause, f"Add patients{merge}. {_LOWER}")
        elif counts.patients < pipeline.rules.min_rows:
            cause = f"All sites together have under {pipeline.rules.min_rows} training patients."
            yield Problem(key, cause, f"Add patients. {_LOWER}")
        elif counts.patients < pipeline.least_for_gradients:
            cause = (
                "Even its gradients could be solved for single patients: a penalised regression of this size needs "
                f"{pipeline.least_for_gradients:,} training patients, and there are fewer."
            )
            yield Problem(key, cause, f"Add patients. {_LOWER}")
        elif counts.patients < pipeline.least_patients:
            cause = (
                f"Its sums of products could be solved for single patients: {pipeline.moments:,} parameters need "
                f"{pipeline.least_patients:,} training patients, and there are fewer."
            )
            yield Problem(key, cause, f"Use fewer columns or levels. {WITHOUT_PRODUCTS}")
