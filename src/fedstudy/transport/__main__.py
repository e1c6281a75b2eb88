"""The FLARE process of a hub or site. `child.py` starts it."""

import os
import select
import socket
import sys
import threading
from pathlib import Path


def main(channel: str, role: str, folder: str, address: str) -> None:
    parent = socket.socket(fileno=int(channel))
    # Before FLARE's slow import, so that no moment is unwatched.
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    from fedstudy.transport import flare

    if role == "hub":
        flare.run_hub(Path(folder), address, parent)
    else:
        flare.run_site(Path(folder), address, role, parent)


def _end_with(parent: socket.socket) -> None:
    """A worker that the parent forked may outlive it and keep the socket open, so the parent's id is watched too."""
    closed, first = select.poll(), os.getppid()
    closed.register(parent, select.POLLIN)
    while not closed.poll(1000) and os.getppid() == first:
        pass
    os._exit(0)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    # FLARE's threads would keep the process alive.
    os._exit(1)
