"""Turns what `start` and `map` are given into runs."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from backstay import tracing
from backstay.context.attachments import Attachable
from backstay.core.agent import Agent, Mode
from backstay.core.budget import Budget, check_choice
from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput, NotFound, RunAlreadyEnded
from backstay.core.hooks import points_of
from backstay.core.model import Models
from backstay.core.names import check_label, new_id, scoped
from backstay.engine import inner_runs, inputs, operations
from backstay.engine.engine import Engine
from backstay.engine.service import acting
from backstay.engine.transitions import IfBusy, Submission
from backstay.engine.views import Run
from backstay.journal import entries as e
from backstay.journal import holds

if TYPE_CHECKING:
    from backstay.runtime.asynchronous import AsyncRuntime

R = TypeVar("R")


async def start(
    engine: Engine,
    viewer: Caller | None,
    agent: Agent,
    prompt: str,
    run_id: str | None,
    thread: str | None,
    caller: Caller | str | None,
    context: Any,
    attachments: Iterable[Attachable],
    skill: str | None,
    model: Models | None,
    budget: Budget | None,
    approval: Mode | None,
    group: str | None,
    if_busy: IfBusy,
    detached: bool = False,
) -> Run:
    settings, endpoints, outer = engine.hub.settings, engine.hub.endpoints, _outer_run(detached)
    who = _caller(outer, viewer, caller)
    if outer and group is None:
        group = outer.run.submitted.group
    settings.check(agent, endpoints)
    check_choice("if_busy", if_busy, IfBusy, InvalidInput)
    check_choice("approval", "declared" if approval is None else approval, Mode, InvalidInput)
    budget, group = inputs.budget(budget), None if group is None else check_label("A group", group)
    settings.check_prices(agent, model, budget, group, endpoints)
    parts, stored = inputs.prompt(prompt, await inputs.attached(attachments)), inputs.context(agent, context)
    if skill is not None:
        from backstay.skills.toolset import require

        await require(agent, skill, who.tenant, engine.store)
    asked = e.Submitted(
        agent.name,
        who,
        stored,
        budget,
        operations.described(engine, model),
        approval,
        group,
        notify=tuple(settings.callbacks),
        skill=skill,
        definition=agent.stored_version,
        trace=tracing.current(),
        terms=engine.dispatcher.terms,
        screened=points_of(agent.hooks),
    )
    new = Submission(
        scoped("A run id", new_id("run") if run_id is None else run_id, who.tenant),
        scoped("A thread id", new_id("thread") if thread is None else thread, who.tenant),
        asked,
        parts,
        inputs.fingerprint(agent.name, parts, stored, who),
        if_busy,
        trusted=viewer is None,
    )
    return await operations.start(engine, agent, model, new, new_thread=thread is None, outer=outer)


def _outer_run(detached: object) -> inner_runs.OuterRun | None:
    if not isinstance(detached, bool):
        raise InvalidInput(f"detached must be True or False, not {detached!r:.40}.")
    return None if detached else inner_runs.current.get()


def _caller(outer: inner_runs.OuterRun | None, viewer: Caller | None, caller: Caller | str | None) -> Caller:
    who = acting(viewer, caller)
    return inner_runs.caller_within(outer, viewer, caller) if outer else who


async def batch(
    rt: "AsyncRuntime", agent: Agent, prompts: Iterable[str], group: str | None, concurrency: int, **how: Any
) -> list[Run]:
    """`how` has the `caller`, the `context` and the `budget` of each run, and whether it is `detached`."""
    group, width = new_id("batch") if group is None else group, inputs.whole_number("concurrency", concurrency, 1)
    who = _caller(_outer_run(how.get("detached", False)), rt._viewer, how["caller"])
    wanted = operations.batch(agent, prompts, group, who, how["context"])

    async def one(index: int) -> Run:
        run_id, prompt = wanted[index]
        try:
            run = await rt.start(agent, prompt, run_id=run_id, group=group, **how)
        except NotFound:
            raise NotFound(
                f"Input {index} was done, and its thread deleted. Leave it out, or use a new group."
            ) from None
        if run.status in ("stopped", "failed") and await rt._read(lambda db: holds.find(db, run.id)) != "restored":
            with contextlib.suppress(RunAlreadyEnded):  # its thread has moved on, or a sibling was first
                await rt.resume(run, budget=how["budget"])
        return await rt.wait(run)

    return await side_by_side(map(one, range(len(wanted))), min(width, len(wanted)))


async def side_by_side(work: Iterable[Awaitable[R]], width: int) -> list[R]:
    """The results in order, with `width` awaited at a time. An error stops the rest, and comes out as itself.

    `work` must be lazy, so that what is never awaited is never made.
    """
    pending, results = enumerate(work), dict[int, R]()

    async def serve() -> None:
        for place, each in pending:
            results[place] = await each

    tasks = [asyncio.create_task(serve()) for _ in range(max(width, 1))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(tasks)
    return [results[place] for place in sorted(results)]
