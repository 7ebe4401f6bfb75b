"""The PostgreSQL store, for many machines. It needs the extra `postgres`, so it is imported late."""

from backstay.core.errors import DefinitionError

try:
    import pgqueuer  # noqa: F401
    import psycopg  # noqa: F401
except ImportError:
    raise DefinitionError("A PostgreSQL store needs more packages: pip install 'backstay[postgres]'.") from None

from backstay.journal.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
