"""A thread's state, folded from its entries one at a time. Pure."""

import zlib
from typing import Any

import msgspec

from backstay.core.budget import Budget
from backstay.core.endpoint import Tokens
from backstay.core.errors import ContextOverflow
from backstay.core.hooks import Point
from backstay.core.messages import AssistantMessage, Call, Content, Message, Text, ToolResult, UserMessage, text_of
from backstay.journal import entries as e
from backstay.journal.ledger import NANO, Charge, Tally, slot_of
from backstay.journal.runs import RunRecord, Stage
from backstay.loop import repetition, withheld_replies

TITLE = 200
MAX_CHANGED = 200
CUT_OFF = "Your last reply was cut off. Go on with the task."

# The entries of an ordinary step. They change nothing but their run's turn and the ledger.
STEP = {e.ModelRequested, e.ModelReplied, e.CallIntent, e.CallEnded, e.HookRan}


class CallState(msgspec.Struct, frozen=True):
    """One call of the current turn. `arguments` are the model's, unless an approver edited them."""

    call: Call
    arguments: str
    started: e.CallIntent | None = None
    result: ToolResult | None = None
    asked: e.ApprovalRequested | None = None
    decided: tuple[e.ApprovalRequested, e.ApprovalResolved] | None = None
    approved: frozenset[e.ApprovalKind] = frozenset()
    # The request that a person last approved, with their decision.
    consent: tuple[e.ApprovalRequested, e.ApprovalResolved] | None = None
    # The digest of the preview that they approved, and the defaults that the call is read with.
    digest: str | None = None
    pinned: str = ""
    suspended: e.CallSuspended | None = None
    woken: bool = False
    memo: Any = None
    resumable: bool = False
    since: float = 0
    overtaken: bool = False  # its attempt may yet be made, by an owner that is not provably dead


class RunState(msgspec.Struct):
    """Its fields hold only immutable values, so a shallow copy is a full one."""

    id: str
    submitted: e.Submitted
    first: int
    created: float
    budget: Budget | None
    model: list[dict[str, Any]] | None
    notify: tuple[e.Notify, ...]
    status: Stage = "queued"
    title: str | None = None
    instructions: str | None = None
    inbox: tuple[tuple[Content, ...], ...] = ()
    # Whether a hook has refused the oldest message of the inbox, and whether a run above was sent a message.
    refused: bool = False
    preempted: bool = False
    # Its latest calls since its first write, and the thread's `calls_made` when the model was told that it loops.
    history: repetition.History = ()
    warned_at: int = 0
    # The model's side: an attempt is open, or its reply awaits a verdict, or its calls await their results.
    attempt: tuple[int, e.ModelRequested] | None = None
    reply: e.ModelReplied | None = None
    calls: tuple[CallState, ...] = ()
    last_turn: tuple[CallState, ...] = ()
    clamp: str = ""
    answer: e.Answered | None = None
    reminder: str = ""
    reminders: int = 0
    fallbacks: int = 0
    failures: int = 0
    retry_at: float = 0
    # Since the last reply: the provider's complaint if the prompt is still too long, and how often what went wrong.
    overflow: str = ""
    overflows: int = 0
    failed_compactions: int = 0
    # The numbers of the messages that it has heard from its caller.
    heard: tuple[int, ...] = ()
    halt: e.Halted | None = None
    ended: e.Ended | None = None
    crashes: int = 0
    delegated: bool = False
    interrupted: tuple[e.Interruption, ...] = ()
    spent: Tally = Tally()
    # Seconds of earlier stretches, when this one began, and when its owner was last seen.
    elapsed: float = 0
    since: float = 0
    seen: float = 0
    # The points at which its agent has hooks.
    screened: tuple[Point, ...] = ()

    def call(self, call: str) -> CallState | None:
        """That call, if it is still open."""
        for each in self.calls:
            if each.call.id == call and each.result is None:
                return each
        return None

    @property
    def due(self) -> float | None:
        """When a waiting run must be looked at, though nobody has decided."""
        times = []
        for each in self.calls:
            if each.asked and each.asked.deadline:
                times.append(each.asked.deadline)
            if each.suspended and each.suspended.until:
                times.append(each.suspended.until)
        return min(times) if times else None

    def record(self, thread: str, last: e.Entry) -> RunRecord:
        who = (self.id, thread, self.submitted.agent, self.submitted.caller)
        when = (self.created, last.at, self.first, last.position)
        rest = (self.submitted.group, self.interrupted, self.submitted.definition, self.submitted.enclosure)
        return RunRecord(*who, self.status, self.title or "", *when, *rest, screened=self.screened)


