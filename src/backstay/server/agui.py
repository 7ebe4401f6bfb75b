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

from backstay import Approval, AsyncRuntime, BackstayError, Document, InvalidInput, NotFound, Run, attachment
from backstay.server import agui_waits
from backstay.server.agui_events import ClientMessages, final_event, may_have_calls
from backstay.server.dependencies import Id, State, View
from backstay.server.sse import stream
from backstay.types import Attachable

router = APIRouter(prefix="/v1")


@router.post("/agui/{agent}", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
async def agui(agent: Id, body: ui.RunAgentInput, rt: View, state: State, request: Request) -> Response:
    """Start a run, decide its approvals or rejoin it, and stream it as AG-UI events."""
    definition = await rt.agents.load(agent)
    new = list(itertools.takewhile(lambda each: each.role in ("user", "system", "developer"), body.messages[::-1]))
    user_messages = [each for each in reversed(new) if isinstance(each, ui.UserMessage)]
    latest = next(iter(await rt.runs(thread=body.thread_id, limit=1)), None)
    decisions = agui_waits.decisions_in(body.resume)
    answered = await agui_waits.deliver_results(rt, body)
    if body.resume or not user_messages:
        if latest is None or latest.agent != agent:
            raise NotFound(f"Thread {body.thread_id!r:.80} has no run of {agent} to go on with. Send a user message.")
        run = answered or latest
        user_messages = await _not_yet_sent(state.runtime, latest, user_messages)
        # A new message may take an approval back, so the model reads it first, and may then ask again.
        await _decide(rt, run, decisions, approving=not user_messages)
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
        run = await rt.start(
            definition,
            prompt,
            run_id=body.run_id,
            thread=body.thread_id,
            context=context,
            attachments=attached,
            client_tools=agui_waits.offered_tools(definition, body.tools),
            if_busy="steer",
            restart=props.get("restart", False),
        )
    translated = _events(rt, state.runtime, run, body)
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
        found.append(attachment(f"attachment{mimetypes.guess_extension(part.source.mime_type) or ''}", data))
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


async def _decide(rt: AsyncRuntime, run: Run, answers: list[ui.ResumeEntry], *, approving: bool) -> None:
    """Check all the answers, and then record them. One without a payload leaves the decision to someone else."""
    asked = {each.id: each for each in await rt.approvals(run)}
    decisions = []
    for entry in answers:
        if (approval := asked.get(entry.interrupt_id)) is None:
            raise NotFound(f"{entry.interrupt_id!r:.80} is no interrupt of this thread's latest run.")
        if entry.status == "cancelled" or entry.payload is not None:
            verdict, decide = _decision(rt, approval, entry)
            is_open = approval.status not in (verdict, "expired", "withdrawn")  # The same answer again is a retry.
            if is_open and (approving or verdict != "approved"):
                decisions.append(decide)
    for decide in decisions:
        await decide()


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
    rt: AsyncRuntime, host: AsyncRuntime, run: Run, body: ui.RunAgentInput
) -> AsyncIterator[ui.BaseEvent]:
    """Yield a run's events as AG-UI's, until it has ended or waits. `rt` must have found the run already."""
    ids: dict[str, Any] = {"thread_id": body.thread_id, "run_id": body.run_id}
    transcript = ClientMessages(run.id, body.messages, (await host.request(run)).client_tools)
    seen = 0

    yield ui.RunStartedEvent(**ids)
    try:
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
        for each in agui_waits.client_call_events(run, body.messages):
            yield each
        yield final_event(run, await rt.pending_calls(run), ids)
    except BackstayError as error:
        yield ui.RunErrorEvent(message=str(error), code=type(error).__name__)
