"""Tools over the host's own SQLite or PostgreSQL tables. Imports `undo`, `journal` and `core`.

Each write commits with a receipt, so it happens exactly once, and journals its rows, so it can be undone.
"""

try:
    import sqlalchemy as _  # noqa: F401
except ImportError as error:
    raise ImportError("backstay.sql needs more packages: pip install 'backstay[sql]'.") from error

from backstay.sql.database import Database
from backstay.sql.table import Table
from backstay.sql.transaction import Transaction

__all__ = ["Database", "Table", "Transaction"]
