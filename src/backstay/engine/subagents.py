"""Starts a run's subagents, and turns how each ended into the result of its parent's call."""

import asyncio

import msgspec

from backstay.core.agent import Agent
from backstay.core.errors import StoreError, StoreTooNew
from backstay.core.messages import Text
from backstay.core.names import CHILD
from backstay.engine import transitions
from backstay.engine.feeds import Feeds
from backstay.engine.placement import Launcher, RunPlacement
from backstay.engine.subagent_results import outer_limit, result_for_parent
from backstay.engine.transitions import JournalWrite, Submission
from backstay.engine.writer import JournalWriter
from backstay.journal import entries as e
from backstay.journal import leases, runs, threads
from backstay.journal.retry import retry_on_store_error
from backstay.journal.store import Connection, Store
from backstay.loop.draft import root_agent_of
from backstay.loop.protocols import Bodies
from backstay.loop.state import State


class Subagents:
    """Runs the subagents of one run.

    A child's run and thread both have the id in its parent's intent, so starting it twice starts it once.
    """

    def __init__(
        self,
        store: Store,
        writer: JournalWriter,
        feeds: Feeds,
        launcher: Launcher,
        parent: e.Submitted,
        below: RunPlacement,
    ) -> None:
        self._store = store
        self._writer = writer
        self._feeds = feeds
        self._launcher = launcher
        self._parent = parent
        self._below = below

    async def delegate(self, started: e.CallIntent, agent: Agent, prompt: str, state: State) -> Bodies:
        """Start or continue a call's subagent. Return the entries for its parent, which are none if it was cut off."""
        child = started.child or ""
        parent = self._parent
        enclosure = parent.enclosure
        if enclosure:
            enclosure = msgspec.structs.replace(enclosure, account=enclosure.account + CHILD + started.call, agents=())
        body = e.Submitted(
            agent.name,
            parent.caller,
            state.runs[child.rpartition(CHILD)[0]].context,
            approval=parent.approval,
            group=parent.group,
            root_agent=root_agent_of(parent),
            uncertain=state.uncertain,
            enclosure=enclosure,
            workflow=agent.is_workflow,
        )

        def submit(change: JournalWrite) -> bool:
            above = change.thread(state.thread)
            if above.agent == threads.ANY_AGENT or not leases.is_ours(self._store, above.owner):
                return False  # The parent has just been halted or taken over.
            transitions.submit(
                change, Submission(child, child, body, (Text(prompt),), "", root=self._below.root_thread)
            )
            if (run := change.state(child).run(child)) and run.ended and outer_limit(run):
                change.add(child, child, [e.Resumed()], wake=False)
            return True

        async def attempt() -> Bodies:
            if not await self._writer.change(None, submit, locks=[state.thread, child]):
                return []
            return await self._follow(started, agent)

        def report(error: StoreError) -> None:
            if isinstance(error, StoreTooNew):
                raise error  # Only a newer worker can go on with the subagent, and so with its parent.
            self._feeds.get(self._below.root_thread).fail(error)

        return await retry_on_store_error(attempt, on_error=report)

    async def recall(self, started: e.CallIntent, *, resumable: bool = False) -> Bodies:
        """End a call's subagent because its parent is ending, and return the entries for the parent."""
        why = e.Halted("cancelled", "cancelled", "Its parent ended.")
        if resumable:
            why = e.Halted("stopped", "parent_ended", "Its parent ended, and can be resumed.", limit_of="")

        def halt(change: JournalWrite) -> bool:
            if record := runs.find(change.db, started.child or ""):
                transitions.halt(change, record, why, wake=False)
            return record is not None

        if await self._writer.change(started.child, halt):
            return await self._follow(started, None)
        return [e.CallEnded(started.call, started.tool, (Text("Not started: the run ended first."),), "not_started")]

    async def is_unread_above(self, run: str) -> bool:
        """Return whether a run that this one works for has an unread message."""

        def read(db: Connection) -> bool:
            record = runs.find(db, run)
            return record is not None and transitions.is_unread_above(JournalWrite(db, {}), record)

        return await self._store.read(read)

    async def _follow(self, started: e.CallIntent, agent: Agent | None) -> Bodies:
        child = started.child or ""
        place = msgspec.structs.replace(
            self._below, agent=agent, model=self._below.model if agent and agent.inherits_model else None
        )
        state = await asyncio.shield(self._launcher.launch(child, child, place))
        run = state and state.run(child)
        if state and run and run.ended:
            result = result_for_parent(started, state, run, run.ended)
            if self._parent.workflow and run.ended.output is not None:  # It gets the answer alone, as a value.
                result = msgspec.structs.replace(result, parts=(Text(run.ended.output),))
            outer = outer_limit(run)
            return [result, outer] if outer else [result]
        if run and run.status == "waiting" and agent:
            return [e.CallSuspended(started.call, run.due)]
        if run and run.gave_way and agent:
            return [e.GaveWay()]
        await asyncio.sleep(0.01)  # it was cut off; the parent decides again, and must not spin
        return []
