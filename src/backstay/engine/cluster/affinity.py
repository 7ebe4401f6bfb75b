"""Keeps a thread that uses a host folder on the machines that have it.

A path proves nothing: another machine may have a folder of that name, and a provider may make one. So a thread is tied
to a *site*: the store's `files` folder, known by the random id in it. Machines are one site
when `files=` in the store's URL gives them the same shared folder.
"""

import asyncio
import contextlib
import functools
import os
import secrets
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from backstay.core.errors import RuntimeUnavailable
from backstay.core.messages import Value
from backstay.core.sandbox_base import SandboxBase
from backstay.engine.locality import Locality
from backstay.journal import leases, threads
from backstay.journal.records import Records
from backstay.journal.retry import retry_on_store_error
from backstay.journal.store import Connection

if TYPE_CHECKING:
    from backstay.journal.postgres import PostgresStore


class Affinity(Value, frozen=True):
    """The site that a thread is tied to.

    `machine` is where the thread first used each of the `folders`, whose names are bytes as the system has them.
    """

    site: str
    machine: str
    folders: frozenset[bytes] = frozenset()


AFFINITIES = Records("home", Affinity)


class ThreadAffinity(Locality):
    """The `Locality` of a store that many machines share."""

    def __init__(self, store: "PostgresStore") -> None:
        self._store = store
        self._folder = store.files
        self._machine = store.address.machine
        self._site = ""

    @property
    def site(self) -> str:
        """This site's id, which is empty until a thread has been tied to it."""
        if not self._site:
            with contextlib.suppress(OSError):
                path = self._folder / "site"
                self._site = path.read_text() if sys.platform == "win32" else os.readlink(path)
        return self._site

    def lacks(self, db: Connection, thread: str) -> str | None:
        """Return why the thread cannot go on here, or None if it can.

        On the thread's own machine, a missing folder is left for its tools to report.
        """
        if (affinity := AFFINITIES.get(db, "", thread)) is None:
            return None
        if affinity.site == self.site and (
            affinity.machine == self._machine or all(map(os.path.isdir, affinity.folders))
        ):
            return None
        return f"Thread {thread!r} has files on machine {affinity.machine!r}, which this process cannot reach."

    def admission_check(self, thread: str) -> Callable[[object], Awaitable[None]]:
        """Return a check that ties the thread to this site before a tool gets a sandbox on this machine."""
        admitted: list[object] = []

        async def admit(value: object) -> None:
            folders = _folders(value)
            if folders is None or value in admitted:
                return
            await asyncio.to_thread(self._create_site)
            tie = functools.partial(self._tie, thread, folders)
            await retry_on_store_error(lambda: self._store.write(tie, locks=[thread]))
            admitted.append(value)

        return admit

    def pin(self, db: Connection, thread: str, folders: frozenset[bytes]) -> None:
        """Tie a thread that nobody is driving to these folders of this site."""
        self._create_site()
        self._put(db, thread, folders)

    def _create_site(self) -> None:
        """Give this site its id, unless it has one."""
        if not self.site:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if sys.platform == "win32":
                _create_once(self._folder / "site", secrets.token_hex(8))
                return
            with contextlib.suppress(FileExistsError):  # A link is made atomically, and only once.
                os.symlink(secrets.token_hex(8), self._folder / "site")
            for each in (self._folder, self._folder.parent):
                os.fsync(handle := os.open(each, os.O_RDONLY))
                os.close(handle)

    def _tie(self, thread: str, folders: frozenset[bytes], db: Connection) -> None:
        if not (record := threads.find(db, thread)) or not leases.is_ours(self._store, record.owner):
            raise RuntimeUnavailable(f"Another process has taken thread {thread!r} over.")
        old = AFFINITIES.get(db, "", thread)
        if old is None or not folders <= old.folders:
            self._put(db, thread, folders)

    def _put(self, db: Connection, thread: str, folders: frozenset[bytes]) -> None:
        affinity = Affinity(self.site, self._machine, folders)
        AFFINITIES.put(db, "", thread, affinity, parent=self.site, thread=thread)


def _folders(value: object) -> frozenset[bytes] | None:
    """Return the host folders of a sandbox on this machine, or None for any other value.

    A container is on its machine even with nothing mounted.
    """
    if isinstance(value, SandboxBase) and (paths := value.host_folders()) is not None:
        return frozenset(os.fsencode(path) for path in paths if path.is_dir())
    return None


def _create_once(path: Path, text: str) -> None:
    """Make a file atomically unless it exists, on Windows. Few users may make links there, but no rename replaces."""
    draft = path.with_name(f"{path.name}-{text}")
    with draft.open("x") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    try:
        draft.rename(path)
    except FileExistsError:
        draft.unlink()
