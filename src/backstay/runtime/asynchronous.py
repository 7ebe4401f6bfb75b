"""`AsyncRuntime`: the public methods. They check their input, and leave the work to the engine and the features."""

import copy
import math
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from datetime import date, tzinfo
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import pydantic_core
from typing_extensions import TypeVar

from backstay.context.attachments import Attachable
from backstay.core.agent import Agent, Mode
from backstay.core.budget import Budget, SpendLimit, check_amount, zone
from backstay.core.caller import Caller, caller_of
from backstay.core.errors import DefinitionError, InvalidInput, NotAllowed
from backstay.core.messages import Message, stored_json
from backstay.core.model import Models
from backstay.core.names import new_id, scoped
from backstay.engine import (
    batches,
    conversations,
    decisions,
    inputs,
    listings,
    operations,
    submission,
    titles,
    usage,
    visibility,
)
from backstay.engine.access import find_run, find_thread, full_id, require, require_host, require_own
from backstay.engine.decisions import ApprovalService, Decision
from backstay.engine.engine import Engine
from backstay.engine.event_stream import follow
from backstay.engine.inputs import whole_number
from backstay.engine.opener import EngineOpener
from backstay.engine.prompts import Prompt, prompt_at
from backstay.engine.service import acting
from backstay.engine.settings import Callback, Drive, by_name
from backstay.engine.transitions import IfBusy
from backstay.engine.usage import Usage
from backstay.engine.views import Approval, Run, RuntimeStatus, Status, Thread
from backstay.events import Event
from backstay.guard import grants
from backstay.guard.grants import Grant
from backstay.guard.policy import Policy
from backstay.journal import entries as e
from backstay.journal import ledger
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.loop.resources import Providers
from backstay.memory import Search
from backstay.memory.service import AsyncMemoryService
from backstay.runtime.features import FEATURES
from backstay.runtime.options import RuntimeOptions
from backstay.undo import requests
from backstay.undo.files import FileHistory, Undo
from backstay.undo.planner import Places
from backstay.undo.report import Action, UndoReport
from backstay.undo.requests import UndoRequest
from backstay.users.service import AsyncUserService

if TYPE_CHECKING:
    from backstay.agents.catalog import Catalog
    from backstay.agents.service import AsyncAgentService
    from backstay.learning.service import AsyncLearningService
    from backstay.learning.settings import Learning
    from backstay.learning.skill_service import AsyncSkillService
    from backstay.learning.views import Outcome
    from backstay.schedules.service import AsyncScheduleService

T = TypeVar("T", default=Any)
Who: TypeAlias = Caller | str | None


