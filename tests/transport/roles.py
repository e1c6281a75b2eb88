"""A hub, a site and a caller as scripts. Each prints a line for each thing that happens."""

import os
import sys
import threading
import time
from pathlib import Path

from fedstudy import transport
from fedstudy.problems import RunError, StudyError

SECRET = "patient-4711-Müller"
handling = threading.Lock()


def say(*words):
    print(" ".join(map(str, words)).replace("\n", " "), flush=True)


def handle(kit, request, cancelled):
    """Echoes. `hold NAME` first waits until the kit holds a file of that name, and `work NAME` computes until then.

    `block NAME` first reads from a named pipe, and cannot be cancelled.
    """
    assert handling.acquire(blocking=False), "two requests at once"
    try:
        if request == b"name":
            return transport.read_kit(kit).site.encode()
        if request == b"raise":
            raise ValueError(SECRET)
        if request.startswith(b"block "):
            os.mkfifo(pipe := kit / request.decode().split()[1])
            pipe.read_bytes()
        while request.startswith(b"work ") and not ((kit / request.decode().split()[1]).exists() or cancelled.is_set()):
            sum(range(10**6))
            time.sleep(0.1)
        if request.startswith(b"hold "):
            name = request.decode().split()[1]
            say("holding", name)
            while not (kit / name).exists():
                if cancelled.wait(0.02):
                    say("cancelled", name)
                    time.sleep(0.3)  # as training does, until its batch ends
                    break
        return request
    finally:
        handling.release()


def main(role, folder, *more):
    folder = Path(folder)
    if role == "hub":
        transport.serve_hub(folder, lambda: say("ready"))
    elif role == "site":
        transport.serve_site(
            folder,
            lambda *call: handle(folder, *call),
            lambda notice: say(notice.kind, notice.text),
            lambda letter, _: letter[::-1],
        )
    else:
        site, request = more
        with transport.connect(folder, [site], wait=60) as link:
            say(dict(link.exchange({site: request.encode()})))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (StudyError, RunError) as error:
        say("stopped", error)
        sys.exit(2)
