import pytest

from backstay.journal import clock
from tests.postgres import STORES, postgres_server, postgres_store

__all__ = ["postgres_server", "postgres_store"]


@pytest.fixture(params=STORES)
def either_store(request, store):
    return store if request.param == "sqlite" else request.getfixturevalue("postgres_store")


@pytest.fixture
def skip_time(monkeypatch):
    """Moves this process's clock forward by some seconds."""

    def skip(seconds):
        before = clock.calendar
        monkeypatch.setattr(clock, "calendar", lambda: before() + seconds)

    return skip
