"""Tells whether this machine has the files that a thread needs."""

from collections.abc import Awaitable, Callable

from backstay.journal.store import Connection


class Locality:
    """On one machine every thread's files are here. `cluster.affinity` overrides this for many machines."""

    @property
    def site(self) -> str:
        """The id that this machine shares with those that have the same files."""
        return ""

    def lacks(self, db: Connection, thread: str) -> str | None:
        """Return why this machine cannot go on with the thread, or None if it can."""
        return None

    def admission_check(self, thread: str) -> Callable[[object], Awaitable[None]] | None:
        """Return the check that each resource passes before one of the thread's tools gets it, if there is one."""
        return None
