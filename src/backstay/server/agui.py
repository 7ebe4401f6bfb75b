"""AG-UI: a front end's request becomes a run or its decisions, and the run's events become the protocol's."""

import asyncio
import base64
import contextlib
import itertools
import mimetypes
from collections.abc import AsyncIterator, Callable
from typing import Any

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, Request, Response

from backstay import (
    Approval,
    ApprovalClosed,
    AsyncRuntime,
    BackstayError,
    Document,
    InvalidInput,
    NotFound,
    Run,
)
from backstay.server import agui_waits
from backstay.server.agui_events import ClientMessages, final_event, may_have_calls, runs_with_open_calls
from backstay.server.dependencies import Id, State, View
from backstay.server.sse import stream
from backstay.types import Attachable

router = APIRouter(prefix="/v1")
_MAX_REJOINED = 20


@router.post("/agui/{agent}", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
async def agui(agent: Id, body: ui.RunAgentInput, rt: View, state: State, request: Request) -> Response:
    """Start a run, decide approvals or rejoin a run, and stream what follows as AG-UI events."""
    definition = await rt.agents.load(agent)
    new = list(itertools.takewhile(lambda each: each.role in ("user", "system", "developer"), body.messages[::-1]))
    user_messages = [each for each in reversed(new) if isinstance(each, ui.UserMessage)]
    latest = next(iter(await rt.runs(thread=body.thread_id, limit=1)), None)
    asked, decisions = await _checked_decisions(rt, latest, agui_waits.decisions_in(body.resume))
    answered = await agui_waits.deliver_results(rt, body)
    new_run = None
    if body.resume or not user_messages:
        if latest is None or latest.agent != agent:
            raise NotFound(f"Thread {body.thread_id!r:.80} has no run of {agent} to go on with. Send a user message.")
        if user_messages and not (user_messages := await _not_yet_sent(state.runtime, latest, user_messages)):
            new_run = latest  # The request is a retry.
    unfinished = await _unfinished_at_client(rt, latest, body, asked)
    if user_messages:
        props = body.forwarded_props if isinstance(body.forwarded_props, dict) else {}
        context = await state.context_for(request.state.caller, agent, props.get("context"))
        if latest and len(user_messages) > 1:  # A client resends a message that got no reply.
            last = await rt.message_page(latest.thread, limit=2 * len(user_messages))
            had = itertools.takewhile(lambda message: message.role == "user", (each.message for each in last))
            unanswered = "".join(f"\n\n{each.text}\n\n" for each in had)
            user_messages = [
                each for each in user_messages[:-1] if f"\n\n{_text(each)}\n\n" not in unanswered
            ] + user_messages[-1:]
        prompt = "\n\n".join(map(_text, user_messages))
        attached = _attachments(user_messages, body.context or [])
        if latest is None:
            await _import_history(rt, body.thread_id, body.messages[: -len(new)])
        new_run = await rt.start(
            definition,
            prompt,
            run_id=body.run_id,
            thread=body.thread_id,
            context=context,
            attachments=attached,
            client_tools=agui_waits.offered_tools(definition, body.tools),
            if_busy="overtake",
            restart=props.get("restart", False),
        )
    # A new message may take an approval back. Its run is stored first, so the model reads it before the call starts.
    for decide in decisions:
        with contextlib.suppress(ApprovalClosed) if user_messages else contextlib.nullcontext():
            await decide()
    earlier = [run for run in unfinished if run.status not in ("waiting", "queued")]
    in_order = {run.id: run for run in (*earlier, answered, new_run, *unfinished) if run}
    translated = _events(rt, state.runtime, [*in_order.values()] or [*filter(None, [latest])], body)
    return stream(request, (EventEncoder().encode(event).encode() async for event in translated))


def _text(message: ui.UserMessage | ui.AssistantMessage) -> str:
    if isinstance(message.content, list):
        return "\n".join(part.text for part in message.content if isinstance(part, ui.TextPart))
    return message.content or ""


async def _not_yet_sent(host: AsyncRuntime, run: Run, user_messages: list[ui.UserMessage]) -> list[ui.UserMessage]:
    """Return the messages after the last that the run has had. A client may have left out the replies to them."""
    had = "".join(f"\n\n{text}\n\n" for text in await host.sent_messages(run)) if user_messages else ""
    fresh = itertools.takewhile(lambda each: f"\n\n{_text(each)}\n\n" not in had, reversed(user_messages))
    return list(fresh)[::-1]


def _attachments(user_messages: list[ui.UserMessage], context: list[ui.Context]) -> list[Attachable]:
    """Return the files in the messages, and the client's context as a document."""
    found: list[Attachable] = []
    for part in (part for each in user_messages if isinstance(each.content, list) for part in each.content):
        if isinstance(part, ui.TextPart):
            continue
        try:
            if not isinstance(part.source, ui.DataSource):
                raise ValueError("no address is fetched")
            data = base64.b64decode("".join(part.source.value.split()), validate=True)
        except ValueError as error:
            raise InvalidInput(f"An attachment cannot be read ({error}). Send its data, as base64.") from None
        found.append((f"attachment{mimetypes.guess_extension(part.source.mime_type) or ''}", data))
    shown = "\n\n".join(f"{each.description}:\n{each.value}" for each in context)
    return [*found, Document("What the user's screen shows", shown)] if shown else found


async def _import_history(rt: AsyncRuntime, thread: str, earlier: list[Any]) -> None:
    """Make a new thread from a client's earlier messages. Its instructions and tool results are not trusted."""
    with_text = [each for each in earlier if each.role in ("user", "assistant") and _text(each)]
    history = [{"role": each.role, "content": _text(each)} for each in with_text]
    if history := list(itertools.dropwhile(lambda each: each["role"] != "user", history)):
        try:
            await rt.thread(thread)
        except NotFound:
            await rt.create_thread(id=thread, history=history)


async def _checked_decisions(
    rt: AsyncRuntime, latest: Run | None, answers: list[ui.ResumeEntry]
) -> tuple[list[str], list[Callable[[], Any]]]:
    """Check all the answers. Return the ids of their runs, and a function for each decision that records it.

    An answer without a payload leaves the decision to someone else.
    """
    runs, decisions = [], []
    for entry in answers:
        approval = await rt.approval(entry.interrupt_id)
        if latest is None or (await rt.get(approval.run)).thread != latest.thread:
            raise NotFound(f"{entry.interrupt_id!r:.80} is no interrupt of this thread.")
        runs.append(approval.run)
        if entry.status == "cancelled" or entry.payload is not None:
            verdict, decide = _decision(rt, approval, entry)
            if approval.status not in (verdict, "expired", "withdrawn"):  # The same answer again is a retry.
                decisions.append(decide)
    return runs, decisions


async def _unfinished_at_client(
    rt: AsyncRuntime, latest: Run | None, body: ui.RunAgentInput, named: list[str]
) -> list[Run]:
    """Return the `named` runs of the thread, and those with a call whose result the client lacks, oldest first."""
    if latest is None:
        return []
    found = []
    for id in {*named, *runs_with_open_calls(body.messages)[-_MAX_REJOINED:]}:
        with contextlib.suppress(NotFound, InvalidInput):  # A client may have ids of its own.
            found.append(await rt.get(id))
    return sorted((run for run in found if run.thread == latest.thread), key=lambda run: run.created_at)


def _decision(rt: AsyncRuntime, approval: Approval, entry: ui.ResumeEntry) -> tuple[str, Callable[[], Any]]:
    """Return the verdict in a client's answer, and a function that records it."""
    key = "answer" if approval.kind in ("question", "interrupted") else "approved"
    given = entry.payload if isinstance(entry.payload, dict) else {key: entry.payload}
    if entry.status == "cancelled" or given.get("approved") is False:
        return "denied", lambda: rt.deny(approval, reason=given.get("reason") or "")
    if key == "answer" and key in given:
        return "answered", lambda: rt.answer(approval, given[key])
    # An edit under another name must not be dropped while the call goes ahead.
    if key == "approved" and given.get(key) is True and given.keys() <= {key, "editedArgs", "reason"}:
        return "approved", lambda: rt.approve(approval, args=given.get("editedArgs"))
    raise InvalidInput(f"The payload for {approval.id} must fit its responseSchema. Nothing was decided.")


async def _events(
    rt: AsyncRuntime, host: AsyncRuntime, runs: list[Run], body: ui.RunAgentInput
) -> AsyncIterator[ui.BaseEvent]:
    """Yield the events of each run in turn as AG-UI's, until it has ended or waits. `rt` must have found the runs."""
    ids: dict[str, Any] = {"thread_id": body.thread_id, "run_id": body.run_id}
    messages: list[Any] = body.messages

    yield ui.RunStartedEvent(**ids)
    try:
        settled = []
        for run in runs:
            transcript = ClientMessages(run.id, messages, (await host.request(run)).client_tools)
            seen = 0
            while True:
                async with contextlib.aclosing(rt.events(run, seen)) as following:  # type: ignore[type-var]
                    async for event in following:
                        seen = event.id or seen
                        made = await host.reply_calls(run, seen) if may_have_calls(event) else ()
                        for each in transcript.translate(event, made):
                            yield each
                run = await rt.get(run)
                if agui_waits.ends_stream(run) or (run.has_ended and transcript.ended):
                    break
                await asyncio.sleep(0.2)  # Its wait has ended meanwhile, or is about to.
            settled.append(run)
            messages = transcript.messages
        run = _main_run(settled)
        for each in agui_waits.client_call_events(run, body.messages):
            yield each
        # A run that was streamed counts as the stream left it, so that the client comes back for the rest of it.
        known = {each.id: each for each in (*reversed(await rt.runs(thread=run.thread, status="waiting")), *settled)}
        waiting = [each for each in known.values() if each.status == "waiting"]
        calls = {id: call for each in waiting for id, call in (await rt.pending_calls(each)).items()}
        yield final_event(run, waiting, calls, ids)
    except BackstayError as error:
        yield ui.RunErrorEvent(message=str(error), code=type(error).__name__)


def _main_run(runs: list[Run]) -> Run:
    """Return the run whose outcome ends the stream: the last that needs the client, or else the last that has ended."""
    standing = [run for run in runs if run.reason != "withdrawn"] or runs
    for_client = [run for run in standing if agui_waits.client_calls(run)]
    return (for_client or [run for run in standing if run.has_ended] or standing)[-1]
