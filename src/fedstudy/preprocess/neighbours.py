"""Finds the rows that are near a row, to match controls to cases and for SMOTE, without comparing every pair."""

import math

import numpy as np

from fedstudy.arrays import Floats, Ints

# Controls this near a case, in standard deviations, are all close matches.
CALIPER = 0.2
FIRST_LOOK = 2_000  # random controls, among which a close match is nearly always found
# No index helps an exact search in many columns, so more points than this are searched in groups of similar ones.
MOST_COMPARED = 20_000

_ROUNDING = 1e-9  # squared distances that come from dot products are good to this share of the squared lengths
_CHUNK_CELLS = 500_000


def similar_groups(points: Floats, most: int) -> list[Ints]:
    """Halves the points along the axis that varies most, as a k-d tree does, until no group has more than `most`."""
    groups = [np.arange(len(points))]
    while max(map(len, groups)) > most:
        axes = (points[group].var(axis=0).argmax() for group in groups)
        orders = (group[np.argsort(points[group, at], kind="stable")] for group, at in zip(groups, axes, strict=True))
        groups = [half for order in orders for half in np.array_split(order, 2)]
    return groups


def matches(cases: Floats, controls: Floats, reuse: bool, rng: np.random.Generator) -> Ints:
    """Draws a control for each case in turn, from its close matches or else from its nearest controls."""
    pool = _Controls(controls, rng.permutation(len(controls)))
    chosen = np.empty(len(cases), dtype=np.int64)
    for turn, case in enumerate(map(_Case, cases)):
        is_long = pool.left > FIRST_LOOK
        places = rng.integers(pool.left, size=FIRST_LOOK) if is_long else np.arange(pool.left)
        close, is_within_caliper = pool.closest(case, places)
        if is_long and not is_within_caliper:
            close, _ = pool.closest(case, pool.candidates(case))
        place = close[rng.integers(len(close))]
        chosen[turn] = pool.control_at(place)
        if not reuse:
            pool.remove(place)
    return chosen


class _Case:
    def __init__(self, point: Floats) -> None:
        self.point, self._length, self._weights = point, float(point @ point), np.append(-2 * point, 1)

    def rough_squares(self, table: Floats) -> Floats:
        """Returns the squared distances to points that are each followed by their squared length."""
        return np.asarray(table @ self._weights + self._length)

    def reach(self, squares: Floats) -> float:
        """Returns a squared distance beyond which none of these is a match, whatever the rounding."""
        least = max(CALIPER**2, float(squares.min()))
        return least + _ROUNDING * (least + self._length)


class _Controls:
    """The controls that are still free. Each has a slot among similar ones, and a place in the list to draw from."""

    def __init__(self, points: Floats, order: Ints) -> None:
        groups = similar_groups(points, max(math.isqrt(len(points)) // 2, 128))
        self._sizes = np.array([len(group) for group in groups])
        self._width = int(self._sizes.max())
        self._controls = np.concatenate([np.resize(group, self._width) for group in groups])  # by slot
        slotted = points[self._controls]
        by_group = slotted.reshape(len(groups), self._width, -1)
        self._low, self._high = by_group.min(axis=1).T.copy(), by_group.max(axis=1).T.copy()
        # An empty slot has an infinite length, and so is near nothing.
        is_filled = (np.arange(self._width) < self._sizes[:, None]).ravel()
        self._table = np.column_stack([slotted, np.where(is_filled, (slotted**2).sum(axis=1), np.inf)])
        self._slots = np.flatnonzero(is_filled)[np.argsort(self._controls[is_filled])][order]  # by place
        self._places = np.zeros(len(slotted), dtype=np.int64)  # by slot
        self._places[self._slots] = np.arange(len(order))
        self.left = len(order)

    def control_at(self, place: int) -> int:
        return int(self._controls[self._slots[place]])

    def closest(self, case: _Case, places: Ints) -> tuple[Ints, bool]:
        """Returns those of the places that are close matches, or else the nearest, and whether they are close."""
        table = self._table.take(self._slots.take(places), axis=0)
        rough = case.rough_squares(table)
        near = np.flatnonzero(rough <= case.reach(rough))
        squares = ((table.take(near, axis=0)[:, :-1] - case.point) ** 2).sum(axis=1)
        least = squares.min()
        return places[near[squares <= max(CALIPER**2, least)]], least <= CALIPER**2

    def candidates(self, case: _Case) -> Ints:
        """Returns places in rising order, among which are all that `closest` would choose from the whole list."""
        point, by_group = case.point[:, None], self._table.reshape(len(self._sizes), self._width, -1)
        bounds = np.where(self._sizes, ((np.clip(point, self._low, self._high) - point) ** 2).sum(axis=0), np.inf)
        groups = np.flatnonzero(bounds <= case.reach(case.rough_squares(by_group[bounds.argmin()])))
        rough = case.rough_squares(by_group.take(groups, axis=0).reshape(-1, by_group.shape[2]))
        return np.sort(self._places.reshape(-1, self._width)[groups].ravel()[rough <= case.reach(rough)])

    def remove(self, place: int) -> None:
        """Moves the last free control to this place."""
        self.left -= 1
        slot, last = self._slots[place], self._slots[self.left]
        self._table[slot, -1] = np.inf
        self._sizes[slot // self._width] -= 1
        self._slots[place], self._places[last] = last, place


def nearest_others(points: Floats, count: int) -> Ints:
    """Returns each point's `count` nearest others [point, neighbour], the nearest first."""
    found = np.empty((len(points), count + 1), dtype=np.int64)
    for group in similar_groups(points, MOST_COMPARED):
        found[group] = group[_nearest(points[group], count + 1)]
    # A point is not its own neighbour, but among equal points it need not come first.
    itself_last = np.argsort(found == np.arange(len(points))[:, None], axis=1, kind="stable")
    return np.take_along_axis(found, itself_last, axis=1)[:, :count]


def _nearest(points: Floats, count: int) -> Ints:
    """Compares every pair by dot products. Where those tie, or their rounding could matter, a k-d tree decides."""
    from scipy.spatial import KDTree

    lengths, looked = (points**2).sum(axis=1), min(count + 1, len(points))
    ours, theirs = np.column_stack([points, np.ones(len(points))]), np.vstack([-2 * points.T, lengths])
    found, is_tied = np.empty((len(points), count), dtype=np.int64), np.empty(len(points), dtype=bool)
    for rows in np.array_split(np.arange(len(points)), -(-(len(points) ** 2) // _CHUNK_CELLS)):
        squares = ours[rows] @ theirs  # less the point's own squared length
        near = np.argpartition(squares, looked - 1, axis=1)[:, :looked]
        squares = np.take_along_axis(squares, near, axis=1)
        found[rows] = np.take_along_axis(near, squares.argsort(axis=1), axis=1)[:, :count]
        is_tied[rows] = np.diff(np.sort(squares, axis=1), axis=1).min(axis=1) <= _ROUNDING * lengths.max()
    if is_tied.any():
        found[is_tied] = KDTree(points).query(points[is_tied], count)[1]
    return found
