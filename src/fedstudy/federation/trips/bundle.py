"""Several requests to one site, or its replies to them, which travel as one message."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedstudy.arrays import Array
from fedstudy.federation.wire import Message, WireError, decode, encode


class Bundle(Message):
    """Each part is a whole message, which a site checks, answers and logs as if it had come alone."""

    # By lane, in the order in which they are to be answered. The requests of one lane work on the same rows.
    parts: dict[str, Array]


def bundled(parts: Mapping[str, bytes]) -> bytes:
    return encode(Bundle(parts={lane: np.frombuffer(part, np.uint8) for lane, part in parts.items()}))


def unbundled(content: bytes) -> dict[str, bytes]:
    """Returns a bundle's parts, and none if the bytes are no bundle."""
    try:
        return {lane: part.tobytes() for lane, part in decode(content, [Bundle]).parts.items()}
    except WireError:
        return {}


def pairs(request: bytes, reply: bytes) -> Iterator[tuple[str, bytes, bytes]]:
    """Yields the lane, request and reply of all that crossed in one round trip, whether it was bundled or not."""
    replies = unbundled(reply)
    return ((lane, part, replies.get(lane, reply)) for lane, part in (unbundled(request) or {"": request}).items())
