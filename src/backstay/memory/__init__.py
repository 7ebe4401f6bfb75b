"""What agents remember across threads: facts, conversations and episodes, each within one scope.

`tools` has what an agent is given, and `service` is `rt.memory`. `backend` recalls before a run, and `recorder` stores
after it. `searcher` runs a search, with `ranker` for words and `embedders` for meaning. `reverser` lets undo take
changes back. The tables are in `memories`.
"""

from backstay.memory.memories import Episode, Item, Scope
from backstay.memory.searcher import Search
from backstay.memory.tools import Memory

__all__ = ["Episode", "Item", "Memory", "Scope", "Search"]
