"""The operations that both write to the store and set this process driving: start, cancel, resume, decide, resolve."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from backstay.core.agent import Agent
from backstay.core.budget import Budget
from backstay.core.caller import Caller
from backstay.core.errors import DefinitionError, InvalidInput, WaitTimeout
from backstay.core.messages import Content
from backstay.core.model import Models
from backstay.core.signature import Shape
from backstay.core.tool import Tool
from backstay.engine import inner_runs, resolutions, resumption, revocations, transitions
from backstay.engine.access import find_run
from backstay.engine.decisions import ApprovalService, Decision, find_tool
from backstay.engine.engine import Engine
from backstay.engine.resolutions import Delivery, Resolution
from backstay.engine.run_waiter import wait
from backstay.engine.transitions import JournalWrite, Submission
from backstay.engine.views import Approval, Run, root_of
from backstay.journal import entries as e
from backstay.journal import holds, leases, runs, threads, waits
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.models import describe

# How long `cancel` waits for the run to end, so that it can return the ended run. Its owner may be frozen.
_CANCEL_PATIENCE = 5


async def start(
    engine: Engine,
    agent: Agent,
    model: Models | None,
    new: Submission,
    *,
    new_thread: bool,
    outer: inner_runs.OuterRun | None = None,
) -> Run:
    """Submit a run, assign it to this process, and return its view. `outer` is the run that it is made inside."""
    dispatcher = engine.dispatcher
    if agent.stored_version is None:
        dispatcher.agents[agent.name] = engine.settings.agents.get(agent.name, agent)
    has_slot = False
    is_claimed = False

    def submit(change: JournalWrite) -> tuple[RunRecord, Run, list[RunRecord]]:
        nonlocal is_claimed
        revocations.check(change.db, new.body.caller)
        record = inner_runs.submit(change, outer, new) if outer else transitions.submit(change, new)
        found = threads.find(change.db, new.thread)
        is_claimed = bool(has_slot and change.touched and found and found.run == new.run and not found.owner)
        if is_claimed and found:
            threads.set_owner(change.db, found.key, engine.store.owner)  # Otherwise another worker could take it.
        shape = agent.output_format if record.agent == agent.name else None
        return record, engine.view(change.db, record, shape), change.halted

    async def accept() -> Run:
        nonlocal has_slot
        has_slot = engine.settings.drive != "none" and dispatcher.can_start_now
        locks = [new.thread, new.run]
        with dispatcher.reserving(1 if has_slot else 0):
            record, run, halted = await engine.writer.change(None if new_thread else new.thread, submit, locks=locks)
        dispatcher.wind_down(halted)
        if record.id == new.run:
            dispatcher.assign(record, agent, model)
        else:  # The prompt has steered another run, which keeps its own agent and model.
            dispatcher.assign(record)
        if is_claimed and record.thread not in dispatcher.driving:  # The slot has gone meanwhile.
            dispatcher.release(record.thread)
        return run

    return await engine.tasks.shielded(accept())


async def send(engine: Engine, record: RunRecord, parts: tuple[Content, ...]) -> None:
    """Give a run a message, and assign the run to this process if that ends its wait."""

    def write(change: JournalWrite) -> tuple[tuple[RunRecord, Agent | None] | None, list[RunRecord]]:
        was_waiting = runs.status(change.db, root_of(record.id)) == "waiting"
        transitions.steer(change, record, parts)
        return _woken_root(engine, change, record.id) if was_waiting else None, change.halted

    async def accept() -> None:
        woken, halted = await engine.writer.change(record.thread, write)
        engine.dispatcher.wind_down(halted)
        if woken:
            root, agent = woken
            engine.dispatcher.assign(root, agent)

    await engine.tasks.shielded(accept())


async def cancel(engine: Engine, record: RunRecord, by: Caller | None, view: Callable[[Connection], Run]) -> None:
    """Halt a run and drive it to its end. Wait a few seconds for that, unless called from inside a run."""
    await halt(engine, record, by)
    if not engine.dispatcher.calling_thread():
        with contextlib.suppress(WaitTimeout):
            await wait(engine, record.id, record.thread, view, _CANCEL_PATIENCE)


async def halt(engine: Engine, record: RunRecord, by: Caller | None) -> None:
    """Cancel a run, and begin to drive it to its end."""

    def write(change: JournalWrite) -> tuple[RunRecord, Agent | None, list[RunRecord]]:
        why = e.Halted("cancelled", "cancelled", "It was cancelled.", by)
        resumption.drop_held(change, find_run(change.db, record.id, None))
        transitions.halt(change, find_run(change.db, record.id, None), why)
        return *_root(engine, change.db, record.id), change.halted

    async def accept() -> None:
        root, agent, halted = await engine.writer.change(record.thread, write)
        engine.dispatcher.wind_down(halted)
        if record.parent:
            engine.dispatcher.assign(root, agent)

    await engine.tasks.shielded(accept())


async def resume(
    engine: Engine, record: RunRecord, budget: Budget | None, model: Models | None, *, rebind: bool = False
) -> None:
    """Reopen a stopped, failed or held run, with a new budget or model if given, and assign it to this process."""
    dispatcher = engine.dispatcher
    drives = engine.settings.drive != "none"
    agent = await engine.store.read(lambda db: dispatcher.agent_of(record.id, record, db))
    resumed = e.Resumed(budget, stored_model(engine, model))

    if record.restored and await _resume_restored(engine, record, agent):
        return

    def reopen(change: JournalWrite) -> tuple[RunRecord, list[RunRecord]]:
        is_driven = leases.is_held(engine.store, change.thread(record.thread).owner)
        current = find_run(change.db, record.id, None)
        transitions.resume(change, current, resumed, is_driven=is_driven)
        revocations.check(change.db, current.caller)
        if current.enclosure and current.status not in runs.UNFINISHED:
            inner_runs.check_not_cancelled(change, current.enclosure.run)
        released = resumption.release(change, current)
        terms = resumption.renew_terms(change, current, dispatcher.terms, rebind=rebind, is_driven=is_driven)
        if budget:
            resumption.pass_budget_inwards(change, current, budget)
        if drives and terms.policy and not is_driven:
            dispatcher.claims.note_missing_policy(
                change.db, current.thread, change.state(current.thread).runs[current.id]
            )
        if drives and agent is None:
            raise DefinitionError(f"Run {record.id} needs agent {record.agent!r}. Give it to the runtime, in agents=.")
        if (
            drives
            and model is None
            and not dispatcher.assignments.can_drive(change.state(record.thread).runs[record.id], change.db)
        ):
            raise DefinitionError(f"Run {record.id} has a model with its own key or headers. Give it again, as model=.")
        return find_run(change.db, record.id, None), released

    async def accept() -> None:
        reopened, released = await engine.writer.change(record.thread, reopen)
        dispatcher.assign(reopened, agent, model)
        for inner in released:
            dispatcher.assign(inner)

    await engine.tasks.shielded(accept())


async def _resume_restored(engine: Engine, record: RunRecord, agent: Agent | None) -> bool:
    """Release what a backup holds for a run that had ended. Return whether that is all that resuming it means."""

    def release(change: JournalWrite) -> tuple[bool, str | None, list[RunRecord]]:
        if job := resumption.release_job(change, record.thread):
            if change.thread(record.thread).agent != threads.ANY_AGENT and agent is None:
                raise DefinitionError(f"The undo needs agent {record.agent!r}. Give it to the runtime, in agents=.")
            return True, job, []
        if record.status in ("stopped", "failed") or holds.find(change.db, record.id) is None:
            return False, None, []
        return True, None, resumption.release(change, record)

    async def accept() -> bool:
        is_all, job, released = await engine.writer.change(record.thread, release)
        for inner in released:
            engine.dispatcher.assign(inner)
        if job:
            await asyncio.wait([engine.dispatcher.drive_to_end(record.thread, job)])
        return is_all

    return await engine.tasks.shielded(accept())


async def decide(engine: Engine, service: ApprovalService, approval: str, decision: Decision) -> Approval:
    """Record a decision, assign the run to this process, and return the decided approval."""
    record = await engine.store.read(lambda db: service.find(db, approval))

    def tool_of(db: Connection, agents: list[str], name: str) -> Tool | None:
        _, top = _root(engine, db, record.run)
        return find_tool(top, agents, name, engine.settings.agents)

    def write(change: JournalWrite) -> tuple[Approval, RunRecord, Agent | None]:
        decided = service.decide(change, approval, decision, functools.partial(tool_of, change.db))
        return decided, *_woken_root(engine, change, decided.run)

    async def accept() -> Approval:
        decided, root, agent = await engine.writer.change(record.thread, write)
        engine.dispatcher.assign(root, agent)
        return decided

    return await engine.tasks.shielded(accept())


async def resolve(engine: Engine, delivery: Delivery) -> Resolution:
    """Record a deferred call's result, assign its run to this process, and return what became of the result."""
    seen = await engine.store.read(lambda db: waits.find(db, delivery.tenant, delivery.key))
    is_unaddressed = delivery.resolved.by is None and not delivery.tenant and not (seen and seen.run)
    if is_unaddressed and (tenant := await engine.store.read(lambda db: waits.tenant_awaiting(db, delivery.key))):
        # It is not delivered, since it may be an early result for someone else who has the same key.
        raise InvalidInput(
            f"No tenant was given, and the key {delivery.key!r} belongs to a call of the tenant {tenant!r}. Nothing "
            "was stored. Resolve it again with tenant=, or --tenant on the command line."
        )

    def shape_of(db: Connection, run: str, name: str) -> Shape | None:
        _, top = _root(engine, db, run)
        team = top.with_subagents(engine.settings.agents) if top else ()
        wanted = find_run(db, run, None).last_agent
        agent = next((each for each in team if each.name == wanted), None)
        tool = agent.find_tool(name) if agent else None
        return tool.result_shape if tool else None

    def write(change: JournalWrite) -> tuple[Resolution, tuple[RunRecord, Agent | None] | None]:
        resolution, run = resolutions.resolve(change, delivery, functools.partial(shape_of, change.db))
        return resolution, _woken_root(engine, change, run) if run else None

    async def accept() -> Resolution:
        key_lock = waits.lock_name(delivery.tenant, delivery.key)
        resolution, woken = await engine.writer.change((seen and seen.thread) or None, write, locks=[key_lock])
        if woken:
            engine.dispatcher.assign(*woken)
        return resolution

    return await engine.tasks.shielded(accept())


def stored_model(engine: Engine, model: Models | None) -> list[dict[str, Any]] | None:
    """Validate a run's own model, and return it as it is stored. A profile's key is found again by its name."""
    if model is None:
        return None
    engine.endpoints.resolve(model)
    stored, catalog = describe(model), engine.extensions.stored_agents
    profiles = [name for name, each in catalog.models.items() if each is model] if catalog else []
    if profiles and any("withheld" in each for each in stored):
        stored[0]["profile"] = profiles[0]
    return stored


def _woken_root(engine: Engine, change: JournalWrite, run: str) -> tuple[RunRecord, Agent | None]:
    """Return `_root` of a run that can go on. If it needs a policy that this runtime lacks, store that hold now."""
    root, agent = _root(engine, change.db, run)
    if agent and engine.settings.drive != "none" and root.status == "queued":
        engine.dispatcher.claims.note_missing_policy(change.db, root.thread, change.state(root.thread).runs[root.id])
    return root, agent


def _root(engine: Engine, db: Connection, run: str) -> tuple[RunRecord, Agent | None]:
    """Return the run at the top of a run's tree, and its agent. A stored agent may have to be loaded."""
    root = find_run(db, root_of(run), None)
    return root, engine.dispatcher.agent_of(root.id, root, db)
