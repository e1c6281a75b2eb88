"""Adds up the sites' parts, one at a time, so that memory does not grow with the sites."""

from collections.abc import Iterable

import numpy as np

from fedstudy.arrays import State
from fedstudy.federation.failure import SiteError
from fedstudy.federation.secure_sum import Masked
from fedstudy.federation.secure_sum.fixed_point import add_numbers, blocks, from_limbs, named, size_of, spans
from fedstudy.problems import RunError


def added(parts: Iterable[tuple[str, State]]) -> State:
    """Adds in float64, in the order of the parts."""
    total: State | None = None
    for site, part in parts:
        if total is None:
            total = {name: array.astype(np.float64) for name, array in part.items()}
            continue
        _require(site, _shapes(part) == _shapes(total))
        for name, array in total.items():
            array += part[name]
    return total or {}


def unmasked(parts: Iterable[tuple[str, Masked]]) -> State:
    wide = None
    for site, part in parts:
        if wide is None:
            shapes, size = part.shapes, size_of(part.shapes) + 1
            _require(site, part.low.shape[1:] == (size,) and len(part.low) > 0)
            wide = np.zeros(part.low.shape, np.int64)
        _require(site, part.shapes == shapes and part.low.shape == part.high.shape == wide.shape)
        _require(site, part.low.dtype == np.uint32 and part.high.dtype == np.uint16)
        for span in spans(size):
            wide[:, span] += part.high[:, span].astype(np.int64) << 32 | part.low[:, span]
    if wide is None:
        return {}
    numbers = from_limbs(wide)
    if numbers[-1]:
        raise RunError("The sites' masks do not cancel. Check that all have approved the same hash, and run again.")
    return named(numbers, shapes)


def as_if_masked(parts: Iterable[tuple[str, State]], limbs: int, terms: int) -> State:
    """Adds `terms` parts in the arithmetic of masked sums, so that it rounds and refuses as they do."""
    wide = None
    for site, part in parts:
        if wide is None:
            shapes = _shapes(part)
            wide = np.zeros((limbs, size_of(shapes)), np.int64)
        _require(site, _shapes(part) == shapes)
        try:
            for span, numbers in blocks([part[name] for name in sorted(part)]):
                add_numbers(wide[:, span], numbers, terms)
        except OverflowError:
            raise SiteError(site, "overflow") from None
    return {} if wide is None else named(from_limbs(wide), shapes)


def _shapes(state: State) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in state.items()}


def _require(site: str, matches: bool) -> None:
    if not matches:
        raise RunError(f"Site {site}'s sums do not match the others'. Install the same fedstudy everywhere.")
