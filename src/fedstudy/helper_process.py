"""A process that helps a run, and never outlives it. Importing this loads no library."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import NoReturn, TypeVar

Request = TypeVar("Request")


def start(module: str, *arguments: str, replies: int = subprocess.DEVNULL) -> "subprocess.Popen[bytes]":
    """Runs a module, which finds the modules that this process does and none in the working folder.

    Its errors are not shown, since they may quote patients. The run then does the work itself, and meets them.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=replies,
        stderr=subprocess.DEVNULL,
    )


def serve(requests: Iterable[Request], work: Callable[[SimpleQueue[Request]], None]) -> NoReturn:
    """Does the helper's work, while a thread queues the `requests` that come down the run's pipe."""
    queue = SimpleQueue[Request]()

    def listen() -> None:
        try:
            for request in requests:
                queue.put(request)
        finally:
            # The run has ended, however it did, and another may take its folder. Files are only ever written whole.
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    # An orderly exit would abort, since the listener holds the pipe.
    try:
        work(queue)
        os._exit(0)
    finally:
        os._exit(1)
