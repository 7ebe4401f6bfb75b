"""Routes that start, follow, steer and inspect runs."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any

import msgspec
from fastapi import Header, Query, Request, Response
from pydantic import Field

from backstay import (
    Approval,
    AsyncRuntime,
    Caller,
    ClientTool,
    InterruptedCall,
    InvalidInput,
    Run,
    Status,
    Thread,
    Usage,
)
from backstay.inputs import MAX_ATTACHMENTS
from backstay.models import Models
from backstay.server.dependencies import Id, State, View
from backstay.server.messages import MessageView, message_view
from backstay.server.routing import Name, NewBudget, Page, Paging, RequestBody, Routes
from backstay.server.sse import stream
from backstay.server.waits import WaitResponse, wait_response
from backstay.text import nearest, redact, redact_value
from backstay.types import IfBusy, Mode, RunDetails, TimelineStep

route = Routes("runs")
_EVENTS: dict[int, Any] = {200: {"content": {"text/event-stream": {}}}}


@dataclass(frozen=True)
class RunResponse:
    """`output` is null unless it completed. `waits` is all that it waits for, and `approvals` the pending ones.

    `last_agent` has it after any handoffs. `context` is null if it may hold what hooks have not passed. `details` is
    null unless it was asked for.
    """

    id: str
    thread: str
    agent: str
    status: Status
    reason: str | None
    message: str
    output: Any
    approvals: tuple[Approval, ...]
    waits: tuple[WaitResponse, ...]
    interrupted: tuple[InterruptedCall, ...]
    usage: Usage
    title: str
    caller: Caller
    group: str | None
    parent: str | None
    root: str
    created_at: datetime
    updated_at: datetime
    enclosing: str | None
    last_agent: str
    context: Any
    details: RunDetails | None


@dataclass(frozen=True)
class PromptResponse:
    """What the model saw at one step, with secrets redacted. `estimate` has the tokens of each kind of content."""

    run: str
    step: int
    steps: int
    model: str
    instructions: str
    tools: list[dict[str, Any]]
    output_schema: dict[str, Any] | None
    messages: list[MessageView]
    estimate: Mapping[str, int]
    input_tokens: int | None
    templates: tuple[str, ...]


class NewClientTool(RequestBody):
    """A tool that the caller carries out. `schema` is the JSON schema of its arguments."""

    name: Name
    description: str
    arguments_schema: Annotated[dict[str, Any] | None, Field(alias="schema")] = None


class NewRun(RequestBody):
    """A known `run_id` gives that run. `model` is a profile of the catalog, and `approval` can only ask for more.

    `prompt` is text for an agent, and for a workflow its input as JSON. Without `create_thread`, a `thread` that does
    not exist is a 404.
    """

    agent: Name
    prompt: Any
    run_id: Name | None = None
    thread: Name | None = None
    uploads: Annotated[tuple[Name, ...], Field(max_length=MAX_ATTACHMENTS)] = ()
    model: Name | None = None
    skill: Name | None = None
    client_tools: tuple[NewClientTool, ...] = ()
    approval: Mode | None = None
    if_busy: IfBusy = "queue"
    context: Any = None
    restart: bool = False
    create_thread: bool = True


class Steering(RequestBody):
    text: str


class Resumption(RequestBody):
    budget: NewBudget | None = None


class NewFork(RequestBody):
    thread: Name | None = None


@route("POST /runs", 201)
async def start_run(request: Request, rt: View, state: State, body: NewRun) -> RunResponse:
    """Store a run and answer at once. Without a `thread` it gets a new one."""
    rt.require_role("member", "start a run")
    model = None if body.model is None else _profile(state, body.model)
    run = await rt.start(
        await rt.agents.load(body.agent),
        **body.model_dump(include={"prompt", "run_id", "thread", "skill", "approval", "if_busy", "restart"}),
        context=await state.context_for(request.state.caller, body.agent, body.context),
        attachments=await rt.uploads.get(body.uploads),
        client_tools=[ClientTool(each.name, each.description, each.arguments_schema) for each in body.client_tools],
        model=model,
        create_thread=body.create_thread,
    )
    return _run_response(run)


@route("GET /runs")
async def list_runs(
    rt: View,
    page: Paging,
    thread: str | None = None,
    agent: str | None = None,
    status: Status | None = None,
    q: Annotated[str, Query(max_length=200)] = "",
    reason: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    parent: str | None = None,
    everyone: bool = False,
    details: bool = False,
) -> Page[RunResponse]:
    """List runs, newest first. A subagent's runs are listed under their `parent`."""
    found = await rt.runs(
        thread=thread,
        agent=agent,
        status=status,
        search=q,
        reason=reason,
        since=since,
        until=until,
        parent=parent,
        everyone=everyone,
        limit=page.limit + 1,
        before=page.cursor,
    )
    return page.of(await _run_responses(rt, found, details=details))


