"""Writes a thread's entries as JSON Lines."""

import functools
from pathlib import Path

import msgspec
from msgspec.structs import replace

from backstay.core.errors import InvalidInput
from backstay.core.redact import redact_value
from backstay.engine import visibility
from backstay.engine.slices import read_thread, slices
from backstay.engine.views import moment
from backstay.journal import entries as e
from backstay.journal import location, runs, threads
from backstay.journal.hook_coverage import HookCoverage, coverage_of
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord
from backstay.loop.draft import inherited
from backstay.loop.withheld_replies import for_caller


async def exported(store: Store, thread: ThreadRecord, *, redacted: bool, screened: bool) -> bytes:
    """Return one line for each entry of the thread, and then of its subagents' threads.

    If `screened`, the entries are as the caller may see them, given the hooks.
    """

    def lines(db: Connection, entries: list[e.Entry], of: ThreadRecord, view: _CallerView) -> bytes:
        found = []
        for entry in entries:
            whole = inherited(db, entry) if isinstance(entry.body, e.Forked) else entry
            body = msgspec.to_builtins(view.body_of(db, whole) if screened else whole.body)
            head = {"thread": of.id, "position": entry.position, "at": moment(entry.at), "run": entry.run or None}
            found.append(json_line({**head, **(redact_value(body) if redacted else body)}))
        return b"".join(found)

    parts: list[bytes] = []
    for each in (thread, *await read_thread(store, thread, lambda db: threads.below(db, thread.id))):
        work = functools.partial(lines, of=each, view=_CallerView(each))
        parts += [part async for part in slices(store, each, 0, work)]
    return b"".join(parts)


class _CallerView:
    """One thread's entries, taken in order, as its caller may see them."""

    def __init__(self, thread: ThreadRecord) -> None:
        self._thread = thread
        self._coverage: dict[str, HookCoverage] = {}
        # From the first reply that is withheld on, a summary may tell of it.
        self._withholds_summaries = False

    def body_of(self, db: Connection, entry: e.Entry) -> e.EntryBody:
        """Return an entry's body without what hooks keep from the caller."""
        if entry.run and entry.run not in self._coverage and (record := runs.find(db, entry.run)):
            self._coverage[entry.run] = coverage_of(db, record)
        if coverage := self._coverage.get(entry.run):
            self._withholds_summaries |= coverage.withholds_replies
            entry = visibility.visible(db, self._thread, coverage, entry)
        body = entry.body
        if isinstance(body, e.Imported | e.Rewound) and body.messages:
            self._withholds_summaries |= any(message.screened for message in body.messages)
            body = replace(body, messages=tuple(for_caller(message) for message in body.messages))
        if isinstance(body, e.Imported | e.Rewound):
            body = replace(body, unread=tuple(replace(m, parts=()) if m.screened else m for m in body.unread))
        if self._withholds_summaries and isinstance(body, e.Compacted):
            return replace(body, view=None)
        if self._withholds_summaries and isinstance(body, e.Imported | e.Rewound) and body.compacted:
            return replace(body, compacted=replace(body.compacted, view=None))
        return body


def save(lines: bytes, path: Path) -> None:
    """Write an export to a file, unless that is part of a store."""
    if any(path.resolve() == each for each in location.store_paths()):
        raise InvalidInput(f"{path} is part of the store. Export to another file.")
    try:
        path.write_bytes(lines)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be written: {error.strerror}. Export to another file.") from None


def json_line(value: object) -> bytes:
    """Return a value as one line of JSON.

    It also escapes what some readers take for the end of a line, and what a terminal would obey.
    """
    line = msgspec.json.encode(value).decode()
    if not line.isascii() or "\x7f" in line:
        line = line.translate(_ESCAPED)
    return line.encode() + b"\n"


_ESCAPED = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))}
