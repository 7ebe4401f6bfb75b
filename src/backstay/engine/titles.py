"""Renaming threads, and finding them by their words."""

import functools
from typing import NamedTuple

from backstay.core.caller import Caller
from backstay.core.messages import Value
from backstay.core.names import check_label
from backstay.core.redact import redact
from backstay.engine.access import may_see, owner_of
from backstay.engine.slices import SLICE
from backstay.journal import runs, threads
from backstay.journal.records import Records
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord


class Title(Value, frozen=True):
    thread: str
    text: str


class _Text(NamedTuple):
    cursor: str
    thread: str
    text: str


_TITLES = Records("title", Title)


def cleaned(text: str) -> str:
    """Return a title with its whitespace collapsed, once it is known to be valid."""
    return check_label("A title", " ".join(text.split()) if isinstance(text, str) else text)


def rename(db: Connection, thread: ThreadRecord, text: str) -> None:
    """Give a thread a title."""
    title = Title(thread.id, cleaned(text))
    _TITLES.put(db, thread.tenant, thread.id, title, parent=thread.caller, thread=thread.id)


def title_of(db: Connection, thread: ThreadRecord) -> str:
    """Return the title that a thread was given, or else that of its first run."""
    given = _TITLES.get(db, thread.tenant, thread.id)
    return given.text if given else runs.first_title(db, thread.id)


async def search(
    store: Store, query: str, caller: Caller | None, everyone: bool, limit: int, before: str | None
) -> list[ThreadRecord]:
    """Return the threads with every word in their title or in the start of one prompt.

    The renamed come first, and then the latest used. It reads in slices, and stops when it has enough.
    """
    words = query.casefold().split()
    tenant, name = (caller.tenant or "", None if everyone else caller.id) if caller else (None, None)

    def titles(db: Connection, last: str | None, size: int) -> list[_Text]:
        found = _TITLES.newest(db, tenant, parent=name, before=last, limit=size)
        return [_Text(each.thread, each.thread, each.text) for each in found]

    def prompts(db: Connection, last: str | None, size: int) -> list[_Text]:
        found = runs.newest(db, limit=size, before=last, caller=caller, everyone=everyone)
        return [_Text(each.id, each.thread, each.title) for each in found]

    def fits(text: str) -> bool:
        return all(word in text.casefold() for word in words)

    def visible(db: Connection, ids: list[str]) -> list[ThreadRecord]:
        found = (threads.find(db, thread) for thread in ids)
        return [each for each in found if each and may_see(caller, owner_of(each))]

    hits: list[ThreadRecord] = []
    seen: set[str] = set()
    for source in (titles, prompts):
        last, size = None, min(limit, SLICE)
        while len(hits) < limit and (texts := await store.read(functools.partial(source, last=last, size=size))):
            last = texts[-1].cursor
            size = min(2 * size, SLICE)
            fresh = []
            for _, thread, text in texts:
                # A secret that is hidden from the reader must not be found by guessing at it.
                if thread not in seen and fits(text) and fits(redact(text)):
                    if before is None or before in seen:
                        fresh.append(thread)
                    seen.add(thread)
            if fresh:
                hits += await store.read(functools.partial(visible, ids=fresh))
    return hits[:limit]
