"""One model visits the sites in order, and each continues it: with more epochs, trees or counts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import field_validator

from fedstudy.arrays import State
from fedstudy.codes import Spelling, code, distinct
from fedstudy.methods.alone import ALONE_TASKS, release, train_alone
from fedstudy.methods.exact import first_states
from fedstudy.methods.method import Fitted, Run, first_weights
from fedstudy.methods.own_model import Borrowed, Cycling
from fedstudy.methods.trees import no_trees
from fedstudy.models.model import Continuing, Model, Predictor, uncovered
from fedstudy.models.neural.network import Network
from fedstudy.models.trees.boosting import Boosting
from fedstudy.preprocess.balance import case_class
from fedstudy.problems import Problem, counted, listing, suggest


class Incremental(Cycling):
    order: Literal["cases"] | list[Spelling] = "cases"

    needs: ClassVar = Continuing
    tasks: ClassVar = ALONE_TASKS
    passes_models: ClassVar = True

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

    def describe_model(self, model: Model) -> str:
        return model.describe_visiting()

    def fit(self, run: Run) -> Fitted:
        arm, preprocessing = run.arm, run.shared_preprocessing()
        skipped = [site for site in run.sites if not arm.dp and np.count_nonzero(run.strata[site]) < 2]
        sites = [site for site in self._ordered(run) if site not in skipped]
        if isinstance(arm.model, Network):
            weights = first_weights(arm, run.schema, run.seed, run.trials)
        elif isinstance(arm.model, Boosting):
            weights = no_trees(arm, preprocessing)
        else:
            weights = first_states(arm, run.pipeline, preprocessing, run.places)
        budget, predictor = self.budget(arm), Predictor(preprocessing=preprocessing, weights=weights)
        visits = [(cycle, site) for cycle, site in product(range(self.cycles), sites) if self.share(budget, cycle)]
        history: dict[str, State] = {}
        kept: State = {}
        for at, (cycle, site) in enumerate(visits):
            epochs, first = len(self.share(budget, cycle)), self.share(budget, cycle).start
            visit = replace(run, epochs={site: min(run.epochs.get(site, epochs), epochs)}, advance=lambda done: None)
            borrowed = Borrowed(predictor=predictor, visiting=True, first_epoch=first, cycle=cycle)
            fitted = train_alone(visit, [site], borrowed)
            predictor = release(run, fitted)[site]
            for name, rounds in fitted.history.get(site, {}).items():
                earlier = history.setdefault(site, {}).get(name, rounds[:0])
                history[site][name] = np.concatenate([earlier, rounds])
            kept |= fitted.kept
            run.advance((at + 1) / len(visits))
        remarks = [f"It skips {listing(skipped)}, where all training records are of one class."] if skipped else []
        return Fitted(shared=predictor, history=history, kept=kept, remarks=remarks)

    def _ordered(self, run: Run) -> list[str]:
        by_code = {code(site): site for site in sorted(run.sites, key=code)}
        if self.order != "cases":
            return [by_code[code(site)] for site in self.order if code(site) in by_code]
        cases = case_class(np.sum([run.strata[site] for site in run.sites], axis=0))
        return sorted(by_code.values(), key=lambda site: -run.strata[site][cases])

    def problems(self, model: Model, training_sites: list[str] | None) -> Iterator[Problem]:
        if training_sites is None or self.order == "cases":
            return
        strangers = [site for site in self.order if code(site) not in map(code, training_sites)]
        for site in strangers:
            yield Problem("order", f'"{site}" is not a site that trains.', suggest(site, training_sites))
        lacking = [site for site in training_sites if code(site) not in map(code, self.order)]
        if lacking and not strangers:
            yield Problem("order", f"It leaves out {listing(lacking)}.", "List every site that trains.")

    def data_problems(self, strata: Mapping[str, list[int]], leaves_one_out: bool) -> Iterator[Problem]:
        mixed = [site for site, counts in strata.items() if np.count_nonzero(counts) > 1]
        if not mixed or (leaves_one_out and len(mixed) == 1 < len(strata)):
            which = f"With {mixed[0]} left out, every site" if mixed else "Every site"
            cause = f"{which} holds one class only, so the model would skip them all."
            yield Problem("", cause, "Use fedavg or exact instead.")

    def dp_problems(self) -> Iterator[Problem]:
        if self.order == "cases":
            yield uncovered("order", "The sites would be ordered by their cases", 'List them: order = ["first", ...].')

    def notices(self, hiding: list[str]) -> Iterator[str]:
        if hiding and self.order == "cases":
            yield (
                f"The number of cases is hidden at {listing(hiding)}, so incremental training goes by a guess at it, "
                "and may differ from a simulation. Give `order` a list to decide it."
            )
