"""Records the commands and writes of the call that is using a sandbox, so that undo can tell them from others'."""

import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from backstay.sandbox.write_trace.log import WriteLog, look, stamp_of

_current: "ContextVar[SandboxActivity | None]" = ContextVar("activity", default=None)


@dataclass
class Command:
    """When a command ran, in nanoseconds since 1970. Its `own_seconds` leave out the time lost to a busy machine."""

    began: int
    ended: int = 0
    own_seconds: float | None = None


class Lasting(Protocol):
    """A command that may outlast its call."""

    is_running: bool

    def after_end(self, work: Callable[[], Awaitable[None]]) -> None: ...


class SandboxActivity:
    """The commands and writes of one call.

    The file at `path` logs its writes under `roots`, except those in folders named in `skipped`. `since` is the time
    just before the files were first looked at.
    """

    def __init__(self, path: str, roots: Sequence[str], skipped: Sequence[str], since: int) -> None:
        self.roots, self.skipped, self.since = roots, skipped, since
        self.commands: list[Command] = []
        self.background: list[Lasting] = []
        self.seconds = 0.0
        self._path = path
        self._is_open = False
        self._log: WriteLog | None = None
        self._lock = threading.Lock()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Make this the activity of the current task, and of the tasks and threads that it starts."""
        _current.set(self)
        self._is_open = True
        began = time.monotonic()
        try:
            yield
        finally:  # This may run in another task, which cannot reset the variable.
            self._is_open = False
            self.seconds = time.monotonic() - began

    def still_running(self) -> Lasting | None:
        """Return one of the call's background commands that has not ended, if there is one."""
        return next((each for each in self.background if each.is_running), None)

    @contextmanager
    def log_handle(self) -> Iterator[int]:
        with open(self._path, "a+b", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            yield file.fileno()

    def read_log(self) -> WriteLog:
        try:
            with open(self._path, "rb") as file:
                return WriteLog(file.read())
        except FileNotFoundError:
            return WriteLog()

    def delete_log(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path)


def current() -> SandboxActivity | None:
    """Return the activity that is being recorded for the current task, if there is one."""
    activity = _current.get()
    return activity if activity and (activity._is_open or activity.still_running()) else None


@contextmanager
def running_command() -> Iterator[Command]:
    """Time a command, and add it to the current activity."""
    command = Command(began=time.time_ns())
    if activity := current():
        activity.commands.append(command)
    try:
        yield command
    finally:
        command.ended = time.time_ns()
        if activity:
            activity._log = None  # The tracer may have added to it.


@contextmanager
def writing(path: str, *, renamed_from: str = "") -> Iterator[None]:
    """Log a write that this process makes at a path of this machine, if it succeeds."""
    activity = current()
    found = look(path)
    yield
    if activity:
        # If logging fails, undo does not count the write as this call's.
        with activity._lock, suppress(OSError), activity.log_handle() as handle:
            log = activity._log = activity._log or activity.read_log()
            shared = log.is_written_by_another(path, found, activity.since)
            if renamed_from:
                shared = renamed_from not in log.stamps or renamed_from in log.shared
            log.note(handle, path, stamp_of(look(path)), shared=shared)


def load_factor() -> float:
    """Return how many times longer than usual work takes on this machine just now."""
    if sys.platform == "win32":  # It keeps no load average.
        return 1.0
    return max(1.0, os.getloadavg()[0] / (os.cpu_count() or 1))
