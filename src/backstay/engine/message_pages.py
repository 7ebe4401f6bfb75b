"""Any range of a thread's messages, as its caller may see them, at a cost that follows the size of the range.

Rewinds and forks divide a conversation into *spans* of entries, within each of which it only grows. A binary search
finds the last request of a span before the wanted message, and the fold begins there: see `partial_fold`.
"""

import functools
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from backstay.core.errors import StoreDamaged
from backstay.core.messages import Message
from backstay.engine import partial_fold
from backstay.engine.partial_fold import PartialFold
from backstay.engine.slices import read_thread
from backstay.journal import entries as e
from backstay.journal import threads
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord
from backstay.loop.state import State
from backstay.loop.withheld_replies import for_caller

END = 2**62
_PROBE = 4


class NumberedMessage(msgspec.Struct, frozen=True):
    """A message and its number in the conversation.

    `run` is None if it was inherited or imported. Its last `added` parts were for the model alone. `edits` is as in
    `ThreadMessage`.
    """

    number: int
    message: Message
    run: str | None
    is_notice: bool = False
    added: int = 0
    edits: Mapping[str, str] = msgspec.field(default_factory=dict)

    @property
    def as_written(self) -> Message:
        """The message without the parts that were added for the model."""
        if not self.added:
            return self.message
        return replace(self.message, parts=self.message.parts[: -self.added])


class _Span(msgspec.Struct, frozen=True):
    """The entries of `thread` from `after` to its head. They make the messages from number `first` on."""

    thread: ThreadRecord
    after: int
    first: int


class MessagePages:
    """A thread's conversation as of the head in its record."""

    def __init__(self, store: Store, thread: ThreadRecord) -> None:
        self._store = store
        self._thread = thread
        self._spans: list[_Span] = []
        # For the key of each thread that this one descends from, the entry that points into it.
        self._forks: dict[int, e.Forked] = {}

    async def length(self) -> int:
        """Return the number of messages."""
        await self._find_spans()
        return await self._end_of(self._spans[-1])

    async def between(self, low: int = 0, high: int = END) -> list[NumberedMessage]:
        """Return the messages whose numbers are at least `low` and below `high`, in order."""
        await self._find_spans()
        found: list[NumberedMessage] = []
        for span in reversed(self._spans):
            if max(low, span.first) < high:
                _, messages = await self._fold(span, low, high)
                found[:0] = [each for each in messages if low <= each.number < high]
            high = min(high, span.first)  # what an earlier span has beyond this was rewound
        return found

    async def _find_spans(self) -> None:
        if self._spans:
            return
        chain: list[tuple[ThreadRecord, list[e.Entry], bool]] = []
        thread: ThreadRecord | None = self._thread
        while thread:
            read = functools.partial(_turning_points, thread=thread)
            source, fork, rewinds = await read_thread(self._store, thread, read)
            if source and fork:
                self._forks[source.key] = fork
            chain.append((thread, rewinds, source is not None))
            thread = source
        spans: list[_Span] = []
        for thread, rewinds, is_fork in reversed(chain):
            after, first = (1, await self._end_of(spans[-1])) if is_fork else (0, 0)
            for entry in rewinds:
                assert isinstance(entry.body, e.Rewound)
                spans.append(_Span(thread._replace(head=entry.position - 1), after, first))
                after, first = entry.position, entry.body.keep
            spans.append(_Span(thread, after, first))
        self._spans = spans

    async def _end_of(self, span: _Span) -> int:
        length, _ = await self._fold(span, END, END)
        return length

    async def _fold(self, span: _Span, low: int, high: int) -> tuple[int, list[NumberedMessage]]:
        """Return the number after the last message that was folded, and messages that cover the range."""

        def begin(db: Connection) -> PartialFold:
            # Unread messages outlast a rewind, so a span with no request to begin at is entered from an earlier one.
            earlier = [each for each in self._spans if each.thread.key == span.thread.key and each.after < span.after]
            opening = earlier[0] if earlier else span
            state = State(span.thread.id, span.thread.key, head=opening.after, whole=True, offset=opening.first)
            fold = PartialFold(self._store, span.thread, state)
            for each in (span, *reversed(earlier)):
                if request := _last_request(db, each, low if each is span else END):
                    fold.begin_at(db, request)
                    break
            else:
                for first in threads.read(db, span.thread, 0, 1):
                    if isinstance(first.body, e.Forked):
                        state.unread = first.body.unread
            return fold

        fold = await read_thread(self._store, span.thread, begin)
        state = fold.state
        is_own = span.thread.key == self._thread.key
        # For each message: its run, whether the caller wrote it, and how many parts were added to it.
        origins: list[tuple[str, bool, int]] = []
        edits: dict[int, dict[str, str]] = {}  # by the number of the message that they follow
        async for entry in fold.entries():
            if partial_fold.is_request(entry) and entry.position > span.after and state.length >= high:
                messages = state.messages  # no later entry of the span changes them
                break
            unread = state.unread
            passed = [each for each in state.paused if not state.runs[each].is_set_aside]
            fold.apply(entry)
            if edit := _edit(state, entry):
                edits.setdefault(state.offset + len(state.messages) - 1, {}).update(edit)
            if isinstance(entry.body, e.Rewound):  # what it keeps is read from the earlier spans
                state.messages, state.offset = [], entry.body.keep
                edits.clear()
            del origins[len(state.messages) :]
            origin = passed[0] if passed and isinstance(entry.body, e.Started) else entry.run
            origins += [(origin, False, 0)] * (len(state.messages) - len(origins))
            if isinstance(entry.body, e.MessageRead):
                origins[-1] = (entry.run, True, len(entry.body.added))
            elif isinstance(entry.body, e.MessageCarriedOver) and not entry.body.withheld:
                origins[-1] = (unread[0].run, True, 0)
        else:
            if is_own:
                messages = state.conversation()
                origins += [(each.run, True, 0) for each in state.unread]
            else:
                messages = state.for_fork(self._forks[span.thread.key])
                origins += [("", False, 0)] * (len(messages) - len(origins))
        found = []
        for number, (message, (run, is_written, added)) in enumerate(zip(messages, origins, strict=True), state.offset):
            is_notice = is_own and bool(run) and message.role == "user" and not is_written
            own_run = run if is_own and run else None
            found.append(NumberedMessage(number, for_caller(message), own_run, is_notice, added, edits.get(number, {})))
        return state.offset + len(messages), found


