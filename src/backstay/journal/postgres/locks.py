"""The advisory locks that keep writes apart. They are always taken in this order, so that no two wait for each other.

1. The store's lock. A write that names no locks holds it exclusively, and so runs alone. All others share it.
2. The opening's own lock, which shows whether a commit that got no answer is over.
3. The names that the writes gave, sorted. A subagent's thread stands for the thread at the top of its tree. A name
   that is `shared` keeps out only the writes that give it plainly.
4. The accounts that they charge, sorted, in the same round trip as the commit. See `accounts`.

So a write cannot take a lock late. If it finds that it needs one more, it is undone and begun again with that one.
"""

import functools
import re
from dataclasses import dataclass, field

# Each row of these belongs to one thread, and is covered by its lock. `Records` checks that for its own rows. Any write
# may add a blob, and the locks on their rows keep `threads.delete` from removing one that it needs.
_TABLES_OF_THREADS = frozenset(
    "approvals blobs blob_uses checkpoints entries ledger notices previews records requests runs targets "  # noqa: SIM905
    "thread_files threads".split()
)
_CHANGE = re.compile(r"\b(?:INSERT\s+INTO|(?<!DO )(?<!FOR )UPDATE|DELETE\s+FROM)\s+(\w+)")

EXCLUSIVE = "SELECT pg_advisory_xact_lock(?)"
SHARED = "SELECT pg_advisory_xact_lock_shared(?)"
OPENING = "SELECT pg_advisory_xact_lock(?, hashtext(?))"
_SHARING = "shared\n"
NAMED = f"""SELECT name, tree, CASE WHEN is_shared THEN pg_advisory_xact_lock_shared(?, hashtext(tree))
                                    ELSE pg_advisory_xact_lock(?, hashtext(tree)) END FROM (
                SELECT name, is_shared, CASE WHEN is_shared THEN substr(name, {len(_SHARING) + 1})
                                        ELSE coalesce((SELECT root FROM threads WHERE id = name), name) END AS tree
                FROM unnest(?::text[]) AS name, starts_with(name, '{_SHARING}') AS is_shared
            ) AS named ORDER BY hashtext(tree), is_shared"""


def shared(name: str) -> str:
    """Return the name by which any number of writes hold a lock together."""
    return _SHARING + name


class LockNeeded(BaseException):
    """The write must begin again with this lock too, or alone if `name` is None. No `work` may catch it."""

    def __init__(self, name: str | None) -> None:
        self.name = name


@dataclass
class HeldLocks:
    """The names that one write holds, and the other tables that it has said they cover."""

    names: set[str]
    tables: set[str] = field(default_factory=set)

    def check_tables(self, changed: frozenset[str]) -> None:
        """Raise `LockNeeded` if the write changes a table that none of its locks covers."""
        if changed - _TABLES_OF_THREADS - self.tables:
            raise LockNeeded(None)


@functools.lru_cache(2048)
def changed_tables(sql: str) -> frozenset[str]:
    """Return the tables that a statement changes."""
    return frozenset(_CHANGE.findall(sql))
