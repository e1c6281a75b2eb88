"""Trains and tests every arm of every variant, skipping what the checkpoints already hold."""

import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import pandas as pd

from fedstudy.data.splits import FINAL_FIT, Trial
from fedstudy.experiment.deployment import keep_at_sites
from fedstudy.experiment.examination import Examination, with_thresholds
from fedstudy.experiment.folder import WORK, claimed, now, write_record
from fedstudy.experiment.outcome import Outcome
from fedstudy.experiment.plan import Plan, batches
from fedstudy.experiment.record import Notice
from fedstudy.experiment.saved_model import save_model
from fedstudy.experiment.sifting_table import shortfalls
from fedstudy.experiment.survey import Survey
from fedstudy.experiment.tables import tables_of
from fedstudy.federation.remote import Remote
from fedstudy.federation.store import Checkpoints
from fedstudy.federation.task import Federation
from fedstudy.federation.wire import State
from fedstudy.files import folder_name, write_table
from fedstudy.methods.alone import release
from fedstudy.methods.method import ALL, Arm, Fitted, Run
from fedstudy.models.logistic import Logistic
from fedstudy.models.model import Predictor
from fedstudy.problems import listing
from fedstudy.study.study import Variant

# Told the variant, the arm and what share of that arm is done.
Progress = Callable[[str, str, float], None]


def run_plan(plan: Plan, folder: Path, progress: Progress | None = None, beside: Collection[str] = ()) -> None:
    with claimed(folder, plan, beside) as record:
        if record.status != "complete":
            tables = []
            if plan.deployment:
                plan.deployment.begin(plan.surveys, record.run)
            for at, survey in enumerate(plan.surveys):
                name = survey.variant.name
                work = folder / WORK / folder_name(name)
                federation, pool = (
                    (plan.deployment.open(survey, record.run), None)
                    if plan.deployment
                    else plan.simulations[at].open(survey.variant, work / "sites")
                )
                experiment = _Experiment(
                    survey,
                    federation,
                    pool,
                    checkpoints=work / "coordinator",
                    models=folder / "models" / folder_name(name),
                    progress=progress or (lambda variant, arm, done: None),
                )
                outcomes = {arm.name: experiment.outcome(arm) for arm in survey.variant.arms.values()}
                tables.append(tables_of(survey, outcomes))
                record.seconds[name] = {arm: round(outcome.seconds, 2) for arm, outcome in outcomes.items()}
                record.variants[name].kept_epochs = {arm: outcome.typical_epochs() for arm, outcome in outcomes.items()}
                record.variants[name].notices += _notices(survey.variant, outcomes)
            for table in tables[0]:
                write_table(folder / f"{table}.csv", pd.concat([variant[table] for variant in tables]))
            audit = plan.deployment.end(plan.surveys, record.run) if plan.deployment else {}
            write_record(folder, record.model_copy(update={"status": "complete", "finished": now(), "audit": audit}))
            shutil.rmtree(folder / WORK)


