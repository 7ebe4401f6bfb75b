"""A backend that is accessed only by running commands in it, as over SSH, in a cloud or in a container."""

import asyncio
import base64
import codecs
import inspect
import math
import os
import posixpath
import re
import secrets
import shlex
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeAlias, cast

from backstay.core.errors import BackstayError, DefinitionError
from backstay.core.paths import Glob, parts
from backstay.core.signature import is_async
from backstay.sandbox import activity, scripts
from backstay.sandbox.base import (
    MAX_FILE,
    MAX_FOUND_BYTES,
    CommandResult,
    FileInfo,
    Limit,
    OnOutput,
    Query,
    Sandbox,
    file_info,
    search_too_big,
)
from backstay.sandbox.blocking_work import in_thread, off_loop, uninterrupted
from backstay.sandbox.errors import SandboxError, path_error, unavailable
from backstay.sandbox.host import PROCESSES
from backstay.sandbox.options import StrPath, path_of
from backstay.sandbox.output import KEPT, check_command, shortened
from backstay.sandbox.paths import usable
from backstay.sandbox.protected import settings_refused

Exec: TypeAlias = Callable[[str], str | bytes | Awaitable[str | bytes]]
BEGIN, END = "<<<backstay", "backstay>>>"
REPLY_SECONDS = 60
_GRACE_SECONDS = 5


