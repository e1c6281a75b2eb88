"""What a site's policy changes in the work itself. Simulated sites have no limits."""

from dataclasses import dataclass, replace

import numpy as np

from fedstudy.data.records import Ints, Rows
from fedstudy.federation.failure import RefusedError
from fedstudy.problems import counted


@dataclass(frozen=True)
class Limits:
    min_rows: int = 1
    min_count: int = 1

    def enough(self, rows: Rows, what: str) -> Rows:
        """The rows, unless they are of too few patients. Nothing can be learnt from none at all."""
        if self.min_rows > 1 and 0 < (patients := len(np.unique(rows.patients))) < self.min_rows:
            cause = f"The {what} rows are of {counted(patients, 'patient')}, and min_rows is {self.min_rows}."
            raise RefusedError("min_rows", cause)
        return rows

    def for_records(self, patients: Ints) -> "Limits":
        """For counts of records whose patients are not at hand: so many that they must be of min_count patients."""
        most = int(np.bincount(patients).max(initial=1))
        return replace(self, min_count=(self.min_count - 1) * most + 1)

    def small(self, count: float) -> bool:
        return 0 < count < self.min_count
