"""One opened runtime's memory, as the loop meets it. A run whose agent has no `Memory` gets nothing from here."""

import functools
from collections.abc import Callable, Sequence

from backstay.context.tokens import estimate
from backstay.core.agent import Agent
from backstay.core.caller import RunInfo
from backstay.core.messages import Content, Document
from backstay.journal.store import Connection, Store
from backstay.loop.protocols import ContextSource
from backstay.loop.state import RunState
from backstay.memory import recorder, words
from backstay.memory.searcher import MAX_QUERY, Search, Searcher
from backstay.memory.tools import Memory, MemoryAccess, quoted
from backstay.models import Endpoints

_RECALLED = 10
# As a document, what is recalled is no part of the message's text, which a host shows as the caller's own words.
_NAME = "memory"
_FRAME = estimate(Document(_NAME, "").quoted())


class MemoryBackend:
    def __init__(self, store: Store, endpoints: Endpoints, options: Search) -> None:
        self._store, self.searcher = store, Searcher(store, endpoints, options)

    async def reader(self, run: RunInfo) -> MemoryAccess:
        return MemoryAccess(self._store, self.searcher, run)

    def sources(self, agent: Agent, run: RunInfo) -> list[ContextSource]:
        if not (isinstance(memory := agent.memory, Memory) and memory.recall_tokens):
            return []

        async def recall(text: str, *, first: bool) -> Sequence[Content]:
            if not first or words.COMMON.issuperset(words.words(text[:MAX_QUERY])):
                return ()
            hits = await self.searcher.search_anyway(memory._shelf(run), text, _RECALLED, outside=run.thread)
            found = quoted(hits, memory.recall_tokens - _FRAME)
            return [Document(_NAME, found)] if found else ()

        return [recall]

    def at_end(self, agent: Agent, run: RunInfo) -> Callable[[Connection, RunState], None] | None:
        if not isinstance(memory := agent.memory, Memory) or memory.kinds == ("fact",):
            return None
        return functools.partial(recorder.record, memory._shelf(run), run)