class Shell(Sandbox):
    """Implements every operation as a shell script, which `send(script, seconds)` runs on the other side."""

    can_execute = True
    _piece = 60_000  # bytes of data in one command; Linux takes 128 KiB in an argument
    _holds_input = False  # whether a script's standard input stays open for as long as this process lives

    def __init__(self, send: Callable[[str, float], Awaitable[str | bytes]], root: str) -> None:
        if not root.startswith("/") or not root.isprintable():
            raise DefinitionError(f"The sandbox's folder must be an absolute path, such as /workspace, not {root!r}.")
        self.root = posixpath.normpath(root)
        self._send = send

    async def resolve(self, path: str) -> str:
        """Return the path relative to the root, with links followed. It need not exist."""
        return usable("/".join(parts(os.fsdecode(await self._ask(scripts.RESOLVE, path)))) or ".")

    async def stat(self, path: str) -> FileInfo:
        """Return the metadata of a file or a folder."""
        return _infos(await self._ask(scripts.STAT, path))[0]

    async def entries(self, path: str = ".") -> list[FileInfo]:
        """Return up to 100,000 entries of a folder, in any order. Links among them are not followed."""
        return await off_loop(_infos, await self._ask(scripts.ENTRIES, path))

    async def read(self, path: str, start: int = 0, size: int = MAX_FILE) -> bytes:
        """Return `size` bytes of a regular file from the offset `start`, or fewer if the file ends before that."""
        return await self._ask(scripts.READ, path, start=start, size=size)

    async def write(self, path: str, data: bytes) -> None:
        """Replace a file atomically and keep its mode, or create it and the folders above it."""
        draft = f".backstay-{secrets.token_hex(8)}.tmp"
        try:
            for start in range(0, len(data) or 1, self._piece):
                piece = base64.b64encode(data[start : start + self._piece]).decode()
                last = "1" if start + self._piece >= len(data) else ""
                await uninterrupted(self._ask(scripts.WRITE, path, draft=draft, data=piece, last=last))
        except BaseException:
            if len(data) > self._piece:
                with suppress(SandboxError):
                    await uninterrupted(self._ask(scripts.DISCARD, path, draft=draft))
            raise

    async def delete(self, path: str) -> None:
        """Delete a regular file."""
        await uninterrupted(self._ask(scripts.DELETE, path))

    async def execute(self, command: str, *, timeout: float = 120, on_output: OnOutput | None = None) -> CommandResult:
        """Run a shell command in the root, and return how it ended. No process that it started outlives the call."""
        check_command(command, timeout)
        stop = asyncio.Event()
        with activity.running_command() as running:
            return await uninterrupted(self._execute(command, timeout, on_output, stop, running), stop.set)

    async def _execute(
        self, command: str, timeout: float, on_output: OnOutput | None, stop: asyncio.Event, running: activity.Command
    ) -> CommandResult:
        token = secrets.token_hex(8)
        deadline = time.monotonic() + timeout + _GRACE_SECONDS
        values = {"token": token, "command": command, "ticks": math.ceil(timeout * 10), "processes": PROCESSES}
        values["held"] = "1" if self._holds_input else ""
        job = asyncio.ensure_future(self._ask(scripts.EXECUTE, ".", timeout + REPLY_SECONDS, **values))
        stopping = asyncio.ensure_future(stop.wait())
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        seen = 0
        pause = 0.5
        try:
            while True:
                await asyncio.wait([job, stopping], timeout=pause, return_when=asyncio.FIRST_COMPLETED)
                if job.done():
                    break
                if stop.is_set() or time.monotonic() > deadline:
                    with suppress(SandboxError):
                        await self._ask(scripts.STOP, token=token)
                    await asyncio.wait([job], timeout=REPLY_SECONDS)
                    break
                if on_output:
                    with suppress(SandboxError):  # If the failure lasts, the command's result reports it.
                        size, _, data = (await self._ask(scripts.PEEK, token=token, start=seen)).partition(b"\n")
                        seen = int(size)
                        pause = 1 if data else min(pause * 1.5, 5)
                        if text := decoder.decode(data):
                            on_output(text)
            if not job.done():
                raise unavailable("The sandbox does not answer, and the command may still be running. Check on it.")
        finally:
            stopping.cancel()
            job.cancel()
        line, _, data = job.result().partition(b"\n")
        end, total, *uptimes = line.decode().split()
        if len(uptimes) == 2:
            running.own_seconds = (float(uptimes[1]) - float(uptimes[0])) / activity.load_factor()
        if on_output and (unseen := min(int(total) - seen, len(data))) > 0:
            on_output(decoder.decode(data[-unseen:], final=True))
        text = shortened(data[:KEPT], data[KEPT:], int(total))
        return CommandResult(int(end), text) if end.isdigit() else CommandResult(None, text, cast(Limit, end))

    async def _candidates(self, folder: str, glob: Glob, query: Query | None, *, ignored: bool) -> list[str]:
        last = {pattern[-1] if pattern else "*" for pattern in glob.loosened()}
        names = last.pop() if len(last) == 1 else "*"
        flags, text = _for_grep(query)
        values = {"skipped": " ".join(glob.skipped), "names": names, "sized": "1" if query else ""}
        found = await self._ask(scripts.FIND, folder, REPLY_SECONDS, text=text, flags=flags, **values)
        if len(found) >= MAX_FOUND_BYTES:
            raise search_too_big()
        return await off_loop(lambda: [name[2:] for name in os.fsdecode(found).split("\0") if name.startswith("./")])

    async def _read_some(self, paths: Sequence[str]) -> list[bytes]:
        # A name that is not valid Unicode cannot be sent, so it becomes one that is not found.
        names = [shlex.quote("./" + path.encode(errors="replace").decode()) for path in paths]
        names = names[: max(1, self._piece // 5 // max(map(len, names)))]
        reply = await self._ask(f"set -- {' '.join(names)}\n{scripts.READ_SOME}")
        return await off_loop(lambda: [base64.b64decode(content) for content in reply.split(b".")[:-1]])

    async def _ask(self, script: str, path: str = ".", seconds: float = REPLY_SECONDS, /, **values: object) -> bytes:
        """Run a script with `values` as its variables, and return its output.

        The reply travels as base64 between two marks, so that login banners and terminals cannot corrupt it.
        """
        values = {"root": self.root, "path": self._relative(path), **values}
        given = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in values.items())
        body = f"unset {' '.join(values)}; {given}\n{scripts.PRELUDE}\n{script}\n"
        whole = f"echo '{BEGIN}'; {{ ({body}) 2>&1 </dev/null; printf '\\n%s' $?; }} | base64; echo '{END}'"
        whole = f"{{ {whole}; }} 4>&1"
        if self._holds_input:
            whole += " 5<&0; exit"
        try:
            async with asyncio.timeout(seconds):
                reply = await self._send(whole, seconds)
        except TimeoutError:
            raise unavailable(f"The sandbox did not answer in {seconds:g} s; the call may yet take effect.") from None
        data, code = await off_loop(_unwrap, reply)
        if code == 0:
            return data
        if code in scripts.CODES:
            raise path_error(scripts.CODES[code], path)
        if code == scripts.NO_ROOT:
            raise unavailable(f"The sandbox has no folder {self.root} that its user can enter. Make it first.")
        if code == scripts.IS_SETTINGS:
            raise settings_refused()
        if code == scripts.TOO_SLOW:
            raise search_too_big()
        raise SandboxError("io_error", f"{path!r:.300}: {data[-500:].decode(errors='replace').strip()}")


def from_exec(run: Exec, root: StrPath) -> Sandbox:
    """Return a sandbox that works through `run`, a function that runs a shell command and returns its output.

    The other side needs Linux with GNU coreutils or BusyBox. The function may be sync or async, and must allow several
    calls at once.

    Args:
        root: The folder on the other side in which the agent works.
    """
    if not callable(run):
        raise DefinitionError(f"from_exec takes a function that runs a command, and then the root, not {run!r:.80}.")

    async def send(script: str, seconds: float) -> str | bytes:
        command = f"sh -c {shlex.quote(script)}"
        try:
            reply = run(command) if is_async(run) else await in_thread(run, command)
            reply = await reply if inspect.isawaitable(reply) else reply
        except BackstayError:
            raise
        except Exception as error:  # a user's function may raise anything
            raise unavailable(f"The exec function raised {error!r:.500}. The call may have taken effect.") from error
        if not isinstance(reply, str | bytes):
            raise unavailable(f"The exec function returned {reply!r:.80}. Return the command's standard output.")
        return reply

    return Shell(send, path_of("root", root))


def _for_grep(query: Query | None) -> tuple[str, str]:
    """Return flags and a pattern with which a byte-wise grep finds every file that may match.

    Both are empty if grep cannot narrow this search.
    """
    if query is None or not query.pattern.isascii():
        return "", ""
    case = "i" if query.ignore_case else ""
    if not query.regex:
        return f"-E{case}", re.sub(r"[\\.\[^$*+?(){|]", r"\\\g<0>", query.pattern)
    unanchored = re.sub(r"(?<!\\)\$$", "", query.pattern)  # a CR may come before the line's end
    return ("", "") if "$" in unanchored else (f"-P{case}", rf"[\x80-\xff]|{unanchored}")


def _unwrap(reply: str | bytes) -> tuple[bytes, int]:
    """Return the output and the exit code in a script's reply."""
    text = reply if isinstance(reply, str) else reply.decode(errors="replace")
    _, began, rest = text.rpartition(BEGIN)
    encoded, ended, _ = rest.partition(END)
    with suppress(ValueError):
        data, _, code = base64.b64decode(encoded if began and ended else "").rpartition(b"\n")
        return data, int(code)
    raise unavailable(f"The sandbox's reply is missing or cut short; the call may have taken effect: {text[-500:]!r}")


def _infos(reply: bytes) -> list[FileInfo]:
    rows = [row.split(" ", 3) for row in os.fsdecode(reply).split("//\n")[:-1]]
    return [file_info(posixpath.basename(name), int(mode, 16), int(size), int(at)) for mode, size, at, name in rows]
