"""Draws a report's figures in several copies of this process. Matplotlib holds Python's lock, so threads gain nothing.

Only a command's own process is copied, never a notebook's or a server's, and only on Linux, where that is safe. A copy
writes no file, and whatever it fails to draw is drawn by the page as usual.
"""

import json
import os
import signal
import sys
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import IO

from fedstudy.report.canvas import Picture
from fedstudy.report.section import Section

_MOST_PROCESSES = 6  # about as many as a chapter has sections with large figures
_TICKET = 2  # bytes, so that the tickets of the largest report fit the smallest pipe


def draw_ahead(sections: Sequence[Section], jobs: int) -> None:
    """Gives the sections their pictures. Each process takes the next section's ticket from one pipe."""
    if sys.platform != "linux" or jobs < 2:
        return
    tickets, dealer = os.pipe()
    os.write(dealer, b"".join(at.to_bytes(_TICKET) for at in range(len(sections))))
    os.close(dealer)

    def drawn() -> Iterator[tuple[int, list[Picture]]]:
        while ticket := os.read(tickets, _TICKET):
            yield (at := int.from_bytes(ticket)), sections[at].pictures

    with ExitStack() as stack:
        stack.callback(os.close, tickets)
        replies = []
        with suppress(OSError):  # there is no room for another process
            for _ in range(min(jobs, _MOST_PROCESSES) - 1):
                replies.append(_in_a_copy(drawn(), stack))
        list(drawn())
        for line in (line for reply in replies for line in reply if line.endswith(b"\n")):
            at, pictures = json.loads(line)
            sections[at].pictures = [Picture(**one | {"svg": b64decode(one["svg"])}) for one in pictures]


def _in_a_copy(drawn: Iterator[tuple[int, list[Picture]]], stack: ExitStack) -> IO[bytes]:
    """Returns the pipe down which a new copy sends a line for each section, once no ticket is left."""
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as sent:
        reply = stack.enter_context(os.fdopen(reading, "rb"))
        if copy := os.fork():
            # It may be waiting to send what nobody will read, after an error here.
            stack.callback(os.waitpid, copy, 0)
            stack.callback(os.kill, copy, signal.SIGKILL)
            return reply
        try:
            reply.close()
            for at, pictures in list(drawn):
                each = [vars(one) | {"svg": b64encode(one.svg).decode()} for one in pictures]
                sent.write(f"{json.dumps([at, each])}\n".encode())
            sent.flush()
        finally:
            os._exit(0)
