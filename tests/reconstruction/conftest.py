from dataclasses import dataclass
from itertools import count

import pytest
from eavesdropping import Handlers, Processes
from studies import NO_RULES

from fedstudy.testing.reconstruction import UNGUARDED

_STUDIES = count()


@dataclass
class Scene:
    """Sites with nothing set, or with the guards off. An attack must work just where they are off."""

    sites: Handlers
    guarded: bool
    folder: object
    policy: str = ""  # with the guards on

    def prepare(self, table, masks=True, **changes):
        """Without `masks`, secure sums are one of the guards that go off."""
        number, privacy = next(_STUDIES), None if self.guarded else NO_RULES | {"secure_sum": masks}
        policy = self.policy if self.guarded else UNGUARDED
        self.sites.prepare(self.folder, table, policy, name=f"Study {number}", privacy=privacy, **changes)

    def run(self, table, **changes):
        self.prepare(table, **changes)
        self.sites.approve()
        return self.sites.run()


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    with Processes.started(tmp_path_factory.mktemp("network")) as started:
        yield started


@pytest.fixture(scope="session", params=["handlers", pytest.param("processes", marks=pytest.mark.slow)])
def sites(request):
    return Handlers() if request.param == "handlers" else request.getfixturevalue("processes")


@pytest.fixture(
    scope="module", params=[True, pytest.param(False, marks=pytest.mark.slow)], ids=["guarded", "unguarded"]
)
def guarded(request):
    return request.param


@pytest.fixture
def scene(sites, guarded, tmp_path):
    return Scene(sites, guarded, tmp_path)
