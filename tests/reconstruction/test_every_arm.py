"""Every method, with every model that it accepts, must keep a marked patient. Being in the catalogue is enough."""

import pytest
from published import PRINTED, given_arms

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


class TestGivenModels(Reconstruction):
    arms = given_arms(marker=1e-7)
    # No mean of a column is asked for, so that search would be blind. test_updates.py has one that is not.
    test_the_one_value_of_a_nearly_constant_column_stays = None


class TestGivenModelsOfSurvival(TestGivenModels):
    outcome = "survival"
    arms = given_arms(PRINTED, marker=1e-7)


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
