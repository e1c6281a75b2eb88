"""A federation of simulated sites. Every task and reply still crosses as bytes."""

from collections.abc import Callable, Generator, Mapping

from fedstudy.arrays import State
from fedstudy.cores import job_count, side_by_side
from fedstudy.federation.coordinator import Coordinator, read_reply
from fedstudy.federation.secure_sum.totals import added, as_if_masked
from fedstudy.federation.task import Federation, Sums, Task
from fedstudy.federation.wire import Message, encode

_SITES_TO_A_CORE = 2


class InProcess(Coordinator):
    simulated = True

    def __init__(
        self,
        sites: Mapping[str, Callable[[bytes], bytes]],
        secure_sum: bool = False,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        """Sites whose `sizes` are given answer side by side. Small ones would only wait at Python's lock."""
        super().__init__(secure_sum)
        self._sizes = sizes or {}
        self.wires = dict(sites)  # each takes a request to a site, and returns its reply

    def with_sites_of(self, others: Mapping[str, Federation]) -> Federation:
        wires = {
            site: other.wires[site]
            for site, other in others.items()
            if isinstance(other, InProcess) and other is not self
        }
        return InProcess(self.wires | wires, self._secure_sum, self._sizes) if wires else self

    def _exchange(self, requests: Mapping[str, Message], kind: type[Message]) -> Generator[tuple[str, Message]]:
        # Sites often get the same task, and encoding it again would take longer than a small site's work.
        last, content = None, b""

        def addressed(site: str) -> tuple[str, bytes]:
            nonlocal last, content
            last, content = requests[site], content if _alike(requests[site], last) else encode(requests[site])
            return site, content

        def answered(request: tuple[str, bytes]) -> tuple[str, Message]:
            # The reply is read on the site's thread, while its bytes are still in that core's cache.
            site, sent = request
            return site, read_reply(site, self.wires[site](sent), kind)

        # Only a few replies are held at a time.
        sites, step = list(requests), _SITES_TO_A_CORE * job_count() if self._sizes else 1
        for start in range(0, len(sites), step):
            some = sites[start : start + step]
            # The largest go first, so that the cores finish together.
            largest_first = sorted(some, key=lambda site: -self._sizes.get(site, 0))
            replies = dict(side_by_side(answered, list(map(addressed, largest_first))))
            yield from ((site, replies.pop(site)) for site in some)

    def _secure_total(self, tasks: Mapping[str, Task[Sums]]) -> State:
        """Adds in the arithmetic of masked sums, so that it rounds as they do, without the cost of the masks."""
        task = next(iter(tasks.values()))
        if task.exact:
            return added(self._parts(tasks))
        return as_if_masked(self._parts(tasks), task.limbs, len(tasks))


def _alike(one: object, other: object) -> bool:
    """Whether they surely have the same bytes. Arrays count as alike only if they are the same object."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Message):
        return _alike(vars(one), vars(other))
    if isinstance(one, dict) and isinstance(other, dict):
        return _alike([*one.items()], [*other.items()])
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_alike, one, other))
    return isinstance(one, str | int) and one == other
