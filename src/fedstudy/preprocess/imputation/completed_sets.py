"""One trial's training rows at one site, with their gaps filled in each of several ways."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fedstudy.arrays import Floats, Ints
from fedstudy.data.records import Rows

Draws = list[tuple[int, Ints, Floats]]  # a column, some rows [gap] that lack it, and their values [set, gap]


@dataclass(frozen=True)
class CompletedSets:
    """Each set is made when it is asked for. Without multiple imputation there is one, which still has its gaps."""

    rows: Rows
    count: int = 1
    draws: Draws = field(default_factory=list)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, at: int) -> Rows:
        if not self.draws:
            return self.rows
        features = self.rows.features.copy()
        for column, rows, values in self.draws:
            features[rows, column] = values[at]
        return replace(self.rows, features=features)

    def __iter__(self) -> Iterator[Rows]:
        return map(self.__getitem__, range(self.count))
