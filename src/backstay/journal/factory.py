"""Makes the kind of store that a path or a URL names."""

import contextlib
import os
import re
from collections.abc import AsyncIterator

from backstay.core.errors import DefinitionError
from backstay.journal import location
from backstay.journal.sqlite import SqliteStore
from backstay.journal.store import Store


def store_at(where: object, *, create: bool = True) -> Store:
    """Return the store at a path or a URL, not yet open. Without `create`, a URL must name a store that exists."""
    if not isinstance(where, str | os.PathLike) or str(where).strip() in ("", ":memory:") or "\0" in str(where):
        given = location.shown(where) if isinstance(where, str) else where
        raise DefinitionError(f"{given!r:.80} cannot be a store. Give the path of a file; in tests, a temporary one.")
    if location.is_miswritten(where):
        raise DefinitionError(
            "A PostgreSQL store is given as a string that starts with postgresql://, with no quotes or jdbc: before "
            "it, and not as a Path or as host=... settings."
        )
    if not location.is_url(where):
        return SqliteStore(where)
    if not re.fullmatch(r"postgres(ql)?(\+\w+)?", scheme := str(where).partition(":")[0].strip(), re.IGNORECASE):
        raise DefinitionError(f"A store is a path or a postgresql:// URL, not a {scheme}:// URL. Give one of those.")
    from backstay.journal.postgres import PostgresStore

    return PostgresStore(str(where), create=create)


@contextlib.asynccontextmanager
async def opened(where: object, *, create: bool = True) -> AsyncIterator[Store]:
    """Open a store for the length of a block, without an engine."""
    store = store_at(where, create=create)
    try:
        await store.open()
        yield store
    finally:
        store.close()
        store.resign()
