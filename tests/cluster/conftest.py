import pytest

from backstay import Runtime
from tests.cluster import app
from tests.cluster.crew import Crew
from tests.durability.provider import Provider
from tests.durability.workers import World
from tests.postgres import postgres, postgres_server, postgres_store, store  # noqa: F401


@pytest.fixture
def runtime(postgres_store, tmp_path):  # noqa: F811
    """Opens runtimes on one PostgreSQL store. Each `machine` has its own `files`, unless it is given another's."""
    opened = []

    def open_one(machine="a", files=None, **settings):
        opened.append(Runtime(f"{postgres_store}&machine={machine}&files={tmp_path}/{files or machine}", **settings))
        opened[-1].open()
        return opened[-1]

    yield open_one
    for each in opened:
        each.close(grace=0)


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def provider():
    with Provider(app.script, pause=0) as started:
        yield started


@pytest.fixture
def crew(world, provider, monkeypatch):
    monkeypatch.setenv("CLUSTER_MODEL", provider.url)
    monkeypatch.setenv("CLUSTER_WORLD", str(world.path.parent))
    with Crew("tests.cluster.app:runtime") as workers:
        yield workers
