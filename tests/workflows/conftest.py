import pytest

from tests.postgres import postgres_server  # noqa: F401


@pytest.fixture(params=["sqlite", "postgres"])
def either_store(request, tmp_path):
    if request.param == "sqlite":
        yield tmp_path / "agents.db"
    else:
        with request.getfixturevalue("postgres_server").used_store() as url:
            yield url
