"""Takes a person's id out of other people's threads, where they have decided, cancelled, resolved or undone."""

import functools
import zlib

import msgspec
from msgspec.structs import replace

from backstay.core.caller import Caller
from backstay.engine.extensions import ErasedCaller
from backstay.journal import codec, threads
from backstay.journal import entries as e
from backstay.journal.store import Connection, Store

_PAGE = 2000
_ENTRIES = "SELECT thread, position, body FROM entries WHERE (thread, position) > (?, ?) ORDER BY 1, 2 LIMIT ?"


async def replace_all(store: Store, erased: ErasedCaller) -> None:
    """Put the alias wherever an entry names the person. No index says where that is, so every entry is looked at."""
    mark = b'{"id":' + msgspec.json.encode(erased.caller.id)
    last: tuple[int, int] | None = (0, 0)
    keys: set[int] = set()
    while last:
        found, last = await store.read(functools.partial(_threads_with, mark=mark, after=last))
        keys |= found
    for key in sorted(keys):
        await store.write(functools.partial(_rewrite, key=key, erased=erased))


def _threads_with(db: Connection, mark: bytes, after: tuple[int, int]) -> tuple[set[int], tuple[int, int] | None]:
    """Return the keys of the threads that have the mark in one page of entries, and where the page ends."""
    rows = list(db.execute(_ENTRIES, (*after, _PAGE)))
    return {key for key, _, body in rows if _has_mark(body, mark)}, rows[-1][:2] if rows else None


def _has_mark(body: bytes, mark: bytes) -> bool:
    try:
        return mark in codec.unpacked(body)
    except zlib.error:  # Damage to somebody else's thread must not stop an erasure.
        return False


def _rewrite(db: Connection, key: int, erased: ErasedCaller) -> None:
    row = db.execute("SELECT id FROM threads WHERE key = ?", (key,)).fetchone()
    if not (thread := row and threads.find(db, row[0])):
        return
    entries = list(threads.read(db, thread))
    changed = [replace(each, body=body) for each in entries if (body := _with_alias(each.body, erased)) != each.body]
    if any(getattr(each.body, "by", None) for each in changed):
        threads.rewrite(db, thread, changed)


def _with_alias(body: e.EntryBody, erased: ErasedCaller) -> e.EntryBody:
    if isinstance(by := getattr(body, "by", None), Caller) and by.is_same(erased.caller):
        return replace(body, by=replace(by, id=erased.alias))
    if isinstance(body, e.ApprovalRequested):  # One that is asked again says whose decision did not count.
        for verdict in ("approved", "answered"):
            said = f" {verdict} this, but is not allowed to."
            body = replace(body, preview=body.preview.replace(erased.caller.id + said, erased.alias + said))
    return body
