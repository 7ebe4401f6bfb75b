"""Which hooks stand between a run and its caller, as the journal records them for every process."""

from collections.abc import Iterator

import msgspec

from backstay.core.hooks import Point
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection


class HookCoverage(msgspec.Struct, frozen=True):
    """The points at which a run has hooks. An `is_internal` run answers to another run, whose hooks come after it."""

    points: frozenset[Point]
    is_internal: bool

    @property
    def withholds_replies(self) -> bool:
        """Whether the caller may see the model's replies only after hooks have passed them."""
        return self.is_internal or "output" in self.points

    @property
    def withholds_progress(self) -> bool:
        """Whether a tool's progress is kept from the caller, because hooks must pass its result."""
        return "result" in self.points


def coverage_of(db: Connection, record: RunRecord) -> HookCoverage:
    """Return the hooks that stand between a run and its caller."""
    return HookCoverage(_points_of(db, record), is_internal(db, record))


def is_internal(db: Connection, record: RunRecord) -> bool:
    """Return whether a run's answer is a result in a run that has result hooks or output hooks."""
    return any(_points_of(db, outer) & {"result", "output"} for outer in _outer_runs(db, record))


def is_masked(db: Connection, record: RunRecord) -> bool:
    """Return whether request hooks stand between a run and its providers."""
    return any("request" in (each.screened or ()) for each in (record, *_outer_runs(db, record)))


def is_masked_from_outside(db: Connection, id: str) -> bool:
    """Return whether a run was made inside another, and only the request hooks of the runs above it masked it."""
    record = runs.find(db, id)
    return bool(record and record.enclosure and "request" not in (record.screened or ()) and is_masked(db, record))


def _points_of(db: Connection, record: RunRecord) -> frozenset[Point]:
    if record.screened is not None:
        return frozenset(record.screened)
    # An older run does not say which hooks it has, but their rulings do.
    thread = threads.find(db, record.thread)
    assert thread
    limit = None if record.status in runs.UNFINISHED else record.last
    bodies = (entry.body for entry in threads.read(db, thread, limit=limit, of_run=record.id))
    rulings = {(body.on, body.ruling != "passed") for body in bodies if isinstance(body, e.HookRan)}
    points: tuple[Point, ...] = ("prompt", "result", "output")
    return frozenset(point for point in points if (point, True) in rulings)


def _outer_runs(db: Connection, record: RunRecord) -> Iterator[RunRecord]:
    """Yield the runs that this one works for, as a subagent or from inside a tool, nearest first."""
    while outer_id := record.parent or (record.enclosure and record.enclosure.run):
        if (outer := runs.find(db, outer_id)) is None:
            return
        record = outer
        yield record
