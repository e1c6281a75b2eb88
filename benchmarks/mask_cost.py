"""What one secure sum costs a site, against the number of sites: on the ring, and if every pair shared a mask.

    python benchmarks/mask_cost.py [--sites 8 37 100 1000] [--numbers 1000000]

The site masks an update of `--numbers` weights. Times are processor time. The first request also has every site's
greeting, and later ones have none.
"""

import argparse
import time
from unittest.mock import patch

import numpy as np

from fedstudy.federation.secure_sum import Greet, Masker, ring
from fedstudy.federation.secure_sum.roster import Roster
from fedstudy.federation.wire import encode


def cost(count, update):
    """Returns the seconds of a later sum, and the bytes of the first request and of a later one."""
    sites, roster = [f"site {number}" for number in range(count)], Roster()
    own, masker = sites[0], Masker()
    roster.enter((site, (masker if site == own else Masker()).greet()) for site in sites)
    sizes = []
    for sums in ({}, {"update": update}):
        request = roster.requests(dict.fromkeys(sites, Greet()))[own]
        sizes.append(len(encode(request)))
        began = time.process_time()
        masker.admit(own, request, sites, 3)
        masker.mask(own, request, sums, limbs=2)
    return time.process_time() - began, *sizes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sites", type=int, nargs="+", default=[8, 37, 100, 300, 1000])
    parser.add_argument("--numbers", type=int, default=1_000_000)
    given = parser.parse_args()
    update = np.random.default_rng(0).normal(size=given.numbers)
    print("Sites  Neighbours  May collude   Ring  Every pair  Ratio  First request  Later request")
    for count in given.sites:
        seconds, first, later = cost(count, update)
        with patch.object(ring, "EVERY_PAIR_UP_TO", count):
            complete = cost(count, update)[0]
        graph = f"{count:5}  {ring.degree(count):10}  {ring.may_collude(count):11}"
        print(f"{graph}  {seconds:.2f} s  {complete:7.2f} s  {complete / seconds:5.1f}  {first:11,} B  {later:11,} B")
