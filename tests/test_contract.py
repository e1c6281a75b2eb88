"""Every method keeps the contract with every model that it accepts. Being in the catalogue is enough to be tested."""

from fedstudy.testing import Contract, arms_with


class TestEveryArm(Contract):
    arms = arms_with()


class TestSurvival(Contract):
    outcome = "survival"
    arms = arms_with(outcome=outcome)


class TestNumbers(Contract):
    outcome = "number"
    arms = arms_with(outcome=outcome)


class TestCounts(Contract):
    outcome = "count"
    arms = arms_with(outcome=outcome)


class TestOrderedClasses(Contract):
    outcome = "ordinal"
    arms = arms_with(outcome=outcome)
