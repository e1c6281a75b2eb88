from contextlib import closing

import pytest
from transport.processes import Network


@pytest.fixture
def network(tmp_path):
    """A hub with one site, of which nothing is started."""
    with closing(Network(tmp_path, ["north"])) as made:
        yield made
