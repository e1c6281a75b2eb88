"""Starts, watches and stops the one FLARE process of a hub or site."""

import importlib.metadata
import json
import os
import platform
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from fedstudy.problems import Problem, StudyError
from fedstudy.transport.certificates import ROOT
from fedstudy.transport.folders import Hub, Kit, accessible, site_id

FLARE_VERSION = "2.9.0"
# FLARE takes settings from the environment too, so it is given only what Python needs.
_INHERITED = ("PATH", "HOME", "LANG", "LC_", "TZ", "LD_LIBRARY_PATH", "PYTHON")


def require_flare() -> None:
    """Requires Linux, and one version of FLARE. Another may accept commands that `flare.py` does not block."""
    if sys.platform != "linux":
        remedy = "Run this command on Linux. Simulated studies and `predict` work on any system."
        raise StudyError(Problem(platform.system(), "A hub or a real site needs Linux.", remedy))
    remedy = 'Run `pip install ".[deploy]"` in a checkout of fedstudy.'
    try:
        found = importlib.metadata.version("nvflare")
    except importlib.metadata.PackageNotFoundError:
        raise StudyError(Problem("nvflare", "Real hospitals need the extra `deploy`.", remedy)) from None
    if found != FLARE_VERSION:
        raise StudyError(Problem("nvflare", f"Version {found} is installed, not {FLARE_VERSION}.", remedy))


class Stop:
    """Becomes true on Ctrl-C or SIGTERM, and can be waited for beside a socket."""

    def __init__(self, signalled: socket.socket) -> None:
        self._signalled = signalled

    def __bool__(self) -> bool:
        return self.wait(0)

    def wait(self, seconds: float | None, other: socket.socket | None = None) -> bool:
        watched = select.poll()
        for end in filter(None, (self._signalled, other)):
            watched.register(end, select.POLLIN)
        return self._signalled.fileno() in dict(watched.poll(None if seconds is None else seconds * 1000))


@contextmanager
def stop_on_signal() -> Iterator[Stop]:
    signalled, signalling = socket.socketpair()
    with signalled, signalling:
        before = {
            kind: signal.signal(kind, lambda *_: signalling.send(b".")) for kind in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield Stop(signalled)
        finally:
            for kind, handler in before.items():
                signal.signal(kind, handler)


Report = Literal["ready", "call", "post", "refused", "dial"]


def report(parent: socket.socket, kind: Report, text: str = "", call: socket.socket | None = None) -> None:
    """Reports to the parent. A call is handed over as an open socket, so it has no path that others could reach."""
    socket.send_fds(parent, [json.dumps([kind, text]).encode()], [call.fileno()] if call else [])


class Child:
    """The FLARE process. It watches the socket to its parent, and so ends however the parent does."""

    def __init__(self, home: Hub | Kit, apart: Sequence[int] = ()) -> None:
        """`apart` are the ids of this process's threads that do no work for a run."""
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        role = site_id(home.site) if isinstance(home, Kit) else "hub"
        arguments = [str(theirs.fileno()), role, str(home.flare), f"{home.host}:{home.port}", *map(str, apart)]
        environment = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)} | {
            "NVFLARE_SECURE_LOGGING": "true",
            # FLARE adds the machine's trusted authorities to the hub's root. These leave only the root.
            "SSL_CERT_FILE": str(home.flare / ROOT),
            "SSL_CERT_DIR": os.devnull,
            # Each of FLARE's many threads would otherwise keep a heap of freed pieces.
            "MALLOC_ARENA_MAX": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        with theirs, accessible(home.flare), home.log.open("ab") as log:
            # It gets its own session, since Ctrl-C hangs FLARE.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "fedstudy.transport", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                umask=0o077,
            )

    def reports(self, stop: Stop) -> Iterator[tuple[Report, str, socket.socket | None]]:
        """Yields the child's reports until it ends or a signal comes."""
        with suppress(ConnectionResetError):
            while not stop.wait(None, self._channel):
                message, handed, _, _ = socket.recv_fds(self._channel, 4096, 1)
                if not message:
                    return
                for descriptor in handed:
                    os.set_inheritable(descriptor, False)
                kind, text = json.loads(message)
                yield kind, text, socket.socket(fileno=handed[0]) if handed else None

    def close(self) -> None:
        # It holds nothing that must be saved.
        self._process.kill()
        self._process.wait()
        self._channel.close()
