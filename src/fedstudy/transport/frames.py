"""Frames the bytes on the Unix sockets at either end. Each request has its own socket, and closing it cancels it."""

import json
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# A request or reply starts with whether the handler failed, and the number of bytes that follow.
HEAD = struct.Struct("!?Q")
LARGEST = 2**32


class TooLarge(ConnectionError):
    pass


def send(end: socket.socket, content: bytes, failed: bool = False) -> None:
    end.sendall(HEAD.pack(failed, len(content)))
    if content:
        end.sendall(content)


def receive_head(end: socket.socket) -> tuple[bool, int]:
    failed, size = HEAD.unpack(receive_exactly(end, HEAD.size))
    if size > LARGEST:
        raise TooLarge
    return failed, size


def is_whole(head: bytes, length: int) -> bool:
    """Whether a message that starts with `head` is complete at `length` bytes."""
    return len(head) == HEAD.size and length >= HEAD.size + HEAD.unpack(head)[1]


def receive_exactly(end: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        parts.append(end.recv(size, socket.MSG_WAITALL))
        if not parts[-1]:
            raise ConnectionError("The other end has closed")
        size -= len(parts[-1])
    return b"".join(parts)


def send_json(end: socket.socket, value: object) -> None:
    send(end, json.dumps(value).encode())


def receive_json(end: socket.socket) -> Any:
    return json.loads(receive_exactly(end, receive_head(end)[1]))


def hang_up(end: socket.socket) -> None:
    """Unlike `close`, this wakes any thread that is waiting on the socket."""
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


@contextmanager
def hub_address(flare: Path) -> Iterator[str]:
    """Gives the path of the hub's socket. It names the folder by descriptor, as such a path has at most 108 bytes."""
    folder = os.open(flare / "work", os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/hub.sock"
    finally:
        os.close(folder)
