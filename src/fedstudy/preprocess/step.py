"""[preprocess], and what every fitted step has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fedstudy.arrays import State, pick, stack
from fedstudy.data.cohort.outliers import Detector
from fedstudy.data.imaging.originals import Rendering
from fedstudy.data.records import Rows
from fedstudy.data.schema import Kind
from fedstudy.settings import Settings

LARGEST = "largest"
MAX_SIDE = 1_024  # pixels or voxels
TABLE_KEYS = ("impute", "encode", "scale", "smoothing", "outliers", "drop_correlated")
# Each kind's keys, with the defaults that its models share.
IMAGING: dict[Kind, dict[str, Any]] = {
    "image": {"size": 224, "normalise": "network", "window": None},
    "volume": {"spacing": [1.0] * 3, "mask_margin": 0.2, "size": LARGEST, "normalise": "standard", "window": None},
}


class Preprocess(Settings):
    impute: Literal["median", "mean", "declared", "none"] = "median"
    encode: Literal["onehot", "target", "ordinal"] = "onehot"
    scale: Literal["standard", "minmax", "declared", "none"] = "standard"
    smoothing: Annotated[float, Field(gt=0)] = 10.0  # rows' worth of the prior in each level's target code
    outliers: list[Detector] = []
    drop_correlated: Annotated[float, Field(gt=0, le=1)] | None = None
    size: int | list[int] | Literal["largest"] | None = None
    normalise: Literal["network", "macenko", "standard", "none"] | None = None
    window: list[float] | None = None
    spacing: list[float] | None = None  # millimetres
    mask_margin: Annotated[float, Field(ge=0, le=10)] | None = None

    @field_validator("size", mode="before")
    @classmethod
    def _sides(cls, given: Any) -> Any:
        sides = given if isinstance(given, list) else [given]
        if given in (None, LARGEST) or all(type(side) is int and 8 <= side <= MAX_SIDE for side in sides):
            return given
        raise ValueError(
            f'This is not a size. Give sides from 8 to {MAX_SIDE:,} as whole numbers, or for scans "largest".'
        )

    @field_validator("spacing", mode="before")
    @classmethod
    def _by_axis(cls, given: Any) -> Any:
        each = given if isinstance(given, list) else [given] * 3
        if given is None or (len(each) == 3 and all(type(one) in (int, float) and 0.01 <= one <= 100 for one in each)):
            return given and each
        raise ValueError("This is not a spacing. Give millimetres from 0.01 to 100, as one number or as [x, y, z].")

    @field_validator("window")
    @classmethod
    def _rises(cls, window: list[float] | None) -> list[float] | None:
        if window is not None and (len(window) != 2 or window[0] >= window[1]):
            raise ValueError("This is not a window. Write [the value that is black, the one that is white].")
        return window

    def rendering(self) -> Rendering:
        window = tuple(self.window) if self.window else None
        if self.spacing:
            return Rendering(window, spacing=tuple(self.spacing), mask_margin=self.mask_margin or 0.0)
        return Rendering(window, self.size if isinstance(self.size, int) else 0, self.normalise == "macenko")

    @field_validator("outliers", mode="before")
    @classmethod
    def _none_one_or_several(cls, given: Any) -> Any:
        return [] if given is False else [given] if isinstance(given, str) else given


# From the fitted state of a batch of trials to the total of the sites' sums under it.
Total = Callable[[State], State]


class Step(ABC):
    """A part of the preprocessing that is fitted from sums over the training rows."""

    @abstractmethod
    def summarise(self, state: State, rows: Rows) -> State:
        """At a site, for one trial: arrays that can be added to other sites'."""

    @abstractmethod
    def fit(self, fitted: State, total: Total) -> State:
        """At the coordinator, for a batch of trials: the next state, after any number of totals."""


class FromSums(Step):
    """A step of one pass."""

    @abstractmethod
    def update(self, state: State, sums: State) -> State:
        """One trial's next state."""

    def fit(self, fitted: State, total: Total) -> State:
        sums = total(fitted)
        return stack([self.update(pick(fitted, at), pick(sums, at)) for at in range(trials_in(sums))])


def trials_in(stacked: State) -> int:
    return len(next(iter(stacked.values())))
