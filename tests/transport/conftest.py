import os
from contextlib import closing

import pytest
from transport.processes import Network


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def network(tmp_path):
    """A hub with one site, of which nothing is started."""
    with closing(Network(tmp_path, ["north"])) as made:
        yield made
