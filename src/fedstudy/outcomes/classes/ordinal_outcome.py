"""A study that predicts which of several ordered classes a record is in."""

from typing import ClassVar

import numpy as np

from fedstudy.arrays import Ints, Mask
from fedstudy.outcomes.classes.class_outcome import ClassOutcome
from fedstudy.outcomes.outcome import OutcomeKind
from fedstudy.problems import listing


class OrdinalOutcome(ClassOutcome):
    kind: ClassVar[OutcomeKind] = "ordinal"

    def describe(self) -> str:
        return f"{self.label}, with the classes {listing(self.strata, most=20)} in rising order."

    def stand_ins(self, learnt: Mask) -> Ints:
        """A rare class joins its nearest common one, since leaving out the mildest or the worst would bias a fit."""
        places, common = np.arange(len(learnt)), np.flatnonzero(learnt)
        return common[np.abs(places[:, None] - common).argmin(axis=1)] if len(common) else super().stand_ins(learnt)
