"""Renaming threads, and finding them by their words."""

import itertools

from backstay.core.caller import Caller
from backstay.core.messages import Value
from backstay.core.names import check_label
from backstay.core.redact import redact
from backstay.journal import runs, threads
from backstay.journal.records import Records
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord
from backstay.runtime.access import may_see, owner_of

SEARCHED = 5000


class Title(Value, frozen=True):
    thread: str
    text: str


_TITLES = Records("title", Title)


def cleaned(text: str) -> str:
    return check_label("A title", " ".join(text.split()) if isinstance(text, str) else text)


def rename(db: Connection, thread: ThreadRecord, text: str) -> None:
    title = Title(thread.id, cleaned(text))
    _TITLES.put(db, thread.tenant, thread.id, title, parent=thread.caller, thread=thread.id)


def title_of(db: Connection, thread: ThreadRecord) -> str:
    given = _TITLES.get(db, thread.tenant, thread.id)
    return given.text if given else runs.first_title(db, thread.id)


def search(
    db: Connection, query: str, caller: Caller | None, everyone: bool, limit: int, before: str | None
) -> list[ThreadRecord]:
    """Threads with every word in their title or in the start of one prompt: the renamed first, then the latest used."""
    words = query.casefold().split()
    tenant, name = (caller.tenant or "", None if everyone else caller.id) if caller else (None, None)
    texts = [(each.thread, each.text) for each in _TITLES.newest(db, tenant, parent=name, limit=SEARCHED)]
    texts += [(each.thread, each.title) for each in runs.newest(db, limit=SEARCHED, caller=caller, everyone=everyone)]

    def fits(text: str) -> bool:
        return all(word in text.casefold() for word in words)

    # A secret that is hidden from the reader must not be found by guessing at it.
    hits = list(dict.fromkeys(thread for thread, text in texts if fits(text) and fits(redact(text))))
    rest = hits if before is None else hits[hits.index(before) + 1 :] if before in hits else []
    found = (threads.find(db, thread) for thread in rest)
    return list(itertools.islice((each for each in found if each and may_see(caller, owner_of(each))), limit))
