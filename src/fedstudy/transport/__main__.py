"""The FLARE process of a hub or site. `child.py` starts it."""

import os
import select
import socket
import sys
import threading
from pathlib import Path


def main(channel: str, role: str, folder: str, address: str, *apart: str) -> None:
    parent = socket.socket(fileno=int(channel))
    # This starts before FLARE's slow import, so that the parent is watched throughout.
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    from fedstudy.transport import flare

    if role == "hub":
        flare.run_hub(Path(folder), address, parent)
    else:
        flare.run_site(Path(folder), address, role, parent, list(map(int, apart)))


def _end_with(parent: socket.socket) -> None:
    """Exits when the parent does. It watches the parent's id too, as a forked worker may keep the socket open."""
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
