"""The process that runs a program, logs its writes, and exits as it does. SIGTERM ends the program."""

import _thread
import os
import select
import signal

from backstay.sandbox.write_trace.log import ENDED, STARTED, append
from backstay.sandbox.write_trace.ownership import Ownership
from backstay.sandbox.write_trace.syscalls import Syscall, install_filter, libc

_DIE_WITH_PARENT, _ADOPT_ORPHANS = 1, 36
_THROTTLE_MILLISECONDS = 5
_CANNOT_START = 126


def main(
    argv: list[str], parent: int, handle: int, mounts: dict[str, str], roots: list[str], skipped: list[str], since: int
) -> None:
    os.set_inheritable(handle, False)
    program = _Program(argv)
    signal.signal(signal.SIGTERM, lambda number, frame: program.kill())
    libc.prctl(_DIE_WITH_PARENT, int(signal.SIGTERM), 0, 0, 0)
    libc.prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)
    try:
        ownership = Ownership(handle, roots, skipped, since)
    except OSError:  # The user has no inotify instance left. The log then shows that the command was not traced.
        _exec(argv)
    listener = program.start()
    append(handle, STARTED)
    _follow(program, listener, mounts, ownership)
    ownership.finish()
    append(handle, ENDED)
    os._exit(program.exit_code)


def _exec(argv: list[str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execve(argv[0], argv, {})


def _follow(program: "_Program", listener: int, mounts: dict[str, str], ownership: Ownership) -> None:
    poll = select.poll()
    for handle in (listener, program.ended, ownership.inotify):
        poll.register(handle, select.POLLIN)
    is_throttled = False
    while program.ended not in (ready := dict(poll.poll(_THROTTLE_MILLISECONDS if is_throttled else None))):
        if ready.get(listener, 0) & select.POLLIN:
            _answer(listener, mounts, ownership)
        else:
            ownership.read_events()
        # Each write is an event, so a busy file would otherwise keep this process busy too.
        is_throttled = ownership.inotify in ready
        poll.modify(ownership.inotify, 0 if is_throttled else select.POLLIN)


def _answer(listener: int, mounts: dict[str, str], ownership: Ownership) -> None:
    try:
        call = Syscall(listener, mounts)
    except (FileNotFoundError, InterruptedError):  # Its caller has been killed or interrupted.
        return
    try:
        ownership.expect(call)
    except (FileNotFoundError, ProcessLookupError):  # It names a closed handle, or its caller is gone.
        pass
    except (OSError, OverflowError):
        ownership.mark_incomplete()
    call.resume()


class _Program:
    """The traced program. A seccomp filter applies to the thread that installs it, so a new thread starts it."""

    def __init__(self, argv: list[str]) -> None:
        self._argv = argv
        self.ended, self._ending = os.pipe()
        self.exit_code = _CANNOT_START
        self._pid = 0
        self._is_killed = False
        self._listener = -1
        self._started = _thread.allocate_lock()

    def start(self) -> int:
        """Start the program, and return the handle on which its writes are reported."""
        self._started.acquire()
        _thread.start_new_thread(self._run, ())
        self._started.acquire()
        return self._listener

    def kill(self) -> None:
        self._is_killed = True
        if self._pid:
            libc.kill(-self._pid, int(signal.SIGKILL))

    def _run(self) -> None:
        try:
            self._listener = install_filter()
            if (pid := os.fork()) == 0:
                os.setpgid(0, 0)
                _exec(self._argv)
        except OSError as error:
            os.write(2, os.fsencode(f"{self._argv[0]} could not be started: {error}.\n"))
            os._exit(_CANNOT_START)
        libc.setpgid(pid, pid)  # Whichever of the two comes first makes the group.
        self._pid = pid
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Only the main thread can handle it.
        self._started.release()
        if self._is_killed:
            self.kill()
        try:
            while True:
                pid, status = os.wait()
                if pid == self._pid:
                    code = os.waitstatus_to_exitcode(status)
                    self.exit_code = code if code >= 0 else 128 - code
        except ChildProcessError:
            os.close(self._ending)
