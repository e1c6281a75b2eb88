"""Turns messages into bytes, to send or store. Each is one safetensors file, with its JSON as one more tensor."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedstudy.federation.tensors import Content, header_of, pieces_of, tensors_in
from fedstudy.version import FIRST, VERSION

FORMAT = 1
_ENVELOPE, _WRITER = "json", "fedstudy"


class WireError(Exception):
    """The bytes are not a message that the reader accepts."""


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


M = TypeVar("M", bound=Message)


def _pieces(message: Message) -> list[Any]:
    arrays: dict[str, NDArray[Any]] = {}
    body = message.model_dump(mode="json", context=arrays)
    envelope = json.dumps({"format": FORMAT, "kind": type(message).__name__, "body": body})
    arrays[_ENVELOPE] = np.frombuffer(envelope.encode(), dtype=np.uint8)
    return pieces_of(arrays, {_WRITER: VERSION})


def encode(message: Message) -> bytes:
    return b"".join(_pieces(message))


def as_array(message: Message) -> NDArray[np.uint8]:
    """Returns a message's bytes as an array, to go inside another message."""
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in _pieces(message)])


def hashed(message: Message, before: bytes = b"") -> str:
    """Returns the SHA-256 of `before` and the message's bytes, without putting those together."""
    digest = hashlib.sha256(before)
    for piece in _pieces(message):
        digest.update(piece)
    return digest.hexdigest()


def other_version(content: bytes) -> str | None:
    """Returns the release of fedstudy that wrote a message, or None if this one did or the bytes are no message.

    It stands in the safetensors header, so every release can read it whatever becomes of the message's own fields.
    """
    try:
        found: str = header_of(content)[0].get("__metadata__", {}).get(_WRITER, FIRST)
        # It is shown and logged, so it must be no free text.
        return found if found != VERSION and re.fullmatch(r"[0-9][0-9a-z.+]{0,31}", found) else None
    except (AttributeError, TypeError, ValueError, RecursionError):
        return None


def decode(content: Content, accepted: Iterable[type[M]]) -> M:
    """Returns the message, if it is of an accepted kind. A kind is only ever looked up, never imported."""
    kinds = {kind.__name__: kind for kind in accepted}
    try:
        arrays = tensors_in(content)
        envelope = json.loads(arrays.pop(_ENVELOPE).tobytes())
        if envelope["format"] != FORMAT:
            raise WireError("it is in another version of the format")
        if envelope["kind"] not in kinds:
            raise WireError("it is not of an accepted kind")
        return kinds[envelope["kind"]].model_validate(envelope["body"], context=arrays)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise WireError("it is damaged, or has fields that its kind does not") from error
