"""Which sites share masks: each with its nearest on a ring, which is a Harary graph (Bell et al. 2020).

A ring with `degree` neighbours to a site stays in one piece whichever `degree - 1` sites are taken out. The masks
among the rest then hide all but their total. That holds in any order. The order is shuffled as well, so that far more
sites are unlikely to cut it. It follows from the names alone, so a second attempt gets the same one.
"""

import hashlib
import json
from collections.abc import Collection

EVERY_PAIR_UP_TO = 37  # sites


def degree(sites: int) -> int:
    """Returns how many neighbours a site has in a sum over this many: six for each doubling, or all the others."""
    return min(sites - 1, max(EVERY_PAIR_UP_TO - 1, 6 * (sites - 1).bit_length()))


def may_collude(sites: int) -> int:
    """Returns how many sites can tell the hub all that they know, and still learn only the total of the rest."""
    return degree(sites) - 1


def seal(sites: Collection[str]) -> bytes:
    """Returns a hash of who is in a sum."""
    return hashlib.sha256(json.dumps(sorted(sites)).encode()).digest()


def neighbours(site: str, sites: Collection[str]) -> list[str]:
    if degree(len(sites)) == len(sites) - 1:
        return [other for other in sites if other != site]
    # Any other choice of sites is shuffled afresh, so the hub cannot leave out those between its accomplices.
    seed = seal(sites)
    ring = sorted(sites, key=lambda name: hashlib.sha256(seed + name.encode()).digest())
    at, reach = ring.index(site), degree(len(sites)) // 2
    return [ring[(at + step) % len(ring)] for step in range(-reach, reach + 1) if step]


def collusion(sites: int, which: str = "training sites") -> str:
    """Says what the masks withstand among at least three sites, for an approval or a report."""
    most = may_collude(sites)
    text = (
        f"In a masked total over the {sites:,} {which}, the hub and {'any' if most == 1 else 'up to'} {most} of them "
        "could pool all that they know, and would learn only the total of the rest, however few patients that rests on."
    )
    if sites > EVERY_PAIR_UP_TO:
        text += f" Each site shares masks with {degree(sites)} others, who with the hub could see its part."
    return f"{text} In a total over fewer sites, it can take fewer to see a part."
