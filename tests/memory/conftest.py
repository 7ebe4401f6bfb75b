from tests.postgres import chosen_store, postgres_server, postgres_store
from tests.runtime.conftest import rt, runtime

__all__ = ["chosen_store", "postgres_server", "postgres_store", "rt", "runtime"]
