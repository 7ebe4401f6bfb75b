from tests.postgres import chosen_store, postgres_server, postgres_store

__all__ = ["chosen_store", "postgres_server", "postgres_store"]
