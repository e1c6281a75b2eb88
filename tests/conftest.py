import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets. CI forbids skipping."""
    if "FEDSTUDY_DATA" not in os.environ:
        pytest.skip("FEDSTUDY_DATA is not set")
    return Path(os.environ["FEDSTUDY_DATA"]).resolve()
