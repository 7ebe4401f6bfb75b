"""Gives an undo the tools, resources and reversers of this runtime, and drives one that is in the journal."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import NoReturn

from backstay.core.agent import Agent
from backstay.core.caller import RunInfo, ToolContext
from backstay.core.errors import DefinitionError, InvalidInput
from backstay.engine import inputs
from backstay.engine.engine import Engine
from backstay.engine.transitions import JournalWrite
from backstay.engine.views import root_of
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.loop.draft import WriteConflict, load
from backstay.loop.resources import Resources
from backstay.loop.state import State
from backstay.undo import action_log
from backstay.undo.action_log import ActionLog, ActionRecord
from backstay.undo.entries import UndoRequested
from backstay.undo.executor import perform
from backstay.undo.extensions import UndoExtensions
from backstay.undo.files.history import is_sandbox
from backstay.undo.reverser import Origin, Reverser


class UndoContext:
    def __init__(
        self, engine: Engine, tops: Sequence[RunRecord], agents: dict[str, Agent | None], away: str | None
    ) -> None:
        """`away` says where the thread's files are, if they are not here."""
        self._engine, self._tops, self._agents, self._away = engine, {top.id: top for top in tops}, agents, away
        self._providers = {
            key: self._refuse if away and is_sandbox(key) else provider for key, provider in engine.providers.items()
        }
        self._origins: dict[str, Origin] = {}
        self._reversers: dict[str, Reverser] = {}
        self.resources: dict[str, Resources] = {}

    def _refuse(self, _: object = None) -> NoReturn:
        raise InvalidInput(f"{self._away} Undo it from that machine.")

    def reverser(self, kind: str) -> Reverser:
        if kind == "file" and self._away:
            self._refuse()
        if kind not in self._reversers:
            make = self._engine.extensions.get(UndoExtensions).reversers.get(kind)
            if make is None:
                raise DefinitionError(f"This Backstay cannot reverse a change of kind {kind!r}. Upgrade it.")
            self._reversers[kind] = make()
        return self._reversers[kind]

    def origin(self, deed: ActionRecord) -> Origin:
        if deed.id not in self._origins:
            run, top = deed.run, self._tops[root_of(deed.run.id)]
            head = self._agents[top.id]
            agent = next((each for each in head.with_subagents() if each.name == run.agent), None) if head else None
            context = inputs.read_context(agent or Agent(run.agent, model=()), deed.submitted.context)
            info = RunInfo(run.id, run.thread, run.agent, run.caller, context, top.thread, run.parent)
            resources = self.resources.setdefault(run.id, Resources(self._providers, info, self._engine.tasks.spawn))
            self._origins[deed.id] = Origin(
                deed.id,
                agent.find_tool(deed.started.tool) if agent else None,
                deed.started.arguments,
                deed.result,
                ToolContext(run.id, run.thread, run.caller, context, deed.started.call, deed.started.key),
                resources.get,
                resources.attempt,
                has_agent=agent is not None,
                pinned=deed.started.pinned,
            )
        return self._origins[deed.id]


@contextlib.asynccontextmanager
async def undo_context(engine: Engine, tops: Sequence[RunRecord]) -> AsyncIterator[UndoContext]:
    def read(db: Connection) -> tuple[dict[str, Agent | None], str | None]:
        away = next(filter(None, (engine.locality.lacks(db, thread) for thread in {top.thread for top in tops})), None)
        return {top.id: engine.dispatcher.agent_of(top.id, top, db) for top in tops}, away

    shop = UndoContext(engine, tops, *await engine.store.read(read))
    try:
        yield shop
    finally:
        for resources in shop.resources.values():
            await resources.close()


async def drive_undo(engine: Engine, state: State) -> None:
    """Finish the thread's undo, and give the thread up."""

    def read(db: Connection) -> tuple[list[RunRecord], ActionLog, e.Rewound | None]:
        record = threads.find(db, state.thread)
        assert record
        bodies = (entry.body for entry in threads.read(db, record, of_run=""))
        *_, asked = (body for body in bodies if isinstance(body, UndoRequested))
        tops = [top for run in asked.runs if (top := runs.find(db, run))]
        if asked.rewind_to is None:
            return tops, action_log.read(db, tops), None
        then = load(db, record._replace(head=asked.rewind_to))
        messages = tuple(then.messages) if state.compacted or then.compacted else None
        unread = tuple(each for each in then.unread if each.run not in asked.runs)
        return (
            tops,
            action_log.read(db, tops),
            e.Rewound(asked.runs, then.length, messages, then.compacted, then.changed, then.notes, unread),
        )

    async def append(bodies: Sequence[e.EntryBody], *, leaving: bool = False) -> None:
        def write(change: JournalWrite) -> State:
            if (record := change.thread(state.thread)).owner != engine.store.owner:
                raise WriteConflict
            change.states[state.thread] = state
            change.add(state.thread, "", bodies)
            if rewound and rewound in bodies:
                for hook in engine.extensions.get(UndoExtensions).rewind_hooks:
                    hook(change.db, rewound.runs)
            if leaving:
                threads.set_owner(change.db, record.key, None)
            return change.states[state.thread]

        nonlocal state
        state = await engine.writer.change(None, write)

    tops, log, rewound = await engine.store.read(read)
    async with undo_context(engine, tops) as shop:
        ending = await perform(log, shop, append, lambda: not engine.dispatcher.is_open, rewound)
    await append(ending or [], leaving=True)
