"""Harrell's C-index: of the pairs in which one record is known to fail first, the share in which it scores higher."""

from typing import NamedTuple

import numpy as np

from fedstudy.arrays import Floats, Ints, Mask, ratio
from fedstudy.outcomes.metric import Metric

C_INDEX = "c_index"
PAIR_TOTALS = "concordant", "comparable"
_FEW = 150  # with no more rows than this, looking at every pair is quickest


class Ranked(NamedTuple):
    """Rows whose order a score should predict. A row is at risk at t if its entry < t <= its time."""

    scores: Floats
    times: Floats
    entries: Floats
    events: Mask

    def take(self, rows: Ints | Mask) -> "Ranked":
        return Ranked(self.scores[rows], self.times[rows], self.entries[rows], self.events[rows])


def c_index_metric(meaning: str) -> Metric:
    return Metric(
        "C-index",
        f"{meaning}: 0.5 is chance and 1 is perfect",
        lambda counts: np.clip(ratio(counts.total("concordant"), counts.total("comparable")), 0, 1),
        "cases",
        1,
        needs_scores=True,
        overall="sites",
    )


def pairs(rows: Ranked) -> tuple[Floats, Floats]:
    """Returns for each row the concordant and the comparable pairs that it is in. Equal scores count half.

    An event is compared with each row that is at risk then, and that has no event at the same time.
    """
    scores, times, entries, events = rows
    if len(scores) > _FEW:
        return _sorted_pairs(rows)
    when, first = times[events, None], scores[events, None]
    comparable = (entries < when) & ((times > when) | ((times == when) & ~events))
    both = np.stack([comparable * (np.sign(first - scores) + 1) / 2, comparable])
    each = both.sum(axis=1)
    each[:, events] += both.sum(axis=2)
    return each[0], each[1]


def c_index(rows: Ranked) -> float:
    concordant, comparable = pairs(rows)
    return float(ratio(concordant.sum(), comparable.sum()))


def c_indices(scores: Floats, rows: Ranked) -> Floats:
    """Returns the rows' C-index under each set of scores [set, row]."""
    order = np.lexsort((~rows.events, rows.times))
    (_, times, entries, events), scores = rows.take(order), scores[:, order]
    begin, end = _outlasted(times, entries, events)
    by_score, ranks = np.argsort(scores), np.zeros(scores.shape, np.int64)
    rising = np.take_along_axis(scores, by_score, axis=1)
    np.put_along_axis(ranks, by_score[:, 1:], np.cumsum(rising[:, 1:] != rising[:, :-1], axis=1), axis=1)
    starts, asked = np.arange(len(scores))[:, None] * events.sum(), end > begin
    first, last = ((starts + each[asked]).ravel() for each in (begin, end))
    below = _below(ranks[:, events].ravel(), first, last, ranks[:, asked].ravel())
    below = below.reshape(len(scores), asked.sum()).sum(axis=1)
    return ratio((end - begin).sum() - below, (end - begin).sum())


def _outlasted(times: Floats, entries: Floats, events: Mask) -> tuple[Ints, Ints]:
    """Returns where the events that each row outlasts begin and end among all. The rows are in the order of time."""
    when = times[events]
    end = np.where(events, np.searchsorted(when, times, "left"), np.searchsorted(when, times, "right"))
    return np.searchsorted(when, entries, "right"), end


def pair_totals(rows: Ranked) -> tuple[Floats, Floats]:
    """Returns what each row adds to the PAIR_TOTALS. A row's part is its influence on the total, plus a constant.

    Pairs are scaled to as many as there are rows, so that a sum over sites gives their mean, weighted by size.
    """
    concordant, comparable = pairs(rows)
    if not comparable.any():
        return concordant, comparable
    scale = 2 / comparable.mean()
    return (concordant - concordant.mean() / 2) * scale, (comparable - comparable.mean() / 2) * scale


def _sorted_pairs(rows: Ranked) -> tuple[Floats, Floats]:
    """Counts the pairs in n log n steps. In the order of time, each row's partners lie side by side."""
    order = np.lexsort((~rows.events, rows.times))
    scores, times, entries, events = rows.take(order)
    ranks = np.unique(scores, return_inverse=True)[1]
    failed, when, everyone = ranks[events], times[events], np.full(events.sum(), len(ranks))

    # The events that each row outlasts.
    begin, end = _outlasted(times, entries, events)
    comparable = (end - begin).astype(np.float64)
    concordant = comparable - _below(failed, begin, end, ranks)

    # The rows that outlast each event, less those that have not entered yet.
    later = np.flatnonzero(events)[np.searchsorted(when, when, "right") - 1] + 1
    concordant[events] += _below(ranks, later, everyone, failed)
    comparable[events] += everyone - later
    if begin.any():
        by_entry = np.argsort(entries)
        waiting = np.searchsorted(entries[by_entry], when, "left")
        concordant[events] -= _below(ranks[by_entry], waiting, everyone, failed)
        comparable[events] -= everyone - waiting
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return concordant[back], comparable[back]


def _below(ranks: Ints, begin: Ints, end: Ints, limits: Ints) -> Floats:
    """Counts, for each query, the ranks[begin:end] below its limit, and half of those that equal it.

    This is a wavelet matrix. Each pass parts the ranks by one bit, and each query follows its own limit's bit.
    """
    below = np.zeros(len(limits), dtype=np.int64)
    for bit in reversed(range(int(max(ranks.max(initial=0), limits.max(initial=0))).bit_length())):
        low, high = ranks & (1 << bit) == 0, limits & (1 << bit) > 0
        lows = np.append(0, low.cumsum())
        before, until = lows[begin], lows[end]
        below += (until - before) * high
        begin, end = np.where(high, lows[-1] + begin - before, before), np.where(high, lows[-1] + end - until, until)
        ranks = np.append(ranks[low], ranks[~low])
    return np.asarray(below + (end - begin) / 2)
