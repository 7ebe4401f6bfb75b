"""Runs a program on this machine within limits, and ends every process that it started. Every function blocks."""

import os
import selectors
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from backstay.core.paths import within
from backstay.sandbox.base import Limit, Mount
from backstay.sandbox.errors import unavailable

if TYPE_CHECKING:
    import psutil

POLL_SECONDS = 0.05
WATCH_SECONDS = 0.2
KILL_SECONDS = 10
TERMINATE_SECONDS = 2
MAX_SLOWDOWN = 10


@dataclass(frozen=True)
class Tree:
    """The limits on a program together with its descendants.

    `marker` is a variable in their environment, by which those that lost their parent are found. Without one, the
    program is trusted to leave nothing behind when it exits. `handles_sigterm` says that it ends its descendants
    itself on SIGTERM.
    """

    processes: int | None = None
    memory: int | None = None
    marker: str | None = None
    handles_sigterm: bool = False


class Stopwatch:
    """Estimates how long a program would have taken on an idle machine: its processor time, and its time asleep."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._asleep = self._computing = 0.0

    def sample(self, members: "set[psutil.Process]", seconds: float) -> None:
        import psutil

        states, computing = set(), 0.0
        for member in members:
            with suppress(psutil.Error):
                states.add(member.status())
                computing += sum(member.cpu_times()[:4])  # Its own, and that of the children that it has waited for.
        self._computing = max(self._computing, computing)
        if states and states.isdisjoint((psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)):
            self._asleep += min(seconds, 2 * WATCH_SECONDS)

    def seconds(self) -> float:
        passed = time.monotonic() - self._began
        return min(passed, max(self._asleep + self._computing, passed / MAX_SLOWDOWN))


def find_program(name: str, mounts: Iterable[Mount] = ()) -> str | None:
    """Return the path of a program on PATH, or None.

    Folders that an agent can write through `mounts` are skipped, since the program will run without isolation.
    """
    writable = [str(mount.host) for mount in mounts if mount.writable]
    for folder in filter(os.path.isabs, os.get_exec_path()):
        # Given only a name, `which` would look in the working folder first on Windows.
        if found := shutil.which(os.path.join(folder, f"{name}.exe" if sys.platform == "win32" else name)):
            places = (folder, os.path.realpath(folder), os.path.realpath(found))
            if not any(within(place, own) for place in places for own in writable):
                return found
    return None


def run(
    argv: Sequence[str],
    sink: Callable[[bytes], bool],
    stop: threading.Event,
    timeout: float,
    tree: Tree = Tree(),
    stopwatch: Stopwatch | None = None,
    **options: Any,
) -> int | Limit:
    """Run a program, and return its exit code or the limit that ended it.

    `sink` is given the output, and returns whether to go on.
    """
    options = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT, **options}
    if sys.platform == "win32":
        from backstay.sandbox.windows import process as windows

        return windows.run(argv, sink, stop, timeout, tree.processes, **options)
    try:
        process = subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True, **options)
    except OSError as error:
        raise unavailable(f"{argv[0]} could not be started: {error}.") from None
    with process, selectors.DefaultSelector() as selector:
        assert process.stdout is not None
        pipe = process.stdout.fileno()
        selector.register(pipe, selectors.EVENT_READ)
        try:
            limit = _supervise(process, selector, sink, stop, timeout, tree, stopwatch)
        finally:
            if tree.handles_sigterm and process.poll() is None:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(TERMINATE_SECONDS)
            if process.poll() is None or tree.marker:
                _kill_tree(process.pid, tree, reaped=process.returncode is not None)
        while limit != "output" and selector.get_map() and selector.select(0) and (data := os.read(pipe, 2**16)):
            limit = limit if sink(data) else "output"
    return limit or (process.returncode if process.returncode >= 0 else 128 - process.returncode)


def _supervise(
    process: "subprocess.Popen[bytes]",
    selector: selectors.BaseSelector,
    sink: Callable[[bytes], bool],
    stop: threading.Event,
    timeout: float,
    tree: Tree,
    stopwatch: Stopwatch | None,
) -> Limit | None:
    watched = time.monotonic()
    deadline = watched + timeout
    while process.poll() is None:
        data = b""
        if not selector.get_map():
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
        else:
            for key, _ in selector.select(POLL_SECONDS):
                if not (data := os.read(key.fd, 2**16)):
                    selector.unregister(key.fd)
        if not sink(data):
            return "output"
        if stop.is_set() or time.monotonic() > deadline:
            return "timeout"
        if (tree.processes or tree.memory or stopwatch) and time.monotonic() > watched + WATCH_SECONDS:
            members = _members(process.pid, tree)
            if limit := _exceeded(members, tree):
                return limit
            if stopwatch and process.poll() is None:
                stopwatch.sample(members, time.monotonic() - watched)
            watched = time.monotonic()
    return None


def _members(leader: int, tree: Tree, reaped: bool = False) -> "set[psutil.Process]":
    """Return the program's descendants, including those that only the marker or the session identifies."""
    import psutil

    members: set[psutil.Process] = set()
    if not reaped:
        with suppress(psutil.Error):
            members.update(psutil.Process(leader).children(recursive=True))
    if tree.marker:
        born = psutil.Process().create_time()
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                other = psutil.Process(pid)
                if other.create_time() >= born and (os.getsid(pid) == leader or tree.marker in other.environ()):
                    members.add(other)
    return members


def _exceeded(members: "set[psutil.Process]", tree: Tree) -> Limit | None:
    """Return the limit that the processes exceed, if any."""
    import psutil

    def total(measure: Callable[[psutil.Process], int]) -> int:
        size = 0
        for member in members:
            with suppress(psutil.Error):
                size += measure(member)
        return size

    if tree.processes and len(members) > tree.processes:
        return "processes"
    # The first measure is cheap, but counts a shared page once for each process.
    if tree.memory and total(lambda member: member.memory_info().rss) > tree.memory:
        return "memory" if total(lambda member: getattr(member.memory_full_info(), "pss", 0)) > tree.memory else None
    return None


def _kill_tree(leader: int, tree: Tree, reaped: bool) -> None:
    import psutil

    def kill_if_alive(member: psutil.Process) -> bool:
        with suppress(psutil.Error):
            member.kill()
            return member.status() != psutil.STATUS_ZOMBIE
        return False

    with suppress(OSError):
        os.killpg(leader, signal.SIGSTOP)  # This keeps the processes from forking while they are listed.
    members = _members(leader, tree, reaped)
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
    deadline = time.monotonic() + KILL_SECONDS
    while time.monotonic() < deadline:
        members = set(filter(kill_if_alive, members)) or set(filter(kill_if_alive, _members(leader, tree, reaped=True)))
        if not members:
            return
        time.sleep(0.002)
