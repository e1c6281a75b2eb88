"""[select]: trains each stage's candidates, takes the best on validation rows, and only then tests them.

Where the test rows change, each repeat or left-out site has its own winners. Otherwise rows that chose a winner in one
trial would test it in another.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np

from fedstudy.arrays import Floats
from fedstudy.cores import cached_property
from fedstudy.evaluation.scoring.scores import defined_mean
from fedstudy.federation.task import Federation
from fedstudy.federation.trips.strands import one_at_a_time, together
from fedstudy.problems import Problem, StudyError
from fedstudy.results.analysis import Analysis, Candidate
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.fitting import Fitting
from fedstudy.runner.planning.starts import too_small
from fedstudy.study.study import Step, Variant

Choices = tuple[int, ...]
Outer = int | str | None  # a repeat, a site that is left out, or None for the whole study


def candidate_names(variant: Variant) -> list[list[str]]:
    """Returns the names that a run's progress gives to each stage's candidates."""
    stages = variant.selection.stages if variant.selection else []
    return [[f"select {number}: {label}" for label in stage.candidates] for number, stage in enumerate(stages, 1)]


class Selecting:
    """Makes one variant's choices, when they are first asked for.

    `opened` takes a candidate and its name. `in_turn` takes a stage's candidates and any site that is left out, and
    yields the candidates in the order in which to train them.
    """

    def __init__(
        self,
        summary: SiteSummary,
        opened: Callable[[Variant, str], Fitting],
        in_turn: Callable[[list[Choices], str | None], Iterable[Choices]],
    ) -> None:
        variant = summary.variant
        assert variant.selection
        self._summary, self._selection, self._opened, self._in_turn = summary, variant.selection, opened, in_turn
        self._names, self._stage = candidate_names(variant), cache(self._stage_after)
        self._obstacles = cache(self._obstacles_after)

    @cached_property
    def nested(self) -> dict[int | str, Choices]:
        variant = self._summary.variant
        outer: list[int | str] = (
            [*range(variant.evaluation.repeats)] if variant.redraws and variant.evaluation.test else []
        )
        outer += self._summary.training if variant.evaluation.leave_one_site_out else []
        return dict(zip(outer, together(self._federation, [partial(self._choices, one) for one in outer]), strict=True))

    @cached_property
    def _federation(self) -> Federation | None:
        """The real sites, at which candidates share their round trips."""
        return self._opened(self._summary.variant, "").federation if self._summary.real else None

    @property
    def _outer(self) -> Outer:
        # The saved model is the first repeat's, unless every row trains one more.
        return 0 if 0 in self.nested and not self._summary.variant.evaluation.final_fit else None

    @cached_property
    def choices(self) -> Choices:
        return self._choices(self._outer)

    def variant(self, choices: Choices) -> Variant:
        return self._selection.at(Step(choices))

    def candidates(self) -> list[Candidate]:
        """Returns every candidate of the study's own choice. They are tested only if the test rows are fixed."""
        found, times = [], Counter(pair for choices in self.nested.values() for pair in enumerate(choices))
        for number, (stage, winner) in enumerate(zip(self._selection.stages, self.choices, strict=True)):
            earlier = self.choices[:number]
            for at, (label, note) in enumerate(zip(stage.candidates, self._obstacles(earlier), strict=True)):
                score, analysis = self._scores((*earlier, at), self._outer)[0], None
                if not self.nested and (fitting := self._fitting((*earlier, at))):
                    result = fitting.result(fitting.summary.variant.arms[stage.method], shown=at == winner)
                    analysis = Analysis(fitting.summary, {stage.method: result})
                share = times[number, at] / len(self.nested) if self.nested else math.nan
                found.append(Candidate(number + 1, stage.method, label, at == winner, score, note, analysis, share))
        return found

    def _choices(self, outer: Outer) -> Choices:
        choices, variant = Choices(), self._summary.variant
        directions = [variant.schema.outcome.metrics[name].direction for name in (variant.evaluation.metric, "loss")]
        for stage in self._selection.stages:
            if all(notes := self._obstacles(choices)):
                raise StudyError(Problem(stage.key, f"No candidate can win. {notes[0]}", "Change this stage's keys."))
            # As under keep_best, the loss breaks ties and stands in for NaN.
            scores = (self._scores((*choices, at), outer) * directions for at in range(len(notes)))
            badness = [[math.inf if math.isnan(one) else -one for one in own] for own in scores]
            choices = (*choices, min(range(len(notes)), key=lambda at: (bool(notes[at]), badness[at])))
        return choices

    def _obstacles_after(self, earlier: Choices) -> list[str]:
        """Says for each candidate of the next stage why it cannot win, if it cannot."""
        stages, notes = self._selection.stages[len(earlier) :], []
        for at in range(len(stages[0].candidates)):
            try:
                notes.append(too_small(self.variant((*earlier, at, *[0] * len(stages[1:])))))
                self._selection.at(Step((*earlier, at), True))
            except StudyError as error:
                notes[at:] = [f"It does not go with the earlier winners. {error.problems[0].cause}"]
        return notes

    def _fitting(self, choices: Choices) -> Fitting | None:
        try:
            self.variant((*choices, *[0] * (len(self._names) - len(choices))))
            tried = self._selection.at(Step(choices, True))
        except StudyError:
            return None
        return self._opened(tried, self._names[len(choices) - 1][choices[-1]])

    def _stage_after(self, earlier: Choices, without: str | None) -> dict[Choices, Floats]:
        candidates = [(*earlier, at) for at in range(len(self._names[len(earlier)]))]

        def validated(choices: Choices) -> tuple[Choices, Floats]:
            return choices, self.validation(choices, without)

        return dict(together(self._federation, (partial(validated, one) for one in self._in_turn(candidates, without))))

    def validation(self, choices: Choices, without: str | None) -> Floats:
        if (fitting := self._fitting(choices)) is None:
            return np.full((len(self._summary.repeats), 2), np.nan)
        return fitting.validation(
            fitting.summary.variant.arms[self._selection.stages[len(choices) - 1].method], without
        )

    def _scores(self, choices: Choices, outer: Outer) -> Floats:
        """Returns a candidate's metric and loss, as the mean over the trials that may choose for `outer`."""
        stage = choices[:-1], outer if isinstance(outer, str) else None
        with one_at_a_time(id(self), stage):
            scores = self._stage(*stage)[choices]
        return defined_mean(scores[self._summary.repeats == outer] if isinstance(outer, int) else scores)
