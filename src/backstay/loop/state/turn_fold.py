"""Folds the entries about the model's side of a turn: what it reads, what it is asked, and what it replies."""

import zlib
from typing import assert_never

from msgspec.structs import replace

from backstay.core.endpoint import Tokens
from backstay.core.messages import AssistantMessage, Call, Content, Text, UserMessage
from backstay.journal import entries as e
from backstay.journal.ledger import NANO, Charge, Tally, slot_of
from backstay.loop import withheld_replies
from backstay.loop.state.call import CallState
from backstay.loop.state.conversation import ConversationState
from backstay.loop.state.run import MAX_TITLE, RunState

CUT_OFF = "Your last reply was cut off. Go on with the task."
# A provider's counts are kept within what every store can add up exactly.
_MAX_COUNT = 2**53


def fold_turn_entry(state: ConversationState, run: RunState | None, entry: e.Entry, body: e.TurnEntry) -> Charge | None:
    """Fold the entry into `state` and `run`. Return what it costs, if anything."""
    if run is None:
        return None
    match body:
        case e.ModelRequested():
            return _request(state, run, body, entry.at)
        case e.ModelReplied():
            return _reply(state, run, body, entry.at)
        case e.AuxiliaryReplied():
            run.crashes = 0
            return _settle(run, body.tokens, free=False)
        case e.ModelRequestFailed():
            return _fail(state, run, body)
        case e.MessageRead():
            _read(state, run, body)
        case e.MessageCarriedOver():
            _carry_over(state, run, body)
        case e.Reminded():
            run.reply = None
            run.reminder = body.text
            run.reminders += 1
        case e.Answered():
            _answer(state, run, body)
        case e.CallProposed():
            run.calls += (CallState(Call(body.tool, body.arguments, body.call), body.arguments),)
            state.calls_made += 1
            run.has_reply = True
        case e.HookRan():
            _note_ruling(state, run, body)
        case _:
            assert_never(body)
    return None


def _read(state: ConversationState, run: RunState, read: e.MessageRead) -> None:
    if not run.read_numbers:
        # A journal may go on without `MessageCarriedOver` entries. Its older messages must not turn up out of order.
        state.unread = tuple(each for each in state.unread if each.first > run.first)
        if read.text is not None:
            run.title = read.text[:MAX_TITLE]
    state.send_unsent()  # The notices are about what happened before this message.
    run.read_numbers += (state.length,)
    state.messages.append(UserMessage(_with_text(run.inbox[0], read.text) + read.added))
    run.inbox = run.inbox[1:]
    run.refused = False
    run.recent_calls = ()
    run.warned_at = 0
    run.reply = run.answer = None
    run.reminder = ""


def _carry_over(state: ConversationState, run: RunState, carried: e.MessageCarriedOver) -> None:
    oldest = state.unread[0]
    state.unread = state.unread[1:]
    run.refused = False
    if not carried.withheld:
        state.send_unsent()
        state.messages.append(UserMessage(_with_text(oldest.parts, carried.text)))


def _with_text(parts: tuple[Content, ...], text: str | None) -> tuple[Content, ...]:
    """Return a message's parts, with the text that a hook put in place of its own, if any."""
    if text is None:
        return parts
    return (Text(text), *(part for part in parts if not isinstance(part, Text)))


def _request(state: ConversationState, run: RunState, requested: e.ModelRequested, at: float) -> Charge:
    if not requested.auxiliary:
        if state.news or state.late_results or run.reminder:
            state.send_unsent(run)
            run.reminder = ""
        run.reply = None
        run.clamp = requested.clamp
        if requested.offer is not None:
            state.offer = zlib.crc32(requested.offer.encode())
    slot = slot_of(at)
    run.attempt = (slot, requested)
    run.last_seen = at
    run.last_turn = ()
    run.is_set_aside = False
    held_tokens, held_nano = _held(requested.hold) if requested.hold else (0, 0)
    return Charge(slot, requested.model, "", Tally(steps=1, held_tokens=held_tokens, held_nano=held_nano))


