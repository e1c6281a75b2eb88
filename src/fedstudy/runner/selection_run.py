"""[select]: trains each stage's candidates, takes the best on validation rows, and only then tests them."""

import math
from collections.abc import Callable

from fedstudy.problems import Problem, StudyError
from fedstudy.results.analysis import Analysis, Candidate
from fedstudy.runner.fitting import Fitting
from fedstudy.runner.planning.starts import too_small
from fedstudy.study.study import Step, Variant


def candidate_names(variant: Variant) -> list[list[str]]:
    """Returns the names that a run's progress gives to each stage's candidates."""
    stages = variant.selection.stages if variant.selection else []
    return [[f"select {number}: {label}" for label in stage.candidates] for number, stage in enumerate(stages, 1)]


def selected(variant: Variant, opened: Callable[[Variant, str], Fitting]) -> tuple[Variant, list[Candidate]]:
    """Returns the variant with its winners, and every candidate. `opened` takes a candidate and its name."""
    selection, choices, found = variant.selection, tuple[int, ...](), list[Candidate]()
    if selection is None:
        return variant, found
    for number, stage in enumerate(selection.stages, 1):
        later = (0,) * (len(selection.stages) - number)
        labels, candidates, notes = list(stage.candidates), dict[int, Variant](), list[str]()
        for at in range(len(labels)):
            try:
                notes.append(too_small(selection.at(Step((*choices, at, *later)))))
                candidates[at] = selection.at(Step((*choices, at), True))
            except StudyError as error:
                notes[at:] = [f"It does not go with the earlier winners. {error.problems[0].cause}"]
        if all(notes):
            raise StudyError(Problem(stage.key, f"No candidate can win. {notes[0]}", "Change this stage's keys."))
        names = candidate_names(variant)[number - 1]
        scores = {at: opened(one, names[at]).validation(one.arms[stage.method]) for at, one in candidates.items()}
        winner = min(scores, key=lambda at: (bool(notes[at]), _badness(variant, scores[at])))
        for at, label in enumerate(labels):
            score, analysis = math.nan, None
            if at in candidates:
                fitting, score = opened(candidates[at], names[at]), scores[at][variant.evaluation.metric]
                result = fitting.result(candidates[at].arms[stage.method], shown=at == winner)
                analysis = Analysis(fitting.summary, {stage.method: result})
            found.append(Candidate(number, stage.method, label, at == winner, score, notes[at], analysis))
        choices = (*choices, winner)
    return selection.at(Step(choices)), found


def _badness(variant: Variant, scores: dict[str, float]) -> list[float]:
    """Returns a key that sorts the best first. As under keep_best, the loss breaks ties and stands in for NaN."""
    metrics = variant.schema.outcome.metrics
    return [math.inf if math.isnan(score) else -score * metrics[name].direction for name, score in scores.items()]
