"""Keeps one opening's heartbeat, finds out which others are alive, and passes on notifications of change.

Notifications are sent from here, after the commit. Inside it, NOTIFY would make every commit wait for the last. A
pooler cannot deliver them, so behind one the other openings are assumed to change something all the time.
"""

import collections
import contextlib
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import psycopg

from backstay.journal import clock
from backstay.journal.postgres.address import PostgresAddress
from backstay.journal.postgres.session import PostgresConnection, ready
from backstay.journal.store import Connection

_BATCHING_PAUSE = 0.02
_POLL_EVERY = 0.1
_NOW = "date_part('epoch', clock_timestamp())"
# Nobody could beat while the server was down, so each owner's time starts again with it.
_STARTED = """CASE WHEN pg_postmaster_start_time() <= clock_timestamp()
              THEN date_part('epoch', pg_postmaster_start_time()) END"""
_FRESH = f"NOT resigned AND greatest(seen, {_STARTED}) + timeout > {_NOW}"
# After the clock has stepped back, a dead owner would look alive for as long as the step.
_REWIND = f"""UPDATE owners SET seen = {_NOW} WHERE id IN
              (SELECT id FROM owners WHERE seen > {_NOW} AND NOT resigned FOR UPDATE SKIP LOCKED)"""
_BEAT = f"""INSERT INTO owners VALUES (?, {_NOW}, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET seen = excluded.seen
            RETURNING seen, NOT EXISTS (SELECT 1 FROM owners WHERE id != ? AND {_FRESH})"""
_SWEEP = f"""WITH gone AS (DELETE FROM owners WHERE seen < {_NOW} - 7 * 86400 RETURNING id)
             DELETE FROM commits WHERE owner IN (SELECT id FROM gone)"""

_EVICT = f"""SELECT pg_terminate_backend(session.pid) FROM owners JOIN pg_stat_activity AS session
             ON starts_with(application_name, 'backstay ' || id || ' ')
             AND usename = current_user AND xact_start IS NOT NULL
             WHERE wait_event IN ('ClientRead', 'ClientWrite') AND state = 'active'
             AND CASE WHEN id = ? THEN application_name = ANY(?) ELSE NOT ({_FRESH}) END"""


