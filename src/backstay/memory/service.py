"""`rt.memory`: adds, searches, lists and removes what agents remember."""

import builtins
from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import TypeAlias

import msgspec

from backstay.core.caller import Caller, caller_of
from backstay.core.errors import InvalidInput, NotAllowed, NotFound, RunConflict
from backstay.core.names import check_label, new_id
from backstay.engine import inputs
from backstay.engine.access import full_id
from backstay.engine.service import Service, access
from backstay.engine.sync_wrapper import BlockingService, blocking
from backstay.journal import clock
from backstay.journal.store import Connection
from backstay.memory import dates, memories, ranker
from backstay.memory.backend import MemoryBackend
from backstay.memory.masking import mask_for_host
from backstay.memory.memories import KINDS, Item, Kind, Scope, SearchScope
from backstay.memory.tools import kinds_of

ScopeLike: TypeAlias = Scope | Caller | str
MAX_ITEM = 100_000
MAX_HITS = 1000
"""The most items that one search of memory returns."""


class AsyncMemoryService(Service):
    """A `scope` is a `Scope`, or a caller, which is short for that caller's scope with no agent."""

    @access("member", "add to memory")
    async def add(
        self,
        text: str,
        *,
        scope: ScopeLike,
        source: str | int | None = None,
        speaker: str | None = None,
        at: date | float | str | None = None,
        replaces: str | Item | None = None,
    ) -> str:
        """Keep a fact, and return its id. Items of one `source` are neighbours, in the order they were added.

        The item that it `replaces` is forgotten in the same write. If that is gone already, raise `RunConflict`.
        """
        if not (text := inputs.text("A memory", text)).strip() or len(text) > MAX_ITEM:
            raise InvalidInput(f"A memory has 1 to {MAX_ITEM:,} characters. Add a long text in parts, with one source.")
        source = None if source is None else check_label("A source", str(source) if type(source) is int else source)
        speaker = None if speaker in (None, "") else check_label("A speaker", speaker)
        when = datetime.fromtimestamp(clock.now(), UTC) if at is None else dates.moment(at)
        item = Item(new_id("mem"), text, self._scope(scope), "fact", when, source, speaker)

        def write(db: Connection) -> None:
            if replaces is not None:
                try:
                    old = self._find(db, replaces)
                except NotFound:
                    raise RunConflict("That fact was changed or forgotten meanwhile, so nothing was saved.") from None
                db.lock(memories.lock_name(old.scope))  # Or two writes could each replace it.
                memories.remove(db, old.id)
            ranker.put(db, item)

        await self._write(write, locks=[memories.lock_name(item.scope)])
        return item.id

    @access("viewer")
    async def search(self, query: str, *, scope: ScopeLike, k: int = 10, kinds: Iterable[Kind] = KINDS) -> list[Item]:
        """Return the best `k` items, best first. Any text is a query: none of it is syntax."""
        where = SearchScope(self._scope(scope), kinds_of(kinds, InvalidInput))
        k = inputs.whole_number("k", k, 1, MAX_HITS)
        engine = await self._engine()
        catalog = engine.extensions.stored_agents
        stored = await self._read(lambda db: catalog.with_memory(db, where.scope.tenant or "")) if catalog else []
        mask = mask_for_host({**{each.name: each for each in stored}, **engine.settings.agents}, where.scope)
        searcher = engine.extensions.get(MemoryBackend).searcher
        return await searcher.search(where, inputs.text("A query", query), k, mask=mask)

    @access("viewer")
    async def list(
        self,
        *,
        scope: ScopeLike | None = None,
        kinds: Iterable[Kind] = KINDS,
        limit: int = 1000,
        before: str | None = None,
    ) -> builtins.list[Item]:
        """Return items, newest first. Without a `scope`, they are of every scope that this view may see.

        For the next page, give the last id as `before`.
        """
        given = self._viewer if scope is None else scope
        whose = None if given is None else self._scope(given)
        wanted = kinds_of(kinds, InvalidInput)
        limit = inputs.whole_number("limit", limit, 1)

        def read(db: Connection) -> list[Item]:
            last = None if before is None else self._find(db, before)
            return memories.newest(db, whose, wanted, limit, last, any_agent=scope is None)

        return await self._read(read)

    @access("member", "change memory")
    async def forget(self, id: str | Item) -> None:
        """Remove an item from memory and its indexes. The journal of the run that it came from stays as it is."""
        store = (await self._engine()).store
        await store.write(lambda db: memories.remove(db, self._find(db, id).id), locks=())
        await store.shrink()

    @access("viewer")
    async def scopes(self, caller: ScopeLike) -> builtins.list[Scope]:
        """Return the scopes in which something is remembered of a caller, whatever the agent."""
        owner = self._scope(caller)
        return await self._read(lambda db: memories.scopes_of(db, owner))

    def _scope(self, given: ScopeLike) -> Scope:
        """Return the scope that was meant. A view may name only the scopes of its own caller."""
        if not isinstance(given, Scope | Caller | str) or given == "":
            raise InvalidInput(f"{given!r:.80} is no scope. Give a Scope, a Caller, or a caller's id.")
        if isinstance(given, Scope):
            scope = given
        else:
            caller = caller_of(given)
            scope = Scope(tenant=caller.tenant, caller=caller.id)
        if viewer := self._viewer:
            scope = msgspec.structs.replace(scope, tenant=scope.tenant or viewer.tenant)
            if not self._may_see(scope):
                raise NotAllowed(f"This view acts as {viewer.id}, and cannot use another's memory. Give its own scope.")
        return scope

    def _may_see(self, scope: Scope) -> bool:
        return self._viewer is None or (scope.tenant, scope.caller) == (self._viewer.tenant, self._viewer.id)

    def _find(self, db: Connection, given: str | Item) -> Item:
        item = memories.find(db, id := full_id(given.id if isinstance(given, Item) else given, None))
        if item is None or not self._may_see(item.scope):
            raise NotFound(f"Memory has no item {id!r:.80}. It may be forgotten already; memory.list() shows the rest.")
        return item


class MemoryService(BlockingService):
    """`AsyncMemoryService` without `await`."""

    add = blocking(AsyncMemoryService.add)
    search = blocking(AsyncMemoryService.search)
    list = blocking(AsyncMemoryService.list)
    forget = blocking(AsyncMemoryService.forget)
    scopes = blocking(AsyncMemoryService.scopes)
