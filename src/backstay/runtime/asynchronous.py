"""`AsyncRuntime`: the public methods. They check their input, and leave the work to the engine and the features."""

import dataclasses
import math
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from datetime import UTC, date, tzinfo
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import pydantic_core
from typing_extensions import TypeVar

from backstay.context.attachments import Attachable
from backstay.core.agent import Agent, Mode
from backstay.core.budget import Budget, SpendLimit, check_amount, check_choice, zone
from backstay.core.caller import Caller, caller_of
from backstay.core.errors import DefinitionError, InvalidInput
from backstay.core.messages import Call, Message, stored_json
from backstay.core.model import Models
from backstay.core.names import check_label
from backstay.engine import (
    batches,
    conversations,
    decisions,
    event_stream,
    inputs,
    listings,
    operations,
    queries,
    resolutions,
    run_waiter,
    spend,
    submission,
    timeline,
    titles,
    usage,
)
from backstay.engine.access import (
    Role,
    find_run,
    find_thread,
    full_id,
    has_role,
    require_host,
    require_own,
    require_role,
)
from backstay.engine.approval_context import ApprovalContext, contexts_of
from backstay.engine.client_tools import ClientTool
from backstay.engine.decisions import ApprovalService, Decision
from backstay.engine.inputs import whole_number
from backstay.engine.opener import EngineOpener
from backstay.engine.prompts import Prompt, prompt_at
from backstay.engine.queries import IdKind
from backstay.engine.resolutions import Delivery, Resolution
from backstay.engine.run_filters import RunFilter
from backstay.engine.run_waiter import Until
from backstay.engine.service import Service, access, acting, acting_or_none
from backstay.engine.settings import Callback, Drive, by_name
from backstay.engine.spend import LimitStatus
from backstay.engine.timeline import TimelineStep
from backstay.engine.transitions import IfBusy
from backstay.engine.usage import Usage
from backstay.engine.views import (
    Approval,
    Run,
    RunRequest,
    RuntimeStatus,
    Status,
    Thread,
    ThreadMessage,
    approval_view,
    thread_view,
)
from backstay.engine.wait_views import KeyedWait, listed_waits
from backstay.erasure.person import Erasure, erase
from backstay.events import Event
from backstay.guard import grants
from backstay.guard.grants import Grant
from backstay.guard.policy import Policy
from backstay.journal import ledger
from backstay.journal.entries import Notify
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.loop.resources import Providers
from backstay.memory import Search
from backstay.memory.service import AsyncMemoryService
from backstay.runtime.features import FEATURES
from backstay.runtime.options import RuntimeOptions
from backstay.undo import details as run_details
from backstay.undo import service as undo_service
from backstay.undo.details import RunChoices, RunDetails
from backstay.undo.files import Undo
from backstay.undo.options import UndoOptions, undo_options
from backstay.undo.planner import Places
from backstay.undo.report import Action, UndoItem, UndoReport
from backstay.undo.service import ChangeUse
from backstay.uploads.service import AsyncUploadService
from backstay.users.service import AsyncUserService

if TYPE_CHECKING:
    from backstay.agents.catalog import Catalog
    from backstay.agents.service import AsyncAgentService
    from backstay.learning.service import AsyncLearningService
    from backstay.learning.settings import Learning
    from backstay.learning.skill_service import AsyncSkillService
    from backstay.learning.views import Outcome
    from backstay.operations.service import AsyncOperationService
    from backstay.schedules.service import AsyncScheduleService
    from backstay.undo.written_files import File

T = TypeVar("T", default=Any)
S = TypeVar("S", bound=Service)
Who: TypeAlias = Caller | str | None
_MAX_POSITION = 2**62


