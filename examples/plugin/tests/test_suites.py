"""fedstudy's own suites, on this package's model with every method that can train it."""

from fedstudy.testing import Contract, Reconstruction, arms_with

ARMS = arms_with(model="centroids") | arms_with(model="centroids", method="one_shot")


class TestContract(Contract):
    arms = ARMS


class TestReconstruction(Reconstruction):
    arms = ARMS
