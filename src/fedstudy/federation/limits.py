"""What a site's policy changes in the work itself. Simulated sites have no limits."""

from dataclasses import dataclass

import numpy as np

from fedstudy.data.records import Rows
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

    def small(self, count: float) -> bool:
        return 0 < count < self.min_count
