"""Turns a run's entries and previews into events, from any position and from any process."""

import itertools
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from backstay import events as ev
from backstay.core.errors import ThreadBusy
from backstay.core.messages import text_of
from backstay.core.redact import StreamRedactor, clip, excerpt, redact
from backstay.engine import visibility
from backstay.engine.access import find_run, find_thread
from backstay.engine.answer_preview import AnswerPreview
from backstay.engine.views import moment
from backstay.journal import clock, previews, threads
from backstay.journal import entries as e
from backstay.journal.hook_coverage import HookCoverage, coverage_of
from backstay.journal.previews import Chunk
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store
from backstay.loop.feed import Feed, FeedLevel, pause

_PAGE = 256
# How far before `after` to look for an attempt or a call that is still streaming.
_LOOK_BACK = 64
_REMOTE_POLL = 0.04
_ENDS_A_SOURCE = (e.ModelReplied, e.ModelRequestFailed, e.CallEnded, e.CallDeferred, e.CallSuspended, e.LateOutcome)


class _Source:
    """An open attempt or an open call, and what has been shown of it.

    `rejoined` says that it began before the position from which the follower asked for events.
    """

    def __init__(self, entry: e.Entry, *, rejoined: bool, streams: bool) -> None:
        self.run = entry.run
        self.position = entry.position
        self.rejoined = rejoined
        self.streams = streams  # Previews are shown only if no hook has to pass the final text.
        self.call: str = getattr(entry.body, "call", "")
        self.seen = 0
        self._raw: dict[str, list[str]] = {"text": [], "reasoning": [], "output": []}
        self._redactors = {kind: StreamRedactor() for kind in self._raw}
        self._answer = AnswerPreview()

    def take(self, chunks: Sequence[Chunk]) -> list[ev.Event]:
        """Return the events for newly streamed chunks."""
        if not (self.streams and chunks):
            return []
        self.seen += len(chunks)
        events: list[ev.Event] = []
        if self.rejoined and not self.call:  # the follower may already have some of these
            self.rejoined = False
            events.append(self._reset())
        has_answer = False
        for kind, text in _joined(chunks) if len(chunks) > 1 else chunks:
            if kind == "progress":
                events += self._delta(kind, excerpt(text))
            elif kind in ("answer", "wrapped_answer"):
                self._answer.add(text, is_wrapped=kind == "wrapped_answer")
                has_answer = True
            else:
                self._raw[kind].append(text)
                events += self._delta(kind, self._redactors[kind].feed(text))
        if has_answer and (answer := self._answer.next_value()):
            events.append(ev.OutputDelta(self.position, answer, run=self.run, at=moment(clock.now())))
        return events

    def complete(self, text: str, reasoning: str | None) -> Iterator[ev.Event]:
        """Yield the events for what has not been shown yet.

        `reasoning` is None for an attempt that failed, and `text` is then what it keeps.
        """
        shown = {kind: "".join(parts) for kind, parts in self._raw.items()}
        whole = {"reasoning": reasoning or "", "text": text}
        if self.rejoined and (text or reasoning != "") and not self.call:  # a failed one's words go too
            yield self._reset()
        elif (reasoning is None and self._answer.shown) or not all(
            whole[kind].startswith(shown[kind]) for kind in whole
        ):
            yield self._reset()
            shown = dict.fromkeys(shown, "")
            self._redactors = {kind: StreamRedactor() for kind in shown}
        for kind in ("reasoning", "text", "output"):
            rest = whole.get(kind, "")[len(shown[kind]) :]
            yield from self._delta(kind, self._redactors[kind].feed(rest) + self._redactors[kind].flush())

    def _reset(self) -> ev.Event:
        return ev.Reset(self.position, run=self.run, at=moment(clock.now()))

    def _delta(self, kind: str, text: str) -> list[ev.Event]:
        if not text:
            return []
        if self.call:
            return [ev.Progress(self.call, clip(text), run=self.run, at=moment(clock.now()))]
        event_type = ev.TextDelta if kind == "text" else ev.ReasoningDelta
        return [event_type(self.position, text, run=self.run, at=moment(clock.now()))]


async def follow(store: Store, feed: Feed, record: RunRecord, after: int) -> AsyncIterator[ev.Event]:
    """Yield a run's events after a position. It ends once the run has ended or waits, and all have been yielded."""
    position = max(record.first - 1, after - _LOOK_BACK)
    sources: dict[str, _Source] = {}

    attempt = 0
    now: RunRecord = record
    coverage: HookCoverage | None = None

    def read(db: Connection) -> tuple[RunRecord, HookCoverage, int, list[e.Entry], dict[int, list[Chunk]]]:
        latest, thread = find_run(db, record.id, None), find_thread(db, record.thread, None)
        hooks = coverage if coverage and latest == now else coverage_of(db, latest)
        end = thread.head if latest.status in ("queued", "running", "waiting") else min(thread.head, latest.last)
        page = []
        for entry in threads.read(db, thread, position, max(0, min(_PAGE, end - position))):
            if entry.run != record.id:
                page.append(entry)
            elif visibility.awaits_hooks(db, thread, hooks, entry):
                end = entry.position - 1  # an event is the same for every follower, so this one waits for the ruling
                break
            else:
                page.append(visibility.visible(db, thread, hooks, entry))
        return latest, hooks, end, page, previews.read(db, thread.id, remote)

    def streamed_elsewhere() -> dict[int, int]:
        return {
            each.position: each.seen for each in sources.values() if each.streams and each.position not in feed.previews
        }

    def local(source: _Source) -> list[ev.Event]:
        preview = feed.previews.get(source.position)
        return source.take(preview.chunks[source.seen :]) if preview else []

    with feed.listening(FeedLevel.PREVIEW) as changed:
        end = looked = -1
        remote: dict[int, int] = {}
        while True:
            changed.clear()
            if remote or position < end or feed.head != looked or feed.error:
                looked, remote = feed.head, streamed_elsewhere()
                now, coverage, end, page, chunks = await store.read(read)
                for source in sources.values():
                    for event in source.take(chunks.get(source.position, ())):
                        yield event
                for entry in page:
                    position = entry.position
                    if entry.run == record.id:
                        closed = _track(sources, entry, after, coverage)
                        if isinstance(entry.body, e.ModelRequested) and not entry.body.auxiliary:
                            attempt = entry.position
                        if entry.position > after:
                            if isinstance(ended := entry.body, e.Ended) and ended.structured and ended.output:
                                yield ev.OutputDelta(attempt, redact(ended.output), run=entry.run, at=moment(entry.at))
                            if closed:
                                for event in (*local(closed), *_completion(closed, entry.body)):
                                    yield event
                            yield event_of(entry)
                if position < end:
                    continue
                if now.status not in ("queued", "running"):
                    return
                if feed.error and (now.status == "queued" or not isinstance(feed.error, ThreadBusy)):
                    raise feed.error.with_traceback(None)
            for source in sources.values():
                for event in local(source):
                    yield event
            remote = streamed_elsewhere()
            await pause(changed, _REMOTE_POLL if remote else None)