class AsyncRuntime(Service):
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
        on_any_wait: The same for every wait, such as one for a result or a time.
        on_end: Called with the run, at least once, when a run ends.
        undo: What is kept so that changes to files can be undone.
        search: How memory is searched, beyond matching words.
        learning: Switches on learning from runs.
        catalog: The models, tools and skills that stored agents may be made of.
        capture_content: Whether traces hold prompts, replies, arguments and results, redacted.
        keep_days: Deletes finished threads on which nothing has happened for so long. By default none expires.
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
        on_any_wait: Callback | None = None,
        on_end: Callback | None = None,
        undo: Undo | None = None,
        search: Search | None = None,
        learning: "Learning | None" = None,
        catalog: "Catalog | None" = None,
        capture_content: bool = False,
        keep_days: float | None = None,
    ) -> None:
        given: dict[Notify, Callback | None] = {"wait": on_wait, "any_wait": on_any_wait, "end": on_end}
        callbacks = {kind: callback for kind, callback in given.items() if callback is not None}
        if not isinstance(limits, Iterable):
            limits = [limits] if limits else []
        if not isinstance(resources, Mapping | None):
            raise DefinitionError("resources must be a dict of providers by type, as in {Shop: lambda run: Shop()}.")
        options = RuntimeOptions(
            store=store,
            agents=by_name(agents),
            resources=dict(resources or {}),
            limits=list(limits),
            policy=policy,
            drive=drive,
            max_concurrent_runs=max_concurrent_runs,
            callbacks=callbacks,
            undo=undo or Undo(),
            search=search or Search(),
            learning=learning,
            catalog=catalog,
            capture_content=capture_content,
            keep_days=keep_days,
        )
        self._opener: EngineOpener[RuntimeOptions]
        super().__init__(EngineOpener(options, FEATURES), viewer=None)

    @classmethod
    def from_options(cls, options: RuntimeOptions) -> Self:
        """Return a new runtime with these options. It opens on first use."""
        runtime = cls()
        runtime.configure(options)
        return runtime

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @access("viewer")
    async def open(self) -> None:
        """Open the store now, and start on unfinished runs."""
        await self._opener.engine()

    @access("viewer")
    async def close(self, grace: float | None = 10) -> None:
        """Start nothing new, and give running tools this many seconds. Unfinished runs go on at the next opening."""
        check_amount("grace", grace, error=InvalidInput)
        if self._viewer is None:
            await self._opener.close(math.inf if grace is None else grace)

    @access("host")
    async def wait_closed(self) -> None:
        """Open the runtime, and wait until something else closes it. If an error ends it, that error is raised."""
        await self._opener.wait_closed()

    @access("viewer")
    def as_caller(self, caller: Caller | str) -> Self:
        """Return a view of this runtime that is limited to what a caller may see and do. Closing it does nothing."""
        return self._view_for(caller_of(caller))

    @access("viewer")
    def has_role(self, role: Role) -> bool:
        """Return whether this view's caller has the role or a higher one. The host has every role."""
        check_choice("role", role, Role, InvalidInput)
        return has_role(self._viewer, role)

    @access("viewer")
    def require_role(self, role: Role, action: str) -> None:
        """Raise `NotAllowed` unless `has_role` is true. `action` completes the message "ann may not ..."."""
        check_choice("role", role, Role, InvalidInput)
        require_role(self._viewer, role, action)

    @property
    @access("host", "read the runtime's options")
    def options(self) -> RuntimeOptions:
        """The runtime's checked arguments."""
        return self._opener.settings

    @access("host", "change the runtime's options")
    def configure(self, options: RuntimeOptions) -> None:
        """Replace the runtime's options before its first use. Raises `RuntimeUnavailable` once it is open."""
        if not isinstance(options, RuntimeOptions):
            raise DefinitionError(f"This takes RuntimeOptions, not a {type(options).__name__}. Start from rt.options.")
        self._opener.configure(options)

    # Services

    @access("viewer")
    def service(self, service: type[S]) -> S:
        """Return a feature's service, which acts for the same caller as this runtime or view."""
        if not (isinstance(service, type) and issubclass(service, Service)) or issubclass(service, AsyncRuntime):
            raise InvalidInput(f"service takes a feature's subclass of Service, not {service!r:.80}.")
        return service(self._opener, self._viewer)

    @property
    @access("viewer")
    def uploads(self) -> AsyncUploadService:
        """Keep files for a day, for a later run to attach."""
        return self.service(AsyncUploadService)

    @property
    @access("viewer")
    def memory(self) -> AsyncMemoryService:
        """Add, search, list and forget what is remembered."""
        return self.service(AsyncMemoryService)

    @property
    @access("viewer")
    def learning(self) -> "AsyncLearningService":
        """Propose, review and roll back changes to skills."""
        from backstay.learning.service import AsyncLearningService

        return self.service(AsyncLearningService)

    @property
    @access("viewer")
    def skills(self) -> "AsyncSkillService":
        """List skills, and write those that are kept in the store."""
        from backstay.learning.skill_service import AsyncSkillService

        return self.service(AsyncSkillService)

    @property
    @access("viewer")
    def agents(self) -> "AsyncAgentService":
        """List agents, and make and edit those that are kept in the store."""
        from backstay.agents.service import AsyncAgentService

        return self.service(AsyncAgentService)

    @property
    @access("viewer")
    def schedules(self) -> "AsyncScheduleService":
        """Start agents at set times."""
        from backstay.schedules.service import AsyncScheduleService

        return self.service(AsyncScheduleService)

    @property
    @access("viewer")
    def users(self) -> AsyncUserService:
        """Add and revoke the people who may use the server."""
        return self.service(AsyncUserService)

    @property
    @access("viewer")
    def operations(self) -> "AsyncOperationService":
        """Watch the queue, read tracebacks, and resume or cancel many runs at once."""
        from backstay.operations.service import AsyncOperationService

        return self.service(AsyncOperationService)

    # Running

    @access("member", "start a run")
    async def run(
        self,
        agent: Agent[T],
        prompt: Any,
        *,
        run_id: str | None = None,
        thread: str | None = None,
        caller: Who = None,
        context: Any = None,
        attachments: Iterable[Attachable] = (),
        skill: str | None = None,
        client_tools: Iterable[ClientTool | Mapping[str, Any]] = (),
        model: Models | None = None,
        budget: Budget | None = None,
        approval: Mode | None = None,
        group: str | None = None,
        if_busy: IfBusy = "queue",
        detached: bool = False,
        restart: bool = False,
        create_thread: bool = True,
    ) -> Run[T]:
        """Start a run as `start` does, and return it once it has ended or waits."""
        started = await self.start(
            agent,
            prompt,
            run_id=run_id,
            thread=thread,
            caller=caller,
            context=context,
            attachments=attachments,
            skill=skill,
            client_tools=client_tools,
            model=model,
            budget=budget,
            approval=approval,
            group=group,
            if_busy=if_busy,
            detached=detached,
            restart=restart,
            create_thread=create_thread,
        )
        return await self.wait(started)

    @access("member", "start a run")
    async def start(
        self,
        agent: Agent[T],
        prompt: Any,
        *,
        run_id: str | None = None,
        thread: str | None = None,
        caller: Who = None,
        context: Any = None,
        attachments: Iterable[Attachable] = (),
        skill: str | None = None,
        client_tools: Iterable[ClientTool | Mapping[str, Any]] = (),
        model: Models | None = None,
        budget: Budget | None = None,
        approval: Mode | None = None,
        group: str | None = None,
        if_busy: IfBusy = "queue",
        detached: bool = False,
        restart: bool = False,
        create_thread: bool = True,
    ) -> Run[T]:
        """Store a run, and return it without waiting. If `run_id` is known already, that run is returned.

        `prompt` is text for an agent, and for a workflow its input.
        `thread` continues a conversation, or names a new one, which without `create_thread` raises `NotFound`.
        `model` and `budget` override the agent's for this run.
        `approval` is a mode that applies as well as the agent's own. `skill` is loaded from the start.
        `client_tools` are carried out by the caller, if the agent has `ClientTools`.
        With `if_busy="overtake"`, it passes the same caller's runs that wait, whose calls it may withdraw.
        Inside a tool, the run belongs to the enclosing run, unless it is `detached`.
        If a handoff has left the thread with another agent, the run goes to that one, unless it is to `restart`.
        """
        return await submission.start(
            await self._engine(),
            self._viewer,
            agent,
            prompt,
            run_id=run_id,
            thread=thread,
            caller=caller,
            context=context,
            attachments=attachments,
            skill=skill,
            client_tools=client_tools,
            model=model,
            budget=budget,
            approval=approval,
            group=group,
            if_busy=if_busy,
            detached=detached,
            restart=restart,
            create_thread=create_thread,
        )

    @access("viewer")
    async def wait(self, id: str | Run[T], timeout: float | None = None, *, until: Until = "wait") -> Run[T]:
        """Return the run once it has ended or waits, whichever process drives it.

        With `until="person"`, only an approval or a client tool counts as a wait. With `until="end"`, none does.
        """
        check_choice("until", until, Until, InvalidInput)
        check_amount("timeout", timeout, error=InvalidInput)
        engine = await self._engine()
        run = id if isinstance(id, Run) and self._viewer is None else await self._find_run(id)
        read_run = queries.run_reader(engine, self._viewer, id, waited=True)
        return await run_waiter.wait(engine, run.id, run.thread, read_run, timeout, until)

    @access("viewer")
    async def get(self, id: str | Run[T]) -> Run[T]:
        """Return a run as it is now, without waiting."""
        engine = await self._engine()
        return await engine.store.read(queries.run_reader(engine, self._viewer, id))

    @access("viewer")
    async def events(self, id: str | Run[Any], after: int = 0, *, follow: bool = True) -> AsyncIterator[Event]:
        """Yield the run's events after that event id, live, until it has ended or waits. See `backstay.events`.

        With `follow=False`, yield only the events that are stored so far.
        """
        engine = await self._engine()
        after = whole_number("after", after, 0, _MAX_POSITION)
        record = await self._find_run(id)
        if follow:
            async for event in event_stream.follow(engine.store, engine.feeds.get(record.thread), record, after):
                yield event
        else:
            for event in await engine.store.read(lambda db: queries.events_so_far(db, record, after)):
                yield event

    @access("member", "start a run")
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
        """Run the agent on each prompt, and return the runs in the same order.

        Called again with the same `group`, it skips what completed, resumes the rest, and starts what is new.
        """
        engine = await self._engine()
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

    @access("member", "steer a run")
    async def send(self, id: str | Run[Any], text: str) -> None:
        """Give a run a message, which the model reads at its next step. Raises `RunAlreadyEnded` if it is too late."""
        engine = await self._engine()
        parts = inputs.prompt(text)
        record = await self._find_run(id)
        require_own(self._viewer, record.caller, "steer a run")
        await operations.send(engine, record, parts)

    @access("member", "cancel a run")
    async def cancel(self, id: str | Run[T]) -> Run[T]:
        """End a run with its subagents and inner runs, from any process. No call starts after this returns."""
        engine = await self._engine()
        record = await self._find_run(id)
        await operations.cancel(engine, record, self._viewer, queries.run_reader(engine, self._viewer, id))
        return await self.get(id)

    @access("member", "resume a run")
    async def resume(
        self,
        id: str | Run[T],
        *,
        budget: Budget | None = None,
        model: Models | None = None,
        rebind: bool = False,
        wait: bool = True,
    ) -> Run[T]:
        """Continue a thread's latest run if it stopped or failed, or drive an unfinished one, and wait for it.

        `budget` overrides the fields that it gives, and counts what the run has used so far. With `rebind`, the
        run gives up the policy and the spend limits that it was accepted under, and takes this runtime's.
        With `wait=False`, the run is returned at once.
        """
        if rebind:
            require_host(self._viewer, "rebind a run")
        engine = await self._engine()
        await operations.resume(engine, await self._find_run(id), inputs.budget(budget), model, rebind=rebind)
        if wait and engine.settings.drive != "none":
            return await self.wait(id)
        return await self.get(id)

    @access("admin", "list the tenant's waits")
    async def waits(
        self, *, key: str | None = None, tenant: str | None = None, limit: int = 1000, after: str | None = None
    ) -> list[KeyedWait]:
        """Return a tenant's calls that wait under a key, in the order of their keys, or only the one with this `key`.

        For the next page, give the last key as `after`.
        """
        whose, limit = self._tenant(tenant), whole_number("limit", limit, 1)
        key, after = (None if each is None else check_label("A key", each) for each in (key, after))
        return await self._read(lambda db: listed_waits(db, whose, key=key, after=after, limit=limit))

    @access("member", "resolve a call")
    async def resolve(
        self, key: str, result: Any = None, *, error: str | None = None, tenant: str | None = None
    ) -> Resolution:
        """Give the deferred call that waits under `key` its result, or fail it with `error`, from any process.

        Returns "delivered", "kept" if no call waits for it yet, "duplicate" if the key has had a result, or "late".
        Raises `InvalidInput`, and leaves the call waiting, if the result does not fit its type.
        """
        resolved = resolutions.resolved_entry(result, error, self._viewer)
        delivery = Delivery(self._tenant(tenant), check_label("A key", key), resolved)
        return await operations.resolve(await self._engine(), delivery)

    # Approvals

    @access("viewer")
    async def approvals(
        self,
        run: str | Run[Any] | None = None,
        *,
        limit: int = inputs.MAX_PAGE,
        after: str | None = None,
        start: int | None = None,
    ) -> list[Approval]:
        """Return the pending approvals, oldest first. For the next page, give the last id as `after`.

        Given a run, return all that it and its subagents have asked, with their decisions. With `start`, return only
        `limit` of those, from that index on.
        """
        service = self._approvals()
        limit = whole_number("limit", limit, 1)
        if run is None:
            return await self._read(lambda db: service.pending(db, limit, after))
        if start is None:
            return await self._read(lambda db: service.history(db, _id(run)))
        first = whole_number("start", start, 0, _MAX_POSITION)
        return await self._read_run(run, lambda db, record: queries.approval_page(db, record, first, limit))

    @access("viewer")
    async def approval(self, id: str | Approval) -> Approval:
        """Return one approval as it is now, whether it is pending or decided."""
        service = self._approvals()
        return await self._read(lambda db: approval_view(db, service.find(db, _id(id))))

    @access("viewer")
    async def may_approve(self, approvals: Iterable[str | Approval]) -> list[bool]:
        """Return, for each approval, whether this view's caller may approve or answer it."""
        service = self._approvals()
        ids = [_id(each) for each in inputs.listed(approvals)]
        return await self._read(lambda db: [service.may_approve(db, service.find(db, id)) for id in ids])

    @access("viewer")
    async def approval_contexts(self, approvals: Iterable[str | Approval]) -> list[ApprovalContext]:
        """Return, for each approval, the request that led to it, and what its caller has said since."""
        service = self._approvals()
        ids = [_id(each) for each in inputs.listed(approvals)]
        return await self._read(lambda db: contexts_of(db, [service.find(db, id).run for id in ids]))

    @access("viewer")
    async def pending_calls(self, id: str | Run[Any]) -> dict[str, str]:
        """Return the ids of the run's own calls that wait for a decision, by the ids of their approvals."""
        return await self._read_run(id, queries.pending_calls)

    @access("member", "decide approvals")
    async def approve(
        self, id: str | Approval, *, by: Who = None, args: Mapping[str, Any] | None = None, grant: bool | str = False
    ) -> Approval:
        """Let a call run, with all its arguments replaced by `args` if given.

        `grant=True` also allows the tool for the rest of the thread, and a string allows commands with that prefix.
        """
        return await self._decide(id, decisions.approving_decision(self._decider(by), args, grant))

    @access("member", "decide approvals")
    async def deny(self, id: str | Approval, *, by: Who = None, reason: str = "") -> Approval:
        """Refuse a call or a question. The model reads the reason."""
        return await self._decide(id, Decision("denied", self._decider(by), inputs.text("A reason", reason)))

    @access("member", "decide approvals")
    async def answer(self, id: str | Approval, value: Any, *, by: Who = None) -> Approval:
        """Answer a question, or say with True or False whether an interrupted call happened."""
        answer = pydantic_core.from_json(stored_json("The answer", value))
        return await self._decide(id, Decision("answered", self._decider(by), answer=answer))

    @access("viewer")
    async def grants(self, thread: str) -> list[Grant]:
        """Return the grants that let calls in a thread run without asking."""
        return await self._read(lambda db: grants.of_thread(db, find_thread(db, thread, self._viewer).id))

    @access("member", "revoke a grant")
    async def revoke(self, id: str | Grant, *, by: Who = None) -> None:
        """End a grant. Later calls ask again."""
        engine = await self._engine()
        decider = self._decider(by)
        await engine.writer.change(
            None, lambda change: self._approvals().revoke(change, _id(id), decider), locks=[_id(id)]
        )

    @access("member", "give feedback")
    async def feedback(
        self, id: str | Run[Any], *, score: float | None = None, correction: str | None = None, by: Who = None
    ) -> "Outcome":
        """Say how a run went: a score from 0 to 1, what it should have done, or both."""
        from backstay.learning.service import feedback

        rater = acting_or_none(self._viewer, by)
        return await feedback(await self._engine(), self._viewer, _id(id), score=score, correction=correction, by=rater)

    # Actions and undo

    @access("viewer")
    async def actions(
        self, id: str | Run[Any] | None = None, *, target: str | None = None, limit: int = 1000
    ) -> list[Action]:
        """Return a run's actions with its subagents', oldest first, or else the latest `limit` of all runs.

        `target` is a place's name, a glob or a folder.
        """
        run = None if id is None else _id(id)
        return await undo_service.actions(await self._engine(), self._viewer, run, target, limit)

    @access("viewer")
    async def diff(self, id: str | Run[Any] | Action) -> list[UndoItem]:
        """Return what a run or an action changed, place by place. It is not redacted."""
        return await undo_service.diff(await self._engine(), self._viewer, _id(id))

    @access("host")
    async def last_changed(self, verb: ChangeUse = "undo", *, thread: str | None = None) -> str | None:
        """Return the id of the latest recent run that has something to "diff", "undo" or "redo", or None."""
        return await undo_service.last_changed(await self._engine(), verb, thread)

    @access("member", "undo or redo")
    async def undo(
        self,
        id: str | Run[Any] | Action,
        *,
        dry_run: bool = False,
        skip: Places = (),
        force: Places = (),
        by: Who = None,
        expect: str | None = None,
    ) -> UndoReport:
        """Take back an action, or all of a run's, newest first. On a conflict nothing changes: see `UndoConflict`.

        `skip` and `force` name places to leave or to overwrite. True means all those that are in conflict.
        With a dry run's `digest` as `expect`, it is a conflict unless it would still do exactly what that showed.
        """
        return await undo_service.undo(
            await self._engine(),
            self._viewer,
            _id(id),
            "undo",
            dry_run=dry_run,
            skip=skip,
            force=force,
            by=by,
            expect=expect,
        )

    @access("member", "undo or redo")
    async def redo(
        self,
        id: str | Run[Any] | Action,
        *,
        dry_run: bool = False,
        skip: Places = (),
        force: Places = (),
        by: Who = None,
        expect: str | None = None,
    ) -> UndoReport:
        """Reverse an undo, and bring back what it overwrote. Compensations are not redone."""
        return await undo_service.undo(
            await self._engine(),
            self._viewer,
            _id(id),
            "redo",
            dry_run=dry_run,
            skip=skip,
            force=force,
            by=by,
            expect=expect,
        )

    @access("member", "undo or redo")
    async def rewind(
        self,
        id: str | Run[Any],
        *,
        dry_run: bool = False,
        skip: Places = (),
        force: Places = (),
        by: Who = None,
        expect: str | None = None,
    ) -> UndoReport:
        """Undo a run and the later ones of its thread, and take them out of the model's context."""
        return await undo_service.undo(
            await self._engine(),
            self._viewer,
            _id(id),
            "rewind",
            dry_run=dry_run,
            skip=skip,
            force=force,
            by=by,
            expect=expect,
        )

    @access("viewer")
    async def undo_options(self, id: str | Run[Any]) -> UndoOptions:
        """Return which of a run's actions this view's caller can undo or redo, and whether they can rewind to it."""
        return await undo_options(await self._engine(), self._viewer, _id(id))

    @access("member", "fork a thread")
    async def fork(self, id: str | Run[Any], *, thread: str | None = None) -> str:
        """Make a thread that has the conversation up to just before this run, and return its id."""
        return await undo_service.fork(await self._engine(), self._viewer, _id(id), thread)

    @access("viewer")
    async def files(self, thread: str, *, limit: int = 1000, after: str | None = None) -> "list[File]":
        """Return the files that a thread's runs wrote, unless that was undone, in the order of their paths.

        For the next page, give the last path as `after`.
        """
        return await undo_service.files(await self._engine(), self._viewer, thread, limit, after)

    @access("viewer")
    async def read_file(self, thread: str, path: str) -> bytes:
        """Return the bytes of one of a thread's `files`, as the thread last left it."""
        return await undo_service.read_file(await self._engine(), self._viewer, thread, path)

    @access("host", "write to this machine's files")
    async def checkout(self, id: str | Run[Any], folder: str | os.PathLike[str]) -> list[str]:
        """Write the files as they were when a run started into a new folder, and return the paths left out."""
        return await undo_service.checkout(await self._engine(), _id(id), folder)

    @access("host", "remove this machine's files")
    async def gc(self) -> int:
        """Drop the file contents that are past their retention, and return the bytes freed."""
        return await undo_service.gc(await self._engine())

    # Reading runs

    @access("viewer")
    async def runs(
        self,
        *,
        thread: str | None = None,
        agent: str | None = None,
        status: Status | str | None = None,
        search: str = "",
        reason: str | None = None,
        since: date | None = None,
        until: date | None = None,
        caller: Who = None,
        group: str | None = None,
        parent: str | None = None,
        limit: int = 1000,
        before: str | None = None,
        everyone: bool = False,
    ) -> list[Run]:
        """Return runs, newest first. For the next page, give the last id as `before`.

        A subagent's runs are listed only under their `parent`. With `everyone`, here and in `threads` and `usage`,
        an admin's view covers their whole tenant. `since` and `until` bound when a run started. `search` keeps the
        runs with all its words at the start of their prompt, or in the name of their agent or caller.
        """
        engine = await self._engine()
        whose = acting_or_none(self._viewer, caller)
        sift = RunFilter.checked(since, until, reason, search)
        where = {"thread": thread, "parent": parent, "before": before, "agent": agent, "status": status, "group": group}
        return await self._read(
            lambda db: listings.runs_of(db, engine, self._viewer, whose, limit, everyone, sift, **where)
        )

    @access("viewer")
    async def details(self, runs: Iterable[str | Run[Any]]) -> list[RunDetails]:
        """Return, for each run, its model and skill, its versions in forks, and its undos, redos and rewinds."""
        engine = await self._engine()
        ids = [_id(each) for each in inputs.listed(runs)]
        return await self._read(lambda db: run_details.of_runs(db, engine, self._viewer, ids))

    @access("viewer")
    async def timeline(self, id: str | Run[Any], *, limit: int | None = None) -> list[TimelineStep]:
        """Return a run's steps in order, each with its duration and cost. With `limit`, return only the first ones."""
        count = _MAX_POSITION if limit is None else whole_number("limit", limit, 1, _MAX_POSITION)
        engine = await self._engine()
        run = await self._find_run(id)
        thread = await self._read(lambda db: find_thread(db, run.thread, None))
        return await timeline.first_steps(engine.store, thread, run, count)

    @access("viewer")
    async def prompt(self, id: str | Run[Any], step: int | None = None) -> Prompt:
        """Return exactly what the model saw at a step of a run, by default its last. It is not redacted.

        Through `as_caller` it lacks what hooks keep from the caller.
        """
        engine = await self._engine()
        return await prompt_at(engine.store, await self._find_run(id), step, exact=self._viewer is None)

    @access("host")
    async def request(self, id: str | Run[Any]) -> RunRequest:
        """Return the context, the model and the budget that a run was given. They are not redacted."""
        return await self._read_run(id, queries.request_of)

    @access("host")
    async def sent_messages(self, id: str | Run[Any]) -> list[str]:
        """Return the text of each message that was sent to a run, before hooks and without redaction."""
        return await self._read_run(id, queries.sent_messages)

    @access("host")
    async def reply_calls(self, id: str | Run[Any], event: int) -> list[Call]:
        """Return the tool calls of the run's `Replied` event with that id, as the model wrote them.

        The call by which a model gives a structured answer is left out.
        """
        position = whole_number("event", event, 1, _MAX_POSITION)
        return await self._read_run(id, lambda db, run: queries.reply_calls(db, run, position))

    @access("host")
    async def complete_id(self, kind: IdKind, start: str) -> str:
        """Return the id of the run, thread, approval or memory that starts so. If there is none, return `start`.

        Only an id that Backstay made can be shortened, to four digits or more: `ticket-4` is not short for
        `ticket-42`. Raises `InvalidInput` if several ids start so.
        """
        return await self._read(lambda db: queries.complete_id(db, kind, start))

    # Spend

    @access("viewer")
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
        """Return what was spent from `since` up to `until`, to the quarter hour, deleted threads included."""
        time_zone = zone(tz)
        whose = acting_or_none(self._viewer, caller)
        agent = None if agent is None else full_id(agent, None)
        group = None if group is None else full_id(group, None)
        start = inputs.timestamp(since, time_zone)
        end = inputs.timestamp(until, time_zone)
        whole_tenant = listings.covers_tenant(self._viewer, everyone)
        return await self._read(
            lambda db: usage.report(ledger.rows(db, start, end, whose, agent, group, whole_tenant), time_zone)
        )

    @access("viewer")
    async def limits(self, *, everyone: bool = False) -> list[LimitStatus]:
        """Return the spend limits that bind this view's caller, with what is used of each.

        With `everyone`, an admin also gets the limits per caller of everyone in their tenant who has spent under them.
        """
        whole_tenant = listings.covers_tenant(self._viewer, everyone)
        engine = await self._engine()
        options = self._opener.settings
        return await engine.store.read(lambda db: spend.limit_statuses(db, options, self._viewer, whole_tenant))

    @access("host")
    async def add_usage(
        self,
        *,
        agent: str,
        model: str,
        at: date | None = None,
        caller: Who = None,
        steps: int = 0,
        tool_calls: int = 0,
        input_tokens: int = 0,
        output_tokens: int = 0,
        usd: float = 0,
    ) -> None:
        """Record spend that happened outside any run, by default now. It counts in `usage` and towards the limits."""
        used = Usage(
            input_tokens=input_tokens, output_tokens=output_tokens, usd=usd, steps=steps, tool_calls=tool_calls
        )
        payer = acting(self._viewer, caller)
        when = inputs.timestamp(at, UTC)
        await self._write(lambda db: spend.add_usage(db, used, agent=agent, model=model, caller=payer, at=when))

    # The store

    @access("viewer")
    async def status(self) -> RuntimeStatus:
        """Return how many runs there are of each status, and what this runtime is driving."""
        engine = await self._engine()
        status = await engine.store.read(lambda db: listings.status(db, engine, self._viewer))
        return status if self._viewer else dataclasses.replace(status, worker=engine.store.owner)

    @access("viewer")
    async def ping(self) -> None:
        """Raise `StoreError` unless the store answers. It is cheap enough for a health check."""
        await self._read(queries.ping)

    @access("host")
    async def check_store(self) -> None:
        """Run the store's own integrity check, and raise `StoreError` if it fails."""
        engine = await self._engine()
        await engine.store.check()

    # Threads

    @access("viewer")
    async def threads(
        self,
        *,
        caller: Who = None,
        search: str = "",
        limit: int = 1000,
        before: str | None = None,
        everyone: bool = False,
    ) -> list[Thread]:
        """Return threads, newest first. For the next page, give the last id as `before`.

        `search` keeps those with all its words in their title or at the start of a prompt.
        """
        engine = await self._engine()
        whose = acting_or_none(self._viewer, caller)
        return await listings.threads_of(
            engine.store, self._viewer, whose, search=search, limit=limit, before=before, everyone=everyone
        )

    @access("viewer")
    async def thread(self, id: str) -> Thread:
        """Return one thread."""
        return await self._read(lambda db: thread_view(db, find_thread(db, id, self._viewer)))

    @access("viewer")
    async def thread_choices(self, thread: str) -> RunChoices:
        """Return the agent, model and skill of a thread's latest run, or of the run that it was forked before."""
        engine = await self._engine()
        return await self._read(lambda db: run_details.choices_of_thread(db, engine, self._viewer, thread))

    @access("viewer")
    async def messages(self, thread: str) -> list[Message]:
        """Return the whole conversation, neither compacted nor redacted, without what hooks keep from its caller."""
        return await conversations.messages(await self._engine(), self._viewer, thread)

    @access("viewer")
    async def message_page(self, thread: str, *, limit: int = 50, before: int | None = None) -> list[ThreadMessage]:
        """Return the last of a thread's `messages`, newest first. For the next page, `before` is the last index."""
        limit = whole_number("limit", limit, 1, _MAX_POSITION)
        before = None if before is None else whole_number("before", before, 0, _MAX_POSITION)
        engine = await self._engine()
        record = await engine.store.read(lambda db: find_thread(db, thread, self._viewer))
        return await queries.message_page(engine.store, record, limit, before)

    @access("member", "make a thread")
    async def create_thread(
        self, *, history: Iterable[Message | Mapping[str, Any]] = (), id: str | None = None, caller: Who = None
    ) -> str:
        """Make a thread and return its id. `history` takes Backstay's messages, or Chat Completions dicts."""
        return await conversations.create(await self._engine(), acting(self._viewer, caller), id, history)

    @access("member", "rename a thread")
    async def rename(self, thread: str, title: str) -> None:
        """Give a thread a title, in place of the start of its first prompt."""
        await self._write(lambda db: titles.rename(db, find_thread(db, thread, self._viewer), title), locks=())

    @access("member", "compact a thread")
    async def compact(self, thread: str, focus: str = "") -> None:
        """Have the thread's older turns summarised before its next request. `focus` says what matters most."""
        await conversations.compact(await self._engine(), self._viewer, thread, focus)

    @access("viewer")
    async def export(self, thread: str, to: str | os.PathLike[str] | None = None, *, exact: bool = False) -> str:
        """Return the thread's entries as JSON Lines, redacted unless `exact`. The host can also write them to `to`.

        Only the host's exact export has what hooks keep from the caller.
        """
        return await conversations.export(await self._engine(), self._viewer, thread, to=to, exact=exact)

    @access("member", "delete a thread")
    async def delete(self, thread: str) -> None:
        """Remove a thread for good, and free its space. Its spend stays counted, and its run ids stay used."""
        await conversations.delete(await self._engine(), self._viewer, thread)

    @access("admin", "erase a person")
    async def erase(self, caller: Caller | str, *, dry_run: bool = False, shared: bool = False) -> Erasure:
        """Cancel a person's runs, and remove all that is stored about them for good. Their spend stays, under an alias.

        With `shared`, the host also deletes the threads in which both they and others have runs.
        """
        whom = self._in_own_tenant(caller)
        return await erase(await self._engine(), self._viewer, whom, dry_run=dry_run, shared=shared)

    # Shared by the methods above

    async def _find_run(self, id: str | Run[Any]) -> RunRecord:
        return await self._read(lambda db: find_run(db, _id(id), self._viewer))

    async def _read_run(self, id: str | Run[Any], query: Callable[[Connection, RunRecord], T]) -> T:
        return await self._read(lambda db: query(db, find_run(db, _id(id), self._viewer)))

    def _approvals(self) -> ApprovalService:
        options = self._opener.settings
        return ApprovalService(policy=options.policy, viewer=self._viewer, agents=options.agents)

    def _decider(self, by: Who) -> Caller:
        return decisions.decider(acting_or_none(self._viewer, by))

    async def _decide(self, id: str | Approval, decision: Decision) -> Approval:
        return await operations.decide(await self._engine(), self._approvals(), _id(id), decision)


def _id(given: str | Run[Any] | Approval | Grant | Action) -> str:
    return given.id if isinstance(given, Run | Approval | Grant | Action) else given
