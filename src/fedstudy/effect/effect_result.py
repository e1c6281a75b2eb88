"""What comes of estimating a treatment's effect. A figure that is not known, or is withheld, is None."""

from fedstudy.federation.wire import Message

POOR_BALANCE = 0.1  # a standardised difference beyond this is usually taken to matter


class Figure(Message):
    """One estimate, with or without the weights."""

    measure: str
    weighted: bool
    group: str = ""  # empty for a contrast of the treated with the controls
    of: str = ""
    time: float | None = None
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    std_error: float | None = None
    known_weights_error: float | None = None
    note: str = ""


class Balance(Message):
    """One confounder or level. Pairs are of the controls and the treated."""

    confounder: str
    level: str
    means: list[float | None]
    weighted_means: list[float | None]
    before: float | None
    after: float


class OverlapCell(Message):
    group: str
    low: float
    high: float
    share: float


class EffectResult(Message):
    figures: list[Figure]
    curves: list[Figure]
    balance: list[Balance]
    overlap: list[OverlapCell]
    cautions: list[str]  # why the estimate may not be trusted
    remarks: list[str]  # what was left out or merged
