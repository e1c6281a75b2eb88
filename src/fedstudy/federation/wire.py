"""Turns messages into bytes, to send or store. Each is one safetensors file, with its JSON as one more tensor."""

import hashlib
import json
import re
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedstudy.version import FIRST, VERSION

FORMAT = 1
_ENVELOPE, _WRITER = "json", "fedstudy"
_LARGE = 2**22  # bytes, from which a message's kind is read before its arrays are copied

Content = bytes | NDArray[Any]  # a message, or a message inside a message


class WireError(Exception):
    """The bytes are not a message that the reader accepts."""


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


M = TypeVar("M", bound=Message)


def encode(message: Message) -> bytes:
    arrays: dict[str, NDArray[Any]] = {}
    body = message.model_dump(mode="json", context=arrays)
    envelope = json.dumps({"format": FORMAT, "kind": type(message).__name__, "body": body})
    arrays[_ENVELOPE] = np.frombuffer(envelope.encode(), dtype=np.uint8)
    return safetensors.numpy.save(arrays, metadata={_WRITER: VERSION})


def as_array(message: Message) -> NDArray[np.uint8]:
    """Returns a message's bytes as an array, to go inside another message."""
    return np.frombuffer(encode(message), np.uint8)


def hashed(message: Message, before: bytes = b"") -> str:
    """Returns the SHA-256 of `before` and the message's bytes, without putting those together."""
    digest = hashlib.sha256(before)
    digest.update(encode(message))
    return digest.hexdigest()


def _header(content: Content) -> tuple[Any, NDArray[np.uint8]]:
    """Returns the safetensors header, unchecked, and the bytes after it."""
    whole = np.frombuffer(content, np.uint8)
    end = 8 + int.from_bytes(whole[:8].tobytes(), "little")
    return json.loads(whole[8:end].tobytes()), whole[end:]


def other_version(content: bytes) -> str | None:
    """Returns the release of fedstudy that wrote a message, or None if this one did or the bytes are no message.

    It stands in the safetensors header, so every release can read it whatever becomes of the message's own fields.
    """
    try:
        found: str = _header(content)[0].get("__metadata__", {}).get(_WRITER, FIRST)
        # It is shown and logged, so it must be no free text.
        return found if found != VERSION and re.fullmatch(r"[0-9][0-9a-z.+]{0,31}", found) else None
    except (AttributeError, TypeError, ValueError, RecursionError):
        return None


def decode(content: Content, accepted: Iterable[type[M]]) -> M:
    """Returns the message, if it is of an accepted kind. A kind is only ever looked up, never imported."""
    kinds: dict[str, type[M]] = _by_name(*accepted)
    try:
        if len(content) >= _LARGE:
            header, rest = _header(content)
            _opened(rest[slice(*header[_ENVELOPE]["data_offsets"])], kinds)
        arrays = safetensors.numpy.load(content if isinstance(content, bytes) else content.tobytes())
        envelope = _opened(arrays.pop(_ENVELOPE), kinds)
        return kinds[envelope["kind"]].model_validate(envelope["body"], context=arrays)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise WireError("it is damaged, or has fields that its kind does not") from error


@lru_cache(maxsize=256)
def _by_name(*kinds: type[Message]) -> dict[str, Any]:
    return {kind.__name__: kind for kind in kinds}


def _opened(text: NDArray[Any], kinds: Container[str]) -> Any:
    """Returns an envelope, if it is of this format and of one of these kinds."""
    envelope = json.loads(text.tobytes())
    if envelope["format"] != FORMAT:
        raise WireError("it is in another version of the format")
    if envelope["kind"] not in kinds:
        raise WireError("it is not of an accepted kind")
    return envelope
