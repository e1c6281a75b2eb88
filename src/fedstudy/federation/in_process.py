"""A federation of simulated sites. Every task and reply still crosses as bytes."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from fedstudy.data.codes import code
from fedstudy.federation.task import Failure, Reply, SiteError, Sums, Task
from fedstudy.federation.wire import Message, State, decode, encode


class InProcess:
    def __init__(self, sites: Mapping[str, Callable[[bytes], bytes]]) -> None:
        self._send = dict(sites)

    def ask(self, tasks: Mapping[str, Task[Reply]]) -> dict[str, Reply]:
        if any(task.release == "sum" for task in tasks.values()):
            raise TypeError("A sum is released only as part of a total")
        return dict(self._replies(tasks))

    def total(self, tasks: Mapping[str, Task[Sums]]) -> State:
        total: State = {}
        for site, reply in self._replies(tasks):
            if not reply.finite():
                raise SiteError(site, "not-finite")
            for name, part in reply.arrays.items():
                total[name] = np.asarray(total.get(name, 0.0) + part.astype(np.float64))
        return total

    def _replies(self, tasks: Mapping[str, Task[Reply]]) -> Iterator[tuple[str, Reply]]:
        for site in sorted(tasks, key=code):
            kind = tasks[site].reply_kind()
            accepted: list[type[Message]] = [kind, Failure]
            reply = decode(self._send[site](encode(tasks[site])), accepted)
            if isinstance(reply, Failure):
                raise SiteError(site, reply.code)
            assert isinstance(reply, kind)
            yield site, reply
