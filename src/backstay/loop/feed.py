"""The live state of a thread, for whoever in this process drives it, waits for it or follows it."""

import asyncio
import contextlib
import enum
from collections.abc import Iterator

from backstay.core.errors import BackstayError
from backstay.journal.previews import Chunk

_KEPT_SOURCES = 32
MAX_PREVIEW_CHARACTERS = 4_000_000


class FeedLevel(enum.IntEnum):
    """How much a listener is woken for: its own level and those above. Changes from outside are `STATUS`."""

    PREVIEW = 0
    ENTRY = 1
    STATUS = 2


class Preview:
    """The chunks of one attempt or call, and how many of them other processes can see."""

    __slots__ = ("chunks", "open", "shared", "size")

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.size = 0
        self.shared = 0
        self.open = True


class Feed:
    """Wakes a thread's listeners in this process, and holds the previews of what is in flight."""

    def __init__(self, thread: str) -> None:
        self.thread = thread
        # The latest position that anyone has announced.
        self.head = 0
        self.error: BackstayError | None = None
        # For a subagent's thread, the feed of its root.
        self.above: Feed | None = None
        # Each preview goes by its source, which is the position of the entry that began the attempt or the call.
        self.previews: dict[int, Preview] = {}
        self.unshared = False
        self.committed = False
        self._listeners: dict[asyncio.Event, FeedLevel] = {}

    @contextlib.contextmanager
    def listening(self, level: FeedLevel) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever something happens at this level or above."""
        event = asyncio.Event()
        self._listeners[event] = level
        try:
            yield event
        finally:
            del self._listeners[event]

    def tell(self, kind: FeedLevel, head: int = 0) -> None:
        """Wake the listeners for this kind of change, and note that the thread has reached position `head`."""
        self.head = max(self.head, head)
        for event, level in self._listeners.items():
            if level <= kind:
                event.set()

    def fail(self, error: BackstayError | None) -> None:
        """Report why the thread cannot go on, or with None that it can again. A subagent's error is also its root's."""
        if error or self.error:
            for feed in filter(None, (self, self.above)):
                feed.error = error
                feed.tell(FeedLevel.STATUS)

    def begin(self, source: int) -> Preview:
        """Return a new preview. Some closed ones are kept, for a follower that is a few entries behind."""
        if len(self.previews) >= 2 * _KEPT_SOURCES:
            closed = [old for old, preview in self.previews.items() if not preview.open]
            for old in closed[:-_KEPT_SOURCES]:
                del self.previews[old]
        preview = self.previews[source] = Preview()
        return preview

    def show(self, preview: Preview, chunk: Chunk) -> None:
        """Add a chunk to a preview, unless that is closed or has reached its size limit."""
        preview.size += len(chunk[1])
        if preview.open and chunk[1] and preview.size <= MAX_PREVIEW_CHARACTERS:
            preview.chunks.append(chunk)
            self.unshared = True
            self.tell(FeedLevel.PREVIEW)


async def pause(event: asyncio.Event, seconds: float | None) -> None:
    """Wait for the event, but for no more than `seconds` if that is given."""
    timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        if timer:
            timer.cancel()
