import pytest
from databases import PASSWORD, postgresql


@pytest.fixture(scope="session")
def server():
    with postgresql() as started:
        yield started


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request, tmp_path, monkeypatch):
    """A URL to load tables into, and the keys of a source that reads them."""
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path / 'records #1.db'}"
        return url, {"url": url}
    monkeypatch.setenv("FEDSTUDY_TEST_PASSWORD", PASSWORD)
    return request.getfixturevalue("server")