def _joined(chunks: Sequence[Chunk]) -> Iterator[Chunk]:
    """Yield the chunks with adjacent text joined, so that a follower that is behind gets it in one piece."""
    for kind, same in itertools.groupby(chunks, lambda chunk: chunk[0]):
        texts = [text for _, text in same]
        if kind in ("text", "reasoning"):
            texts = ["".join(texts)]
        for text in texts:
            yield kind, text


def _track(sources: dict[str, _Source], entry: e.Entry, after: int, coverage: HookCoverage) -> _Source | None:
    """Note what the entry opens, and return what it closes."""
    key = getattr(entry.body, "call", "")
    if isinstance(entry.body, e.ModelRequested | e.CallIntent) and not getattr(entry.body, "auxiliary", ""):
        withheld = coverage.withholds_progress if key else coverage.withholds_replies
        sources[key] = _Source(entry, rejoined=entry.position <= after, streams=not withheld)
    elif isinstance(entry.body, _ENDS_A_SOURCE):
        return sources.pop(key, None)
    return None


def _completion(source: _Source, body: e.EntryBody) -> Iterator[ev.Event]:
    if isinstance(body, e.ModelReplied):
        return source.complete(body.message.text, body.message.reasoning)
    return source.complete(body.kept if isinstance(body, e.ModelRequestFailed) else "", None)


def event_of(entry: e.Entry) -> ev.Event:
    """Return the event for an entry, which must have come through `visibility`."""
    head: dict[str, Any] = {"run": entry.run, "at": moment(entry.at), "id": entry.position}
    match body := entry.body:
        case e.MessageReceived() if body.parts:
            return ev.MessageSent(redact(text_of(body.parts)), **head)
        case e.MessageRead(text=str(read_text)):
            return ev.MessageSent(redact(read_text), **head)
        case e.Started():
            return ev.RunStarted(**head)
        case e.ModelRequested(auxiliary=""):
            return ev.AttemptStarted(body.model, **head)
        case e.ModelReplied(message=message, tokens=tokens):
            used = (tokens.input, tokens.output, tokens.usd) if tokens else (None, None, None)
            return ev.Replied(redact(message.text), redact(message.reasoning), body.stop, *used, **head)
        case e.ModelRequestFailed():
            return ev.AttemptFailed(body.reason, excerpt(body.message), redact(body.kept), **head)
        case e.CallIntent():
            return ev.CallStarted(body.call, body.tool, excerpt(body.arguments), body.child, **head)
        case e.CallDeferred():
            deadline = None if body.deadline is None else moment(body.deadline)
            return ev.CallWaiting(body.call, body.tool, body.kind, body.key, excerpt(body.note), deadline, **head)
        case e.CallEnded(outcome="ok"):
            return ev.CallFinished(body.call, body.tool, excerpt(text_of(body.parts)), **head)
        case e.CallEnded():
            denied = body.arguments and excerpt(body.arguments)
            return ev.CallFailed(
                body.call, excerpt(body.tool), body.outcome, excerpt(text_of(body.parts)), denied, **head
            )
        case e.ApprovalRequested():
            return ev.ApprovalAsked(body.approval, body.kind, body.tool, excerpt(body.arguments), **head)
        case e.ApprovalResolved():
            by = body.by.id if body.by else None
            edited = body.arguments and excerpt(body.arguments)
            return ev.ApprovalDecided(body.approval, body.verdict, by, excerpt(body.reason), body.call, edited, **head)
        case e.HandoffMade():
            return ev.HandedOff(body.agent, body.by, **head)
        case e.Paused():
            return ev.RunWaiting(**head)
        case e.Ended():
            return ev.RunEnded(
                body.status, body.reason, redact(body.message), body.output and redact(body.output), **head
            )
        case e.LateOutcome():
            text = f"{body.tool}: {body.outcome}: {text_of(body.parts)}"
        case e.GaveWay():
            text = "It goes on once a newer message has been read."
        case e.HookRan():
            text = f"{body.hook} on the {body.on}: {body.ruling}. {body.message}".strip()
        case e.Halted(message=text) | e.Reminded(text=text) | e.ModelRequested(auxiliary=text):
            pass
        case e.Compacted(message=text) | e.CompactionFailed(message=text):
            pass
        case _:
            text = ""
    return ev.Note(str(body.__struct_config__.tag), excerpt(text), **head)
