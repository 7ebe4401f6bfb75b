import gc
import os
import signal
import tempfile

import hypothesis
import pytest

from backstay import Runtime

# The same examples each time, and no check that a busy machine could fail.
hypothesis.settings.register_profile(
    "steady", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("steady")

# A shell starts a background job with Ctrl-C ignored, and the programs that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all the tests and all that they import


def pytest_runtest_setup(item):
    is_long = item.get_closest_marker("long") or "browser" in item.fixturenames
    if is_long and not os.environ.get("BACKSTAY_TEST_LONG"):
        pytest.skip("It takes long. Set BACKSTAY_TEST_LONG=1 to run it.")


@pytest.fixture(scope="session")
def _homes(tmp_path_factory):
    return tmp_path_factory.mktemp("users")


@pytest.fixture(autouse=True)
def _isolated(_homes, monkeypatch):
    """No test may see the developer's keys, proxies, settings or stores."""
    for name in list(os.environ):
        chosen = name.startswith(("BACKSTAY_", "OTEL_")) and not name.startswith("BACKSTAY_TEST_")
        if chosen or name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY")):
            monkeypatch.delenv(name)
    home = tempfile.mkdtemp(dir=_homes)
    monkeypatch.setenv("XDG_DATA_HOME", os.path.join(home, "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", os.path.join(home, "config"))


@pytest.fixture
def store(tmp_path):
    return tmp_path / "agents.db"


@pytest.fixture
def runtime(store, request):
    """Opens one more runtime on the test's store, and closes it afterwards."""
    for name in ("either_store", "postgres_store"):
        if name in request.fixturenames:  # It must be dropped after its runtimes close, or the two may deadlock.
            request.getfixturevalue(name)
    opened = []

    def open_another(*agents, store=store, **settings):
        opened.append(Runtime(store, **{"agents": agents, **settings}))
        opened[-1].open()
        return opened[-1]

    yield open_another
    for each in opened:
        each.close(grace=0)


@pytest.fixture
def rt(runtime):
    return runtime()
