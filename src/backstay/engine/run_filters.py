"""Finds runs by when they started, their reason and their words. None is a column, so the index's pages are sifted."""

from collections.abc import Iterator
from datetime import UTC, date
from typing import Any, Self

import msgspec

from backstay.core.errors import InvalidInput
from backstay.core.names import check_label
from backstay.core.redact import redact
from backstay.engine import inputs
from backstay.engine.engine import Engine
from backstay.journal import clock, runs
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection

_PAGE = 500


class RunFilter(msgspec.Struct, frozen=True):
    """Keeps the runs that started from `since` up to `until`, and whose view has this `reason`.

    Each of the `words` must be in the start of the run's prompt, its agent's name or its caller's.
    """

    since: float | None = None
    until: float | None = None
    reason: str | None = None
    words: tuple[str, ...] = ()

    @classmethod
    def checked(cls, since: date | None, until: date | None, reason: str | None, search: str = "") -> Self:
        """Return the filter for what a user gave. A time without a zone is in UTC."""
        start, end = inputs.timestamp(since, UTC), inputs.timestamp(until, UTC)
        if start is not None and end is not None and start > end:
            raise InvalidInput("since is later than until, so no run could match. Swap them.")
        words = tuple(inputs.text("search", search).casefold().split())
        return cls(start, end, None if reason is None else check_label("A reason", reason), words)

    def sift(self, db: Connection, engine: Engine, *, page: int = _PAGE, **where: Any) -> Iterator[RunRecord]:
        """Yield the matching runs, newest first. `where` has the filters of `runs.newest`."""
        while found := runs.newest(db, limit=page, **where):
            for record in found:
                # Runs are indexed in the order of their starts, but for steps of the clock.
                if self.since is not None and record.created < self.since - clock.LONGEST_STEP:
                    return
                if self._keeps(db, engine, record):
                    yield record
            if len(found) < page:
                return
            where["before"], page = found[-1].id, _PAGE

    def _has_words(self, text: str) -> bool:
        return all(word in text.casefold() for word in self.words)

    def _keeps(self, db: Connection, engine: Engine, record: RunRecord) -> bool:
        if self.since is not None and record.created < self.since:
            return False
        if self.until is not None and record.created >= self.until:
            return False
        # A secret that is hidden from the reader must not be found by guessing at it.
        text = f"{record.title} {record.agent} {record.caller.id}"
        if self.words and not (self._has_words(text) and self._has_words(redact(text))):
            return False
        if self.reason is None:
            return True
        return (record.status != "completed" or record.restored) and engine.view(db, record).reason == self.reason
