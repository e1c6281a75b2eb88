"""The federated localized ensemble: every site fine-tunes a copy of a federated model, and the copies vote.

A copy's vote comes from its score on validation rows: the mean over sites, or at one site its score there. Votes weigh
the copies' logits. Were each copy's class chosen first, they would hardly matter.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, field_serializer

from fedstudy.arrays import Array, Floats, State, ratio
from fedstudy.codes import code
from fedstudy.data.cohort.splits import Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.scores import by_trial, defined_mean
from fedstudy.federation.site import Site
from fedstudy.federation.task import NotFiniteError, Task
from fedstudy.federation.trips.strands import together
from fedstudy.federation.wire import Message
from fedstudy.methods.alone import Alone, TrainAlone, release, train_alone
from fedstudy.methods.method import ALL, Arm, Fitted, Run, Tally
from fedstudy.methods.own_model import Borrowed, ReleasePredictor, freeze_problems
from fedstudy.models.model import Model
from fedstudy.models.neural.network import Network
from fedstudy.models.predictor import ANYWHERE, Predictor
from fedstudy.outcomes.counts import Counts, Scored
from fedstudy.outcomes.outcome import Outcome
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.preprocess.follow_up.baseline_hazard import Baseline
from fedstudy.preprocess.follow_up.time_grid import TimeGrid
from fedstudy.preprocess.preprocess_settings import uncovered
from fedstudy.preprocess.rare import are_enough
from fedstudy.problems import Problem, counted

TUNING = "tuning_"  # goes before the parts' names in the history
_BASE_SHARE = 0.7  # the base model's share of the progress bar
_OF_CLASSES = "f1_macro"
_WEIGHTS_A_TASK = 1_000_000  # every site rates every copy, so small ones are sent together
_EQUAL = (
    "In some or all trials no site has {} validation patients whose outcomes can judge the copies, so their votes are "
    "equal."
)


class Rating(Message):
    scores: Array  # [trial, copy]; NaN with too few validation patients


class RateCopy(Task[Rating]):
    """Scores each of the predictor's copies by itself."""

    release: ClassVar = "summary"
    leaves: ClassVar = "each copy's macro F1, C-index or error on its validation patients, if it has enough"

    arm: str
    trials: list[Trial]
    predictor: Predictor

    def held(self, reply: Rating) -> str:
        shown = np.isfinite(reply.scores).any()
        return "a copy's score on its validation patients" if shown else "word that it has too few to rate a copy"

    def run(self, site: Site) -> Rating:
        arm, outcome = site.arm(self.arm, Arm), site.schema.outcome
        inputs = arm.pipeline(site.schema).inputs(site, self.predictor.preprocessing, self.trials, Part.VALIDATION)
        values = [_without_extremes(site, trial, arm.rules.min_count) for trial in self.trials]
        alone = Predictor(preprocessing=self.predictor.preprocessing, weights={})
        copies = [arm.model.at_site(weights, site.place) for weights in self.predictor.copies]
        logits = [alone.joined([outputs]) for outputs in arm.model.scores_of_each(copies, inputs)]
        if not np.isfinite(logits).all():
            raise NotFiniteError
        by_copy = zip(*(by_trial(own, inputs, alone.bars(arm.threshold)) for own in logits), strict=True)
        scores = np.array([_rated(outcome, *trial) for trial in zip(by_copy, values, strict=True)])
        # Any other metric reads each patient's score, and so would show the few who have an event or a rare value.
        least = 1 if vote_metric(outcome) == _OF_CLASSES else arm.rules.min_count
        judges = (site.rows(trial, Part.VALIDATION) for trial in self.trials)
        enough = [are_enough(rows, outcome, arm.rules.min_rows, least) for rows in judges]
        return Rating(scores=np.where(np.array(enough)[:, None], scores, np.nan))


def _rated(outcome: Outcome, copies: Sequence[Scored], values: Floats | None) -> Floats:
    """Returns the score of each copy's predictions for the same rows."""
    if (metric := vote_metric(outcome)) != _OF_CLASSES:
        return np.array([outcome.score(metric, rows._replace(values=values)) for rows in copies])
    # It needs only the confusion matrices, which are counted for all copies at once.
    first, count = copies[0], len(copies)
    called = outcome.called(np.vstack([rows.logits for rows in copies]), first.bars).reshape(count, len(first.labels))
    places = np.arange(count)[:, None] * outcome.sums + first.labels * len(outcome.strata) + called
    cells = np.bincount(places.ravel(), minlength=count * outcome.sums).reshape(count, -1)
    return outcome.metrics[metric].compute(Counts(cells.astype(np.float64), outcome, np.zeros((0, 0))))


def _without_extremes(site: Site, trial: Trial, least: int) -> Floats | None:
    """Returns the validation rows' values, with any pulled in that a score would show. No test row has a say."""
    values, trained = (site.rows(trial, part).values for part in (Part.VALIDATION, Part.TRAIN))
    if values is None or trained is None or least == 1:
        return values
    return site.schema.outcome.limited(values, np.concatenate([values, trained]), least)


def vote_metric(outcome: Outcome) -> str:
    """Returns the metric that copies are scored by: macro F1 for classes, and otherwise the outcome's first."""
    return _OF_CLASSES if _OF_CLASSES in outcome.metrics else next(iter(outcome.metrics))


