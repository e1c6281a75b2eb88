"""Every method, with every model that it accepts, must keep a marked patient. Being in the catalogue is enough."""

import pytest

from fedstudy.testing import Reconstruction, arms_with

pytestmark = pytest.mark.slow


class TestEveryArm(Reconstruction):
    arms = arms_with()


class TestEveryArmAcrossProcesses(TestEveryArm):
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _started(cls, processes):
        cls.sites = processes

    @classmethod
    def overheard(cls, folder, table, policy, **changes):
        cls.sites.prepare(folder, table, policy, **changes)
        cls.sites.approve()
        return cls.sites.run()
