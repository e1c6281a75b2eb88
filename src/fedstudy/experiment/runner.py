"""Trains and tests every arm of every variant, skipping what the checkpoints already hold."""

import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from fedstudy.data.splits import FINAL_FIT, Trial
from fedstudy.evaluation.scoring import Held, Scores, Testing
from fedstudy.experiment.folder import WORK, claimed, now, write_record
from fedstudy.experiment.outcome import Outcome
from fedstudy.experiment.plan import Plan, batches
from fedstudy.experiment.record import Notice
from fedstudy.experiment.saved_model import save_model
from fedstudy.experiment.survey import Survey
from fedstudy.experiment.tables import tables_of
from fedstudy.federation.store import Checkpoints
from fedstudy.federation.task import Federation
from fedstudy.files import folder_name, write_table
from fedstudy.methods.alone import release
from fedstudy.methods.method import ALL, Arm, Fitted, Run
from fedstudy.models.logistic import Logistic
from fedstudy.models.model import Predictor

# Told the variant, the arm and what share of that arm is done.
Progress = Callable[[str, str, float], None]


def run_plan(plan: Plan, folder: Path, progress: Progress | None = None, beside: Collection[str] = ()) -> None:
    with claimed(folder, plan, beside) as record:
        if record.status != "complete":
            tables = []
            for survey, simulation in zip(plan.surveys, plan.simulations, strict=True):
                name = survey.variant.name
                work = folder / WORK / folder_name(name)
                experiment = _Experiment(
                    survey,
                    *simulation.open(survey.variant, work / "sites"),
                    checkpoints=work / "coordinator",
                    models=folder / "models" / folder_name(name),
                    progress=progress or (lambda variant, arm, done: None),
                )
                outcomes = {arm.name: experiment.outcome(arm) for arm in survey.variant.arms.values()}
                tables.append(tables_of(survey, outcomes))
                record.seconds[name] = {arm: round(outcome.seconds, 2) for arm, outcome in outcomes.items()}
                record.variants[name].kept_epochs = {arm: outcome.typical_epochs() for arm, outcome in outcomes.items()}
                record.variants[name].notices += [
                    Notice(site="", topic="design", text=f"Arm {arm}. {remark}")
                    for arm, outcome in outcomes.items()
                    for remark in outcome.remarks
                ]
            for table in tables[0]:
                write_table(folder / f"{table}.csv", pd.concat([variant[table] for variant in tables]))
            write_record(folder, record.model_copy(update={"status": "complete", "finished": now()}))
            shutil.rmtree(folder / WORK)


@dataclass(frozen=True)
class _Experiment:
    survey: Survey
    federation: Federation
    pool: Federation
    checkpoints: Path
    models: Path
    progress: Progress

    def outcome(self, arm: Arm) -> Outcome:
        variant, cut = self.survey.variant, batches(self.survey, arm)
        final_fit = variant.evaluation.final_fit
        runs = [self._run(arm, trials, at, len(cut) + final_fit) for at, trials in enumerate(cut)]
        outcome = Outcome.join([self._batch(run, test=True, save=run is runs[0] and not final_fit) for run in runs])
        if final_fit:
            # It has no validation rows, so it trains for as long as the trials found best.
            run = replace(self._run(arm, [FINAL_FIT], len(cut), len(cut) + 1), epochs=outcome.typical_epochs())
            final = self._batch(run, test=False, save=True)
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

    def _batch(self, run: Run, test: bool, save: bool) -> Outcome:
        name = f"outcome of {run.arm.name}"
        outcome = run.checkpoints.find(name, Outcome)
        if outcome is None:
            began = time.perf_counter()
            run.advance(0)
            fitted = run.arm.method.fit(run)
            scores = self._test(run, fitted) if test and self.survey.tested else {}
            saved = self._save(run, fitted) if save else {}
            outcome = Outcome(
                scores=scores,
                history=fitted.history,
                kept=fitted.kept,
                seconds=time.perf_counter() - began,
                remarks=fitted.remarks + (run.arm.model.remarks(fitted.shared.weights) if fitted.shared else []),
                regressions=saved if isinstance(run.arm.model, Logistic) else {},
            )
            run.checkpoints.save(name, outcome)
        return outcome

    def _test(self, run: Run, fitted: Fitted) -> dict[str, Scores]:
        """A site with no model of its own is scored with each of the others'."""
        survey = self.survey
        others: list[Held] = [fitted.shared] if fitted.shared else []
        if not others and set(survey.tested) - set(fitted.own):
            others += release(run, fitted).values()
        predictors: dict[str, list[Held]] = {
            site: [fitted.own[site]] if site in fitted.own else others
            for site in survey.sites
            if site in survey.training or site in survey.tested
        }
        testing = Testing(
            self.federation,
            run.arm.name,
            run.trials,
            len(run.schema.classes),
            predictors,
            survey.fixed,
            set(survey.tested),
        )
        by_site = testing.by_site()
        return by_site | {ALL: testing.overall(by_site)}

    def _save(self, run: Run, fitted: Fitted) -> dict[str, Predictor]:
        """Returns the first trial's predictors, by site or under ALL."""
        folder = self.models / folder_name(run.arm.name)
        predictors = {ALL: fitted.shared} if fitted.shared else release(run, fitted)
        saved = {site: predictor.of_trials(slice(1)) for site, predictor in predictors.items()}
        for site, predictor in saved.items():
            home = folder if fitted.shared else folder / folder_name(site)
            save_model(home, self.survey.variant, run.arm, predictor, run.trials[0])
        return saved
