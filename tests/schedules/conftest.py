from tests.postgres import postgres_server, postgres_store, store

__all__ = ["postgres_server", "postgres_store", "store"]
