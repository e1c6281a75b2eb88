"""Sites for an eavesdropping hub to run a study at: in this process, or each in its own."""

import shutil
from contextlib import closing, contextmanager

from transport.processes import Network

from fedstudy.cli.main import app
from fedstudy.runner.planning.deployment import Deployment, deployed
from fedstudy.study.loading.load import load_study
from fedstudy.testing.eavesdropper import Eavesdropper
from fedstudy.testing.local_kits import LocalKits
from fedstudy.testing.sample_study import write_sites

SITES = ["north", "south", "west"]


class Hub(Eavesdropper):
    def of(self, kind, arm=None):
        """The replies to one kind of task, by the name of its class."""
        own = (one for one in self.heard if arm in (None, getattr(one.task, "arm", None)))
        return [one for one in own if type(one.task).__name__ == kind]


class Handlers:
    """Kits on disk, each behind its handler, in this process."""

    def prepare(self, folder, table, policy, **changes):
        self.sites = LocalKits(folder, table, policy, **changes)
        self.study, self.kits = self.sites.study, self.sites.kits

    def approve(self):
        self.sites.approve(sites=load_study(self.study).variants[0].origin.sites)

    @contextmanager
    def deployment(self, study):
        yield Deployment(study, self.sites)

    def run(self, out="results"):
        with self.deployment(load_study(self.study)) as deployment:
            return Hub(deployment, self.study.parent / out)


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
            (kit / "products.json").unlink(missing_ok=True)

    def approve(self):
        for site in load_study(self.study).variants[0].origin.sites:
            source = self.study.with_name(f"{site}.toml")
            arguments = "site", "approve", self.kits[site], self.study, "--source", source, "--yes"
            app(list(map(str, arguments)), standalone_mode=False)

    def deployment(self, study):
        return deployed(study, self.network.folder, None, lambda *_: None)
