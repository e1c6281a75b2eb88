"""Every method, with every model that it accepts, must keep a marked patient. Being in the catalogue is enough."""

import pytest

from fedstudy.testing import Reconstruction, arms_with

pytestmark = pytest.mark.slow


class TestEveryArm(Reconstruction):
    arms = arms_with()


class TestSurvival(Reconstruction):
    outcome = "survival"
    arms = arms_with(outcome=outcome) | {"shared": {"type": "exact", "model": {"type": "cox", "baseline": "shared"}}}


class TestNumbers(Reconstruction):
    outcome = "number"
    arms = arms_with(outcome=outcome)


class TestCounts(Reconstruction):
    outcome = "count"
    arms = arms_with(outcome=outcome)


class TestOrderedClasses(Reconstruction):
    outcome = "ordinal"
    arms = arms_with(outcome=outcome)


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
