import time

import pytest

from backstay import Runtime
from tests.guard.shop import Shop
from tests.postgres import chosen_store, postgres_server, postgres_store

__all__ = ["chosen_store", "postgres_server", "postgres_store"]


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def runtime(store):
    """Opens one more runtime on the same store."""
    opened = []

    def open_another(*agents, **settings):
        opened.append(Runtime(store, agents=agents, **settings))
        opened[-1].open()
        return opened[-1]

    yield open_another
    for each in opened:
        each.close(grace=0)


@pytest.fixture
def rt(runtime):
    return runtime()


@pytest.fixture
def clock(monkeypatch):
    """`clock(timestamp)` sets the wall clock, which then runs on."""
    real = time.time

    def set_to(timestamp):
        offset = timestamp - real()
        monkeypatch.setattr(time, "time", lambda: real() + offset)

    return set_to
