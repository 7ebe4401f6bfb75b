import pytest

from backstay import Runtime
from tests.postgres import STORES, postgres_server  # noqa: F401
from tests.sql.world import SHOP, World


@pytest.fixture(scope="session")
def shared_database(postgres_server):  # noqa: F811
    with postgres_server.database() as url:
        yield url


@pytest.fixture(params=STORES)
def empty(request, tmp_path, store):
    """Parametrize it with "sqlite-off" for SQLite with its foreign keys off."""
    url = request.getfixturevalue("shared_database") if request.param == "postgres" else f"sqlite:///{tmp_path}/shop.db"
    with Runtime(store) as rt:
        world = World(url, rt, foreign_keys=request.param != "sqlite-off")
        if world.postgres:
            world.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        yield world
    world.engine.dispose()


@pytest.fixture
def shop(empty):
    empty.sql(SHOP)
    return empty


def only(*kinds):
    return pytest.mark.parametrize("empty", kinds, indirect=True)


every_kind = only("sqlite", "sqlite-off", "postgres")
