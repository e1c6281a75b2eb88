"""The keys of an arm that tests a column of risks, a printed formula or a saved model, and the predictor they give."""

from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, field_serializer, field_validator

from fedstudy.arrays import State, stack
from fedstudy.codes import Spelling, code
from fedstudy.data.schema import Schema, Text
from fedstudy.methods.given.updating import CountTerms, SumUpdate, Update, UpdateAlone, updated_across
from fedstudy.methods.method import Fitted, Method, Role, Run
from fedstudy.methods.own_model import ReleasePredictor, own_name
from fedstudy.models.formula.printed_formula import Formula
from fedstudy.models.model import Model
from fedstudy.models.predictor import Predictor
from fedstudy.outcomes.survival.survival_outcome import SurvivalOutcome
from fedstudy.preprocess.fitted import Scaling
from fedstudy.preprocess.follow_up.baseline_hazard import Baseline
from fedstudy.preprocess.pipeline import Pipeline
from fedstudy.problems import listing

MAX_TERMS = 500
_UPDATES = {
    "intercept": "its intercept or baseline hazard",
    "slope": "its intercept or baseline hazard, and one slope for its linear predictor",
    "refit": "all its coefficients",
}


class Given(Method):
    column: Text | None = None
    horizon: Annotated[float, Field(gt=0)] | None = None  # the time that a column's risks are by
    intercept: float | None = None
    coefficients: Annotated[dict[str, float], Field(max_length=MAX_TERMS)] = {}
    knots: dict[str, list[float]] = {}
    baseline_survival: dict[str, Annotated[float, Field(gt=0, lt=1)]] = {}  # by time
    fill: dict[str, Spelling] = {}
    saved: Text | None = None
    saved_digest: str | None = None  # of its model.json, which loading fills in
    update: Update | None = None
    by_site: bool = False

    needs: ClassVar = Formula  # it never takes the model of [model]
    tasks: ClassVar = (CountTerms, SumUpdate, UpdateAlone, ReleasePredictor)
    is_given: ClassVar = True

    @field_serializer("saved", when_used="json")
    def _without_its_folders(self, saved: str | None) -> str | None:
        return saved and Path(saved).name

    @field_validator("baseline_survival")
    @classmethod
    def _falls_with_time(cls, survival: dict[str, float]) -> dict[str, float]:
        try:
            times = {float(time): share for time, share in survival.items()}
        except ValueError:
            raise ValueError('These are not times. Write it like { 365 = 0.95, "182.5" = 0.97 }.') from None
        shares = [times[time] for time in sorted(times)]
        if not all(0 < time < np.inf for time in times) or shares != sorted(shares, reverse=True):
            raise ValueError("Survival must fall as time goes on. Give the share still free of the event at each time.")
        return survival

    @property
    def role(self) -> Role:  # type: ignore[override]
        return "updated" if self.update else "given"

    @property
    def takes_totals(self) -> bool:  # type: ignore[override]
        return bool(self.update) and not self.by_site

    @property
    def is_solitary(self) -> bool:
        return self.by_site

    @property
    def saved_folder(self) -> Path | None:
        return Path(self.saved) if self.saved else None

    def describe(self) -> str:
        what = f"the risks in the column {self.column}" if self.column else "a printed formula"
        what = f"the saved model {Path(self.saved).name}" if self.saved else what
        if not self.update:
            return f"validation of {what}, with nothing fitted"
        rows = "each site’s own training rows" if self.by_site else "all sites’ training rows"
        return f"updating of {what}, by fitting {_UPDATES[self.update]} to {rows}"

    def options(self) -> list[str]:
        return [f"a missing {name} taken as {value}" for name, value in self.fill.items()]

    def summary(self) -> str:
        if not self.update:
            return "A model that exists already is tested as it is."
        how = "by each hospital alone" if self.by_site else "from the hospitals’ sums"
        return f"A model that exists already is updated {how}: {_UPDATES[self.update]}."

    def second_moments(self, model: Model, pipeline: Pipeline) -> int:
        return 1 + {"slope": 1, "refit": max(len(self.coefficients), 1)}.get(self.update or "", 0)

    def fit(self, run: Run) -> Fitted:
        given = run.saved or self._printed(run.pipeline.schema)
        given = given.of_trials(np.zeros(len(run.trials), dtype=np.int64))
        if run.schema.outcome.has_threshold:
            # Every arm is held to the study's threshold.
            given = given.model_copy(update={"chosen": {"bars": np.zeros_like(given.shift)}})
        if not self.update:
            return Fitted(shared=given)
        if not self.by_site:
            predictor, remarks = updated_across(run, given, self.update)
            return Fitted(shared=predictor, remarks=remarks)
        task = UpdateAlone(arm=run.arm.name, trials=run.trials, predictor=given, update=self.update)
        kept = [site for site, reply in run.federation.ask(dict.fromkeys(run.sites, task)).items() if reply.kept]
        remark = f"In some or all trials, too few patients or events left the model as it was given at {listing(kept)}."
        name = own_name(run.arm, run.trials, None, True) + f", updated by {run.arm.name}"
        return Fitted(own=dict.fromkeys(run.sites, name), remarks=[remark] * bool(kept))

    def _printed(self, schema: Schema) -> Predictor:
        """Returns one trial's predictor for a formula or a column, whose inputs are the columns as they were read."""
        outcome, columns = schema.outcome, list(schema.columns.values())
        fill = np.array([fill_value(self.fill, name, schema) for name in schema.columns])
        middle = np.array([np.mean(column.range or 0) for column in columns])
        scaling = Scaling(fill, np.zeros(len(fill)), np.ones(len(fill)), np.where(np.isnan(fill), middle, fill))
        parameters = np.array([self.intercept or 0, *(self.coefficients.values() or [1])], dtype=np.float64)
        chosen = State()
        if isinstance(outcome, SurvivalOutcome):
            hazards = {float(time): -np.log(share) for time, share in self.baseline_survival.items()}
            chosen = Baseline.printed({self.horizon: 1.0} if self.horizon else hazards, outcome.outputs).arrays()
        preprocessing = scaling.arrays() | {"shift": np.zeros(outcome.width)}
        return Predictor(
            preprocessing=stack([preprocessing]), weights=stack([{"parameters": parameters}]), chosen=stack([chosen])
        )


def fill_value(fill: dict[str, str], name: str, schema: Schema) -> float:
    """Returns what stands in for a column's gaps, as it is read, or NaN. Raises ValueError if it is no such value."""
    if name not in fill:
        return np.nan
    levels = list(map(code, schema.columns[name].levels))
    return float(levels.index(code(fill[name])) if levels else fill[name])
