"""What agents remember across threads: facts, conversations and episodes, each within one scope.

It may import `undo`, `context` and what is below them. The tables are in `journal.memories`.
"""

from backstay.journal.memories import Episode, Item, Scope
from backstay.memory.searcher import Search
from backstay.memory.tools import Memory

__all__ = ["Episode", "Item", "Memory", "Scope", "Search"]
