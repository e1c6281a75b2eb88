"""The coordinator's side: requests go out to the sites, and replies come back as they are ready."""

import queue
import shlex
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile

from fedstudy.problems import Problem, RunError, listing
from fedstudy.transport import frames
from fedstudy.transport.child import require_flare
from fedstudy.transport.folders import Hub, alone, read_hub, site_id
from fedstudy.transport.relay import PIECE, SILENCE

# Stands in the list of the absent while the hub is down.
HUB = "the hub"
# Takes the sites that are waited for, those of them that are absent, and those that hang. The others are busy.
# All are empty when the waiting is over.
Names = tuple[str, ...]
OnWait = Callable[[Names, Names, Names], None]

_LOOK_EVERY = 0.5
# A request that kills its site would otherwise be sent for ever, if a service manager restarts the site.
_MOST_LOSSES = 5
# Seconds without work after which a site is said to hang, and the fewest after which a run gives it up.
HUNG_AFTER, LEAST_PATIENCE = 15.0, 60.0


def online_ids(hub: Hub) -> dict[str, float] | None:
    """Returns the online sites' ids, each with its seconds without work on a task. None if the hub is not running."""
    try:
        with socket.socket(socket.AF_UNIX) as end, frames.hub_address(hub.flare) as address:
            end.settimeout(SILENCE)
            end.connect(address)
            frames.send_json(end, None)
            found = frames.receive_json(end)
            # A hub that has run since before an upgrade gives only the ids.
            return found if isinstance(found, dict) else dict.fromkeys(found, 0.0)
    except OSError:
        return None


def online(hub: Hub, sites: Iterable[str]) -> list[str]:
    ids = online_ids(hub) or {}
    return [site for site in sites if site_id(site) in ids]


@contextmanager
def connect(
    folder: Path,
    sites: Iterable[str],
    wait: float,
    on_wait: OnWait = lambda sites, absent, hung: None,
    poll: Callable[[], None] = lambda: None,
) -> Iterator["Link"]:
    """Waits until all of `sites` are online. `wait` bounds each absence or hang, in seconds, and never work.

    `poll` is called at least twice a second while replies or sites are awaited, and may raise to stop the run.
    However this process ends, its sockets close, and the sites cancel what they were asked.
    """
    require_flare()
    hub, names = read_hub(folder), list(sites)
    hub.require(names)
    busy = Problem(str(folder), "Another run is using this hub.", "Wait for it to end, or stop it.")
    with alone(hub.flare / "run.lock", busy), closing(Link(hub, wait, on_wait, poll)) as link:
        link.await_sites(names)
        yield link


class _Call(threading.Thread):
    """One request. Its reply waits on disk if it is large, so that memory does not grow with the sites."""

    def __init__(self, hub: Hub, site: str, request: bytes, ended: "queue.SimpleQueue[_Call]") -> None:
        super().__init__(daemon=True)
        self.site, self.answered, self.failed = site, False, False
        self._hub, self._request, self._ended = hub, request, ended
        self._end = socket.socket(socket.AF_UNIX)
        self._reply = SpooledTemporaryFile(PIECE, dir=str(hub.flare))  # noqa: SIM115
        self._trouble: str | None = None
        # It connects before the thread starts, so that `close` can always wake it.
        with suppress(OSError), frames.hub_address(hub.flare) as address:
            self._end.connect(address)
        self.start()

    def run(self) -> None:
        try:
            frames.send_json(self._end, [site_id(self.site), False])
            frames.send(self._end, self._request)
            self.failed, size = frames.receive_head(self._end)
            # The size is only the site's word, so nothing is set aside for it.
            for start in range(0, 0 if self.failed else size, PIECE):
                self._keep(frames.receive_exactly(self._end, min(PIECE, size - start)))
            self.answered = True
        except frames.TooLarge:
            self._trouble = f"Site {self.site} sent a reply that is damaged, or larger than {frames.LARGEST:,} bytes."
        except OSError:
            pass
        finally:
            self._request = b""
            self._ended.put(self)

    def _keep(self, piece: bytes) -> None:
        try:
            self._reply.write(piece)
        except OSError as error:
            self._trouble = f"A reply cannot be kept in {self._hub.flare}: {error.strerror}."
            raise

    def reply(self) -> bytes | None:
        """Returns the reply, or None if the call was lost."""
        if self._trouble:
            raise RunError(self._trouble)
        if self.failed:
            raise RunError(f"Site {self.site} failed: it met an error, whose text stays at the site.")
        self._reply.seek(0)
        return self._reply.read() if self.answered else None

    def abandon(self) -> None:
        frames.hang_up(self._end)

    def close(self) -> None:
        self.abandon()
        self.join()
        self._end.close()
        self._reply.close()


