"""One model visits the sites in order, and each continues it: with more epochs, trees or counts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from fedstudy.arrays import State
from fedstudy.codes import Spelling, code, distinct
from fedstudy.methods.alone import Alone, release, train_alone
from fedstudy.methods.exact import fitter_of
from fedstudy.methods.head_start.probe_fits import shared_start
from fedstudy.methods.method import Arm, Fitted, Run
from fedstudy.methods.own_model import Borrowed
from fedstudy.models.losses.loss import loss_kind, loss_of
from fedstudy.models.model import Continuing, Model
from fedstudy.models.predictor import Predictor
from fedstudy.outcomes.outcome import Outcome
from fedstudy.preprocess.balance import case_class
from fedstudy.preprocess.preprocess_settings import uncovered
from fedstudy.problems import Problem, counted, listing, suggest


class Incremental(Alone):
    cycles: Annotated[int, Field(ge=1, le=1_000)] = 1
    order: Literal["cases"] | list[Spelling] = "cases"

    needs: ClassVar = Continuing
    passes_models: ClassVar = True
    visits: ClassVar = True
    keeps_dp: ClassVar = True

    @field_validator("order")
    @classmethod
    def _each_once(cls, order: Any) -> Any:
        return order if order == "cases" else distinct(order)

    def describe(self) -> str:
        return "incremental training, in which one model visits the sites in turn"

    def summary(self) -> str:
        return "Federated: one model visits the hospitals in turn, and each trains it further."

    def options(self) -> list[str]:
        return [counted(self.cycles, "cycle")] if self.cycles > 1 else []

    def steps_at_a_visit(self, arm: Arm, cycle: int) -> range:
        """The cycles share out the epochs or trees that a site gets under any other method."""
        steps = super().steps_at_a_visit(arm, cycle)
        return steps[len(steps) * cycle // self.cycles : len(steps) * (cycle + 1) // self.cycles]

    def allows(self, arm: Arm, borrowed: Borrowed | None) -> bool:
        return (
            borrowed is not None
            and 0 <= borrowed.cycle < self.cycles
            and borrowed.first_epoch == self.steps_at_a_visit(arm, borrowed.cycle).start
        )

    def fit(self, run: Run) -> Fitted:
        arm, preprocessing, loss = run.arm, run.shared_preprocessing(), loss_of(run.pipeline)
        skipped = [site for site in run.sites if not arm.dp and not loss.can_learn(run.strata[site])]
        sites = [site for site in self._ordered(run) if site not in skipped]
        if arm.model.trains_in_rounds:
            weights = shared_start(run, preprocessing)
            predictor = Predictor(preprocessing=preprocessing, weights=weights)
        else:
            predictor = fitter_of(arm.model).unfitted(arm, run.pipeline, preprocessing, run.places)
        visits = list(product((cycle for cycle in range(self.cycles) if self.steps_at_a_visit(arm, cycle)), sites))
        history: dict[str, State] = {}
        kept: State = {}
        for at, (cycle, site) in enumerate(visits):
            steps = self.steps_at_a_visit(arm, cycle)
            epochs = min(run.epochs.get(site, len(steps)), len(steps))
            visit = replace(run, epochs={site: epochs}, advance=lambda done: None)
            borrowed = Borrowed(predictor=predictor, visiting=True, first_epoch=steps.start, cycle=cycle)
            fitted = train_alone(visit, [site], borrowed)
            predictor = release(run, fitted)[site]
            for name, rounds in fitted.history.get(site, {}).items():
                earlier = history.setdefault(site, {}).get(name, rounds[:0])
                history[site][name] = np.concatenate([earlier, rounds])
            kept |= fitted.kept
            run.advance((at + 1) / len(visits))
        remarks = [f"It skips {listing(skipped)}, as it does any site that {loss.nothing_to_learn}."] if skipped else []
        return Fitted(shared=predictor, history=history, kept=kept, remarks=remarks)

    def _ordered(self, run: Run) -> list[str]:
        by_code = {code(site): site for site in sorted(run.sites, key=code)}
        if self.order != "cases":
            return [by_code[code(site)] for site in self.order if code(site) in by_code]
        # The last stratum of any other outcome holds its events, or all of its records.
        counts = np.sum([run.strata[site] for site in run.sites], axis=0)
        cases = case_class(counts) if loss_kind(run.schema.outcome).of_classes else -1
        return sorted(by_code.values(), key=lambda site: -run.strata[site][cases])

    def problems(self, model: Model, training_sites: list[str] | None) -> Iterator[Problem]:
        if training_sites is None or self.order == "cases":
            return
        training, listed = set(map(code, training_sites)), set(map(code, self.order))
        strangers = [site for site in self.order if code(site) not in training]
        for site in strangers:
            yield Problem("order", f'"{site}" is not a site that trains.', suggest(site, training_sites))
        lacking = [site for site in training_sites if code(site) not in listed]
        if lacking and not strangers:
            yield Problem("order", f"It leaves out {listing(lacking)}.", "List every site that trains.")

    def data_problems(
        self, strata: Mapping[str, list[int]], leaves_one_out: bool, outcome: Outcome
    ) -> Iterator[Problem]:
        loss = loss_kind(outcome)
        mixed = [site for site, counts in strata.items() if loss.can_learn(counts)]
        if not mixed or (leaves_one_out and len(mixed) == 1 < len(strata)):
            which = f"With {mixed[0]} left out, every site" if mixed else "Every site"
            cause = f"{which} {loss.nothing_to_learn}, so the model would skip them all."
            yield Problem("", cause, "Use fedavg or exact instead.")

    def dp_problems(self) -> Iterator[Problem]:
        yield from super().dp_problems()
        if self.order == "cases":
            yield uncovered("order", "The sites would be ordered by their cases", 'List them: order = ["first", ...].')

    def notices(self, hiding: list[str]) -> Iterator[str]:
        if hiding and self.order == "cases":
            yield (
                f"The number of cases is hidden at {listing(hiding)}, so incremental training goes by a guess at it, "
                "and may differ from a simulation. Give `order` a list to decide it."
            )
