"""The live feeds of the threads that this process drives, awaits or follows."""

import weakref

from backstay.journal import previews, threads
from backstay.journal.store import Connection, Store
from backstay.loop.feed import Feed, FeedLevel


class Feeds:
    """Keeps one feed for each thread in use, and exchanges their news with other processes through the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # A feed lives only while someone uses it, so a waiting run costs nothing.
        self._feeds: weakref.WeakValueDictionary[str, Feed] = weakref.WeakValueDictionary()

    def get(self, thread: str) -> Feed:
        """Return a thread's feed, making it if need be."""
        return self._feeds.setdefault(thread, Feed(thread))

    def drop(self, thread: str) -> None:
        """Forget the feed of a deleted thread."""
        self._feeds.pop(thread, None)

    def announce(self, thread: str, head: int) -> None:
        """Tell a thread's listeners, if it has any, that it now ends at this position."""
        if feed := self._feeds.get(thread):
            feed.tell(FeedLevel.STATUS, head)

    def wake_all(self) -> None:
        """Make every listener read the store again."""
        for feed in list(self._feeds.values()):
            feed.tell(FeedLevel.STATUS, feed.head)

    async def listen(self) -> None:
        """Tell listeners what other processes have committed. A feed whose driver has just committed is up to date."""
        watched = [feed.thread for feed in self._feeds.values() if not feed.committed]
        for each in self._feeds.values():
            each.committed = False
        if watched:
            heads = await self._store.read(lambda db: threads.heads(db, watched))
            for thread in watched:
                if (feed := self._feeds.get(thread)) and heads.get(thread, feed.head + 1) > feed.head:
                    feed.tell(FeedLevel.STATUS, heads.get(thread, 0))

    async def share_previews(self) -> None:
        """Store the text that has streamed since the last call, for followers in other processes."""
        fresh = []
        for feed in [feed for feed in self._feeds.values() if feed.unshared]:
            feed.unshared = False
            for source, preview in feed.previews.items():
                if preview.open and preview.shared < len(preview.chunks):
                    fresh.append((feed.thread, source, preview.shared, preview.chunks[preview.shared :]))
                    preview.shared = len(preview.chunks)

        def write(db: Connection) -> None:
            for thread, source, start, chunks in fresh:
                previews.add(db, thread, source, start, chunks)

        if fresh:
            await self._store.write(write, durable=False, locks=())
