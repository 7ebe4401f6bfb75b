import pytest

from backstay import Runtime
from tests.postgres import postgres_server, postgres_store, store

__all__ = ["postgres_server", "postgres_store", "store"]


@pytest.fixture
def runtime(store):
    """Opens runtimes on the test's store, and closes them afterwards."""
    opened = []

    def open_one(**settings):
        opened.append(Runtime(store, **settings))
        opened[-1].open()
        return opened[-1]

    yield open_one
    for each in opened:
        each.close(grace=0)


@pytest.fixture
def rt(runtime):
    return runtime()
