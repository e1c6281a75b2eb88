"""The result of training and testing one arm."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from fedstudy.arrays import Floats, State
from fedstudy.evaluation.scoring.scores import Scores, defined_mean
from fedstudy.evaluation.scoring.small_sites import GroupScores
from fedstudy.evaluation.scoring.subgroup_scores import LevelScores
from fedstudy.federation.wire import Message
from fedstudy.methods.method import ALL, Tally
from fedstudy.models.predictor import Predictor


class ArmResult(Message):
    """Keys are sites, or ALL for a shared model and for all records. An arm that could not be trained is empty."""

    scores: dict[str, Scores] = {}
    history: dict[str, State] = {}  # the training curves, as `Fitted` has them
    epochs: State = {}  # [trial]: the epochs behind the weights that were kept
    cuts: State = {}  # [trial]: the logits that were chosen as thresholds
    importance: State = {}  # [trial, column], by the kind of importance
    filtered: dict[str, State] = {}  # what outlier removal and balancing did to the training rows
    seconds: float = 0
    remarks: list[str] = []
    regressions: dict[str, Predictor] = {}  # the saved fits, if they have coefficients
    updates: dict[str, State] = {}  # what the saved fits changed in a given model, as `Updated` has it
    optimism: State = {}  # `apparent` [metric], and `resamples` [resample, (on itself, on all rows), metric]
    files: dict[str, str] | None = None  # the digests of the model files, if this batch saved its models
    tally: Tally | None = None
    subgroups: dict[str, list[LevelScores]] = {}
    group: GroupScores | None = None  # the scores of the sites that withhold their own, taken together

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        """Joins batches of trials. Where [select] gave them other models, only what all of them have is kept."""
        first = batches[0]
        return cls(
            scores={site: Scores.join([batch.scores[site] for batch in batches]) for site in first.scores},
            group=first.group and GroupScores.join([batch.group for batch in batches if batch.group]),
            history={
                site: {name: _side_by_side([batch.history[site][name] for batch in batches]) for name in figures}
                for site in _common(batch.history for batch in batches)
                if (figures := _common(batch.history[site] for batch in batches))
            },
            epochs=_in_turn([batch.epochs for batch in batches]),
            cuts=_in_turn([batch.cuts for batch in batches]),
            importance=_in_turn([batch.importance for batch in batches]),
            filtered={
                site: _in_turn([batch.filtered[site] for batch in batches])
                for site in _common(batch.filtered for batch in batches)
            },
            remarks=list(dict.fromkeys(remark for batch in batches for remark in batch.remarks)),
            regressions=first.regressions,
            updates=first.updates,
            tally=_tally([one.tally for one in batches if one.tally]) if all(one.tally for one in batches) else None,
            subgroups={
                site: list(map(LevelScores.join, zip(*(batch.subgroups[site] for batch in batches), strict=True)))
                for site in first.subgroups
            },
            seconds=sum(batch.seconds for batch in batches),
        )

    def typical_epochs(self) -> dict[str, int]:
        return {site: math.ceil(np.median(epochs)) for site, epochs in self.epochs.items()}

    def typical_ratings(self) -> State:
        scores = self.tally.scores if self.tally else {}
        return {site: defined_mean(own)[None] for site, own in scores.items() if site != ALL}

    def typical_cuts(self) -> State:
        found = {site: cuts[~np.isnan(cuts)] for site, cuts in self.cuts.items()}
        return {site: np.median(cuts, keepdims=True) for site, cuts in found.items() if len(cuts)}


def _common(each: Iterable[Mapping[str, object]]) -> list[str]:
    first, *rest = each
    return [name for name in first if all(name in other for other in rest)]


def _tally(batches: list[Tally]) -> Tally:
    scores, votes = _in_turn([one.scores for one in batches]), _in_turn([one.votes for one in batches])
    return Tally(copies=batches[0].copies, scores=scores, votes=votes)


def _in_turn(batches: list[State]) -> State:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in _common(batches)}


def _side_by_side(batches: list[Floats]) -> Floats:
    """Joins [round, trial] arrays, padding those that stopped early with NaN."""
    rounds = max(map(len, batches))
    return np.hstack([np.pad(batch, [(0, rounds - len(batch)), (0, 0)], constant_values=np.nan) for batch in batches])
