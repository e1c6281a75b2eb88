"""Runs one small study across many real site processes on this machine. One is killed on the way, and started again.

    python benchmarks/many_sites.py [--sites 30]

It needs the extra `dev`, and about 400 MB for each site. Each site makes its own key, approves the proposal, and
builds its own report when the results come back.
"""

import argparse
import resource
import signal
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil

from fedstudy import api, load_study, transport
from fedstudy.consortium.contacts import enrol
from fedstudy.consortium.courier import visit
from fedstudy.consortium.proposals import propose
from fedstudy.hospital.consent.review import review
from fedstudy.hospital.peers import own_fingerprint
from fedstudy.hospital.post.inbox import proposals
from fedstudy.hospital.post.returns import returned
from fedstudy.testing.sample_study import patients, write_sites

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from transport.processes import Network, eventually

EXACT = {"model": {"type": "logistic", "hidden": None}, "training": None, "methods": {"exact": {}}}


class Meter:
    """Prints how long each step took, and keeps the most memory that this process and its children held."""

    def __init__(self):
        self.last, self.memory, self.stop = time.monotonic(), 0, threading.Event()
        threading.Thread(target=self.watch, daemon=True).start()

    def watch(self):
        while not self.stop.wait(10):
            with suppress(psutil.Error):
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                self.memory = max(self.memory, sum(one.memory_full_info().pss for one in family))

    def step(self, name):
        print(f"{name}: {time.monotonic() - self.last:.0f} s", flush=True)
        self.last = time.monotonic()

    def close(self):
        self.stop.set()


def run_across(folder, count):
    """Returns the study file, its results, each site's kit, and the sites that the run found offline."""
    names = [f"site {number:02}" for number in range(1, count + 1)]
    study = write_sites(folder / "study", patients(dict.fromkeys(names, 100)), evaluation={"repeats": 1}, **EXACT)
    kits = {name: folder / name for name in names}
    with closing(Network(folder, [])) as network, closing(Meter()) as meter:
        for name, kit in kits.items():
            signed = enrol(network.folder, transport.request(kit, name, own_fingerprint)[1])
            transport.install(kit, transport.SiteCertificate.read(signed))
        meter.step("Enrolling")
        network.python("-m", "fedstudy", "hub", "start", network.folder).says("The hub is ready")
        sites = {}
        # A few start at a time, since they share this machine's cores.
        for batch in (names[at : at + 4] for at in range(0, count, 4)):
            sites |= {name: network.python("-m", "fedstudy", "site", "start", kits[name]) for name in batch}
            for name in batch:
                sites[name].says("Connected")
        meter.step("Starting")
        propose(hub := transport.read_hub(network.folder), load_study(study))
        visit(hub)
        for name, kit in kits.items():
            (proposal,) = eventually(lambda kit=kit: proposals(kit))
            review(kit, name, proposal, [], study.with_name(f"{name}.toml"), None).draft.give(kit)
        meter.step("Proposing and approving")
        victim, offline = sites[names[count // 2]], set()

        def watch(event):
            if isinstance(event, api.Planned):
                meter.step("Checking the study at the sites")
            elif isinstance(event, api.Progress) and not offline and victim.popen.poll() is None:
                assert event.overall < 1
                victim.end(signal.SIGKILL)
            elif isinstance(event, api.Waiting):
                offline.update(event.offline)
                if event.offline and victim.popen.poll() is not None:
                    victim.start()
                if event.hung:
                    print(f"Waiting for {event.trouble}", flush=True)

        results = api.run(study, folder / "results", hub=network.folder, on_event=watch)
        meter.step("Training, with the restart, and every site's report")
        used = sum(sum(one.cpu_times()[:4]) for one in psutil.Process().children(recursive=True))
        used += sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
        print(f"Processor time: {used:.0f} s. Most memory, with shared pages counted once: {meter.memory / 1e9:.1f} GB")
    return study, results, kits, offline


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=30)
    with tempfile.TemporaryDirectory() as scratch:
        study, results, kits, offline = run_across(Path(scratch), parser.parse_args().sites)
        print(f"Offline on the way: {sorted(offline)}")
        print(f"Sites with their own report: {sum(bool(returned(kit)) for kit in kits.values())} of {len(kits)}")
        simulated = api.run(study, Path(scratch) / "simulated").coefficients["estimate"]
        gap = (results.coefficients["estimate"] - simulated).abs().max()
        print(f"Largest difference from the simulation's coefficients: {gap:.1e}")