class Link:
    """A run's connection to its hub. It serves one thread, and one exchange at a time."""

    def __init__(self, hub: Hub, wait: float, on_wait: OnWait, poll: Callable[[], None] = lambda: None) -> None:
        self._hub, self._wait, self._on_wait, self._poll = hub, wait, on_wait, poll
        self._calls: dict[str, _Call] = {}
        self._absent_since: dict[str, float] = {}
        self._losses: Counter[str] = Counter()
        self._shown: tuple[Names, Names, Names] = ((), (), ())

    def exchange(self, requests: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        """Yields each site's reply as it arrives. Leaving the loop early cancels the rest.

        A request that is lost with its site or the hub is sent again.
        """
        self._hub.require(list(requests))
        if any(len(request) > frames.LARGEST for request in requests.values()):
            raise RunError(f"A request is larger than {frames.LARGEST:,} bytes, so it cannot be sent.")
        self.close()
        calls = self._calls = {}
        ended: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        pending, quiet = dict(requests), False
        try:
            while pending:
                self._poll()
                if quiet or len(calls) < len(pending):
                    present = self._look(pending, show=quiet)
                    for site in calls.keys() - present:
                        calls[site].abandon()
                    for site in present - calls.keys():
                        calls[site] = _Call(self._hub, site, pending[site], ended)
                try:
                    call, quiet = ended.get(timeout=_LOOK_EVERY), False
                except queue.Empty:
                    quiet = True
                    continue
                with closing(calls.pop(call.site)):
                    reply = call.reply()
                if reply is not None:
                    del pending[call.site], self._losses[call.site]
                    yield call.site, reply
                    del reply
                    continue
                self._count_loss(call.site)
        finally:
            _close_all(calls)
            self._show((), (), ())

    def await_sites(self, sites: Collection[str]) -> None:
        while len(self._look(sites, show=False)) < len(set(sites)):
            self._poll()
            time.sleep(_LOOK_EVERY / 5)
        self._show((), (), ())

    def close(self) -> None:
        _close_all(self._calls)
        self._absent_since.clear()

    def _look(self, sites: Collection[str], show: bool) -> set[str]:
        """Returns those of `sites` that are online. Raises when one has been absent, or has hung, for too long."""
        online, now = online_ids(self._hub), time.monotonic()
        present = {site for site in sites if site_id(site) in (online or ())}
        absent = (HUB,) if online is None else tuple(site for site in sites if site not in present)
        self._absent_since = {name: self._absent_since.get(name, now) for name in absent}
        idle = {site: (online or {}).get(site_id(site), 0) for site in sites if site in self._calls}
        if show or absent or self._shown[0]:
            self._show(tuple(sites), absent, tuple(site for site in idle if idle[site] >= HUNG_AFTER))
        if stuck := [site for site in idle if idle[site] >= max(self._wait, LEAST_PATIENCE)]:
            raise RunError(
                f"{_are(stuck)} hung: connected, but without any work on the task for {idle[stuck[0]]:.0f} seconds. "
                "Ask for the site to be restarted, and run again. If it waits for a slow database, raise --wait."
            )
        if absent and online is not None:
            enrolled = set(map(site_id, read_hub(self._hub.folder).sites))
            if removed := [site for site in absent if site_id(site) not in enrolled]:
                raise RunError(f"{_are(removed)} removed from the hub. Enrol it again, or take it out of the study.")
        if late := [name for name, since in self._absent_since.items() if now - since >= self._wait]:
            if online is None:
                raise RunError(
                    f"The hub is not running, after a wait of {self._wait:g} seconds. "
                    f"Start it with `fedstudy hub start {shlex.quote(str(self._hub.folder))}`, and run again."
                )
            raise RunError(
                f"{_are(late)} offline, after a wait of {self._wait:g} seconds. "
                "Ask for `fedstudy site start` to be run there, and run again."
            )
        return present

    def _count_loss(self, site: str) -> None:
        self._losses[site] += 1
        if self._losses[site] >= _MOST_LOSSES:
            raise RunError(
                f"The connection to site {site} broke {self._losses.pop(site)} times in a row during a request. "
                "Ask its staff whether it runs out of memory, or whether its kit is in use on two machines."
            )

    def _show(self, sites: Names, absent: Names, hung: Names) -> None:
        if (sites, absent, hung) != self._shown:
            self._shown = (sites, absent, hung)
            self._on_wait(sites, absent, hung)


def _are(sites: list[str]) -> str:
    return f"Site {sites[0]} is" if len(sites) == 1 else f"Sites {listing(sites, most=len(sites))} are"


def _close_all(calls: dict[str, _Call]) -> None:
    while calls:
        calls.popitem()[1].close()
