"""How a variant was run: its sites, splits, arms and settings, and the statistics behind its verdicts."""

import json
from collections.abc import Mapping
from typing import Any

from fedstudy.cores import cached_property
from fedstudy.evaluation.comparison.compare import LEAST_FOR_VERDICT
from fedstudy.methods.method import Arm
from fedstudy.problems import counted, listing
from fedstudy.report.section import Section
from fedstudy.report.table import Cell, Row, Table
from fedstudy.report.words import joined

_RECIPE = {"model": "Model", "training": "Training", "preprocess": "Preprocessing"}


class StudyDesign(Section):
    id, heading = "design", "How the study was run"
    least_for_verdict = LEAST_FOR_VERDICT

    @cached_property
    def _written(self) -> dict[str, Any]:
        """Each arm's settings, as a study file would hold them. They are only printed and compared."""
        return self.view.variant.resolved_arms()

    @property
    def _usual(self) -> Arm:
        """The arm whose settings are given in full. Of the others, only what differs is given."""
        return (self.view.modelled or list(self.view.arms.values()))[0]

    def by_heading(self) -> dict[str, str]:
        view, evaluation, modality = self.view, self.view.evaluation, self.view.schema.modality
        columns = f"{counted(len(view.schema.columns), 'column')}."
        showing = view.arms_where(lambda arm: arm.preprocess.shows_columns)
        beside = (
            f"for {view.named(showing)} {counted(len(view.variant.predictors), 'column')}." if showing else "no column."
        )
        factors = {"repeat": evaluation.repeats, "fold": evaluation.folds, "seed": evaluation.seeds}
        trials = " × ".join(counted(times, noun) for noun, times in factors.items())
        texts = {
            "Sites": self._sites(),
            "Outcome": joined(view.outcome.describe(), self.outcome_text.rule()),
            "Features": columns if modality.columns_predict else f"Each record’s {view.schema.held}, and {beside}",
            "Records": view.schema.describe_records(),
            "Splits": self._splits(),
            "Trials": f"{counted(view.record.trials, 'trial')} of each arm: {trials}. "
            f"The study’s seed is {view.variant.origin.seed}.",
            "Selection": "The settings below hold the winners." * bool(view.stages),
            **{
                heading: spelt(self._in_use(self._usual, part))
                for part, heading in _RECIPE.items()
                if not self._usual.is_given
            },
            "Saved models": self.saved_models(),
        }
        return {heading: text for heading, text in texts.items() if text}

    def saved_models(self) -> str:
        if not self.view.training:
            return "As they were given."
        if self.view.evaluation.final_fit:
            return "Trained once more, on every row of the training sites."
        return f"Those of the first trial{', with no training site left out' * self.view.leaves_sites_out}."

    def arms(self) -> Table:
        rows = []
        for name, arm in self.view.arms.items():
            own = dict(self._written[name]["method"])
            if arm in self.view.modelled:
                own |= {f"{part}.{key}": value for part in _RECIPE for key, value in self._changes(arm, part).items()}
            rows.append(Row(name, [Cell(arm.method.summary(), style="prose"), Cell(spelt(own), style="prose")]))
        return Table("Arm", ["What it is", "Its own settings"], rows)

    def _in_use(self, arm: Arm, part: str) -> dict[str, Any]:
        used = _in_use(self._written[arm.name][part], getattr(arm, part))
        return {key: value for key, value in used.items() if key not in self.outcome_text.idle_keys}

    def _changes(self, arm: Arm, part: str) -> dict[str, Any]:
        own, usual, written = self._in_use(arm, part), self._in_use(self._usual, part), self._written[arm.name][part]
        # A setting that this arm lacks is switched off, unless its model has no such setting. Any model can balance.
        off = [key for key in usual if key not in own and (key == "balance" or written.get(key, 0) is None)]
        return {key: value for key, value in own.items() if value != usual.get(key)} | dict.fromkeys(off)

    def _sites(self) -> str:
        simulate, text = self.view.simulate, counted(len(self.view.record.sites), "site")
        if simulate is None:
            text += ", each read from its own source."
        elif simulate.by:
            text += f", made from one source by its column {simulate.by}."
        else:
            detail = {"label-skew": f", ks = {simulate.ks}", "dirichlet": f", alpha = {simulate.alpha}"}
            text += f", dealt at random from one source (split = {simulate.split}{detail.get(simulate.split, '')})."
        if simulate and simulate.histogram_shift:
            points = listing(simulate.histogram_shift, most=20)
            text += f" Their intensities were bent by random rising curves of {points} control points."
        apart = listing(self.view.only_tested) * bool(self.view.training)
        return text + (apart and f" Tested on, but never trained on: {apart}.")

    def _splits(self) -> str:
        evaluation, column = self.view.evaluation, self.view.schema.split
        if not self.view.training:
            return "Nothing is trained, so every record is tested on."
        if column:
            text = f"The column {column} fixes the split."
        elif evaluation.leave_one_site_out:
            text = (
                "Each training site is left out in turn. Every arm, with its preprocessing, is fitted without that "
                "site and tested on all its records."
            )
        elif evaluation.test:
            drawn = "afresh in each repeat" if evaluation.repeats > 1 else "once"
            text = f"{evaluation.test * 100:g}% of each training site’s patients are drawn for testing, {drawn}."
        else:
            text = "No patient of a training site is set aside for testing."
        if evaluation.folds > 1:
            text += f" Validation rotates through the rest in {evaluation.folds} folds."
        elif evaluation.validation and not column:
            text += f" {evaluation.validation * 100:g}% of a training site’s patients are for validation."
        return text


def _in_use(written: Mapping[str, Any], settings: object) -> dict[str, Any]:
    """Leaves out the keys that are unset, or that have no effect beside the others."""
    idle: set[str] = getattr(settings, "idle_keys", set)()
    return {
        key: _in_use(value, getattr(settings, key, None)) if isinstance(value, dict) else value
        for key, value in written.items()
        if value is not None and key not in idle
    }


def spelt(settings: Mapping[str, Any]) -> str:
    """Writes settings as a study file would have them, where `false` switches one off."""
    return ", ".join(f"{name} = {_value(value)}" for name, value in settings.items())


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {spelt(value)} }}"
    return value if isinstance(value, str) else json.dumps(False if value is None else value, ensure_ascii=False)
