"""Times a whole study at real sites, without and with a delay on every site's link to the hub.

    python benchmarks/slow_links.py heart.toml [--delay-ms 100]

It needs the extra `dev`. The hub and the sites are real processes with mutual TLS. Each site connects through a relay
on loopback, which holds every byte for half of the delay in each direction. The study's arms are replaced by local,
fedavg and an exact logistic regression. A run that is not timed comes first, so that the sites have loaded their code.
"""

import argparse
import json
import os
import queue
import socket
import statistics
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import tomlkit

from fedstudy.hospital.consent.review import review
from fedstudy.runner.planning.deployment import Deployment
from fedstudy.runner.planning.plan import plan_deployed
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.loading.document import read_toml
from fedstudy.study.loading.load import load_study
from fedstudy.transport import connect

# In place of this folder, whose files would hide the tests' packages of the same names.
sys.path[0] = str(Path(__file__).resolve().parents[1] / "tests")
from transport.processes import Network  # noqa: E402

ARMS = {"local": {}, "fedavg": {}, "exact": {"model": {"type": "logistic"}}}
LARGE_MB = 30


def in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Relay:
    """Passes connections on to a port of this machine. `delay` is the seconds that it adds, there and back."""

    def __init__(self, port):
        self.delay, self._listener = 0.0, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        in_background(self._accept, port)

    def _accept(self, port):
        while True:
            near = self._listener.accept()[0]
            try:
                far = socket.create_connection(("127.0.0.1", port))
            except OSError:
                near.close()
                continue
            for source, sink in (near, far), (far, near):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                on_the_way = queue.SimpleQueue()
                in_background(self._read, source, on_the_way)
                in_background(self._write, sink, on_the_way)

    def _read(self, source, on_the_way):
        with suppress(OSError):
            while piece := source.recv(1 << 20):
                on_the_way.put((time.monotonic() + self.delay / 2, piece))
        on_the_way.put(None)

    def _write(self, sink, on_the_way):
        with suppress(OSError):
            for due, piece in iter(on_the_way.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_WR)


class Counted:
    def __init__(self, link):
        self._link, self.trips = link, 0

    def exchange(self, requests):
        self.trips += bool(requests)
        return self._link.exchange(requests)


def prepared(original, net, relay):
    """Writes the study with its three arms. Each site approves it, and is given the relay's port for the hub's."""
    document, study = read_toml(original) | {"methods": ARMS}, net.scratch / "study.toml"
    for site, keys in document["sites"].items():
        keys |= {"path": str(original.resolve().parent / keys["path"]), "salt": f"known only at {site}"}
    study.write_text(tomlkit.dumps(document), encoding="utf-8")
    for site, keys in document["sites"].items():
        kit, source = net.kit(site), net.scratch / f"{site}.toml"
        source.write_text(tomlkit.dumps(document.get("source", {}) | keys), encoding="utf-8")
        (kit / "kit.json").write_text(json.dumps(json.loads((kit / "kit.json").read_bytes()) | {"port": relay.port}))
        review(kit, site, study, [], source, None, False).draft.give(kit)
    return load_study(study)


def one_trip(link, sites, size):
    """Times a request that every site refuses and logs, which is the least that it can do."""
    request, start = bytes(size), time.perf_counter()
    list(link.exchange(dict.fromkeys(sites, request)))
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path, help="a study with a file for each of its [sites]")
    parser.add_argument("--delay-ms", type=float, default=100, help="there and back")
    given = parser.parse_args()
    sites, delay = list(read_toml(given.study)["sites"]), given.delay_ms / 1000
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} at the start")
    with tempfile.TemporaryDirectory() as folder, closing(Network(Path(folder), sites)) as net:
        relay = Relay(net.hub.port)
        study = prepared(given.study, net, relay)
        net.command("hub", "start", net.folder).says("ready")
        for process in [net.command("site", "start", net.kit(site)) for site in sites]:
            process.says("Connected")
        seconds = []
        with connect(net.folder, sites, wait=60) as link:
            for at, relay.delay in enumerate((0, 0, delay)):
                counted, start = Counted(link), time.perf_counter()
                run_plan(plan_deployed(Deployment(study, counted)), net.scratch / f"run{at}")
                seconds.append(time.perf_counter() - start)
                if at:
                    print(f"Delay of {relay.delay * 1000:3.0f} ms: {counted.trips} round trips in {seconds[-1]:.1f} s")
                    small = statistics.median(one_trip(link, sites, 1000) for _ in range(11))
                    large = one_trip(link, sites, LARGE_MB * 10**6)
                    print(f"  One trip of 1 kB takes {small * 1000:.0f} ms, and one of {LARGE_MB} MB {large:.2f} s")
    added = (seconds[2] - seconds[1]) / counted.trips
    print(f"The delay adds {added * 1000:.0f} ms a round trip, which is {added / delay:.2f} times the delay.")
    print(f"The study takes {seconds[2] / seconds[1]:.1f} times as long with it.")


if __name__ == "__main__":
    main()
