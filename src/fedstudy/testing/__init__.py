"""The test suites that every model and method must pass, for fedstudy's own and for a plug-in's. They need pytest.

    from fedstudy.testing import Contract, Reconstruction, arms_with

    class TestContract(Contract):
        arms = arms_with(model="centroids")

    class TestReconstruction(Reconstruction):
        arms = arms_with(model="centroids")

They use generated tables, so they are for models of tables.
"""

from fedstudy.testing.contract import Contract
from fedstudy.testing.reconstruction import Reconstruction
from fedstudy.testing.suite import arms_with

__all__ = ["Contract", "Reconstruction", "arms_with"]
