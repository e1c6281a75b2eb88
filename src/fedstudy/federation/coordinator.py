"""The coordinator's half of every federation. It turns tasks into bytes, checks the replies and adds them up."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing

from fedstudy.arrays import State
from fedstudy.codes import code
from fedstudy.federation.failure import Failure, SiteError
from fedstudy.federation.secure_sum import LEAST_SITES, Greet, Greeting, Masked
from fedstudy.federation.secure_sum.roster import Roster
from fedstudy.federation.secure_sum.totals import added, unmasked
from fedstudy.federation.task import Reply, Sums, Task
from fedstudy.federation.trips.strands import one_at_a_time
from fedstudy.federation.wire import M, Message, WireError, decode
from fedstudy.problems import RunError

_ATTEMPTS = 5


class Coordinator(ABC):
    simulated = False

    def __init__(self, secure_sum: bool, roster: Roster | None = None) -> None:
        self._secure_sum, self._roster = secure_sum, roster or Roster()

    @abstractmethod
    def _exchange(self, requests: Mapping[str, Message], kind: type[Message]) -> Generator[tuple[str, Message]]:
        """Yields each site's reply as `read_reply` gives it, in the order of `requests`."""

    def ask(self, tasks: Mapping[str, Task[Reply]]) -> dict[str, Reply]:
        if any(task.release == "sum" for task in tasks.values()):
            raise TypeError("A sum is released only as part of a total")
        return dict(self.replies(tasks, next(iter(tasks.values())).reply_kind())) if tasks else {}

    def total(self, tasks: Mapping[str, Task[Sums]]) -> State:
        # Between two sites, masks still keep each part from the hub. A part that may leave as a summary needs none.
        fewest = 2 if any(task.unmasked == "sum" for task in tasks.values()) else LEAST_SITES
        if self._secure_sum and len(tasks) >= fewest:
            return self._secure_total(tasks)
        return added(self._parts(tasks))

    def _parts(self, tasks: Mapping[str, Task[Sums]]) -> Iterator[tuple[str, State]]:
        return ((site, reply.arrays) for site, reply in self.replies(tasks, Sums))

    def _secure_total(self, tasks: Mapping[str, Task[Sums]]) -> State:
        """Adds masked parts. A site that restarts has lost its masks, so the whole sum then starts again."""
        roster = self._roster
        for attempts_left in reversed(range(_ATTEMPTS)):
            with one_at_a_time(roster):
                while strangers := roster.strangers(tasks):
                    roster.enter(list(self.replies(dict.fromkeys(strangers, Greet()), Greeting)))
            restarts = roster.restarts
            try:
                total = unmasked(self.replies(roster.requests(tasks), Masked))
                break
            except SiteError as error:
                if error.code != "stale-keys" or not attempts_left:
                    raise
                # Other sums of the same round trip have met the same restart.
                if roster.restarts == restarts:
                    roster.forget()
        return total

    def replies(self, requests: Mapping[str, Message], kind: type[M]) -> Iterator[tuple[str, M]]:
        """Yields the replies in the order of the sites' names. A site's failure is raised as a SiteError."""
        with closing(self._exchange({site: requests[site] for site in sorted(requests, key=code)}, kind)) as replies:
            for site, reply in replies:
                if isinstance(reply, Failure):
                    raise SiteError(site, reply.code, reply.subjects)
                assert isinstance(reply, kind)
                yield site, reply


def read_reply(site: str, content: bytes, kind: type[Message]) -> Message:
    """Returns a message of this kind, or the site's Failure. A part with NaN is one, so that it spoils no total."""
    try:
        reply = decode(content, (kind, Failure))
    except WireError as error:
        remedy = "Install the same version of fedstudy everywhere."
        raise RunError(f"The reply of site {site} cannot be read: {error}. {remedy}") from None
    return Failure(code="not-finite") if isinstance(reply, Sums) and not reply.finite() else reply
