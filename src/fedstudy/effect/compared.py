"""A site as the effect's tasks see it: only the patients who are compared, with the treatment as their class.

So the usual screening, preprocessing and passes fit the propensity model, and keep the disclosure rules for it. A gap
in the treatment is never filled. Its row is left out, as is a row with a third treatment.
"""

from dataclasses import replace
from typing import Literal

import numpy as np

from fedstudy.arrays import Ints, Mask, count_distinct
from fedstudy.cores import cached_property
from fedstudy.data.cohort.splits import FINAL_FIT, Trial
from fedstudy.data.memory import Memory
from fedstudy.data.records import Part, Rows
from fedstudy.effect.effect_keys import EffectKeys
from fedstudy.federation.limits import Rules
from fedstudy.federation.site import Site
from fedstudy.federation.wire import Message
from fedstudy.methods.method import Arm
from fedstudy.outcomes.outcome import Outcome

Reason = Literal["treatment", "site"]


class Choices(Message):
    """What the coordinator has decided from the first counts."""

    indicators: list[str] = []  # the confounders whose gaps are a confounder too
    # Sums over all patients, less those over the compared ones, are of the rest. If a reason leaves out only a few,
    # one site leaves out some more, whom it draws in secret.
    padded: list[Reason] = []


class ComparedSite(Site):
    """A row's label is its group. Its values are the outcome's label, and then the outcome's values."""

    keys: EffectKeys
    rules: Rules
    outcome: Outcome  # the study's own
    choices: Choices
    _whole: Rows
    _names: list[str]
    _groups: Ints  # [row of the whole]: its group, or -1

    def __init__(self, site: Site, arm: Arm, choices: Choices) -> None:
        assert isinstance(arm.method, EffectKeys), "only the effect has these tasks"
        vars(self).update(vars(site))
        self.keys, self.rules, self.outcome, self.choices = arm.method, arm.rules, site.schema.outcome, choices
        self.schema, self.remember = self.keys.propensity_schema(site.schema, choices.indicators), Memory().remember
        self._whole, self._names = site.rows(FINAL_FIT, Part.TRAIN), list(site.schema.columns)
        levels = site.schema.columns[self.keys.treatment].levels
        given = self._whole.features[:, self._names.index(self.keys.treatment)]
        self._groups = np.select([given == levels.index(level) for level in self.keys.groups], [0, 1], -1)

    def rows(self, trial: Trial, part: Part) -> Rows:
        return self._compared if part == Part.TRAIN else self._compared.take(self._compared.labels[:0])

    def left_out(self) -> Ints:
        """Counts the patients with a row that has neither treatment, and those left out with the whole site."""
        return np.array([self._patients(self._groups < 0), self._patients(self._usable) * self.gives_one_treatment])

    @property
    def gives_one_treatment(self) -> bool:
        """Whether its patients are left out because it has nobody to compare them with."""
        return self.keys.adjust_for_site and len(np.unique(self._groups[self._usable])) == 1

    def _patients(self, rows: Mask) -> int:
        return count_distinct(self._whole.patients[rows])

    @cached_property
    def _usable(self) -> Mask:
        """Marks the rows with either treatment, except those of the patients who hide a few others."""
        usable, least = self._groups >= 0, self.rules.min_count
        padded = set(self.choices.padded)
        if self.rules.apart and 0 < self._patients(~usable) < least:
            padded.add("treatment")
        if not padded:
            return usable
        rng = self.rng(FINAL_FIT, "left out of the effect")
        order, (first, last) = rng.permutation(np.unique(self._whole.patients[usable])), least + rng.choice(least, 2)
        hiding = [*order[: first * ("treatment" in padded)], *order[::-1][: last * ("site" in padded)]]
        return usable & ~np.isin(self._whole.patients, hiding)

    @cached_property
    def _compared(self) -> Rows:
        sizes = [self._patients(self._usable & (self._groups == group)) for group in (0, 1)]
        too_small = self.rules.apart and any(0 < size < self.rules.min_rows for size in sizes)
        kept = self._usable & (not (self.gives_one_treatment or too_small))
        rows = self._whole.take(kept)
        confounders = rows.features[:, [self._names.index(name) for name in self.keys.confounders or []]]
        gaps = np.isnan(rows.features[:, [self._names.index(name) for name in self.choices.indicators]])
        features = np.hstack([confounders, gaps, np.zeros((len(rows), 1))])
        values = np.column_stack([rows.labels, *(() if rows.values is None else rows.values.T)]).astype(np.float64)
        return replace(rows, features=features, labels=self._groups[kept], values=values, images=None)
