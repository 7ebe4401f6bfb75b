import time

import pytest

from tests.guard.shop import Shop
from tests.postgres import chosen_store, postgres_server, postgres_store

__all__ = ["chosen_store", "postgres_server", "postgres_store"]


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
def clock(monkeypatch):
    """`clock(timestamp)` sets the wall clock, which then runs on."""
    real = time.time

    def set_to(timestamp):
        offset = timestamp - real()
        monkeypatch.setattr(time, "time", lambda: real() + offset)

    return set_to
