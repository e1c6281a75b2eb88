"""A federation of simulated sites. Every task and reply still crosses as bytes."""

from collections.abc import Callable, Generator, Iterator, Mapping

from fedstudy.arrays import State
from fedstudy.federation.coordinator import Coordinator, added
from fedstudy.federation.failure import SiteError
from fedstudy.federation.secure_sum import from_limbs, to_limbs
from fedstudy.federation.task import Federation, Sums, Task
from fedstudy.federation.wire import Message, encode


class InProcess(Coordinator):
    simulated = True

    def __init__(self, sites: Mapping[str, Callable[[bytes], bytes]], secure_sum: bool = False) -> None:
        super().__init__(secure_sum)
        self.wires = dict(sites)  # each takes a request to a site, and returns its reply

    def with_sites_of(self, others: Mapping[str, Federation]) -> Federation:
        wires = {
            site: other.wires[site]
            for site, other in others.items()
            if isinstance(other, InProcess) and other is not self
        }
        return InProcess(self.wires | wires, self._secure_sum) if wires else self

    def _exchange(self, requests: Mapping[str, Message]) -> Generator[tuple[str, bytes]]:
        last, content = None, b""
        for site, request in requests.items():
            # Sites often get the same task, and encoding it again would take longer than a small site's work.
            last, content = request, content if request is last else encode(request)
            yield site, self.wires[site](content)

    def _secure_total(self, tasks: Mapping[str, Task[Sums]]) -> State:
        """Adds in the arithmetic of masked sums, so that it rounds as they do, without the cost of the masks."""
        task = next(iter(tasks.values()))
        if task.exact:
            return added(self._parts(tasks))

        def widened() -> Iterator[tuple[str, State]]:
            for site, part in self._parts(tasks):
                try:
                    yield site, {name: to_limbs(array, task.limbs, len(tasks)) for name, array in part.items()}
                except OverflowError:
                    raise SiteError(site, "overflow") from None

        return {name: from_limbs(wide) for name, wide in added(widened()).items()}
