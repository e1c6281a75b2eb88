"""Strands share round trips, and each gets the replies to its own requests."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest

from fedstudy.cores import cached_property
from fedstudy.federation.trips.bundle import bundled, unbundled
from fedstudy.federation.trips.strands import exchange, one_at_a_time, taking, together

REAL = SimpleNamespace(simulated=False)


class Echo:
    """A line to sites that each put their name before what they are sent."""

    def __init__(self):
        self.trips, self.unanswered = [], 0

    def exchange(self, requests):
        self.trips.append({site: unbundled(content) or {"": content} for site, content in requests.items()})
        self.unanswered = len(requests)
        for site, parts in reversed(self.trips[-1].items()):
            replies = {lane: site.encode() + part for lane, part in parts.items()}
            self.unanswered -= 1
            yield site, bundled(replies) if unbundled(requests[site]) else replies[""]

    def ask(self, word, times=1, sites="ab"):
        return [dict(exchange(self, dict.fromkeys(sites, f"{word}{at}".encode()))) for at in range(times)]


def test_work_takes_as_many_trips_as_its_longest_strand_however_it_is_nested():
    line = Echo()
    inner = partial(together, REAL, [partial(line.ask, "x", 2), partial(line.ask, "y", 4, "bc")])
    (x, y), z = together(REAL, [inner, partial(line.ask, "z", 3, "a")])
    assert x == [{"a": b"ax0", "b": b"bx0"}, {"a": b"ax1", "b": b"bx1"}]
    assert [one["c"] for one in y] == [b"cy0", b"cy1", b"cy2", b"cy3"] and z[2] == {"a": b"az2"}
    assert [sorted(trip) for trip in line.trips] == [["a", "b", "c"]] * 3 + [["b", "c"]]
    assert len({lane for parts in line.trips[0].values() for lane in parts}) == 3


@pytest.mark.parametrize(("at_once", "trips"), [(1, 10), (2, 6), (5, 2)])
def test_only_so_many_run_at_once(at_once, trips):
    line = Echo()
    found = together(REAL, [partial(line.ask, word, 2) for word in "vwxyz"], at_once)
    assert [one[1]["a"] for one in found] == [b"av1", b"aw1", b"ax1", b"ay1", b"az1"] and len(line.trips) == trips


def test_strands_wait_for_room_and_one_that_is_too_large_runs_alone():
    line = Echo()

    def work(word, share):
        with taking("memory", share):
            line.ask(word)

    together(REAL, [partial(work, *one) for one in zip("wxyz", (0.5, 3, 0.4, 0.2), strict=True)])
    assert [sorted(trip["a"].values()) for trip in line.trips] == [[b"w0", b"y0"], [b"x0"], [b"z0"]]


def test_what_two_strands_need_is_fitted_once():
    line, fitted = Echo(), []

    def work():
        with one_at_a_time("preprocessing"):
            fitted[:] = fitted or line.ask("fit", 2)
        return line.ask("train")

    together(REAL, [work, work])
    assert [list(trip["a"].values()) for trip in line.trips] == [[b"fit0"], [b"fit1"], [b"train0", b"train0"]]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_stops_the_other_strands_and_leaves_no_thread(error):
    line, unwound = Echo(), []

    def failing():
        next(exchange(line, {"a": b"", "b": b""}))
        raise error

    def long():
        try:
            line.ask("x", 100)
        finally:
            unwound.append(1)

    with pytest.raises(error):
        together(REAL, [partial(together, REAL, [long, long]), failing])
    assert (len(line.trips), line.unanswered, unwound) == (1, 1, [1, 1])
    for thread in (one for one in threading.enumerate() if one.name == "strand"):
        thread.join(10)
        assert not thread.is_alive()


def test_a_strand_that_catches_an_error_goes_on_with_the_rest():
    line = Echo()

    def mended():
        with pytest.raises(ZeroDivisionError):
            together(REAL, [lambda: line.ask("x") and 1 / 0, partial(line.ask, "y", 9)])
        return line.ask("again")

    again, other = together(REAL, [mended, partial(line.ask, "z", 3)])
    assert again == [{"a": b"aagain0", "b": b"bagain0"}] and len(other) == len(line.trips) == 3


def test_strands_may_wait_inside_the_same_cached_property():
    line = Echo()

    class Counts:
        @cached_property
        def total(self):
            return line.ask("x")

    assert len(together(REAL, [lambda: Counts().total] * 2)) == 2 and len(line.trips) == 1
