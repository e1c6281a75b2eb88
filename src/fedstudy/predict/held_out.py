"""The predictions that a site was tested on, record by record. They are patient data, so no reply holds one."""

import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedstudy.data.imaging.bags import unpacked
from fedstudy.data.records import Part, Records
from fedstudy.data.schema import Schema
from fedstudy.evaluation.scoring.scores import Score, as_used_at, logits_of, opened
from fedstudy.federation.site import Site
from fedstudy.federation.task import Task
from fedstudy.files import folder_name, write_table, write_whole
from fedstudy.models.predictor import Recipe
from fedstudy.predict.forecast import Forecast
from fedstudy.study.study import Study, Variant

PREDICTIONS = "predictions"
_PIECES = ".pieces"  # a file for each batch of an arm's trials, so that a repeated task replaces its own rows


@dataclass(frozen=True)
class HeldOut:
    """A folder with a table for each variant and site."""

    folder: Path

    def keep(self, variant: Variant, site: Site, task: Task[Any]) -> None:
        """Writes the predictions behind a task that tested an arm. Candidates of [select] are no arms."""
        if not isinstance(task, Score) or variant.step.trying or task.arm not in variant.arms:
            return
        order = {trial.draw: at for at, trial in enumerate(variant.evaluation.trials())}
        # A site that may be left out is also scored on its training rows, in trials that test nobody.
        left_out = site.place if variant.evaluation.leave_one_site_out and site.place is not None else -1
        if not task.trials or not all(trial.draw in order and trial.without == left_out for trial in task.trials):
            return
        table = pd.concat(_tables(variant, site, task))
        name = f"{list(variant.arms).index(task.arm)}-{order[task.trials[0].draw]}-{len(task.trials)}.csv"
        write_table(self.folder / _PIECES / folder_name(variant.name) / folder_name(f"{site.name}.csv") / name, table)

    def gather(self, study: Study) -> list[str]:
        """Joins each site's pieces into its table. Returns the arms of which some table lacks a trial."""
        lacking = []
        for variant in study.variants:
            home, trials = folder_name(variant.name), len(variant.evaluation.trials())
            for site in sorted((self.folder / _PIECES / home).glob("*")):
                pieces = {tuple(map(int, path.stem.split("-"))): path for path in site.glob("*.csv")}
                done = Counter[int]()
                for arm, _, count in pieces:
                    done[arm] += count
                arms = enumerate(variant.arms.values())
                lacking += [arm.name for at, arm in arms if done[at] < trials and not arm.method.is_pooled]
                # A run that was stopped as it ended has its table already, and may have lost some pieces.
                if pieces and not (path := self.folder / home / site.name).exists():
                    # The pieces are guarded for spreadsheets already, so their text is copied as it is.
                    table = pd.concat(
                        pd.read_csv(pieces[at], dtype=str, keep_default_na=False) for at in sorted(pieces)
                    )
                    write_whole(path, table.to_csv(index=False, lineterminator="\n"))
        shutil.rmtree(self.folder / _PIECES, ignore_errors=True)
        return list(dict.fromkeys(lacking))


def _tables(variant: Variant, site: Site, task: Score) -> Iterator[pd.DataFrame]:
    """Yields a table for each trial and model. Outcomes are as they were read, and never pulled in."""
    recipe, outcome, records = site.arm(task.arm, Recipe), site.schema.outcome, site.cohort.records
    used = [as_used_at(site, recipe, task.trials, opened(site, held)) for held in task.predictors]
    logits = [logits_of(site, recipe, task.trials, one, Part.TEST)[0] for one in used]
    patients = records.by_patient()[1]
    for at, trial in enumerate(task.trials):
        # A patient's records are tested together, and in the cohort's order.
        tested = records.take(np.isin(patients, site.rows(trial, Part.TEST).patients))
        identities, observed = _identities(tested, site.schema), outcome.observed(tested.labels, tested.values)
        for number, (predictor, own) in enumerate(zip(used, logits, strict=True), 1):
            forecast = Forecast(outcome, predictor.of_trials(slice(at, at + 1)), recipe.threshold, ())
            where = {"variant": variant.name, "site": site.name, "method": task.arm}
            when = {"repeat": trial.repeat, "fold": trial.fold, "seed": trial.seed, "model": number}
            predicted = forecast.columns(own[at, : len(tested)], observed.get("exposure"))
            table = pd.DataFrame(where | when | identities | observed | predicted)
            yield table.sort_values(list(identities), kind="stable")


def _identities(records: Records, schema: Schema) -> dict[str, Any]:
    """Returns the columns by which the site's staff can find each record."""
    found: dict[str, Any] = {"row": records.lines}
    if records.images is not None:
        found = {"pool" if schema.pool else "image": [image.name for image in records.images.tolist()]}
        found |= {"images": unpacked(records.images)[1]} if schema.has_bags else {}
    return found if records.ids is None else found | {"patient": records.ids}
