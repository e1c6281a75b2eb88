"""A site that hangs is told from one that is busy, and from one that is offline."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from transport.processes import PATIENCE, Network, eventually

from fedstudy import transport
from fedstudy.problems import RunError
from fedstudy.transport import link as linking

pytestmark = pytest.mark.slow


def test_a_stopped_and_a_blocked_site_are_named_and_given_up_but_a_busy_one_never(tmp_path, monkeypatch):
    monkeypatch.setattr(linking, "LEAST_PATIENCE", 4)
    requests, shown = {"stopped": b"hold it", "blocked": b"block it", "busy": b"work it"}, []
    with ThreadPoolExecutor(1) as pool, closing(Network(tmp_path, list(requests))) as network:
        _, sites = network.start()
        with transport.connect(network.folder, requests, 10 * PATIENCE, lambda *whom: shown.append(whom)) as link:
            replies = pool.submit(dict, link.exchange(requests))
            sites["stopped"].says("holding it")
            sites["stopped"].popen.send_signal(signal.SIGSTOP)
            eventually(lambda: (tuple(requests), (), ("stopped", "blocked")) in shown, lambda: shown)
            assert [site.hung for site in transport.status(network.folder).sites][1:] == [True, False]
            assert transport.post(network.hub, "blocked", b"abc") == b"cba"
            sites["stopped"].popen.send_signal(signal.SIGCONT)
            for site in ("stopped", "busy"):
                (network.kit(site) / "it").touch()
            (network.kit("blocked") / "it").write_text("go on")
            assert replies.result(PATIENCE) == requests
        assert not [hung for _, _, hung in shown if "busy" in hung] and shown[-1] == ((), (), ())

        with transport.connect(network.folder, requests, wait=0) as link:
            with pytest.raises(RunError, match=r"Site blocked is hung: connected, but without any work"):
                dict(link.exchange({"blocked": b"block for-ever", "busy": b"work for-ever"}))
            assert dict(link.exchange({"busy": b"next"})) == {"busy": b"next"}
