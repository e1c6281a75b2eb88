"""A hub that follows the protocol and keeps all that it receives, and what a reader finds in its results."""

import json
import shutil
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import safetensors.numpy
from hospitals import Hospitals, write_sites
from transport.processes import Network

from fedstudy.cli.main import app
from fedstudy.federation.remote import Request
from fedstudy.federation.secure_sum import Mask
from fedstudy.federation.wire import WireError, decode
from fedstudy.results.results_folder import read_results
from fedstudy.runner.planning.deployment import Deployment, deployed
from fedstudy.runner.planning.plan import plan_deployed
from fedstudy.runner.variant_run import run_plan
from fedstudy.study.catalogue import TASKS
from fedstudy.study.loading.load import load_study

SITES = ["north", "south", "west"]
TOTAL = "total"


@dataclass
class Heard:
    """One reply, or the total of some masked ones."""

    site: str
    task: object
    body: dict  # its fields, with arrays in place

    @property
    def kind(self):
        return type(self.task).__name__

    @property
    def sums(self):
        return self.body["arrays"]


def opened(content):
    """A message's kind and fields, read as anyone could: it is a safetensors file with JSON in it."""
    arrays = safetensors.numpy.load(content)
    envelope = json.loads(arrays.pop("json").tobytes())

    def filled(value):
        if isinstance(value, dict):
            return {name: filled(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        return arrays.get(value, value) if isinstance(value, str) else value

    return envelope["kind"], filled(envelope["body"])


def unmasked(parts):
    """The total of masked numbers, in Python's integers. Each has limbs of 48 bits, with the point in the middle."""
    limbs = len(parts[0])
    whole = sum(part[at].astype(object) << (48 * at) for part in parts for at in range(limbs))
    half = 1 << (48 * limbs - 1)
    return np.asarray(((whole + half) % (2 * half) - half) / (1 << (24 * limbs)), dtype=float)


@dataclass
class Eavesdropper:
    line: object
    heard: list = field(default_factory=list)
    results: object = None

    def exchange(self, requests):
        masked = []
        for site, reply in self.line.exchange(requests):
            task, (kind, body) = _task(requests[site]), opened(reply)
            if kind == "Masked":
                masked.append(body["limbs"])
            elif task is not None:
                self.heard.append(Heard(site, task, body))
            if len(masked) == len(requests):
                totals = {name: unmasked([part[name] for part in masked]) for name in masked[0]}
                self.heard.append(Heard(TOTAL, task, {"arrays": totals}))
            yield site, reply

    def of(self, kind, arm=None):
        return [one for one in self.heard if one.kind == kind and arm in (None, getattr(one.task, "arm", None))]


def _task(content):
    message = decode(content, [Request]).message.tobytes()
    try:
        found = decode(message, [Mask, *TASKS])
    except WireError:
        return None
    return decode(found.task.tobytes(), TASKS) if isinstance(found, Mask) else found


def numbers(value):
    """Every number in a message or file, in one array."""
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return np.concatenate([np.zeros(0), *map(numbers, inner)])
    return np.ravel(value).astype(float) if isinstance(value, np.ndarray | int | float) else np.zeros(0)


def numbers_in(folder):
    """Of every table, model and record under a folder."""
    found = [json.loads(path.read_text(encoding="utf-8")) for path in folder.rglob("*.json")]
    found += [opened(path.read_bytes())[1] for path in folder.rglob("*.safetensors")]
    found += [pd.read_csv(path).select_dtypes("number").to_numpy(float) for path in folder.glob("*.csv")]
    return numbers(found)


class Handlers:
    """Kits on disk, each behind its handler, in this process."""

    def prepare(self, folder, table, policy, **changes):
        self.sites = Hospitals(folder, table, policy, **changes)
        self.study, self.kits = self.sites.study, self.sites.kits

    def approve(self):
        self.sites.approve(sites=load_study(self.study).variants[0].origin.sites)

    @contextmanager
    def deployment(self, study):
        yield Deployment(study, self.sites)

    def run(self, out="results"):
        with self.deployment(load_study(self.study)) as deployment:
            hub, folder = Eavesdropper(deployment.line), self.study.parent / out
            run_plan(plan_deployed(replace(deployment, line=hub)), folder)
        hub.results = read_results(folder)
        return hub


class Processes(Handlers):
    """A hub and three sites as their staff start them, with mutual TLS on loopback."""

    def __init__(self, network):
        self.network, self.kits = network, {site: network.kit(site) for site in SITES}

    @classmethod
    @contextmanager
    def started(cls, folder):
        with closing(Network(folder, SITES)) as network:
            network.python("-m", "fedstudy", "hub", "start", network.folder)
            for site in [network.python("-m", "fedstudy", "site", "start", network.kit(site)) for site in SITES]:
                site.says("Connected")
            yield cls(network)

    def prepare(self, folder, table, policy, **changes):
        self.study = write_sites(folder, table, **changes)
        for kit in self.kits.values():
            (kit / "policy.toml").write_text(policy)
            # The same kits serve every test, and would remember its patients.
            shutil.rmtree(kit / "cohorts", ignore_errors=True)

    def approve(self):
        for site in load_study(self.study).variants[0].origin.sites:
            source = self.study.with_name(f"{site}.toml")
            arguments = "site", "approve", self.kits[site], self.study, "--source", source, "--yes"
            app(list(map(str, arguments)), standalone_mode=False)

    def deployment(self, study):
        return deployed(study, self.network.folder, None, lambda sites, offline: None)
