"""Tools over the host's own SQLite or PostgreSQL tables.

Each write commits with a receipt, so it happens exactly once, and its rows go into the journal, so it can be undone.
"""

from typing import TYPE_CHECKING

from backstay.core.lazy import lazy_exports

if TYPE_CHECKING:
    from backstay.sql.database import Database
    from backstay.sql.table import Table
    from backstay.sql.transaction import Transaction
else:
    _find = lazy_exports(__name__, {"Database": ".database", "Table": ".table", "Transaction": ".transaction"})

    def __getattr__(name):
        try:
            return _find(name)
        except ImportError as error:
            raise ImportError("backstay.sql needs more packages: pip install 'backstay[sql]'.") from error


__all__ = ["Database", "Table", "Transaction"]
