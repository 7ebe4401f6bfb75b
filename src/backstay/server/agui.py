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

from backstay import Approval, AsyncRuntime, BackstayError, Document, InvalidInput, NotFound, Run, attachment, events
from backstay.server.agui_events import ClientMessages, ending
from backstay.server.front import Id, Site, View
from backstay.server.sse import stream
from backstay.types import Attachable

router = APIRouter(prefix="/v1")


@router.post("/agui/{agent}", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
async def agui(agent: Id, asked: ui.RunAgentInput, rt: View, site: Site, request: Request) -> Response:
    """Start a run, decide its approvals or rejoin it, and stream it as AG-UI events."""
    definition = await rt.agents.load(agent)
    new = list(itertools.takewhile(lambda each: each.role in ("user", "system", "developer"), asked.messages[::-1]))
    said = [each for each in reversed(new) if isinstance(each, ui.UserMessage)]
    latest = next(iter(await rt.runs(thread=asked.thread_id, limit=1)), None)
    if asked.resume or not said:
        if latest is None or latest.agent != agent:
            raise NotFound(f"Thread {asked.thread_id!r:.80} has no run of {agent} to go on with. Send a user message.")
        run = latest
        said = await _not_yet_sent(site.runtime, latest, said)
        # A new message may take an approval back, so the model reads it first, and may then ask again.
        await _decide(rt, run, asked.resume or [], approving=not said)
    if said:
        props = asked.forwarded_props if isinstance(asked.forwarded_props, dict) else {}
        context = await site.context_for(request.state.caller, agent, props.get("context"))
        if latest and len(said) > 1:  # a message that got no reply is sent again with the next
            last = await rt.message_page(latest.thread, limit=2 * len(said))
            had = itertools.takewhile(lambda message: message.role == "user", (each.message for each in last))
            unanswered = "".join(f"\n\n{each.text}\n\n" for each in had)
            said = [each for each in said[:-1] if f"\n\n{_text(each)}\n\n" not in unanswered] + said[-1:]
        prompt, attached = "\n\n".join(map(_text, said)), _attachments(said, asked.context or [])
        if latest is None:
            await _import(rt, asked.thread_id, asked.messages[: -len(new)])
        how: dict[str, Any] = {"thread": asked.thread_id, "context": context, "attachments": attached}
        run = await rt.start(definition, prompt, run_id=asked.run_id, if_busy="steer", **how)
    told = _events(rt, site.runtime, run, asked)
    return stream(request, (EventEncoder().encode(event).encode() async for event in told))


def _text(message: ui.UserMessage | ui.AssistantMessage) -> str:
    if isinstance(message.content, list):
        return "\n".join(part.text for part in message.content if isinstance(part, ui.TextPart))
    return message.content or ""


async def _not_yet_sent(host: AsyncRuntime, run: Run, said: list[ui.UserMessage]) -> list[ui.UserMessage]:
    """Return the messages after the last that the run has had. A client may have left out the replies to them."""
    had = "".join(f"\n\n{text}\n\n" for text in await host.sent_messages(run)) if said else ""
    fresh = itertools.takewhile(lambda each: f"\n\n{_text(each)}\n\n" not in had, reversed(said))
    return list(fresh)[::-1]


def _attachments(said: list[ui.UserMessage], context: list[ui.Context]) -> list[Attachable]:
    found: list[Attachable] = []
    for part in (part for each in said if isinstance(each.content, list) for part in each.content):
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


async def _import(rt: AsyncRuntime, thread: str, earlier: list[Any]) -> None:
    """Only words are taken from a client: neither instructions nor the results of tools."""
    spoken = [each for each in earlier if each.role in ("user", "assistant") and _text(each)]
    history = [{"role": each.role, "content": _text(each)} for each in spoken]
    if history := list(itertools.dropwhile(lambda each: each["role"] != "user", history)):
        try:
            await rt.thread(thread)
        except NotFound:
            await rt.create_thread(id=thread, history=history)


async def _decide(rt: AsyncRuntime, run: Run, answers: list[ui.ResumeEntry], *, approving: bool) -> None:
    """Every answer is read before any is recorded. One without a payload leaves the decision to someone else."""
    asked, decisions = {each.id: each for each in await rt.approvals(run)}, []
    for entry in answers:
        if (approval := asked.get(entry.interrupt_id)) is None:
            raise NotFound(f"{entry.interrupt_id!r:.80} is no interrupt of this thread's latest run.")
        if entry.status == "cancelled" or entry.payload is not None:
            verdict, decide = _decision(rt, approval, entry)
            is_open = approval.status not in (verdict, "expired", "withdrawn")  # the same answer again is a retry
            if is_open and (approving or verdict != "approved"):
                decisions.append(decide)
    for decide in decisions:
        await decide()


def _decision(rt: AsyncRuntime, approval: Approval, entry: ui.ResumeEntry) -> tuple[str, Callable[[], Any]]:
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
    rt: AsyncRuntime, host: AsyncRuntime, run: Run, asked: ui.RunAgentInput
) -> AsyncIterator[ui.BaseEvent]:
    ids: dict[str, Any] = {"thread_id": asked.thread_id, "run_id": asked.run_id}
    transcript, seen = ClientMessages(run.id, asked.messages), 0

    yield ui.RunStartedEvent(**ids)
    try:
        while True:
            async with contextlib.aclosing(rt.events(run, seen)) as following:  # type: ignore[type-var]
                async for event in following:
                    seen = event.id or seen
                    made = await host.reply_calls(run, seen) if isinstance(event, events.Replied) else ()
                    for each in transcript.take(event, made):
                        yield each
            run = await rt.get(run)
            if (run.status == "waiting" and run.approvals) or (run.has_ended and transcript.ended):
                break
            await asyncio.sleep(0.2)  # it was decided meanwhile, or its deadline has passed
        yield ending(run, await rt.pending_calls(run), ids)
    except BackstayError as error:
        yield ui.RunErrorEvent(message=str(error), code=type(error).__name__)
