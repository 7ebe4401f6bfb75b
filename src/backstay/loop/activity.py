"""What a function was seen to do to the world while it ran.

A refused connection shows that one request was not made, and says nothing of what came before it. So a write is
observed: Python's audit events report files, processes and connections, and a context variable says whose they are.
Python has no event for sending on a socket that is already open, so the methods that do that are wrapped to report it.
"""

import asyncio
import contextvars
import functools
import os
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

Sign: TypeAlias = Literal["connected", "sent", "changed"]

_CHANGES = (
    "os.chmod os.chown os.exec os.fork os.forkpty os.kill os.killpg os.link os.mkdir os.posix_spawn os.remove "
    "os.rename os.rmdir os.spawn os.symlink os.system os.truncate os.utime open sqlite3.connect subprocess.Popen"
)
_SIGNS: dict[str, Sign] = {
    "socket.connect": "connected",
    "socket.getaddrinfo": "connected",
    "socket.gethostbyname": "connected",
    "socket.sendmsg": "sent",
    "socket.sendto": "sent",
    **dict.fromkeys(_CHANGES.split(), "changed"),
}
_WRITING = os.O_WRONLY | os.O_RDWR
# An event loop is woken by sending this to it.
_WAKE_UP = b"\0"


class Activity:
    """The signs that one function gave between `begin` and `end`. "connected" means that it tried to."""

    def __init__(self, *, with_helper_threads: bool = True) -> None:
        self.with_helper_threads = with_helper_threads
        self.signs: set[Sign] = set()
        self.tasks: set[asyncio.Task[Any]] = set()

    def begin(self) -> None:
        """Start observing. The function must then run with this activity in `current`."""
        _install()
        if enclosing := current.get():
            enclosing.signs.add("changed")
        _observed.add(self)

    def end(self) -> None:
        """Stop attributing to this function what other threads do."""
        _observed.discard(self)


current: contextvars.ContextVar[Activity | None] = contextvars.ContextVar("backstay_activity", default=None)
_observed: set[Activity] = set()


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)
    for owner, name in ((socket.socket, "send"), (socket.socket, "sendall"), (ssl.SSLSocket, "send")):
        setattr(owner, name, _reporting(getattr(owner, name)))


def _reporting(send: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(send)
    def report_and_send(self: socket.socket, data: Any, *args: Any, **kwargs: Any) -> Any:
        if _observed and not (isinstance(data, bytes) and data == _WAKE_UP):
            _note("sent")
        return send(self, data, *args, **kwargs)

    return report_and_send


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _SIGNS or not _observed:
        return
    if event == "open" and not arguments[2] & _WRITING:
        return
    if _SIGNS[event] == "changed" and _is_by_import_system():
        return
    _note(_SIGNS[event])
    if _SIGNS[event] == "connected" and _loop_sends_unseen():
        _note("changed")


def _loop_sends_unseen() -> bool:
    """Return whether the running event loop sends from C code, as uvloop and Windows' default loop do."""
    try:
        return not isinstance(asyncio.get_running_loop(), asyncio.SelectorEventLoop)
    except RuntimeError:
        return False


def _is_by_import_system() -> bool:
    """Return whether the audited operation only caches the bytecode of a module."""
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code.co_filename.startswith("<frozen importlib")


def _note(sign: Sign) -> None:
    if activity := current.get():
        activity.signs.add(sign)
    elif _may_work_for_any_call():
        for each in _observed.copy():
            if each.with_helper_threads:
                each.signs.add(sign)


def _may_work_for_any_call() -> bool:
    """Return whether this thread may be a tool's helper. A thread or a pool is not given the context of its caller."""
    thread = threading.current_thread()
    return thread is not threading.main_thread() and not thread.name.startswith("backstay")
