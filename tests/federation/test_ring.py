"""How many sites may collude, worked out from the neighbours that the sites derive."""

from math import comb

import numpy as np
import pytest
from masked_sites import Give, Wired, integers
from scipy.sparse import block_array as joined
from scipy.sparse import csr_array, eye_array
from scipy.sparse.csgraph import maximum_flow

from fedstudy.federation.failure import RefusedError
from fedstudy.federation.secure_sum import Masker
from fedstudy.federation.secure_sum.ring import degree, may_collude, neighbours
from fedstudy.federation.secure_sum.roster import Roster
from fedstudy.federation.secure_sum.totals import as_if_masked


def names(count):
    return [f"site{at}" for at in range(count)]


def graph(sites):
    return np.array([np.isin(sites, neighbours(site, sites)) for site in sites])


@pytest.mark.parametrize("count", [38, 41, pytest.param(65, marks=pytest.mark.slow)])
def test_it_takes_one_site_more_than_may_collude_to_part_any_two(count):
    """By Menger's theorem, that is the greatest flow between them if each site lets one unit through."""
    edges = graph(names(count))
    assert (edges == edges.T).all() and not edges.diagonal().any() and (edges.sum(axis=1) < count - 1).all()
    network = joined([[None, eye_array(count)], [csr_array(edges), None]]).astype(np.int32).tocsr()
    flows = [maximum_flow(network, count + one, other).flow_value for one, other in np.argwhere(np.triu(~edges, 1))]
    assert min(flows) == may_collude(count) + 1


def test_the_bounds_are_those_of_the_manual():
    sites = [3, 8, 37, 38, 64, 65, 128, 129, 256, 257, 512, 513, 1_024]
    assert list(map(may_collude, sites)) == [1, 6, 35, 35, 35, 41, 41, 47, 47, 53, 53, 59, 59]
    assert all(graph(names(count)).sum() == count * (count - 1) for count in (2, 3, 32, 37))


def test_a_quarter_of_the_sites_cut_a_shuffled_ring_with_a_chance_under_one_in_ten_to_the_thirty():
    """They must fill two separate stretches of half the degree. There are under comb(sites, 2) such pairs."""
    for sites in range(38, 4_097):
        places = degree(sites)
        assert comb(sites, 2) * comb(sites // 4, places) * 10**30 < comb(sites, places)


def test_the_order_in_which_the_hub_lists_sites_changes_nothing_and_leaving_one_out_shuffles_all():
    sites = names(600)
    own = neighbours("site0", sites)
    assert neighbours("site0", sites[::-1]) == own
    for absent in (own[0], next(site for site in sites[1:] if site not in own)):
        assert len(set(own) & set(neighbours("site0", [site for site in sites if site != absent]))) < 20  # of 60


@pytest.mark.slow
def test_a_ring_gives_the_totals_of_every_pair_and_later_requests_do_not_list_the_sites():
    values = np.random.default_rng(0).normal(size=(70, 5))
    hub = Wired(values)
    for sites in (names(50), names(70)[10:], names(70)[::9], names(70), names(70)):
        parts = [(site, hub.sites[site].sums) for site in sites]
        np.testing.assert_array_equal(hub.of(sites)["x"], as_if_masked(parts, 4, len(sites))["x"])
    np.testing.assert_allclose(hub.of()["x"], values.sum(axis=0), rtol=1e-12)
    assert hub.sites["site0"].asked[1] > 5_000 and hub.sites["site0"].asked[-1] < 700


@pytest.mark.slow
def test_a_site_masks_with_its_neighbours_and_no_others():
    sites = names(45)
    hub, near = Wired(np.zeros((45, 1))), neighbours("site0", sites)
    hub.of()
    own = hub.sites["site0"]
    request = hub._roster.requests(dict.fromkeys(sites, Give()))["site0"]
    first, peers = integers(own.masker.mask("site0", request, own.sums, 4)), own.masker._peers
    for other in sites[1:]:
        own.masker._peers = peers | {other: peers[other].model_copy(update={"nonce": "0" * 64})}
        assert (integers(own.masker.mask("site0", request, own.sums, 4)) != first).all() == (other in near)


def test_two_sites_that_are_shown_different_sums_share_no_mask():
    hub, roster = Wired(np.ones((5, 1))), Roster()
    roster.enter((name, site.masker.greet()) for name, site in hub.sites.items())
    requests = roster.requests(dict.fromkeys(names(4), Give()))

    def pair_mask(site, peer, among):
        masker, request = hub.sites[site].masker, requests[site].model_copy(update={"among": among})
        if not masker._peers:
            masker.admit(site, request, names(5), 3)
        return masker._stream(site, peer, 1, masker._place_in(site, request).seal).update(bytes(16))

    assert pair_mask("site0", "site1", 0b01111) == pair_mask("site1", "site0", 0b01111)
    assert pair_mask("site0", "site1", 0b01111) != pair_mask("site1", "site0", 0b10111)


def test_every_key_is_pinned_whoever_the_neighbours_are():
    sites, pinned, roster = names(50), [], Roster()
    masker = Masker(pin=lambda peer, key: pinned.append(peer))
    roster.enter((site, (masker if site == "site0" else Masker()).greet()) for site in sites)
    masker.admit("site0", roster.requests(dict.fromkeys(sites, Give()))["site0"], sites, 3)
    assert pinned == sites[1:]
    outside = roster.requests(dict.fromkeys(sites, Give()))["site0"].model_copy(update={"among": 2**50 - 2})
    with pytest.raises(RefusedError, match="would not be masked"):
        masker.admit("site0", outside, sites, 3)
