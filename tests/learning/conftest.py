import pytest

from tests.learning.shop import Shop
from tests.postgres import STORES, postgres_server, postgres_store  # noqa: F401


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.fixture(params=STORES)
def either_store(request, store):
    return store if request.param == "sqlite" else request.getfixturevalue("postgres_store")
