"""Every method keeps the contract with every model that it accepts. Being in the catalogue is enough to be tested."""

from fedstudy.testing import Contract, arms_with


class TestEveryArm(Contract):
    arms = arms_with()