@route("GET /runs/{run}")
async def get_run(
    rt: View, state: State, run: Id, wait: Annotated[float, Query(ge=0, le=60)] = 0, details: bool = False
) -> RunResponse:
    """Return a run. With `wait`, do so once the run has ended or waits, or after that many seconds."""
    if wait:  # However the wait ends, the read below gives the run's state.
        await asyncio.gather(state.until_stopped(rt.wait(run, wait)), return_exceptions=True)
    (response,) = await _run_responses(rt, [await rt.get(run)], details=details)
    return response


@route("GET /runs/{run}/events", responses=_EVENTS, response_class=Response)
async def follow_run(
    request: Request,
    rt: View,
    run: Id,
    after: Annotated[int, Query(ge=0, le=10**15)] = 0,
    last_event_id: Annotated[str, Header(pattern="^[0-9]{0,15}$")] = "",
) -> Response:
    """Stream the events after that id, live. Once the run has ended or waits, the last frame is an `end` event."""

    async def frames() -> AsyncIterator[bytes]:
        yield b"retry: 1000\n\n"
        async for event in rt.events(run, int(last_event_id or after)):
            yield b"%sdata: %s\n\n" % (b"id: %d\n" % event.id if event.id else b"", msgspec.json.encode(event))
        yield b'event: end\ndata: {"type":"end"}\n\n'

    await rt.get(run)  # An unknown run must be refused before the stream starts.
    return stream(request, frames())


@route("POST /runs/{run}/messages")
async def steer_run(rt: View, run: Id, body: Steering) -> None:
    """Give a run a message, which its model reads at the next step."""
    await rt.send(run, body.text)


@route("POST /runs/{run}/cancel")
async def cancel_run(rt: View, run: Id) -> RunResponse:
    return _run_response(await rt.cancel(run))


@route("POST /runs/{run}/resume")
async def resume_run(rt: View, run: Id, body: Resumption | None = None) -> RunResponse:
    """Continue a run that stopped or failed, and answer at once. Only an admin may give a `budget`."""
    budget = body.budget.budget() if body and body.budget else None
    if budget:
        rt.require_role("admin", "change a budget")
    return _run_response(await rt.resume(run, budget=budget, wait=False))


@route("POST /runs/{run}/fork", 201)
async def fork_run(rt: View, run: Id, body: NewFork | None = None) -> Thread:
    """Make a thread that has the conversation up to just before this run."""
    return await rt.thread(await rt.fork(run, thread=body.thread if body else None))


@route("GET /runs/{run}/timeline")
async def get_timeline(rt: View, run: Id, page: Paging) -> Page[TimelineStep]:
    return page.within(await rt.timeline(run, limit=(page.number or 0) + page.limit + 1))


@route("GET /runs/{run}/prompt")
async def get_prompt(rt: View, run: Id, step: int | None = None) -> PromptResponse:
    """Return what the model saw at a step, by default the last."""
    seen = await rt.prompt(run, step)
    shown: dict[str, Any] = {
        "instructions": redact(seen.instructions),
        "tools": [
            {"name": each.name, "description": each.description, "parameters": each.schema} for each in seen.tools
        ],
        "messages": await asyncio.to_thread(
            lambda: [message_view(index, each) for index, each in enumerate(seen.messages)]
        ),
    }
    return PromptResponse(
        **{field.name: getattr(seen, field.name) for field in dataclasses.fields(PromptResponse)} | shown
    )


def _profile(state: State, name: str) -> Models:
    """Return the catalog's model of that name."""
    catalog = state.runtime.options.catalog
    profiles = catalog.models if catalog else {}
    if name not in profiles:
        raise InvalidInput(f"There is no model profile {name!r}.{nearest(name, profiles)} See /v1/catalog.")
    return profiles[name]


async def _run_responses(rt: AsyncRuntime, runs: list[Run], *, details: bool) -> list[RunResponse]:
    if not details:
        return [_run_response(each) for each in runs]
    return [_run_response(run, more) for run, more in zip(runs, await rt.details(runs), strict=True)]


def _run_response(run: Run, details: RunDetails | None = None) -> RunResponse:
    """Return a run as it is sent to a client, with secrets redacted."""
    redacted = ("output", "context", "interrupted", "waits", "details")
    names = [field.name for field in dataclasses.fields(RunResponse) if field.name not in redacted]
    return RunResponse(
        **{name: getattr(run, name) for name in names},
        details=details,
        output=redact_value(run.json_output),
        waits=tuple(map(wait_response, run.waits)),
        context=redact_value(run.json_context),
        interrupted=tuple(
            dataclasses.replace(each, arguments=redact_value(each.arguments)) for each in run.interrupted
        ),
    )
