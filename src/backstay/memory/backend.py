"""Connects one runtime's memory to the loop. A run whose agent has no `Memory` gets nothing from here."""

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

_MAX_RECALLED = 10
# As a document, what is recalled is no part of the message's text, which a host shows as the caller's own words.
_DOCUMENT_NAME = "memory"
_DOCUMENT_TOKENS = estimate(Document(_DOCUMENT_NAME, "").quoted())


class MemoryBackend:
    """The searcher of one runtime, and the parts that each run with a `Memory` is given."""

    def __init__(self, store: Store, endpoints: Endpoints, options: Search) -> None:
        self._store = store
        self.searcher = Searcher(store, endpoints, options)

    async def access(self, run: RunInfo) -> MemoryAccess:
        """Provide the resource of the memory tools for a run."""
        return MemoryAccess(self._store, self.searcher, run)

    def sources(self, agent: Agent, run: RunInfo) -> list[ContextSource]:
        """Return the context source that recalls records for a run's first message, if recall is on."""
        memory = agent.memory
        if not (isinstance(memory, Memory) and memory.recall_tokens):
            return []

        async def recall(text: str, *, first: bool) -> Sequence[Content]:
            if not first or words.COMMON.issuperset(words.words(text[:MAX_QUERY])):
                return ()
            scope = memory._search_scope(run)
            hits = await self.searcher.search_with_fallback(scope, text, _MAX_RECALLED, outside=run.thread)
            found = quoted(hits, memory.recall_tokens - _DOCUMENT_TOKENS)
            return [Document(_DOCUMENT_NAME, found)] if found else ()

        return [recall]

    def at_end(self, agent: Agent, run: RunInfo) -> Callable[[Connection, RunState], None] | None:
        """Return the hook that stores a run's conversation and episode, or None if the agent keeps neither."""
        memory = agent.memory
        if not isinstance(memory, Memory) or memory.kinds == ("fact",):
            return None
        return functools.partial(recorder.record, memory._search_scope(run), run)
