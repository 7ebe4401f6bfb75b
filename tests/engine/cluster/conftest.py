import pytest

from tests.durability.provider import Provider
from tests.durability.workers import World
from tests.engine.cluster import app
from tests.engine.cluster.crew import Crew
from tests.postgres import postgres, postgres_server  # noqa: F401


@pytest.fixture
def store(postgres_server):  # noqa: F811
    with postgres_server.used_store() as url:
        yield url


@pytest.fixture
def runtime(runtime, store, tmp_path):
    """Each `machine` has its own `files`, unless it is given another's."""

    def open_on(machine="a", files=None, **settings):
        return runtime(store=f"{store}&machine={machine}&files={tmp_path}/{files or machine}", **settings)

    return open_on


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
    with Crew("tests.engine.cluster.app:runtime") as workers:
        yield workers
