"""Trains, tests and saves one variant's arms, skipping what the checkpoints already hold."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedstudy.arrays import Array, Floats, State, pick
from fedstudy.codes import code
from fedstudy.data.cohort.splits import FINAL_FIT, Trial, bootstrap_trial
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.score_histograms import CountScores, counts_for_choice
from fedstudy.federation.failure import SiteError
from fedstudy.federation.remote import Remote
from fedstudy.federation.store import Checkpoints, FreshCheckpoints
from fedstudy.federation.task import Federation
from fedstudy.federation.trips.strands import taking, together
from fedstudy.federation.wire import Message
from fedstudy.files import folder_name
from fedstudy.methods.alone import release, train_alone
from fedstudy.methods.given.updating import Updated
from fedstudy.methods.method import ALL, Arm, Fitted, Run
from fedstudy.methods.shown_intercepts import with_shown_intercepts
from fedstudy.methods.standing import standings
from fedstudy.models.predictor import ANYWHERE, Predictor
from fedstudy.outcomes.counts import FINE, Counts
from fedstudy.predict.digests import changed, digests_of
from fedstudy.predict.model_folder import model_files, save_model
from fedstudy.problems import listing
from fedstudy.results.arm_result import ArmResult
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.assessment import Assessment, with_thresholds
from fedstudy.runner.batches import batches, share_of_memory
from fedstudy.runner.given_models import saved_predictor
from fedstudy.runner.illustration import draw_examples
from fedstudy.runner.joining import earlier, save_origin
from fedstudy.runner.optimism import bootstraps_of, measured
from fedstudy.runner.planning.deployment import keep_at_sites

T = TypeVar("T")


class _Validated(Message):
    cells: Array  # by trial


# By repeat or by the site that is left out: the fitting that has its own winners of [select].
Nested = Mapping[int | str, "Fitting"]


@dataclass(frozen=True, eq=False)
class Fitting:
    summary: SiteSummary
    federation: Federation
    pool: Federation | None
    checkpoints: Path
    models: Path
    progress: Callable[[str, float], None]  # is called with the arm and the share of it that is done

    def validation(self, arm: Arm, without: str | None = None) -> Floats:
        """Returns [trial, (the study's metric, the loss)] on all sites' validation rows. No test row is scored."""
        cut, outcome, cells = batches(self.summary, arm), self.summary.variant.schema.outcome, []
        parts = _parts(partial(self.progress, arm.name), len(cut))
        for trials in cut:
            run = self._run(arm, trials, next(parts), without)
            found = run.checkpoints.find("validation", _Validated)
            if found is None:
                with self._room_for(run):
                    found = _mended(self._validated, run)
                run.checkpoints.save("validation", found)
            cells.append(found.cells)
        counts = Counts(np.concatenate(cells), outcome, outcome.shared_grid(FINE))
        wanted = (self.summary.variant.evaluation.metric, "loss")
        return np.column_stack([outcome.metrics[name].compute(counts) for name in wanted])

    def _validated(self, run: Run) -> _Validated:
        arm = run.arm
        fitted = with_thresholds(run, arm.method.fit(run), {})[0]
        tasks = {
            site: CountScores(
                arm=arm.name,
                trials=run.trials,
                predictors=[fitted.held_at(site, run)],
                part=Part.VALIDATION,
                bins=FINE,
            )
            for site in run.sites
        }
        return _Validated(cells=counts_for_choice(run.federation, tasks, run.schema.outcome, arm.rules).cells)

    def result(self, arm: Arm, shown: bool = True, nested: Nested | None = None) -> ArmResult:
        """Trains and tests an arm in every trial. One that is not `shown` is neither saved nor explained.

        With `nested`, each repeat or left-out site takes the arm as its own winners of [select] have made it.
        """
        variant, nested = self.summary.variant, nested or {}
        if arm.method.is_pooled and not self.pool:
            self.progress(arm.name, 1)
            return ArmResult()
        final_fit, resamples = variant.evaluation.final_fit and arm.method.trains, bootstraps_of(self.summary, arm)
        left_out = list(self.summary.training) if variant.evaluation.leave_one_site_out else []
        cut = [
            (own, batch)
            for own, trials in groupby(variant.evaluation.trials(), lambda trial: nested.get(trial.repeat, self))
            for batch in batches(own.summary, own.like(arm), list(trials))
        ]
        fits = len(cut) * (1 + len(left_out)) + final_fit + 2 * bool(resamples)
        parts = _parts(partial(self.progress, arm.name), fits)

        def run(fitting: Fitting, trials: list[Trial], without: str | None = None) -> Run:
            return fitting._run(arm if fitting is self else fitting.like(arm), trials, next(parts), without)

        each = []
        for at, (own, trials) in enumerate(cut):
            save, whole = shown and at == 0 and not final_fit, run(own, trials)
            others = [run(nested.get(site, own), trials, site) for site in left_out]
            each.append(partial(own._batch, whole, others, save, explain=shown))
        result = ArmResult.join(together(self.federation, each))

        def on_every_row(trials: list[Trial]) -> Run:
            # It has no validation rows, so it trains for as long as the trials found best.
            ratings = {site: own.repeat(len(trials), axis=0) for site, own in result.typical_ratings().items()}
            return replace(run(self, trials), epochs=result.typical_epochs(), ratings=ratings)

        if final_fit:
            final = self._batch(on_every_row([FINAL_FIT]), [], save=True, explain=False, cuts=result.typical_cuts())
            remarks, seconds = list(dict.fromkeys(result.remarks + final.remarks)), result.seconds + final.seconds
            fits_saved = {"updates": final.updates, "regressions": final.regressions}
            result = result.model_copy(update={"remarks": remarks, "seconds": seconds, **fits_saved})
        if resamples and shown:
            whole = on_every_row([FINAL_FIT] if final_fit else variant.evaluation.trials()[:1])
            cut_up = batches(self.summary, arm, list(map(bootstrap_trial, range(resamples))))
            runs = [replace(on_every_row(trials), advance=lambda done: None) for trials in cut_up]
            apparent, *rest = together(self.federation, [partial(self._measured, one) for one in (whole, *runs)])
            optimism = {"apparent": apparent[0, 0], "resamples": np.vstack(rest)}
            result = result.model_copy(update={"optimism": optimism})
        self.progress(arm.name, 1)
        return result

    def like(self, arm: Arm) -> Arm:
        """Returns its own arm of that name."""
        return self.summary.variant.arms.get(arm.name, arm)

    def _measured(self, run: Run) -> Floats:
        """Returns metrics [trial, part, metric] on the rows that were trained on, and for a resample then on all."""

        def work(run: Run) -> _Validated:
            fitted = with_thresholds(run, run.arm.method.fit(run), {})[0]
            parts = [Part.TRAIN, *[Part.TEST] * (run.trials[0].repeat < FINAL_FIT.repeat)]
            return _Validated(cells=np.stack([measured(self.summary, run, fitted, part) for part in parts], axis=1))

        name = f"optimism of {run.arm.name}"
        with self._room_for(run):
            found = run.checkpoints.find(name, _Validated) or _mended(work, run)
        run.checkpoints.save(name, found)
        return found.cells

    def _room_for(self, run: Run, fits: int = 1) -> AbstractContextManager[None]:
        """Waits until the fits that share round trips take no more memory than one batch may."""
        return taking("memory", fits * share_of_memory(self.summary, run.arm, len(run.trials)))

    def _run(self, arm: Arm, trials: list[Trial], advance: Callable[[float], None], without: str | None = None) -> Run:
        variant, trials = self.summary.variant, self.summary.leaving_out(without, trials) if without else trials
        return Run(
            arm=arm,
            schema=variant.schema,
            seed=variant.origin.seed,
            trials=trials,
            federation=self.federation,
            strata=self.summary.strata,
            pool=self.pool,
            checkpoints=Checkpoints(self.checkpoints / "_".join(map(str, trials[0] + trials[-1]))),
            advance=advance,
            left_out=without,
            earlier=earlier(self.summary, arm),
            saved=saved_predictor(arm),
            threshold=self.summary.threshold_for(arm),
        )

    def _batch(self, run: Run, left_out: list[Run], save: bool, explain: bool, cuts: State | None = None) -> ArmResult:
        """Returns a batch's result from its checkpoint, unless that or the models that it saved are gone."""
        name = f"result of {run.arm.name}"
        result = run.checkpoints.find(name, ArmResult)
        if result is None or (save and (result.files is None or changed(self.models, result.files))):
            with self._room_for(run, 1 + len(left_out)):
                result = _mended(lambda own, *others: self._trained(own, others, save, explain, cuts), run, *left_out)
            run.checkpoints.save(name, result)
        return result

    def _trained(self, run: Run, left_out: Sequence[Run], save: bool, explain: bool, cuts: State | None) -> ArmResult:
        began = time.perf_counter()
        run.advance(0)
        at_once = max(int(1 / share_of_memory(self.summary, run.arm, len(run.trials))), 1)
        fitted, cuts, without = _fit_with_and_without(run, left_out, cuts or {}, at_once)
        assessment, tried = Assessment(self.summary, run, fitted, without), run.trials != [FINAL_FIT]
        asked: dict[str, tuple[bool, Callable[[], Any]]] = {
            "scores": (tried, assessment.scores),
            "saved": (save, partial(self._save, run, fitted, cuts)),
            "group": (tried, assessment.group),
            "importance": (explain and not run.arm.stage, assessment.importance),
            "subgroups": (tried and not run.arm.stage, assessment.subgroups),
            "filtered": (tried, assessment.filtered),
        }
        works = {name: work for name, (is_wanted, work) in asked.items() if is_wanted}
        found = dict(zip(works, together(run.federation, works.values(), at_once), strict=True))
        saved: dict[str, Predictor] = found.pop("saved", {})
        if explain:
            draw_examples(self.summary, run, fitted)
        return ArmResult(
            **found,
            tally=fitted.tally,
            history=fitted.history,
            epochs=fitted.kept,
            cuts=cuts,
            remarks=[
                *fitted.remarks,
                *_remarks(run, [fitted, *(own for other, own in without.values() if other.arm is run.arm)], saved),
            ],
            regressions=saved if run.arm.gives_coefficients else {},
            updates={site: one.chosen for site, one in saved.items() if Updated.find(one.chosen)},
            files=digests_of(self.models, model_files(self.models / folder_name(run.arm.name))) if save else None,
            seconds=time.perf_counter() - began,
        )

    def _save(self, run: Run, fitted: Fitted, cuts: State) -> dict[str, Predictor]:
        """Saves the first trial's predictors and returns them, by site or under ALL. Real sites keep their own."""
        if run.arm.method.is_solitary:
            fitted = _fit_to_save(run, fitted, cuts)
        if isinstance(self.federation, Remote) and not run.arm.method.passes_models:
            keep_at_sites(self.federation, run.arm.name, fitted.own, run.trials[0])
            fitted = fitted.model_copy(update={"own": {}})
        folder = self.models / folder_name(run.arm.name)
        predictors = ({ALL: fitted.shared} if fitted.shared else {}) | release(run, fitted)
        if fitted.base:
            save_origin(folder, self.summary, run.arm, fitted, run.trials[0])
        saved = {site: predictor.of_trials(slice(1)) for site, predictor in predictors.items()}
        for site, predictor in saved.items():
            home = folder if site == ALL else folder / folder_name(site)
            self._write(home, run, predictor, [site] if run.arm.method.is_solitary else list(run.sites))
        if ALL in saved:
            hiding = {name: None in site.trainable for name, site in self.summary.sites.items()}
            saved[ALL] = with_shown_intercepts(run, saved[ALL], hiding)
        return saved

    def _write(self, folder: Path, run: Run, predictor: Predictor, sites: list[str]) -> None:
        """Saves a predictor. An ensemble that has votes for each site also gets a folder for each."""
        anywhere = {key: votes for key, votes in predictor.votes.items() if key == ANYWHERE}
        general = predictor.model_copy(update={"votes": anywhere})
        save_model(folder, self.summary.variant, run.arm, general, run.trials[0], self.summary.has_masks, sites)
        for place, site in enumerate(sorted(run.strata, key=code) if len(predictor.votes) > 1 else ()):
            if str(place) in predictor.votes:
                own = predictor.model_copy(update={"votes": {ANYWHERE: predictor.votes[str(place)]}})
                self._write(folder / folder_name(site), run, own, sites)


def _mended(work: Callable[..., T], *runs: Run) -> T:
    """Does the work, and starts it over once if a site has lost a stored version, which the site then makes again."""
    try:
        return work(*runs)
    except SiteError as error:
        if error.code != "lost":
            raise
    return work(*(replace(run, checkpoints=FreshCheckpoints(run.checkpoints.folder)) for run in runs))


def _fit_to_save(run: Run, fitted: Fitted, cuts: State) -> Fitted:
    """Returns the sites' own models that may be passed on, fitted again without rare values where they had any."""
    first = replace(run, trials=run.trials[:1], advance=lambda done: None)
    able = {site: standing for site, standing in standings(first).items() if standing.alone}
    # A site's update of a given model has kept the rules already.
    again = Fitted() if run.arm.is_given else train_alone(first, [site for site in able if able[site].rare])
    again = with_thresholds(first, again, {site: own[:1] for site, own in cuts.items()})[0]
    return Fitted(own={site: again.own.get(site, name) for site, name in fitted.own.items() if site in able})


def _fit_with_and_without(
    run: Run, left_out: Sequence[Run], cuts: State, at_once: int
) -> tuple[Fitted, State, dict[str, tuple[Run, Fitted]]]:
    """Returns the fit of all sites with its thresholds, and by site the fit that leaves it out."""

    def fit(own: Run) -> tuple[Fitted, State]:
        return with_thresholds(own, own.arm.method.fit(own), cuts if own is run else {})

    # A site's own model is the same whoever is left out.
    again = [other for other in left_out if not (other.arm.method.is_solitary and other.arm is run.arm)]
    (fitted, cuts), *rest = together(run.federation, [partial(fit, own) for own in (run, *again)], at_once)
    refitted = {other.left_out: own for other, (own, _) in zip(again, rest, strict=True)}

    def without(other: Run) -> Fitted:
        others = {site: name for site, name in fitted.own.items() if site in other.sites}
        return refitted.get(other.left_out) or Fitted(own=others)

    return fitted, cuts, {str(other.left_out): (other, without(other)) for other in left_out}


def _parts(progress: Callable[[float], None], fits: int) -> Iterator[Callable[[float], None]]:
    """Yields each fit's way to tell its share of an arm's progress, which never goes back while fits take turns."""
    reached = 0.0

    def advance(place: int, done: float) -> None:
        nonlocal reached
        # An arm is not done until it has been tested.
        progress(reached := max(reached, 0.99 * min((place + done) / fits, 1)))

    return (partial(advance, place) for place in count())


def _remarks(run: Run, fits: list[Fitted], saved: Mapping[str, Predictor]) -> Iterator[str]:
    if run.arm.is_given:
        return
    shared = [fitted.shared for fitted in fits if fitted.shared]
    yield from (remark for predictor in shared for remark in run.arm.model.remarks(predictor.weights))
    # Other arms have this among their coefficients.
    if ALL in saved and not run.arm.gives_coefficients:
        for key, size in run.arm.model.tuned(pick(saved[ALL].weights, 0)).items():
            yield f"The saved model has {key} = {size:.4g}, which was chosen in its training rows."
    for one in () if run.arm.method.fixed_model else (*shared, *saved.values()):
        yield from run.pipeline.remarks(one.preprocessing, pooled=run.arm.model.gives_coefficients)
    dropped = {pair for one in (*shared, *saved.values()) for pair in run.pipeline.dropped(one.preprocessing).items()}
    if dropped:
        pairs = [f"{column} (near {other})" for column, other in sorted(dropped)]
        yield f"preprocess.drop_correlated drops {listing(pairs, most=20)}, in some or all fits."