class State(msgspec.Struct):
    """`runs` are the unfinished ones, in order; only the first is driven. `latest` is the last to be first."""

    thread: str
    key: int
    head: int = 0
    # `messages` are those from number `offset` on, which is 0 until a compaction, and always if `whole`.
    whole: bool = False
    offset: int = 0
    compacted: e.Compacted | None = None
    wanted: e.CompactionWanted | None = None
    offer: int = 0
    messages: list[Message] = msgspec.field(default_factory=list)
    runs: dict[str, RunState] = msgspec.field(default_factory=dict)
    latest: RunState | None = None
    job: e.JobQueued | None = None
    calls_made: int = 0
    uncertain: tuple[e.Interruption, ...] = ()
    news: tuple[str, ...] = ()
    # What ended runs left unread, oldest first. No hook has seen it yet, so it is not among the `messages`.
    unread: tuple[e.UnreadMessage, ...] = ()
    # The places that its calls have changed most recently.
    changed: tuple[str, ...] = ()
    notes: dict[str, str] = msgspec.field(default_factory=dict)
    # The model that last reported a count, the count, and the number of the first message that it did not cover.
    counted: tuple[str, int, int] = ("", 0, 0)
    # The agent whose output hooks may have withheld some of the messages. It is empty for none, and None for any.
    screened_by: str | None = ""

    @property
    def length(self) -> int:
        """How many messages the whole conversation has."""
        return self.offset + len(self.messages)

    def copy(self) -> "State":
        return msgspec.structs.replace(self, messages=[*self.messages], runs={**self.runs})

    def run(self, run: str) -> RunState | None:
        return self.runs.get(run) or (self.latest if self.latest and self.latest.id == run else None)

    def unsent(self, run: RunState | None = None) -> list[Message]:
        """What the runtime has to tell the model. It joins the messages before the next one heard or sent."""
        messages: list[Message] = [UserMessage((Text(text),)) for text in self.news if text] if self.news else []
        if run and run.reminder:
            messages.append(_screened(UserMessage((Text(run.reminder),)), run))
        return messages

    def conversation(self) -> list[Message]:
        """Return the messages, followed by those that ended runs left unread."""
        withheld = (Text(withheld_replies.WITHHELD),)
        return [*self.messages, *(UserMessage(withheld if each.screened else each.parts) for each in self.unread)]

    def has_unread(self, run: str) -> bool:
        """Return whether a message that was sent to this run, which may have ended, has not reached the model."""
        return bool(run in self.runs and self.runs[run].inbox) or any(each.run == run for each in self.unread)

    def unread_before(self, run: RunState) -> list[e.UnreadMessage]:
        """Return the messages of earlier runs that this run must read before its own prompt."""
        return [] if run.heard else [each for each in self.unread if each.first < run.first]

    def apply(self, entry: e.Entry) -> tuple[RunState | None, Charge | None]:
        """Fold one entry. Returns its run as it now is, and what the entry costs."""
        self.head, body = entry.position, entry.body
        run = (old := self.run(entry.run)) and msgspec.structs.replace(old)
        if type(body) not in STEP:
            run = self._fold_thread(run, entry)
        if run is None:
            return None, None
        is_next = next(iter(self.runs), run.id) == run.id
        charge = self._fold_call(run, entry) if hasattr(body, "call") else self._fold_model(run, entry)
        if charge:
            run.spent = run.spent.plus(charge.amount)
        if run.ended:
            self.runs.pop(run.id, None)
        else:
            self.runs[run.id] = run
        if is_next or (self.latest and self.latest.id == run.id):
            self.latest = run
        return run, charge

    def _fold_thread(self, run: RunState | None, entry: e.Entry) -> RunState | None:
        match body := entry.body:
            case e.Imported():
                self.messages += body.messages
                ids = (int(message.call[1:]) for message in body.messages if isinstance(message, ToolResult))
                self.calls_made, self.uncertain = max(ids, default=0), body.uncertain
                self.notes, self.changed, self.screened_by = body.notes or {}, body.changed, None
                self._compact(body.compacted)
            case e.Resumed() if run and run.ended and any(each.resumable for each in run.last_turn):
                del self.messages[-len(run.last_turn) :]  # no model has seen these results
                reopened = {"result": None, "resumable": False}
                run.calls = tuple(msgspec.structs.replace(c, **reopened) if c.resumable else c for c in run.last_turn)
                run.last_turn = ()
            case e.ChangesRecorded() if body.changes:
                targets = (*self.changed, *(change.target for change in body.changes[-MAX_CHANGED:]))
                self.changed = tuple(dict.fromkeys(reversed(targets)))[:MAX_CHANGED][::-1]
            case e.Started():
                if body.notes:
                    self.notes = {**self.notes, **body.notes}
                agent = run.submitted.agent if run and "output" in (*run.screened, *body.screened) else ""
                if self.screened_by not in ("", agent):
                    self.messages = [withheld_replies.for_agent(message, agent) for message in self.messages]
                self.screened_by = agent
            case e.NoticeAdded():
                self.news += (body.text,)
            case e.Rewound():
                if body.messages is None or self.whole:
                    del self.messages[body.keep :]
                else:
                    self.messages, self.offset = list(body.messages), body.keep - len(body.messages)
                self.latest, self.news, self.changed, self.notes = None, (), body.changed, body.notes or {}
                self.screened_by = None
                self._compact(body.compacted)
            case e.Compacted():
                self._compact(body)
                self.wanted = None
            case e.CompactionWanted():
                self.wanted = body
            case e.CompactionFailed():
                self.wanted = None
            case e.JobQueued():
                self.job = body
            case e.JobDone():
                self.job = None
            case e.Submitted():
                run = RunState(entry.run, body, entry.position, entry.at, body.budget, body.model, body.notify)
                self.uncertain += body.uncertain
            case e.LateOutcome() if not (run and run.call(body.call)):
                self._learn(entry.run, body, run)
        self._fold_unread(run, body)
        if run:
            _fold_course(run, entry)
        return run

    def _fold_unread(self, run: RunState | None, body: e.EntryBody) -> None:
        match body:
            case e.Ended() if run and run.inbox:
                inbox = run.inbox[1:] if run.refused else run.inbox
                left = [
                    e.UnreadMessage(run.id, run.first, body.status, "prompt" in run.screened, parts) for parts in inbox
                ]
                self.unread = tuple(sorted([*self.unread, *left], key=lambda each: each.first))
            case e.Resumed() if run:
                self.unread = tuple(each for each in self.unread if each.run != run.id)
            case e.Imported() | e.Rewound():
                self.unread = body.unread
            case e.MessageCarriedOver() if run:
                oldest, self.unread, run.refused = self.unread[0], self.unread[1:], False
                if not body.withheld:
                    self.messages += [*self.unsent(), UserMessage(_with_text(oldest.parts, body.text))]
                    self.news = ()
            case e.MessageRead() if run and not run.heard:
                # A journal may go on without `Carried` entries. Its older messages must not turn up out of order.
                self.unread = tuple(each for each in self.unread if each.first > run.first)

    def _compact(self, compacted: e.Compacted | None) -> None:
        self.compacted, self.counted = compacted, ("", 0, 0)
        self.offer = 0  # the next attempt records it again, so a prompt can be rebuilt from here
        if compacted and not self.whole:
            del self.messages[: compacted.start - self.offset]
            self.offset = compacted.start

    def _fold_model(self, run: RunState, entry: e.Entry) -> Charge | None:
        match body := entry.body:
            case e.MessageRead():
                parts, run.inbox = _with_text(run.inbox[0], body.text), run.inbox[1:]
                run.refused, run.history, run.warned_at = False, (), 0
                if not run.heard and body.text is not None:
                    run.title = body.text[:TITLE]
                self.messages += self.unsent()  # it happened before this was said
                self.news, run.heard = (), (*run.heard, self.length)
                self.messages.append(UserMessage(parts + body.added))
                run.reply, run.answer, run.reminder = None, None, ""
            case e.ModelRequested():
                if not body.auxiliary:
                    self.messages += self.unsent(run)
                    self.news, run.reminder, run.reply, run.clamp = (), "", None, body.clamp
                    self.offer = self.offer if body.offer is None else zlib.crc32(body.offer.encode())
                run.attempt, run.seen, run.last_turn = (slot_of(entry.at), body), entry.at, ()
                tokens, nano = _held(body.hold)
                return Charge(run.attempt[0], body.model, "", Tally(steps=1, held_tokens=tokens, held_nano=nano))
            case e.ModelReplied():
                assert run.attempt
                if body.tokens and body.tokens.input:
                    self.counted = (run.attempt[1].model, body.tokens.input + body.tokens.output, self.length)
                self.messages.append(_screened(body.message, run))
                run.calls = tuple(CallState(call, call.arguments) for call in body.message.calls)
                self.calls_made += len(run.calls)
                run.reply = None if body.stop == "pause" or (run.calls and body.stop == "end") else body
                run.failures = run.crashes = run.overflows = run.failed_compactions = 0
                run.overflow, run.seen = "", entry.at
                return _settle(run, body.tokens, free=False)
            case e.AuxiliaryReplied():
                run.crashes = 0
                return _settle(run, body.tokens, free=False)
            case e.Compacted():
                run.overflow = ""
            case e.CompactionFailed():
                run.failed_compactions += 1
            case e.ModelRequestFailed() if run.attempt and run.attempt[1].auxiliary:
                run.retry_at = body.retry_at or 0
                return _settle(run, None, free=body.free)
            case e.ModelRequestFailed():
                too_long = body.reason == ContextOverflow.reason and not body.fallback
                run.overflow = body.message if too_long else ""
                run.overflows = 0 if body.fallback else run.overflows + too_long
                if body.kept:
                    self.messages.append(_screened(AssistantMessage((Text(body.kept),)), run))
                    run.reminder = CUT_OFF
                run.failures = 0 if body.fallback else run.failures + (body.retry_at is not None)
                run.fallbacks, run.retry_at = run.fallbacks + body.fallback, body.retry_at or 0
                return _settle(run, None, free=body.free) if run.attempt else None
            case e.HookRan(on="prompt", ruling="stopped" | "raised"):
                run.refused = True
            case e.Reminded():
                run.reply, run.reminder, run.reminders = None, body.text, run.reminders + 1
            case e.Answered():
                run.answer = body if body.output is not None else e.Answered(self.messages[-1].text)
                run.reply = None
                if "output" in run.screened:
                    shown = run.answer.output or ""
                    self.messages[-1] = withheld_replies.marked(self.messages[-1], run.submitted.agent, shown)
            case e.HookRan(on="output"):  # the reply may be from before the journal said that the run has such hooks
                run.screened = tuple(dict.fromkeys((*run.screened, "output")))
                self.messages[-1] = _screened(self.messages[-1], run)
        return None

    def _fold_call(self, run: RunState, entry: e.Entry) -> Charge | None:
        body = entry.body
        if (old := run.call(getattr(body, "call", ""))) is None:
            return None
        change = msgspec.structs.replace
        new, amount = old, None
        match body:
            case e.ApprovalRequested():
                new = change(
                    old, asked=body, decided=None, arguments=body.arguments, approved=old.approved - {body.kind}
                )
                new = change(new, pinned=body.pinned)
                if body.kind != "interrupted":
                    new = change(new, consent=None, digest=None)
            case e.ApprovalResolved() if old.asked:
                approved = old.approved | {old.asked.kind} if body.verdict == "approved" else old.approved
                arguments = body.arguments or old.arguments
                new = change(old, asked=None, decided=(old.asked, body), approved=approved, arguments=arguments)
                if body.verdict == "approved":
                    digest = old.asked.digest or None
                    new = change(new, consent=new.decided, digest=digest, pinned=body.pinned or old.pinned)
            case e.CallIntent():
                since = old.since or entry.at
                new = change(old, started=body, decided=None, suspended=None, woken=False, memo=None, since=since)
                if body.pinned:
                    new = change(new, pinned=body.pinned)
                run.delegated |= body.child is not None
                amount = Tally(tool_calls=int(old.started is None), nano=round(body.usd * NANO))
                run.reminders, run.seen = 0 if old.started is None else run.reminders, entry.at
            case e.ChangesRecorded() if body.memo is not None:
                new = change(old, memo=body.memo)
            case e.CallSuspended():
                new = change(old, suspended=None if old.woken else body)  # the decision may have come first
            case e.CallWoken():
                new = change(old, suspended=None, woken=True)
            case e.CallEnded() | e.LateOutcome():
                parts = body.parts
                if old.arguments != old.call.arguments:
                    parts = (Text(f"[An approver changed the arguments to {old.arguments}]\n"), *parts)
                result = ToolResult(parts, body.call, body.tool, body.outcome)
                is_subagent = bool(old.started and old.started.child)
                if run.screened and withheld_replies.may_quote_replies(
                    body.tool, body.outcome, is_subagent=is_subagent
                ):
                    result = _screened(result, run)
                new = change(
                    old, result=result, asked=None, suspended=None, resumable=getattr(body, "resumable", False)
                )
                self._account_for(run, old, body)
                self._track_repeats(run, old, result)
                amount = Tally(tool_calls=1) if old.started is None and run.halt is None else None
                run.crashes, run.seen = 0, entry.at
        run.calls = tuple(new if each is old else each for each in run.calls)
        if run.status == "waiting" and (new.woken or not any(each.asked for each in run.calls)):
            run.status = "queued"
        if all(each.result for each in run.calls):
            self.messages += [each.result for each in run.calls if each.result]
            run.last_turn, run.calls = run.calls, ()
        return Charge(slot_of(entry.at), "", old.call.name[:64] or "?", amount) if amount and any(amount) else None

    def _track_repeats(self, run: RunState, call: CallState, result: ToolResult) -> None:
        """Add a call that ran to the run's history, or note that a repeated write was turned away."""
        if call.started is None:
            if not run.warned_at and repetition.is_loop(run.history, call.call.name, call.arguments):
                run.warned_at = self.calls_made
        elif run.history or call.started.effect != "read":
            history = repetition.with_call(run.history, call.arguments, result)
            if run.warned_at and history[-1] not in run.history:
                run.warned_at = 0
            run.history = history

    def _account_for(self, run: RunState, call: CallState, end: e.CallEnded | e.LateOutcome) -> None:
        """Keep track of the calls that may or may not have happened."""
        if (started := call.started) is None:
            return
        if end.outcome == "ok" and started.repeats:
            self.uncertain = tuple(each for each in self.uncertain if each.idempotency_key not in started.repeats)
        elif end.outcome == "interrupted" and started.child is None:
            lost = e.Interruption(
                run.id, started.call, started.tool, started.arguments, started.key, pinned=started.pinned
            )
            run.interrupted, self.uncertain = (*run.interrupted, lost), (*self.uncertain, lost)
        if isinstance(end, e.CallEnded):
            if started.child:
                run.interrupted = tuple(dict.fromkeys(run.interrupted + end.interrupted))
                self.uncertain = tuple(dict.fromkeys(self.uncertain + end.uncertain))
            if end.notes:
                self.notes = {name: text for name, text in {**self.notes, **end.notes}.items() if text}

    def _learn(self, run_id: str, late: e.LateOutcome, run: RunState | None) -> None:
        verb = "succeeded" if late.outcome == "ok" else "failed"
        self.news += (f"The interrupted call of {late.tool} has now finished, and it {verb}: {text_of(late.parts)}",)
        self.uncertain = with_late(self.uncertain, run_id, late)
        if run:
            run.interrupted = with_late(run.interrupted, run_id, late)


