"""The privacy budget that a site has spent. Each model is charged its whole epsilon when its training starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.failure import RefusedError
from fedstudy.formats import Fields
from fedstudy.hospital.kit_files import KitFile, changing
from fedstudy.methods.method import Arm
from fedstudy.study.study import Study

_FILE = "ledger.json"
_ROUNDING = 1e-9


@dataclass(frozen=True)
class _Charge:
    study: str
    run: str
    variant: str
    arm: str
    epsilon: float
    delta: float
    trials: list[Trial]
    per: Literal["patient", "record"]  # whom the epsilon is for


def _1_to_2(ledger: Fields) -> Fields:
    return ledger | {"charges": [one | {"per": "record"} for one in ledger["charges"]]}


class _Ledger(KitFile):
    upgrades: ClassVar = (_1_to_2,)

    charges: list[_Charge] = []


def _read(kit: Path) -> list[_Charge]:
    return _Ledger.read_or_new(kit / _FILE).charges


def _epsilon(charges: Sequence[_Charge]) -> float:
    return math.fsum(charge.epsilon * len(charge.trials) for charge in charges)


def spent(kit: Path) -> tuple[float, float]:
    """Returns the epsilon and the delta that all studies have spent."""
    charges = _read(kit)
    return _epsilon(charges), math.fsum(charge.delta * len(charge.trials) for charge in charges)


def statement(kit: Path) -> str:
    """Says what has been spent. It is empty if nothing has."""
    epsilon, delta = spent(kit)
    words = f"Privacy budget spent: epsilon {epsilon:g}, delta {delta:g}." if epsilon else ""
    if by_record := _epsilon([one for one in _read(kit) if one.per == "record"]):
        words += (
            f" Of that epsilon, {by_record:g} was spent on each record, by fedstudy 0.1.0."
            " A patient with several records spent it once for each."
        )
    return words


def cost(study: Study, site: str) -> float:
    """Returns the epsilon that one whole run spends at this site."""
    total = 0.0
    for variant in (variant for variant in study.variants if site in variant.training_sites):
        evaluation = variant.evaluation
        for arm in variant.every_arm.values():
            fits = len(variant.training_sites) if evaluation.leave_one_site_out and arm.refits_without_sites else 1
            if arm.dp and not arm.method.is_pooled:
                total += arm.dp.epsilon * (len(evaluation.trials()) * fits + evaluation.final_fit)
    return total


def require_budget(kit: Path, study: Study, site: str, run: str | None, most: float | None) -> None:
    """Refuses a run that the budget cannot pay for in full. With no run named, the study's latest is meant."""
    charges, digest = _read(kit), study.digest()
    # An approval that is renewed to resume a run must not pay for it twice. A new run is checked when it begins.
    run = run or next((one.run for one in reversed(charges) if one.study == digest), None)
    _require(_epsilon([one for one in charges if (one.study, one.run) != (digest, run)]), cost(study, site), most)


def charge(kit: Path, study: str, run: str, variant: str, arm: Arm, trials: list[Trial], most: float | None) -> None:
    if arm.dp is None:
        return
    with changing(kit):
        charges, key = _read(kit), (study, run, variant, arm.name)
        paid = {trial for one in charges if (one.study, one.run, one.variant, one.arm) == key for trial in one.trials}
        if new := [trial for trial in trials if trial not in paid]:
            _require(_epsilon(charges), arm.dp.epsilon * len(new), most)
            one = _Charge(*key, epsilon=arm.dp.epsilon, delta=arm.dp.delta, trials=new, per="patient")
            _Ledger(charges=[*charges, one]).write(kit / _FILE)


def _require(before: float, more: float, most: float | None) -> None:
    if most is not None and more and before + more > most + _ROUNDING:
        cause = f"This needs an epsilon of {more:g}, {before:g} is spent already, and max_epsilon is {most:g}."
        raise RefusedError("max_epsilon", cause)