class Presence:
    """One opening's row in `owners`, and the thread that keeps it fresh."""

    def __init__(self, address: PostgresAddress) -> None:
        self.id = f"{os.getpid()}-{secrets.token_hex(6)}"
        self.on_change: Callable[[], object] = lambda: None
        self._address = address
        self._pid = os.getpid()
        self._machine = _machine(address.machine)
        self._channel = f"backstay_{address.schema}"
        self._alone = self._has_announcement = self._resigning = False
        # The names of the connections that we have given up. The server may not have noticed.
        self.abandoned = collections.deque[str](maxlen=16)
        self._thread: threading.Thread | None = None

    def enter(self, db: PostgresConnection) -> None:
        """Register this owner. Call it in the write that opens the store, and `start` once that is committed."""
        db.queue(_SWEEP)
        self._beat(db)

    def start(self) -> None:
        """Start the heartbeat's thread."""
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="backstay-heartbeat", daemon=True)
        self._thread.start()

    def evict(self, db: PostgresConnection) -> None:
        """Queue the end of the stuck transactions of dead owners, and of our own abandoned connections.

        The server ends a transaction that is idle, but not one that froze or was cut in the middle of a message.
        """
        db.queue(_EVICT, (self.id, list(self.abandoned.copy())))

    def announce(self) -> None:
        """Tell the other openings soon that this one has committed something. One that is new says so first."""
        if self._thread and not (self._has_announcement or self._alone):
            self._has_announcement = True
            with contextlib.suppress(OSError):  # it has resigned
                self._wake_writer.send(b".")

    def resign(self) -> None:
        """Stop the heartbeat, and record that this owner will do nothing more."""
        if self._thread and self._pid == os.getpid():
            self._resigning = True
            with self._wake_writer, contextlib.suppress(OSError):
                self._wake_writer.send(b".")
            self._thread.join(self._address.failure_timeout)
        clock.leave(self.id)

    def is_alone(self) -> bool:
        """Return whether no other opening has been seen lately."""
        return self._alone

    def is_alive(self, db: Connection, owner: str) -> bool:
        """Return whether the owner's heartbeat is fresh, and its process is not known to be gone."""
        query = f"SELECT machine, pid FROM owners WHERE id = ? AND {_FRESH}"
        return owner == self.id or any(not self._has_vanished(*row) for row in db.execute(query, (owner,)))

    def is_dead(self, db: Connection, owner: str) -> bool:
        """Return whether the owner has resigned, or its process is known to be gone."""
        rows = db.execute("SELECT resigned, machine, pid FROM owners WHERE id = ?", (owner,))
        return any(resigned or self._has_vanished(machine, pid) for resigned, machine, pid in rows)

    def owners(self, db: Connection) -> dict[str, bool]:
        """Return the owners that have not resigned, and whether each is alive."""
        rows = db.execute(f"SELECT id, {_FRESH}, machine, pid FROM owners WHERE NOT resigned")
        return {id: id == self.id or (fresh and not self._has_vanished(*where)) for id, fresh, *where in rows}

    def _has_vanished(self, machine: str, pid: int) -> bool:
        if not machine or machine != self._machine:
            return False
        try:
            process = psutil.Process(pid)
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        except psutil.Error:
            return not psutil.pid_exists(pid)  # which also sees the processes that /proc hides

    def _beat(self, db: PostgresConnection, *, commit: bool = False) -> None:
        asked = time.monotonic()
        db.queue(_BEAT, (self.id, self._address.failure_timeout, self._machine, self._pid, self.id))
        if commit:
            db.queue("COMMIT")
        ((now, self._alone),) = db.flush_queries()[-1]
        if not self._resigning:
            clock.follow(self.id, now, asked)

    def _run(self) -> None:
        with self._wake_reader:
            while True:
                last = self._resigning
                with (
                    contextlib.suppress(psycopg.Error),
                    contextlib.closing(PostgresConnection(self._address, self.id)) as db,
                ):
                    return self._serve(db)
                if last:
                    return None
                time.sleep(0.1)

    def _serve(self, db: PostgresConnection) -> None:
        timeout = self._address.failure_timeout
        db.silence = max(1, timeout / 4)
        self._has_announcement = True
        due = 0.0
        if not db.is_pooled:
            db.execute(f"LISTEN {self._channel}")
            db.flush()
        self.on_change()  # Notifications may have been missed while nobody listened.
        while True:
            if leaving := self._resigning:
                self._begin(db)
                db.queue("UPDATE owners SET resigned = TRUE WHERE id = ?", (self.id,))
                db.queue("COMMIT")
            elif time.monotonic() >= due:
                self._begin(db)
                self.evict(db)
                db.queue(_REWIND)
                self._beat(db, commit=True)
                due = time.monotonic() + min(1, timeout / 5)
            if self._has_announcement or leaving:
                self._has_announcement = False
                db.execute("SELECT pg_notify(?, ?)", (self._channel, self.id))
            if leaving:
                return
            is_polling = db.is_pooled and not self._alone
            if db.notifications() - {self.id.encode()} or is_polling:
                self._alone = False
                self.on_change()
            pause = min(max(0, due - time.monotonic()), _POLL_EVERY if is_polling else math.inf)
            if self._wake_reader.fileno() in ready([db.socket, self._wake_reader.fileno()], pause):
                self._wake_reader.recv(4096)
            time.sleep(0 if self._resigning else _BATCHING_PAUSE)

    def _begin(self, db: PostgresConnection) -> None:
        db.begin()
        db.queue("SET LOCAL synchronous_commit = off")  # A lost heartbeat or resignation only makes others wait.


def _machine(name: str) -> str:
    """Return an id that two processes share only if each can see whether the other exists, or "" if unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{name} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
