"""Every method keeps the contract with every model that it accepts. Being in the catalogue is enough to be tested."""

import pytest
from published import PRINTED, given_arms

from fedstudy.testing import Contract, arms_with
from fedstudy.testing.suite import Suite


class TestEveryArm(Contract):
    arms = arms_with()


class TestSurvival(Contract):
    outcome = "survival"
    arms = arms_with(outcome=outcome)


@pytest.mark.slow
class TestNumbers(Contract):
    outcome = "number"
    arms = arms_with(outcome=outcome)


@pytest.mark.slow
class TestCounts(Contract):
    outcome = "count"
    arms = arms_with(outcome=outcome)


@pytest.mark.slow
class TestOrderedClasses(Contract):
    outcome = "ordinal"
    arms = arms_with(outcome=outcome)


class TestGivenModels(Contract):
    arms = given_arms()

    def pytest_generate_tests(self, metafunc):
        """A formula is for two classes only."""
        if "finished" in metafunc.fixturenames:
            metafunc.parametrize("finished", [("no", "yes")], ids=["two"], indirect=True, scope="class")
        Suite.pytest_generate_tests(self, metafunc)


class TestGivenModelsOfSurvival(Contract):
    outcome = "survival"
    arms = given_arms(PRINTED)
