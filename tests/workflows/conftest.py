import pytest

from tests.postgres import STORES, postgres_server  # noqa: F401


@pytest.fixture(params=STORES)
def either_store(request, tmp_path):
    if request.param == "sqlite":
        yield tmp_path / "agents.db"
    else:
        with request.getfixturevalue("postgres_server").used_store() as url:
            yield url
