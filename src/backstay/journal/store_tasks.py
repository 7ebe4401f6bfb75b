"""Work on its way from the event loop to a store's thread, and back."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import msgspec

from backstay.core.errors import StoreDamaged, StoreTooNew
from backstay.journal.store import Connection

CLOSED = "This runtime is closed. Make a new one; unfinished runs go on there."


class StoreTask(msgspec.Struct, eq=False):
    """One read or write, and its outcome. A `bare` task runs outside any transaction."""

    work: Callable[[Any], Any]
    future: asyncio.Future[Any]
    durable: bool
    bare: bool
    locks: frozenset[str] | None = None
    # How often it was begun again for want of a lock.
    restarts: int = 0
    result: Any = None
    error: Exception | None = None

    def attempt(self, db: Connection, fatal: type[Exception]) -> bool:
        """Run the work, keep its result or its error, and return whether it succeeded.

        A `fatal` error is raised instead, since it may have ended the transaction that other tasks share.
        """
        self.error = None
        try:
            self.result = self.work(db)
        except fatal:
            raise
        except msgspec.DecodeError as error:
            self.error = _unreadable(error)
        except Exception as error:
            self.error = error
        return self.error is None


def _unreadable(error: msgspec.DecodeError) -> StoreDamaged | StoreTooNew:
    if isinstance(error, msgspec.ValidationError):  # Damage hardly ever leaves well-formed JSON.
        return StoreTooNew(f"A record was written by a newer Backstay ({error}). Upgrade Backstay to use it.")
    return StoreDamaged(f"The store is damaged: a record cannot be read ({error}). Restore a backup.")


def deliver(tasks: list[StoreTask]) -> None:
    """Pass the tasks' outcomes to their futures, on the event loop."""
    with contextlib.suppress(RuntimeError):  # the loop has ended, and nobody waits
        tasks[0].future.get_loop().call_soon_threadsafe(_settle, tasks)


def _settle(tasks: list[StoreTask]) -> None:
    for task in tasks:
        if task.future.cancelled():
            continue
        if task.error is None:
            task.future.set_result(task.result)
        else:
            task.future.set_exception(task.error)
