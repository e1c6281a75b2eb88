"""Several requests to one site, or its replies to them, which travel as one message."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedstudy.arrays import State
from fedstudy.federation.wire import Message, WireError, decode, encode


class Bundle(Message):
    """Each part is a whole message, which a site checks, answers and logs as if it had come alone."""

    # By lane, in the order in which they are to be answered. The requests of one lane work on the same rows.
    parts: State

    def opened(self) -> dict[str, bytes]:
        return {lane: part.tobytes() for lane, part in self.parts.items()}


def bundled(parts: Mapping[str, bytes]) -> bytes:
    return encode(Bundle(parts={lane: np.frombuffer(part, np.uint8) for lane, part in parts.items()}))


def unbundled(content: bytes) -> dict[str, bytes] | None:
    """Returns a bundle's parts, or None if the bytes are no bundle."""
    try:
        return decode(content, [Bundle]).opened()
    except WireError:
        return None


def pairs(request: bytes, reply: bytes) -> Iterator[tuple[str, bytes, bytes]]:
    """Yields the lane, request and reply of all that crossed in one round trip, whether it was bundled or not."""
    replies = unbundled(reply) or {}
    return ((lane, part, replies.get(lane, reply)) for lane, part in (unbundled(request) or {"": request}).items())
