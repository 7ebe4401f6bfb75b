"""One opening among the others: its heartbeat, who else is alive, and word that something has changed.

Notifications are sent from here, after the commit: inside it, NOTIFY would make every commit wait for the last.
"""

import collections
import contextlib
import json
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

_GATHER = 0.02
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
             ON application_name = 'backstay ' || id AND usename = current_user AND xact_start IS NOT NULL
             WHERE wait_event IN ('ClientRead', 'ClientWrite') AND state = 'active'
             AND CASE WHEN id = ? THEN session.pid IN (SELECT value FROM json_each(?)) ELSE NOT ({_FRESH}) END"""


class Presence:
    def __init__(self, address: PostgresAddress) -> None:
        self.id = f"{os.getpid()}-{secrets.token_hex(6)}"
        self.on_change: Callable[[], object] = lambda: None
        self._address, self._pid, self._machine = address, os.getpid(), _machine(address.machine)
        self._channel = f"backstay_{address.schema}"
        self._alone = self._news = self._resigning = False
        # The server's processes for the connections that we have given up. It may not have noticed.
        self.abandoned = collections.deque[int](maxlen=16)
        self._thread: threading.Thread | None = None

    def enter(self, db: PostgresConnection) -> None:
        """Call it in the write that opens the store, and `start` once that is committed."""
        db.execute(_SWEEP)
        self._beat(db)

    def start(self) -> None:
        self._woken, self._waker = socket.socketpair()
        self._thread = threading.Thread(target=self._live, name="backstay-heartbeat", daemon=True)
        self._thread.start()

    def evict(self, db: PostgresConnection) -> None:
        """The server ends a transaction that is idle, but not one that froze or was cut in the middle of a message."""
        if db.execute("SELECT to_regclass('backstay_format')").fetchone()[0]:
            db.execute(_EVICT, (self.id, json.dumps(list(self.abandoned.copy()))))

    def announce(self) -> None:
        if self._thread and not self._news:
            self._news = True
            with contextlib.suppress(OSError):  # it has resigned
                self._waker.send(b".")

    def resign(self) -> None:
        if self._thread and self._pid == os.getpid():
            self._resigning = True
            with self._waker, contextlib.suppress(OSError):
                self._waker.send(b".")
            self._thread.join(self._address.failure_timeout)
        clock.leave(self.id)

    def is_alone(self) -> bool:
        return self._alone

    def is_alive(self, db: Connection, owner: str) -> bool:
        query = f"SELECT machine, pid FROM owners WHERE id = ? AND {_FRESH}"
        return owner == self.id or any(not self._has_vanished(*row) for row in db.execute(query, (owner,)))

    def is_dead(self, db: Connection, owner: str) -> bool:
        rows = db.execute("SELECT resigned, machine, pid FROM owners WHERE id = ?", (owner,))
        return any(resigned or self._has_vanished(machine, pid) for resigned, machine, pid in rows)

    def owners(self, db: Connection) -> dict[str, bool]:
        """Those that have not resigned, and whether each is alive."""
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

    def _beat(self, db: PostgresConnection) -> None:
        asked, values = time.monotonic(), (self.id, self._address.failure_timeout, self._machine, self._pid, self.id)
        ((now, self._alone),) = db.execute(_BEAT, values)
        if not self._resigning:
            clock.follow(self.id, now, asked)

    def _live(self) -> None:
        with self._woken:
            while True:
                last = self._resigning
                with (
                    contextlib.suppress(psycopg.Error),
                    contextlib.closing(PostgresConnection(self._address, self.id)) as db,
                ):
                    return self._attend(db)
                if last:
                    return None
                time.sleep(0.1)

    def _attend(self, db: PostgresConnection) -> None:
        timeout = self._address.failure_timeout
        db.silence, due, self._news = max(1, timeout / 4), 0.0, True
        db.execute("SET synchronous_commit = off")  # to lose a heartbeat or a resignation only makes others wait
        db.execute(f"LISTEN {self._channel}")
        db.flush()
        self.on_change()  # for whatever was missed while nobody listened
        while True:
            if leaving := self._resigning:
                db.execute("UPDATE owners SET resigned = TRUE WHERE id = ?", (self.id,))
            elif time.monotonic() >= due:
                self._beat(db)
                db.execute(_REWIND)
                self.evict(db)
                due = time.monotonic() + min(1, timeout / 5)
            if self._news or leaving:
                self._news = False
                db.execute("SELECT pg_notify(?, ?)", (self._channel, self.id))
            if leaving:
                return
            if db.heard() - {self.id.encode()}:
                self._alone = False
                self.on_change()
            if self._woken.fileno() in ready([db.socket, self._woken.fileno()], max(0, due - time.monotonic())):
                self._woken.recv(4096)
            time.sleep(0 if self._resigning else _GATHER)


def _machine(name: str) -> str:
    """The same for two processes only if each can see whether the other exists. Empty where that cannot be told."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{name} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""
