"""The other sites' keys for secure sums. Each must be any that the study names, and is pinned when first seen."""

import hashlib
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

from fedstudy.codes import code
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.secure_sum import public_key
from fedstudy.hospital.kit_files import KitFile, changing, identity
from fedstudy.problems import Problem, StudyError, suggest

_FILE = "peers.json"


class _Peers(KitFile):
    keys: dict[str, str] = {}


def fingerprint(key: str) -> str:
    """Returns a hash of the key that is short enough to read out by phone."""
    return " ".join(textwrap.wrap(hashlib.sha256(bytes.fromhex(key)).hexdigest()[:32], 4))


def own_fingerprint(kit: Path) -> str:
    return fingerprint(public_key(identity(kit)))


def pinned(kit: Path) -> dict[str, str]:
    return _Peers.read_or_new(kit / _FILE).keys


def key_problems(kit: Path, site: str, named: Mapping[str, str]) -> Iterator[Problem]:
    """Compares the keys that a study names with this site's own, and with those that it has pinned."""
    if site in named and named[site] != (own := own_fingerprint(kit)):
        cause = f"The study names the key {named[site]} for this site, whose key is {own}."
        yield Problem(f"keys.{site}", cause, "Decline it, and tell the other hospitals as well as the hub's team.")
    known = {code(name): fingerprint(key) for name, key in pinned(kit).items()}
    for peer, key in named.items():
        if peer != site and known.get(code(peer), key) != key:
            cause = f"The study names the key {key} for {peer}, and {known[code(peer)]} is pinned."
            remedy = "If its staff confirm the new one by phone, run `fedstudy site peers` with --forget."
            yield Problem(f"keys.{peer}", cause, remedy)


def require_named(peer: str, key: str, named: Mapping[str, str]) -> None:
    if peer in named and named[peer] != fingerprint(key):
        cause = f"The hub gave {fingerprint(key)} as the key of {peer}, and the approved study names {named[peer]}."
        raise RefusedError("peer-key", cause)


def pin(kit: Path, peer: str, key: str) -> bool:
    """Stores a new peer's key, and returns whether the peer was new. Refuses a key that has changed."""
    with changing(kit):
        keys = pinned(kit)
        known = next((one for name, one in keys.items() if code(name) == code(peer)), None)
        if known is None:
            _Peers(keys=keys | {peer: key}).write(kit / _FILE)
        elif known != key:
            raise RefusedError(
                "peer-key",
                f"The key of {peer} is now {fingerprint(key)}, and {fingerprint(known)} is pinned. If its staff "
                "confirm the new one by phone, run `fedstudy site peers` with --forget.",
            )
    return known is None


def forget(kit: Path, peer: str) -> None:
    with changing(kit):
        keys = pinned(kit)
        others = {name: key for name, key in keys.items() if code(name) != code(peer)}
        if others == keys:
            remedy = suggest(peer, keys) if keys else "Keys are pinned in a site's first secure sum."
            raise StudyError(Problem(peer, "No key of this name is pinned.", remedy))
        _Peers(keys=others).write(kit / _FILE)