class AsyncRuntime:
    """Runs agents durably on a store. It opens on first use.

    Args:
        store: The path of the SQLite file. By default `BACKSTAY_STORE`, else one for this project in your data folder.
        agents: The agents whose unfinished runs this runtime continues.
        resources: A provider for each type that a tool takes as `Use[T]`.
        limits: Bounds on the spend of many runs together.
        policy: Answers allow, ask or deny before each call.
        drive: "all" adopts any run of its agents, "own" only those it starts, resumes or decides, "none" no run.
        max_concurrent_runs: How many runs it drives at once. The rest stay queued.
        on_wait: Called with the run, at least once, each time a run starts to wait for a person.
        on_end: Called with the run, at least once, when a run ends.
        undo: What is kept so that changes to files can be undone.
        search: How memory is searched, beyond matching words.
        learning: Switches on learning from runs.
        catalog: The models, tools and skills that stored agents may be made of.
        capture_content: Whether traces hold prompts, replies, arguments and results, redacted.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | None = None,
        *,
        agents: Iterable[Agent] = (),
        resources: Providers | None = None,
        limits: Iterable[SpendLimit] = (),
        policy: Policy | None = None,
        drive: Drive = "all",
        max_concurrent_runs: int = 256,
        on_wait: Callback | None = None,
        on_end: Callback | None = None,
        undo: Undo | None = None,
        search: Search | None = None,
        learning: "Learning | None" = None,
        catalog: "Catalog | None" = None,
        capture_content: bool = False,
    ) -> None:
        given: dict[e.Notify, Callback | None] = {"wait": on_wait, "end": on_end}
        callbacks = {kind: callback for kind, callback in given.items() if callback is not None}
        limits = list(limits) if isinstance(limits, Iterable) else [limits] if limits else []
        if not isinstance(resources, Mapping | None):
            raise DefinitionError("resources must be a dict of providers by type, as in {Shop: lambda run: Shop()}.")
        provided = dict(resources or {})
        self._opening = EngineOpener(
            RuntimeOptions(
                store,
                by_name(agents),
                provided,
                limits,
                policy,
                drive,
                max_concurrent_runs,
                callbacks,
                undo or Undo(),
                search or Search(),
                learning,
                catalog,
                capture_content,
            ),
            FEATURES,
        )
        self._viewer: Caller | None = None

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open(self) -> None:
        """Open the store now, and start on unfinished runs."""
        await self._opening.engine()

    async def close(self, grace: float | None = 10) -> None:
        """Start nothing new, and give running tools this many seconds. Unfinished runs go on at the next opening."""
        check_amount("grace", grace, error=InvalidInput)
        if self._viewer is None:
            await self._opening.close(math.inf if grace is None else grace)

    def as_caller(self, caller: Caller | str) -> Self:
        """The same runtime, limited to what this caller may see and do. Closing it does nothing."""
        view = copy.copy(self)
        view._viewer = acting(self._viewer, caller_of(caller))
        return view

    @property
    def memory(self) -> AsyncMemoryService:
        """Add, search, list and forget what is remembered."""
        return AsyncMemoryService(self._opening, self._viewer)

    @property
    def learning(self) -> "AsyncLearningService":
        """Propose, review and roll back changes to skills."""
        from backstay.learning.service import AsyncLearningService

        return AsyncLearningService(self._opening, self._viewer)

    @property
    def skills(self) -> "AsyncSkillService":
        """List skills, and write those that are kept in the store."""
        from backstay.learning.skill_service import AsyncSkillService

        return AsyncSkillService(self._opening, self._viewer)

    @property
    def agents(self) -> "AsyncAgentService":
        """List agents, and make and edit those that are kept in the store."""
        from backstay.agents.service import AsyncAgentService

        return AsyncAgentService(self._opening, self._viewer)

    @property
    def schedules(self) -> "AsyncScheduleService":
        """Start agents at set times."""
        from backstay.schedules.service import AsyncScheduleService

        return AsyncScheduleService(self._opening, self._viewer)

    @property
    def users(self) -> AsyncUserService:
        """Add and revoke the people who may use the server."""
        return AsyncUserService(self._opening, self._viewer)

    # Running

    async def run(
        self,
        agent: Agent[T],
        prompt: str,
        *,
        run_id: str | None = None,
        thread: str | None = None,
        caller: Who = None,
        context: Any = None,
        attachments: Iterable[Attachable] = (),
        skill: str | None = None,
        model: Models | None = None,
        budget: Budget | None = None,
        approval: Mode | None = None,
        group: str | None = None,
        if_busy: IfBusy = "queue",
        detached: bool = False,
    ) -> Run[T]:
        """`start`, then `wait`: it returns when the run has ended or waits for a person."""
        engine = await self._acting("start a run")
        how = (run_id, thread, caller, context, attachments, skill, model, budget, approval, group, if_busy)
        return await self.wait(await submission.start(engine, self._viewer, agent, prompt, *how, detached=detached))

    async def start(
        self,
        agent: Agent[T],
        prompt: str,
        *,
        run_id: str | None = None,
        thread: str | None = None,
        caller: Who = None,
        context: Any = None,
        attachments: Iterable[Attachable] = (),
        skill: str | None = None,
        model: Models | None = None,
        budget: Budget | None = None,
        approval: Mode | None = None,
        group: str | None = None,
        if_busy: IfBusy = "queue",
        detached: bool = False,
    ) -> Run[T]:
        """Put a run on disk and return. A known `run_id` gives that run.

        `thread` continues a conversation, or names a new one. `model` and `budget` override the agent's for this run.
        `approval` is a mode that applies as well as the agent's own. `skill` is loaded from the start.
        Inside a tool, the run belongs to the enclosing run, unless it is `detached`.
        """
        engine = await self._acting("start a run")
        how = (run_id, thread, caller, context, attachments, skill, model, budget, approval, group, if_busy)
        return await submission.start(engine, self._viewer, agent, prompt, *how, detached=detached)

    async def wait(self, id: str | Run[T], timeout: float | None = None) -> Run[T]:
        """Return the run once it has ended or waits for a person, whichever process drives it."""
        check_amount("timeout", timeout, error=InvalidInput)
        engine = await self._opening.engine()
        run = id if isinstance(id, Run) and self._viewer is None else await self._find(id)
        return await operations.wait(engine, run.id, run.thread, self._view(engine, id, waited=True), timeout)

    async def get(self, id: str | Run[T]) -> Run[T]:
        engine = await self._opening.engine()
        return await engine.store.read(self._view(engine, id))

    async def events(self, id: str | Run[Any], after: int = 0) -> AsyncIterator[Event]:
        """The run's events after that event id, live, until it has ended or waits. See `backstay.events`."""
        engine, after = await self._opening.engine(), whole_number("after", after, 0, 2**62)
        record = await self._find(id)
        async for event in follow(engine.store, engine.feeds.get(record.thread), record, after):
            yield event

    async def map(
        self,
        agent: Agent[T],
        inputs: Iterable[str],
        *,
        group: str | None = None,
        concurrency: int = 16,
        caller: Who = None,
        context: Any = None,
        budget: Budget | None = None,
        detached: bool = False,
    ) -> list[Run[T]]:
        """One run for each prompt, returned in order.

        Called again with the same `group`, it skips what completed, resumes the rest, and starts what is new.
        """
        engine = await self._opening.engine()
        return await batches.run_batch(
            self,
            engine.store,
            agent,
            inputs,
            viewer=self._viewer,
            group=group,
            concurrency=concurrency,
            caller=caller,
            context=context,
            budget=budget,
            detached=detached,
        )

    # Steering

    async def send(self, id: str | Run[Any], text: str) -> None:
        """Give a run a message, which the model reads at its next step. Raises `RunAlreadyEnded` if it is too late."""
        engine, parts = await self._acting("steer a run"), inputs.prompt(text)
        record = await self._find(id)
        require_own(self._viewer, record.caller, "steer a run")
        await operations.send(engine, record, parts)

    async def cancel(self, id: str | Run[T]) -> Run[T]:
        """End a run with its subagents and inner runs, from any process. No call starts after this returns."""
        engine = await self._acting("cancel a run")
        await operations.cancel(engine, await self._find(id), self._viewer, self._view(engine, id))
        return await self.get(id)

    async def resume(
        self, id: str | Run[T], *, budget: Budget | None = None, model: Models | None = None, rebind: bool = False
    ) -> Run[T]:
        """Continue a thread's latest run if it stopped or failed, or drive an unfinished one, and wait for it.

        `budget` overrides the fields that it gives, and counts what the run has used so far. With `rebind`, the
        run gives up the policy and the spend limits that it was accepted under, and takes this runtime's.
        """
        engine = await self._acting("resume a run")
        if rebind and self._viewer:
            raise NotAllowed("Only the host may rebind a run. Use the runtime itself.")
        await operations.resume(engine, await self._find(id), inputs.budget(budget), model, rebind=rebind)
        return await (self.get(id) if engine.settings.drive == "none" else self.wait(id))

    # Approvals

    async def approvals(
        self, run: str | Run[Any] | None = None, *, limit: int = inputs.MAX_PAGE, after: str | None = None
    ) -> list[Approval]:
        """The pending approvals, oldest first. Given a run, all that it has asked, with their decisions."""
        engine, desk, limit = await self._opening.engine(), self._desk(), whole_number("limit", limit, 1)
        if run is not None:
            return await engine.store.read(lambda db: desk.history(db, _id(run)))
        return await engine.store.read(lambda db: desk.pending(db, limit, after))

    async def approve(
        self, id: str | Approval, *, by: Who = None, args: Mapping[str, Any] | None = None, grant: bool | str = False
    ) -> Approval:
        """Let a call run, with all its arguments replaced by `args` if given.

        `grant=True` also allows the tool for the rest of the thread, and a string allows commands with that prefix.
        """
        return await self._decide(id, decisions.consent(self._decider(by), args, grant))

    async def deny(self, id: str | Approval, *, by: Who = None, reason: str = "") -> Approval:
        """Refuse a call or a question. The model reads the reason."""
        return await self._decide(id, Decision("denied", self._decider(by), inputs.text("A reason", reason)))

    async def answer(self, id: str | Approval, value: Any, *, by: Who = None) -> Approval:
        """Answer `ask_user`, or say with True or False whether an interrupted call happened."""
        answer = pydantic_core.from_json(stored_json("The answer", value))
        return await self._decide(id, Decision("answered", self._decider(by), answer=answer))

    async def grants(self, thread: str) -> list[Grant]:
        return await self._read(lambda db: grants.of_thread(db, find_thread(db, thread, self._viewer).id))

    async def revoke(self, id: str | Grant, *, by: Who = None) -> None:
        """End a grant. Later calls ask again."""
        engine, who = await self._acting("revoke a grant"), self._decider(by)
        await engine.writer.change(None, lambda change: self._desk().revoke(change, _id(id), who))

    async def feedback(
        self, id: str | Run[Any], *, score: float | None = None, correction: str | None = None, by: Who = None
    ) -> "Outcome":
        """Say how a run went: a score from 0 to 1, what it should have done, or both."""
        from backstay.learning.service import feedback

        return await feedback(self._opening, self._viewer, _id(id), score, correction, self._filter(by))

    # Undoing

    async def actions(
        self, id: str | Run[Any] | None = None, *, target: str | None = None, limit: int = 1000
    ) -> list[Action]:
        """A run's actions with its subagents', oldest first, or else the latest `limit` of all runs.

        `target` is a place's name, a glob or a folder.
        """
        engine, limit = await self._opening.engine(), whole_number("limit", limit, 1)
        run, place = None if id is None else _id(id), None if target is None else inputs.text("target", target)
        return await engine.store.read(lambda db: requests.actions(db, run, place, self._viewer, limit))

    async def undo(
        self,
        id: str | Run[Any] | Action,
        *,
        dry_run: bool = False,
        skip: Places = (),
        force: Places = (),
        by: Who = None,
    ) -> UndoReport:
        """Take back an action, or all of a run's, newest first. On a conflict nothing changes: see `UndoConflict`.

        `skip` and `force` name places to leave or to overwrite. True means all those that are in conflict.
        """
        return await self._undo(id, dry_run, skip, force, by)

    async def redo(
        self,
        id: str | Run[Any] | Action,
        *,
        dry_run: bool = False,
        skip: Places = (),
        force: Places = (),
        by: Who = None,
    ) -> UndoReport:
        """Reverse an undo, and bring back what it overwrote. Compensations are not redone."""
        return await self._undo(id, dry_run, skip, force, by, redo=True)

    async def rewind(
        self,
        id: str | Run[Any],
        *,
        dry_run: bool = False,
        skip: Places = (),
        force: Places = (),
        by: Who = None,
    ) -> UndoReport:
        """Undo a run and the later ones of its thread, and take them out of the model's context."""
        return await self._undo(id, dry_run, skip, force, by, rewind=True)

    async def fork(self, id: str | Run[Any], *, thread: str | None = None) -> str:
        """Make a thread that has the conversation up to just before this run, and return its id."""
        engine = await self._acting("fork a thread")
        require_own(self._viewer, owner := (await self._find(id)).caller, "fork a thread")
        new = scoped("A thread id", new_id("thread") if thread is None else thread, owner.tenant)
        await engine.writer.change(None, lambda change: requests.fork(change, _id(id), self._viewer, new))
        return new

    async def checkout(self, id: str | Run[Any], folder: str | os.PathLike[str]) -> list[str]:
        """Write the files as they were when a run started into a new folder. Returns what was left out."""
        engine = await self._opening.engine()
        require_host(self._viewer, "checkout")
        memo = await engine.store.read(lambda db: requests.snapshot(db, _id(id), None))
        return await engine.extensions.get(FileHistory).checkout(memo, inputs.path(folder))

    async def gc(self) -> int:
        """Drop the file contents that are past their retention. Returns the bytes freed."""
        require_host(self._viewer, "gc")
        return await (await self._opening.engine()).extensions.get(FileHistory).gc()

    # Looking

    async def runs(
        self,
        *,
        thread: str | None = None,
        agent: str | None = None,
        status: Status | str | None = None,
        caller: Who = None,
        group: str | None = None,
        parent: str | None = None,
        limit: int = 1000,
        before: str | None = None,
        everyone: bool = False,
    ) -> list[Run]:
        """Runs, newest first; a subagent's only under `parent`. For the next page, give the last id as `before`.

        With `everyone`, here and in `threads` and `usage`, an admin's view covers their whole tenant.
        """
        engine, who = await self._opening.engine(), self._filter(caller)
        where = {"thread": thread, "parent": parent, "before": before, "agent": agent, "status": status, "group": group}
        return await self._read(lambda db: listings.runs_of(db, engine, self._viewer, who, limit, everyone, **where))

    async def threads(
        self,
        *,
        caller: Who = None,
        search: str = "",
        limit: int = 1000,
        before: str | None = None,
        everyone: bool = False,
    ) -> list[Thread]:
        """Threads, newest first. `search` keeps those with all its words in their title or at the start of a prompt."""
        engine, who = await self._opening.engine(), self._filter(caller)
        return await listings.threads_of(engine.store, self._viewer, who, search, limit, before, everyone)

    async def messages(self, thread: str) -> list[Message]:
        """The whole conversation, neither compacted nor redacted, but without what hooks keep from its caller."""
        return await conversations.messages(await self._opening.engine(), self._viewer, thread)

    async def prompt(self, id: str | Run[Any], step: int | None = None) -> Prompt:
        """Exactly what the model saw at a step of a run, by default its last. It is not redacted.

        Through `as_caller` it lacks what hooks keep from the caller.
        """
        engine = await self._opening.engine()
        return await prompt_at(engine.store, await self._find(id), step, exact=self._viewer is None)

    async def usage(
        self,
        *,
        since: date | None = None,
        until: date | None = None,
        caller: Who = None,
        agent: str | None = None,
        group: str | None = None,
        tz: str | tzinfo = "UTC",
        everyone: bool = False,
    ) -> Usage:
        """What was spent from `since` up to `until`, to the quarter hour, deleted threads included."""
        engine, where, who = await self._opening.engine(), zone(tz), self._filter(caller)
        agent, group = (None if name is None else full_id(name, None) for name in (agent, group))
        span = (inputs.timestamp(since, where), inputs.timestamp(until, where))
        wide = listings.widened(self._viewer, everyone)
        return await engine.store.read(lambda db: usage.report(ledger.rows(db, *span, who, agent, group, wide), where))

    async def status(self) -> RuntimeStatus:
        engine = await self._opening.engine()
        return await self._read(lambda db: listings.status(db, engine, self._viewer))

    # Threads

    async def create_thread(
        self, *, history: Iterable[Message | Mapping[str, Any]] = (), id: str | None = None, caller: Who = None
    ) -> str:
        """Make a thread and return its id. `history` takes our messages, or Chat Completions dicts."""
        return await conversations.create(
            await self._acting("make a thread"), acting(self._viewer, caller), id, history
        )

    async def rename(self, thread: str, title: str) -> None:
        """Give a thread a title, in place of the start of its first prompt."""
        engine = await self._acting("rename a thread")
        await engine.store.write(lambda db: titles.rename(db, find_thread(db, thread, self._viewer), title))

    async def compact(self, thread: str, focus: str = "") -> None:
        """Have the thread's older turns summarised before its next request. `focus` says what matters most."""
        await conversations.compact(await self._acting("compact a thread"), self._viewer, thread, focus)

    async def export(self, thread: str, to: str | os.PathLike[str] | None = None, *, exact: bool = False) -> str:
        """The thread's entries as JSON Lines, redacted unless `exact`. They are also written to `to`, if given.

        Only the host's exact export has what hooks keep from the caller.
        """
        return await conversations.export(await self._opening.engine(), self._viewer, thread, to, exact)

    async def delete(self, thread: str) -> None:
        """Remove a thread for good, and free its space. Its spend stays counted, and its run ids stay used."""
        await conversations.delete(await self._acting("delete a thread"), self._viewer, thread)

    # Shorthands for the methods above

    async def _read(self, work: Callable[[Connection], T]) -> T:
        return await (await self._opening.engine()).store.read(work)

    async def _acting(self, what: str) -> Engine:
        require(self._viewer, "member", what)
        return await self._opening.engine()

    async def _undo(
        self, id: str | Run[Any] | Action, dry_run: bool, skip: Places, force: Places, by: Who, **how: bool
    ) -> UndoReport:
        chosen = (requests.places("skip", skip), requests.places("force", force))
        wish = UndoRequest(_id(id), self._viewer, self._filter(by), dry_run, *chosen, **how)
        return await requests.undo(await self._acting("undo or redo"), wish)

    def _filter(self, caller: Who) -> Caller | None:
        return who if (who := acting(self._viewer, caller)).id else None

    def _decider(self, by: Who) -> Caller:
        return decisions.decider(self._filter(by))

    def _desk(self) -> ApprovalService:
        return ApprovalService(self._opening.settings.policy, self._viewer, self._opening.settings.agents)

    async def _find(self, id: str | Run[Any]) -> RunRecord:
        return await self._read(lambda db: find_run(db, _id(id), self._viewer))

    def _view(self, engine: Engine, id: str | Run[T], *, waited: bool = False) -> Callable[[Connection], Run[T]]:
        shape = id._shape if isinstance(id, Run) else None

        def view(db: Connection) -> Run[T]:
            record = find_run(db, _id(id), self._viewer)
            run = engine.view(db, record, shape)
            # A tool that has made a run waits for it, and needs its answer.
            if self._viewer is None or (waited and record.parent is None):
                return run
            return visibility.run_for_caller(db, record, run)

        return view

    async def _decide(self, id: str | Approval, decision: Decision) -> Approval:
        return await operations.decide(await self._acting("decide approvals"), self._desk(), _id(id), decision)


def _id(given: str | Run[Any] | Approval | Grant | Action) -> str:
    return given.id if isinstance(given, Run | Approval | Grant | Action) else given
