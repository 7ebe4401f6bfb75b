"""Gives an undo the tools, resources and reversers of this runtime, and drives one that is in the journal."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import NoReturn

import msgspec

from backstay.core.agent import Agent
from backstay.core.caller import RunInfo, ToolContext
from backstay.core.errors import DefinitionError, InvalidInput
from backstay.engine import inputs
from backstay.engine.engine import Engine
from backstay.engine.transitions import JournalWrite
from backstay.engine.views import root_of
from backstay.journal import entries as e
from backstay.journal import leases, runs, threads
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
    """The reversers, tools and resources of one undo. Each is made on first use."""

    def __init__(
        self, engine: Engine, roots: Sequence[RunRecord], agents: dict[str, Agent | None], elsewhere: str | None
    ) -> None:
        """`agents` has the agent of each root run. `elsewhere` says which other machine has the thread's files."""
        self._engine = engine
        self._roots = {root.id: root for root in roots}
        self._agents = agents
        self._elsewhere = elsewhere
        self._providers = {
            key: self._refuse if elsewhere and is_sandbox(key) else provider
            for key, provider in engine.providers.items()
        }
        self._origins: dict[str, Origin] = {}
        self._reversers: dict[str, Reverser] = {}
        self.resources: dict[tuple[str, str, str], Resources] = {}

    def _refuse(self, _: object = None) -> NoReturn:
        raise InvalidInput(f"{self._elsewhere} Undo it from that machine.")

    def reverser(self, kind: str) -> Reverser:
        if kind == "file" and self._elsewhere:
            self._refuse()
        if kind not in self._reversers:
            registered = self._engine.extensions.get(UndoExtensions).kinds.get(kind)
            if registered is None:
                raise DefinitionError(f"This Backstay cannot reverse a change of kind {kind!r}. Upgrade it.")
            self._reversers[kind] = registered.reverser()
        return self._reversers[kind]

    def origin(self, action: ActionRecord) -> Origin:
        """Return what a reverser needs to know about an action."""
        if action.id not in self._origins:
            run = action.run
            root = self._roots[root_of(run.id)]
            root_agent = self._agents[root.id]
            tree = root_agent.with_subagents(self._engine.settings.agents) if root_agent else ()
            name = action.agents[-1]
            agent = next((each for each in tree if each.name == name), None)
            context = inputs.read_context(agent or Agent(name, model=()), action.context)
            info = RunInfo(run.id, run.thread, name, run.caller, context, root.thread, run.parent)
            key = (run.id, name, action.context)
            resources = self.resources.setdefault(key, Resources(self._providers, info, self._engine.tasks.spawn))
            self._origins[action.id] = Origin(
                action=action.id,
                tool=agent.find_tool(action.started.tool) if agent else None,
                arguments=action.started.arguments,
                result=action.result,
                context=ToolContext(run.id, run.thread, run.caller, context, action.started.call, action.started.key),
                provide=resources.get,
                call=resources.attempt,
                has_agent=agent is not None,
                pinned=action.started.pinned,
            )
        return self._origins[action.id]


@contextlib.asynccontextmanager
async def undo_context(engine: Engine, roots: Sequence[RunRecord]) -> AsyncIterator[UndoContext]:
    """Open the context for an undo of these root runs, and close its resources afterwards."""

    def read(db: Connection) -> tuple[dict[str, Agent | None], str | None]:
        reasons = (engine.locality.lacks(db, thread) for thread in {root.thread for root in roots})
        elsewhere = next((reason for reason in reasons if reason), None)
        return {root.id: engine.dispatcher.agent_of(root.id, root, db) for root in roots}, elsewhere

    agents, elsewhere = await engine.store.read(read)
    context = UndoContext(engine, roots, agents, elsewhere)
    try:
        yield context
    finally:
        for resources in context.resources.values():
            await resources.close()


async def drive_undo(engine: Engine, state: State) -> None:
    """Carry out the thread's queued undo, and then release the thread."""

    def read(db: Connection) -> tuple[list[RunRecord], ActionLog, e.Rewound | None]:
        record = threads.find(db, state.thread)
        assert record
        bodies = (entry.body for entry in threads.read(db, record, of_run=""))
        *_, requested = (body for body in bodies if isinstance(body, UndoRequested))
        roots = [root for run in requested.runs if (root := runs.find(db, run))]
        log = action_log.read(db, roots)
        if requested.rewind_to is None:
            return roots, log, None
        earlier = load(db, record._replace(head=requested.rewind_to))
        messages = tuple(earlier.messages) if state.compacted or earlier.compacted else None
        unread = tuple(each for each in earlier.unread if each.run not in requested.runs)
        rewound = e.Rewound(
            requested.runs, earlier.length, messages, earlier.compacted, earlier.changed, earlier.notes, unread
        )
        return roots, log, msgspec.structs.replace(rewound, handover=earlier.handover)

    async def append(bodies: Sequence[e.EntryBody], *, release: bool = False) -> None:
        def write(change: JournalWrite) -> State:
            record = change.thread(state.thread)
            if not leases.is_ours(engine.store, record.owner):
                raise WriteConflict
            change.states[state.thread] = state
            change.add(state.thread, "", bodies)
            if rewound and rewound in bodies:
                for hook in engine.extensions.get(UndoExtensions).rewind_hooks:
                    hook(change.db, rewound.runs)
            if release:
                threads.set_owner(change.db, record.key, None)
            return change.states[state.thread]

        nonlocal state
        state = await engine.writer.change(None, write, locks=[state.thread])

    roots, log, rewound = await engine.store.read(read)
    async with undo_context(engine, roots) as context:
        ending = await perform(log, context, append, lambda: not engine.dispatcher.is_open, rewound)
    await append(ending or [], release=True)
