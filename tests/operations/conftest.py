from tests.postgres import postgres_server, store

__all__ = ["postgres_server", "store"]
