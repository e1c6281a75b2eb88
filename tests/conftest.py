import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Tests run side by side, and threads that spin for one another would then take longer than one.
os.environ["OMP_NUM_THREADS"] = os.environ["FEDSTUDY_JOBS"] = "1"

# A shell starts background jobs with Ctrl-C ignored. Children inherit that, but not a handler.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _cache(tmp_path_factory):
    os.environ["FEDSTUDY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets. CI forbids skipping."""
    if "FEDSTUDY_DATA" not in os.environ:
        pytest.skip("FEDSTUDY_DATA is not set")
    return Path(os.environ["FEDSTUDY_DATA"]).resolve()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FEDSTUDY_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"FEDSTUDY_NO_SKIPS is set, and this was {report.longrepr[-1]}"
    return report
