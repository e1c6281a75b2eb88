"""Times the engine between a hub and three sites, as real processes with mutual TLS on loopback.

    python benchmarks/relay_speed.py [--rounds 200] [--round-mb 10] [--large-mb 100] [--stock-rounds 10]

It needs the extra `dev`. Every site sends back what it was sent. The yardstick is a FLARE job that does the same,
with FLARE's default settings; its start-up and first round are not timed.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from fedstudy.transport import connect
from fedstudy.transport.certificates import HUB_ID
from fedstudy.transport.folders import site_id

# In place of this folder, where this file would hide the tests' package of the same name.
sys.path[0] = str(Path(__file__).resolve().parents[1] / "tests")
from transport import stock  # noqa: E402
from transport.processes import Network  # noqa: E402

SITES = ["north", "south", "west"]
MB, SMALL = 10**6, 1000

STOCK_JOB = """
import json, os, time
from nvflare.apis.controller_spec import Task
from nvflare.apis.executor import Executor
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable

class Echo(Executor):
    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        return Shareable({"body": shareable["body"]})

class Rounds(Controller):
    def __init__(self, rounds, size, sites):
        super().__init__()
        self.rounds, self.size, self.sites = rounds, size, sites

    def control_flow(self, abort_signal, fl_ctx):
        seconds = []
        for _ in range(self.rounds):
            body, start = os.urandom(self.size), time.perf_counter()
            task = Task("echo", Shareable({"body": body}))
            self.broadcast_and_wait(task, fl_ctx, min_responses=self.sites, abort_signal=abort_signal)
            seconds.append(time.perf_counter() - start)
            assert [done.result["body"] for done in task.client_tasks] == [body] * self.sites
        print("timed", json.dumps(seconds), flush=True)

    def start_controller(self, fl_ctx): pass
    def stop_controller(self, fl_ctx): pass
    def process_result_of_unknown_task(self, *arguments, **more): pass
"""


@contextmanager
def network():
    with tempfile.TemporaryDirectory() as folder, closing(Network(Path(folder), SITES)) as made:
        yield made


def stock_round_trips(rounds):
    with network() as net:
        workspaces = stock.provision(net, allowed=["brought.Echo", "brought.Rounds"])
        server, *_ = [net.python(stock.__file__, "start", workspaces, p) for p in [HUB_ID, *map(site_id, SITES)]]
        workflow = {"path": "brought.Rounds", "args": {"rounds": 1 + rounds, "size": SMALL, "sites": len(SITES)}}
        job = stock.write_job(net.scratch / "job", workflow, {"path": "brought.Echo"}, STOCK_JOB)
        net.python(stock.__file__, "submit", workspaces, job, len(SITES)).says("submitted")
        server.says("timed [")
        return json.loads(re.search(r"timed (\[.*\])", server.output())[1])[1:]


def round_trip(link, size):
    body, answered = os.urandom(size), []
    start = time.perf_counter()
    for site, reply in link.exchange(dict.fromkeys(SITES, body)):
        assert reply == body
        answered.append(site)
        del reply
    assert sorted(answered) == SITES
    return time.perf_counter() - start


def memory(parties, figure):
    """A figure of /proc/PID/status in MB, added over each party's processes."""

    def of(process):
        return int(re.search(rf"{figure}:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / MB

    return ", ".join(f"{name} {sum(map(of, processes)):.0f} MB" for name, processes in parties.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option, default in {"--rounds": 200, "--round-mb": 10, "--large-mb": 100, "--stock-rounds": 10}.items():
        parser.add_argument(option, type=int, default=default)
    given = parser.parse_args()

    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} at the start")
    with network() as net:
        hub, sites = net.start()
        parties = {"run": [psutil.Process()], "hub": hub.family()} | {name: s.family() for name, s in sites.items()}
        with connect(net.folder, SITES, wait=60) as link:
            ours = statistics.median(round_trip(link, SMALL) for _ in range(given.rounds))
            print(f"At rest: {memory(parties, 'VmRSS')}")
            for count in range(1, given.rounds + 1):
                round_trip(link, given.round_mb * MB)
                if count in (1, 10, given.rounds) or count % 50 == 0:
                    print(f"After round {count} of {given.round_mb} MB: {memory(parties, 'VmRSS')}")
            large = sorted(round_trip(link, given.large_mb * MB) for _ in range(3))
            print(f"{given.large_mb} MB to three sites and back, three times: {', '.join(f'{s:.2f} s' for s in large)}")
            print(f"Peaks: {memory(parties, 'VmHWM')}")

    theirs = statistics.median(stock_round_trips(given.stock_rounds))
    print(f"Median round trip of {SMALL:,} bytes to three sites: {ours * 1000:.1f} ms")
    print(f"With FLARE's defaults: {theirs * 1000:,.0f} ms, which is {theirs / ours:,.0f} times as long")


if __name__ == "__main__":
    main()
