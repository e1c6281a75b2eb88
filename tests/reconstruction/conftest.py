from dataclasses import dataclass
from itertools import count

import pytest
from eavesdropping import Handlers, Processes
from studies import NO_RULES

UNGUARDED = "min_count = 1\nmin_rows = 1\nrequire_secure_sum = false\n"
_STUDIES = count()


@dataclass
class Scene:
    """Sites with nothing set, or with the guards off. An attack must work just where they are off."""

    sites: Handlers
    guarded: bool
    folder: object

    def prepare(self, table, masks=True, **changes):
        """Without `masks`, secure sums are one of the guards that go off."""
        number, privacy = next(_STUDIES), None if self.guarded else NO_RULES | {"secure_sum": masks}
        policy = "" if self.guarded else UNGUARDED
        self.sites.prepare(self.folder, table, policy, name=f"Study {number}", privacy=privacy, **changes)

    def run(self, table, **changes):
        self.prepare(table, **changes)
        self.sites.approve()
        return self.sites.run()


@pytest.fixture(scope="session", params=["handlers", pytest.param("processes", marks=pytest.mark.slow)])
def sites(request, tmp_path_factory):
    if request.param == "handlers":
        yield Handlers()
    else:
        with Processes.started(tmp_path_factory.mktemp("network")) as processes:
            yield processes


@pytest.fixture(scope="module", params=[True, False], ids=["guarded", "unguarded"])
def guarded(request):
    return request.param


@pytest.fixture
def scene(sites, guarded, tmp_path):
    return Scene(sites, guarded, tmp_path)


@pytest.fixture(scope="module")
def shared_scene(sites, guarded, tmp_path_factory):
    return Scene(sites, guarded, tmp_path_factory.mktemp("scene"))
