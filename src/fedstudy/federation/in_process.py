"""A federation of simulated sites. Every task and reply still crosses as bytes."""

from collections.abc import Callable, Generator, Mapping

from fedstudy.federation.coordinator import Coordinator
from fedstudy.federation.wire import Message, encode


class InProcess(Coordinator):
    def __init__(self, sites: Mapping[str, Callable[[bytes], bytes]], secure_sum: bool = False) -> None:
        super().__init__(secure_sum)
        self._send = dict(sites)

    def _exchange(self, requests: Mapping[str, Message]) -> Generator[tuple[str, bytes]]:
        return ((site, self._send[site](encode(request))) for site, request in requests.items())