def _edit(state: State, entry: e.Entry) -> dict[str, str]:
    """Return a call's arguments by its id, if this entry says that they are not the ones that the model wrote."""
    match body := entry.body:
        case e.ApprovalResolved(arguments=str(arguments)):
            return {body.call: arguments}
        case e.CallIntent() if run := state.runs.get(entry.run):
            if any(each.call.id == body.call and each.call.arguments != body.arguments for each in run.calls):
                return {body.call: body.arguments}
    return {}


def _turning_points(db: Connection, thread: ThreadRecord) -> tuple[ThreadRecord | None, e.Forked | None, list[e.Entry]]:
    """Return the thread that this one was forked from, as it then was, the entry that says so, and its own rewinds."""
    source, fork, rewinds = None, None, []
    for entry in threads.read(db, thread, of_run=""):
        if isinstance(entry.body, e.Rewound):
            rewinds.append(entry)
        elif isinstance(entry.body, e.Forked):
            if (source := threads.find(db, entry.body.thread)) is None:
                raise StoreDamaged(
                    f"The store is damaged: a fork's thread {entry.body.thread!r} is gone. Restore a backup."
                )
            source, fork = source._replace(head=entry.body.position), entry.body
    return source, fork, rewinds


def _last_request(db: Connection, span: _Span, length: int) -> e.Entry | None:
    """Return the span's last request at which a fold can begin and that has at most so many messages, or None."""
    found, low, high = None, span.after, span.thread.head
    while low < high and length > span.first:
        middle = (low + high) // 2
        request = _next_request(db, span.thread._replace(head=high), middle)
        if request is None or partial_fold.length_at(request) > length:
            high = middle
        else:
            low = request.position
            if partial_fold.length_at(request):
                found = request
    return found


def _next_request(db: Connection, thread: ThreadRecord, after: int) -> e.Entry | None:
    for start in range(after, thread.head, _PROBE):
        for entry in threads.read(db, thread, start, _PROBE):
            if partial_fold.is_request(entry):
                return entry
    return None