def _reply(state: ConversationState, run: RunState, replied: e.ModelReplied, at: float) -> Charge:
    assert run.attempt
    if replied.tokens and replied.tokens.input:
        state.counted = (run.attempt[1].model, replied.tokens.input + replied.tokens.output, state.length)
    state.messages.append(run.withhold(replied.message))
    run.calls = tuple([CallState(call, call.arguments) for call in replied.message.calls])
    state.calls_made += len(run.calls)
    state.is_unanswered = False
    run.has_reply = True
    simply_goes_on = replied.stop == "pause" or (run.calls and replied.stop == "end")
    run.reply = None if simply_goes_on else replied
    run.failures = run.crashes = run.setbacks_before_reshaping = 0
    run.setbacks = ()
    run.last_seen = at
    return _settle(run, replied.tokens, free=False)


def _fail(state: ConversationState, run: RunState, failed: e.ModelRequestFailed) -> Charge | None:
    run.retry_at = failed.retry_at or 0
    is_auxiliary = run.attempt is not None and run.attempt[1].auxiliary
    if not is_auxiliary:
        run.setbacks += (failed,)
        if failed.kept:
            state.messages.append(run.withhold(AssistantMessage((Text(failed.kept),))))
            run.reminder = CUT_OFF
        if failed.fallback:
            run.fallbacks += 1
            run.failures = 0
        elif failed.retry_at is not None:
            run.failures += 1
    return _settle(run, None, free=failed.free) if run.attempt else None


def _answer(state: ConversationState, run: RunState, answered: e.Answered) -> None:
    if run.submitted.workflow:  # The conversation has only a workflow's input and its output.
        state.messages.append(AssistantMessage((Text(answered.output or ""),)))
    run.answer = answered if answered.output is not None else e.Answered(state.messages[-1].text)
    run.reply = None
    if "output" in run.screened:
        shown = run.answer.output or ""
        state.messages[-1] = withheld_replies.marked(state.messages[-1], run.mark, shown)


def _note_ruling(state: ConversationState, run: RunState, ran: e.HookRan) -> None:
    if ran.on == "prompt" and ran.ruling in ("stopped", "raised"):
        run.refused = True
    elif ran.call:
        run.calls = tuple(
            replace(each, arguments=ran.arguments, checked=ran.arguments) if each.call.id == ran.call else each
            for each in run.calls
        )
    elif ran.on == "output":
        # The reply may be from before the journal said that the run has such hooks.
        run.screened = tuple(dict.fromkeys((*run.screened, "output")))
        state.messages[-1] = run.withhold(state.messages[-1])


def _held(hold: Tokens) -> tuple[int, int]:
    """Return the tokens and the billionths of a dollar that a hold reserves."""
    return hold.input + hold.output, round((hold.usd or 0) * NANO)


def _settle(run: RunState, tokens: Tokens | None, *, free: bool) -> Charge:
    """Close the open attempt. Return the charge that swaps its hold for what it used, or for all of it if unknown."""
    assert run.attempt
    slot, attempt = run.attempt
    run.attempt = None
    hold = attempt.hold
    used = Tokens(usd=0) if free else tokens or hold or Tokens()
    usd = hold.usd if used.usd is None and hold else used.usd
    counts = [used.input, used.output, used.cache_read, used.cache_write, round((usd or 0) * NANO)]
    if min(counts) < 0 or max(counts) > _MAX_COUNT:
        counts = [min(max(count, 0), _MAX_COUNT) for count in counts]
    unpriced = int(usd is None and tokens is not None)
    held_tokens, held_nano = _held(hold) if hold else (0, 0)
    steps = tool_calls = 0
    unreported = (held_tokens, held_nano) if used is hold else (0, 0)
    amount = Tally._make((steps, tool_calls, *counts, unpriced, -held_tokens, -held_nano, *unreported))
    return Charge(slot, attempt.model, "", amount)
