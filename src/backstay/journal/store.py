"""What every store offers: transactions, and a way to tell whether a thread's owner is alive.

The tables are read and written by the plain functions of `threads`, `runs`, `approvals`, `ledger` and `notices`, which
take a `Connection`. So one transaction may span any of them, and a new kind of store need not repeat them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from backstay.core.names import CHILD, SEPARATOR

T = TypeVar("T")
# The runs and threads of an evaluation are in no list.
LISTED = f"substr(id, 1, 1) != '{SEPARATOR}'"


class Rows(Protocol):
    """The result of a statement."""

    def __iter__(self) -> Iterator[Any]: ...
    def fetchone(self) -> Any: ...


class Connection(Protocol):
    """One transaction. It takes SQL in SQLite's dialect, with `?` for each parameter."""

    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Rows: ...
    def executemany(self, sql: str, parameters: Iterable[Sequence[Any]], /) -> Rows: ...

    @property
    def prefetched(self) -> dict[str, dict[Any, Any]]:
        """What the store read as it took this write's locks, by table. A change to a table removes its entry."""

    def lock(self, name: str | None, *, table: str | None = None) -> None:
        """Make sure that this write has the lock of that name, or with None that it runs alone.

        If it has not, it is undone and begun again with the lock. `table` is one whose rows it covers for this write.
        """

    def lock_thread(self, thread: str) -> None:
        """Do as `lock` does for the thread at the top of this thread's tree."""

    def defer_to_commit(self, change: Any) -> bool:
        """Offer the store a `ledger.AccountCharge` or `ledger.CapCheck`. Return whether it will see to that itself."""

    def note_thread(self, key: int, *, is_scheduled: bool) -> None:
        """Say that this write has changed a thread's schedule, or else its lease, so that a queue can follow."""

    def note_new_entries(self) -> None:
        """Say that this write adds entries, which other processes may fold as soon as it commits."""


class Store(Protocol):
    """Runs work in transactions, off the event loop. It raises `StoreError`, or whatever `work` raised.

    A write that fails changes nothing, unless the store was lost while it committed: then all of it may be there.
    `work` is run again if its transaction was lost, so what it does outside the store must be safe to repeat.
    """

    @property
    def name(self) -> str:
        """Where the store is, with no password."""

    @property
    def owner(self) -> str:
        """This opening's id. It is never used again, so it also serves as the epoch of the threads that it owns."""

    @property
    def files(self) -> Path:
        """The folder in which the contents of files are kept."""

    async def open(self) -> None:
        """Connect, create or migrate the tables, and become a live owner."""

    async def read(self, work: Callable[[Connection], T]) -> T:
        """Run `work` and return its result. It sees one consistent state, with every write that has returned."""

    async def write(
        self, work: Callable[[Connection], T], *, durable: bool = True, locks: Collection[str] | None = None
    ) -> T:
        """Run `work` atomically, and return its result. If `durable`, it is on disk by then.

        It runs alone unless it has `locks`: the ids of the threads that it is about, and any names that it will give to
        `Connection.lock`. Writes with other locks may then overlap with it. If it finds another thread or run, or
        changes something that is no thread's, it is begun again with the lock for that. So naming too few is safe.
        """

    def is_alive(self, owner: str) -> bool:
        """Return whether the owner's leases still hold. Call it from `work`.

        An owner that is not alive may only be frozen or cut off.
        """

    def is_dead(self, owner: str) -> bool:
        """Return whether the owner can certainly do nothing more. Call it from `work`."""

    def watch(self, changed: Callable[[], object]) -> None:
        """Have `changed` called on this event loop soon after another opening writes. A call may be missed."""

    def is_alone(self) -> bool:
        """Return a cheap hint that nobody else has had the store open lately, so that polling can slow down."""

    async def shrink(self) -> None:
        """Give the space of what was deleted back."""

    async def check(self) -> None:
        """Read everything, and raise `StoreDamaged` if any of it is damaged."""

    def close(self) -> None:
        """Finish the work that was given, and stop. It blocks. The owner stays alive until `resign`."""

    def resign(self) -> None:
        """Stop being a live owner, which frees all of this opening's leases."""


def subtree(column: str, run: str) -> tuple[str, tuple[str, ...]]:
    """Return a condition and its values that match a run and its subagents, whose ids start with its own."""
    return f"({column} = ? OR {column} BETWEEN ? AND ?)", (run, run + CHILD, run + CHILD + "~")


def matching(conditions: dict[str, object]) -> tuple[str, list[object]]:
    """Join the conditions whose value is not None, and return them with their values. Each has one placeholder."""
    given = {condition: value for condition, value in conditions.items() if value is not None}
    return " AND ".join(given) or "TRUE", list(given.values())