def votes_of(scores: Floats, otherwise: Floats, direction: int = 1) -> Floats:
    """Turns scores [trial, copy], or errors' inverses, into shares of 1. `otherwise` stands in where there are none."""
    scores = scores if direction > 0 else ratio(np.ones_like(scores), scores)
    total = scores.sum(axis=1, keepdims=True)
    return np.asarray(np.divide(scores, total, out=otherwise.copy(), where=total > 0))


def _with_todays_grid(run: Run, saved: Predictor) -> Predictor:
    """A saved model of survival holds no grid of times, and its baseline must be fitted again to all sites' rows."""
    if not isinstance(run.schema.outcome, SurvivalOutcome):
        return saved
    fitted = run.shared_preprocessing()
    follow_up = TimeGrid.of(fitted).arrays() | Baseline.of(fitted).arrays()
    return saved.model_copy(update={"preprocessing": saved.preprocessing | follow_up})


class Ensemble(Alone):
    base: str = "fedavg"
    epochs: Annotated[int, Field(ge=1, le=100_000)] = 5
    freeze: Annotated[int, Field(ge=0)] = 0
    weights: Literal["global", "local"] = "global"
    extends: Annotated[str, Field(min_length=1)] | None = None

    needs: ClassVar = Network
    tasks: ClassVar = (TrainAlone, ReleasePredictor, RateCopy)
    passes_models: ClassVar = True
    has_votes: ClassVar = True

    @field_serializer("extends", when_used="json")
    def _without_the_path(self, extends: str | None) -> str | None:
        return extends and "an earlier ensemble"

    def describe(self) -> str:
        epochs = counted(self.epochs, "epoch")
        return f"a federated localized ensemble with {self.weights} weights, whose copies were fine-tuned for {epochs}"

    def summary(self) -> str:
        return "Federated: each hospital fine-tunes a copy of a shared model, and the copies vote with weights."

    def options(self) -> list[str]:
        return [f"{counted(self.freeze, 'stage')} frozen"] if self.freeze else []

    @property
    def votes_by_site(self) -> bool:
        return self.weights == "local"

    @property
    def base_name(self) -> str:
        return self.base

    @property
    def earlier_folder(self) -> Path | None:
        return Path(self.extends) if self.extends else None

    def epochs_alone(self, arm: Arm) -> int:
        return self.epochs

    def fit(self, run: Run) -> Fitted:
        base, earlier = self._base(run), run.earlier
        assert base.shared
        preprocessing, copies = base.shared.preprocessing, dict(earlier.copies) if earlier else {}
        known = set(map(code, copies))
        joining = [site for site in sorted(run.sites, key=code) if code(site) not in known]
        tuning = replace(run, advance=lambda done: run.advance(_BASE_SHARE + done * (1 - _BASE_SHARE)))
        tuned = train_alone(tuning, joining, Borrowed(predictor=base.shared, freeze=self.freeze, everyones=not earlier))
        copies |= {site: predictor.weights for site, predictor in release(run, tuned).items()}

        scores = run.ratings or self._rated(run, preprocessing, list(copies.values()))
        overall = defined_mean(np.array(list(scores.values())))
        direction = run.schema.outcome.metrics[vote_metric(run.schema.outcome)].direction
        votes = {ALL: votes_of(overall, np.full(overall.shape, 1 / len(copies)), direction)}
        votes |= {site: votes_of(own, votes[ALL], direction) for site, own in scores.items()}
        used = {ANYWHERE: votes[ALL]}
        if self.votes_by_site:
            used |= {str(at): votes[site] for at, site in enumerate(sorted(run.strata, key=code)) if site in votes}

        history = {site: dict(figures) for site, figures in base.history.items()}
        for site, figures in tuned.history.items():
            history.setdefault(site, {}).update({TUNING + name: rounds for name, rounds in figures.items()})
        return Fitted(
            shared=Predictor(preprocessing=preprocessing, weights={}, copies=[*copies.values()], votes=used),
            history=history,
            kept=base.kept | tuned.kept,
            tally=Tally(copies=list(copies), scores=scores | {ALL: overall}, votes=votes),
            base=base.shared,
            remarks=[_EQUAL.format(run.arm.rules.min_rows)] * bool(np.isnan(overall).any()),
        )

    def _base(self, run: Run) -> Fitted:
        """Trains the base model. If the study has this very arm, its checkpoints are found, and it is trained once."""
        if run.earlier:
            return Fitted(shared=_with_todays_grid(run, run.earlier.base))
        assert run.arm.base
        return run.arm.base.method.fit(
            replace(run, arm=run.arm.base, advance=lambda done: run.advance(done * _BASE_SHARE))
        )

    def _rated(self, run: Run, preprocessing: State, copies: list[State]) -> State:
        """Returns each site's scores [trial, copy]."""
        step = max(_WEIGHTS_A_TASK // sum(array.size for array in copies[0].values()), 1)
        some = (copies[at : at + step] for at in range(0, len(copies), step))
        predictors = (Predictor(preprocessing=preprocessing, weights={}, copies=own) for own in some)
        tasks = (RateCopy(arm=run.arm.name, trials=run.trials, predictor=predictor) for predictor in predictors)
        asking = (partial(run.federation.ask, dict.fromkeys(run.sites, task)) for task in tasks)
        replies = together(run.federation, asking, at_once=run.rounds_a_trip)
        return {site: np.hstack([reply[site].scores for reply in replies]) for site in replies[0]}

    def problems(self, model: Model, training_sites: list[str] | None) -> Iterator[Problem]:
        return freeze_problems(model, self.freeze)

    def dp_problems(self) -> Iterator[Problem]:
        yield uncovered("type", "The copies' votes are exact figures of the validation rows", "Use fedavg.")
