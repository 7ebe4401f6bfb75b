"""Runs a program on Windows within limits, as `sandbox/process.py` does elsewhere."""

import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from backstay.sandbox.base import Limit
from backstay.sandbox.errors import SandboxError, unavailable
from backstay.sandbox.windows import jobs

assert sys.platform == "win32"

MAX_COMMAND = 8000  # cmd.exe takes 8,191 characters
POLL_SECONDS = 0.05
# Otherwise a `git.bat` that the agent wrote would run in place of git.
SHELL_VARIABLES = {"NoDefaultCurrentDirectoryInExePath": "1"}


def shell_line(command: str) -> str:
    """Return the command line on which cmd.exe runs a command, with its output in UTF-8."""
    command = command.strip()
    if "\n" in command or "\r" in command or len(command) > MAX_COMMAND:
        raise SandboxError(
            "invalid_command",
            f"Commands run in cmd.exe, which takes one line of up to {MAX_COMMAND:,} characters. Join them with &&, "
            "or write a script and run that.",
        )
    system = os.path.join(os.environ["SYSTEMROOT"], "System32")
    return f'"{system}\\cmd.exe" /d /v:off /s /c "{system}\\chcp.com 65001 >nul & {command}"'


def run(
    argv: str | Sequence[str],
    sink: Callable[[bytes], bool],
    stop: threading.Event,
    timeout: float,
    max_processes: int | None,
    **options: Any,
) -> int | Limit:
    """Run a program, and return its exit code or the limit that ended it."""
    pieces = queue.Queue[bytes](maxsize=16)

    def read(pipe: int) -> None:  # A pipe cannot be polled, so a thread waits on it.
        while data := os.read(pipe, 2**16):
            pieces.put(data)

    with jobs.Job() as job:
        try:
            process = subprocess.Popen(argv, stdout=subprocess.PIPE, creationflags=jobs.CREATION_FLAGS, **options)
            job.start(process.pid)
        except OSError as error:
            raise unavailable(f"The program could not be started: {error}.") from None
        assert process.stdout is not None
        reader = threading.Thread(target=read, args=[process.stdout.fileno()], name="backstay-output", daemon=True)
        reader.start()
        deadline = time.monotonic() + timeout
        limit: Limit | None = None
        try:
            while limit is None and process.poll() is None:
                if not sink(_next(pieces)):
                    limit = "output"
                elif stop.is_set() or time.monotonic() > deadline:
                    limit = "timeout"
                elif max_processes and job.size() > max_processes:
                    limit = "processes"
        finally:
            job.kill()
        deadline = time.monotonic() + jobs.KILL_SECONDS  # A service that the program called on may still hold the pipe.
        while (reader.is_alive() or not pieces.empty()) and time.monotonic() < deadline:
            data = _next(pieces)
            if limit != "output" and not sink(data):
                limit = "output"
        if not reader.is_alive():
            process.stdout.close()
    return limit or process.wait()


def _next(pieces: "queue.Queue[bytes]") -> bytes:
    try:
        return pieces.get(timeout=POLL_SECONDS)
    except queue.Empty:
        return b""