def _screened(message: withheld_replies.M, run: RunState) -> withheld_replies.M:
    """Return the message, marked as withheld from the caller if the run has output hooks."""
    return withheld_replies.marked(message, run.submitted.agent) if "output" in run.screened else message


def _with_text(parts: tuple[Content, ...], text: str | None) -> tuple[Content, ...]:
    """Return a message's parts, with the text that a hook put in place of its own, if any."""
    if text is None:
        return parts
    return (Text(text), *(part for part in parts if not isinstance(part, Text)))


def with_late(calls: tuple[e.Interruption, ...], run: str, late: e.LateOutcome) -> tuple[e.Interruption, ...]:
    return tuple(
        msgspec.structs.replace(each, late=late.outcome) if (each.run, each.call) == (run, late.call) else each
        for each in calls
    )


def _fold_course(run: RunState, entry: e.Entry) -> None:
    """queued -> running -> waiting -> queued ... -> an ending. `Resumed` puts an ended run back in the queue."""
    match body := entry.body:
        case e.Submitted():
            run.screened = body.screened
        case e.MessageReceived():
            run.inbox += (body.parts,)
            if run.title is None and "prompt" not in run.screened:
                run.title = text_of(body.parts)[:TITLE]
        case e.Started():
            run.screened += tuple(point for point in body.screened if point not in run.screened)
            run.status, run.since, run.seen = "running", entry.at, entry.at
            run.notify = tuple({*run.notify, *body.notify})
            if body.trace:
                run.submitted = msgspec.structs.replace(run.submitted, trace=body.trace)
            run.instructions = body.instructions if run.instructions is None else run.instructions
        case e.Halted():
            if "output" in run.screened:  # this is the message that the run ends with
                body = msgspec.structs.replace(
                    body, message=withheld_replies.failure_message(body.reason, body.message)
                )
            run.halt = body if run.halt is None or body.status == "cancelled" else run.halt
            run.status = "queued" if run.status == "waiting" else run.status
        case e.TermsChanged():
            run.submitted = msgspec.structs.replace(run.submitted, terms=body.terms)
        case e.InnerRunStarted():
            run.delegated = True
        case e.Preempted():
            run.preempted = True
        case e.Paused():
            _leave(run, "waiting", entry.at)
        case e.Released():
            _leave(run, "queued", entry.at)
        case e.Crashed():
            _leave(run, "queued", run.seen)
            if body.overtaken:
                run.calls = tuple(
                    msgspec.structs.replace(each, overtaken=True) if each.started and not each.result else each
                    for each in run.calls
                )
            # A subagent keeps its own count, and may well be making progress.
            run.crashes += not any(each.started and each.started.child and not each.result for each in run.calls)
        case e.Ended():
            _leave(run, body.status, entry.at)
            run.ended = body
        case e.Resumed():
            if run.ended:
                run.status, run.halt, run.ended, run.reminders, run.crashes = "queued", None, None, 0, 0
            run.budget, run.model = (run.budget or Budget()) | body.budget, body.model or run.model
            run.fallbacks = run.failures = run.overflows = run.failed_compactions = 0
            run.overflow, run.retry_at, run.warned_at = "", 0, 0


def _leave(run: RunState, status: Stage, at: float) -> None:
    run.elapsed += max(0, at - run.since) if run.status == "running" else 0
    run.status = status


def _held(hold: Tokens | None) -> tuple[int, int]:
    return (hold.input + hold.output, round((hold.usd or 0) * NANO)) if hold else (0, 0)


def _settle(run: RunState, tokens: Tokens | None, *, free: bool) -> Charge:
    """Swap the attempt's hold for what it used. If that is unknown, it used all."""
    assert run.attempt
    (slot, attempt), run.attempt = run.attempt, None
    used = Tokens(usd=0) if free else tokens or attempt.hold or Tokens()
    usd = attempt.hold.usd if used.usd is None and attempt.hold else used.usd
    counts = (used.input, used.output, used.cache_read, used.cache_write, round((usd or 0) * NANO))
    sane = counts if min(counts) >= 0 and max(counts) < 2**53 else [min(max(count, 0), 2**53) for count in counts]
    held_tokens, held_nano = _held(attempt.hold)
    amount = Tally._make((0, 0, *sane, int(usd is None and tokens is not None), -held_tokens, -held_nano))
    return Charge(slot, attempt.model, "", amount)
