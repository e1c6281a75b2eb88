"""A site's answers are only its word. The real relay and link meet a site that follows a script."""

import tracemalloc

import pytest

from fedstudy import transport
from fedstudy.problems import RunError
from fedstudy.transport.folders import site_id
from fedstudy.transport.frames import HEAD, LARGEST
from fedstudy.transport.relay import PIECE, HubRelay


@pytest.fixture
def exchange(network):
    def answered_by(answer, request=b"question"):
        (network.hub.flare / "work").mkdir()
        relay = HubRelay(lambda site, piece: answer)
        relay.heard(site_id("north"))
        relay.listen(network.hub.flare)
        with transport.connect(network.folder, ["north"], wait=0) as link:
            return dict(link.exchange({"north": request}))

    return answered_by


def test_a_reply_ends_where_it_said_it_would(exchange):
    assert exchange(b"+" + HEAD.pack(False, 3) + b"abc and so on for ever") == {"north": b"abc"}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"+" + HEAD.pack(False, 2**63), "Site north sent a reply that is damaged, or larger"),
        (b"+" + b"garbage" * 9, "Site north sent a reply that is damaged, or larger"),
        (b"+" + HEAD.pack(True, LARGEST), "Site north failed"),
        (b"." + HEAD.pack(False, LARGEST) + b"no more", "Site north is offline"),
        (b".\0", "Site north is offline"),
        (b"?" + HEAD.pack(False, 1) + b"a", "site north broke 5 times"),
    ],
    ids=["enormous", "garbage", "endless failure", "cut short", "half a head", "unknown answer"],
)
def test_garbage_names_the_site_and_takes_no_memory(exchange, answer, message):
    tracemalloc.start()
    try:
        with pytest.raises(RunError, match=message):
            exchange(answer)
        assert tracemalloc.get_traced_memory()[1] < 20 * PIECE
    finally:
        tracemalloc.stop()


def test_a_reply_that_comes_before_its_request_has_left_blocks_nothing(exchange):
    with pytest.raises(RunError, match="site north broke 5 times"):
        exchange(b"+" + bytes(PIECE), request=bytes(5 * PIECE))