@dataclass(frozen=True)
class _Experiment:
    survey: Survey
    federation: Federation
    pool: Federation | None
    checkpoints: Path
    models: Path
    progress: Progress

    def outcome(self, arm: Arm) -> Outcome:
        variant, cut = self.survey.variant, batches(self.survey, arm)
        if arm.method.is_pooled and not self.pool:
            self.progress(variant.name, arm.name, 1)
            return Outcome.none()
        final_fit = variant.evaluation.final_fit
        left_out = list(self.survey.training) if variant.evaluation.leave_one_site_out else []
        fits, done = len(cut) * (1 + len(left_out)) + final_fit, count()

        def run(trials: list[Trial], without: str | None = None) -> Run:
            trials = self.survey.leaving_out(without, trials) if without else trials
            return replace(self._run(arm, trials, next(done), fits), left_out=without)

        outcome = Outcome.join(
            [
                self._batch(run(trials), [run(trials, site) for site in left_out], save=at == 0 and not final_fit)
                for at, trials in enumerate(cut)
            ]
        )
        if final_fit:
            # It has no validation rows, so it trains for as long as the trials found best, and takes their threshold.
            final = self._batch(
                replace(run([FINAL_FIT]), epochs=outcome.typical_epochs()), [], True, outcome.typical_cuts()
            )
            outcome = outcome.model_copy(
                update={
                    "seconds": outcome.seconds + final.seconds,
                    "remarks": list(dict.fromkeys(outcome.remarks + final.remarks)),
                    "regressions": final.regressions,
                }
            )
        self.progress(variant.name, arm.name, 1)
        return outcome

    def _run(self, arm: Arm, trials: list[Trial], place: int, places: int) -> Run:
        variant = self.survey.variant
        return Run(
            arm=arm,
            schema=variant.schema,
            seed=variant.origin.seed,
            trials=trials,
            federation=self.federation,
            classes=self.survey.classes,
            pool=self.pool,
            checkpoints=Checkpoints(self.checkpoints / "_".join(map(str, trials[0] + trials[-1]))),
            # An arm is not done until it has been tested.
            advance=lambda done: self.progress(variant.name, arm.name, 0.99 * (place + done) / places),
        )

    def _batch(self, run: Run, left_out: list[Run], save: bool, cuts: State | None = None) -> Outcome:
        name = f"outcome of {run.arm.name}"
        outcome = run.checkpoints.find(name, Outcome)
        if outcome is None:
            began = time.perf_counter()
            run.advance(0)
            fitted, cuts = with_thresholds(run, run.arm.method.fit(run), cuts or {})
            without = {str(other.left_out): _fit_without(other, fitted) for other in left_out}
            examination, tried = Examination(self.survey, run, fitted, without), run.trials != [FINAL_FIT]
            saved = self._save(run, fitted) if save else {}
            outcome = Outcome(
                scores=examination.scores() if tried else {},
                importance=examination.importance() if tried else {},
                sifted=examination.sifted() if tried else {},
                history=fitted.history,
                kept=fitted.kept,
                cuts=cuts,
                remarks=[*fitted.remarks, *_remarks(run, [fitted, *without.values()], saved)],
                regressions=saved if isinstance(run.arm.model, Logistic) else {},
                seconds=time.perf_counter() - began,
            )
            run.checkpoints.save(name, outcome)
        return outcome

    def _save(self, run: Run, fitted: Fitted) -> dict[str, Predictor]:
        """Returns the first trial's predictors, by site or under ALL."""
        if isinstance(self.federation, Remote) and not fitted.shared and not run.arm.method.passes_models:
            keep_at_sites(self.federation, run.arm.name, fitted.own, run.trials[0])
            return {}
        folder = self.models / folder_name(run.arm.name)
        predictors = {ALL: fitted.shared} if fitted.shared else release(run, fitted)
        saved = {site: predictor.of_trials(slice(1)) for site, predictor in predictors.items()}
        for site, predictor in saved.items():
            home = folder if fitted.shared else folder / folder_name(site)
            save_model(home, self.survey.variant, run.arm, predictor, run.trials[0])
        return saved


def _fit_without(run: Run, everyone: Fitted) -> Fitted:
    if run.arm.method.is_solitary:
        return Fitted(own={site: name for site, name in everyone.own.items() if site in run.sites})
    return with_thresholds(run, run.arm.method.fit(run), {})[0]


def _remarks(run: Run, fits: list[Fitted], saved: Mapping[str, Predictor]) -> Iterator[str]:
    shared = [fitted.shared for fitted in fits if fitted.shared]
    yield from (remark for predictor in shared for remark in run.arm.model.remarks(predictor.weights))
    dropped = {pair for one in (*shared, *saved.values()) for pair in run.pipeline.dropped(one.preprocessing).items()}
    if dropped:
        pairs = [f"{column} (near {other})" for column, other in sorted(dropped)]
        yield f"preprocess.drop_correlated drops {listing(pairs, most=20)}, in some or all fits."


def _notices(variant: Variant, outcomes: Mapping[str, Outcome]) -> Iterator[Notice]:
    """Each remark once, with the arms that it is about."""
    arms: dict[str, list[str]] = {}
    for name, outcome in outcomes.items():
        for remark in (*outcome.remarks, *shortfalls(variant.arms[name], outcome.sifted)):
            arms.setdefault(remark, []).append(name)
    for remark, names in arms.items():
        about = f"{'Arm' if len(names) == 1 else 'Arms'} {listing(names, most=len(names))}"
        yield Notice(site="", topic="design", text=f"{about}. {remark}")
