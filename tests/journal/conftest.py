from tests.postgres import postgres_server, postgres_store
from tests.runtime.conftest import rt, runtime

__all__ = ["postgres_server", "postgres_store", "rt", "runtime"]
