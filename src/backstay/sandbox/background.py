"""Commands that go on after the call that started them, such as a dev server.

One is an ordinary `execute` in a task of its own. So it has the same isolation and limits on every backend, and dies
with this process as any command does.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from backstay.core.log import log
from backstay.sandbox import activity
from backstay.sandbox.base import CommandResult, Sandbox
from backstay.sandbox.blocking_work import off_loop, uninterrupted
from backstay.sandbox.errors import SandboxError
from backstay.sandbox.output import KEPT, check_command

MAX_SECONDS = 24 * 3600
_KEPT_UNREAD = 2 * KEPT


class BackgroundCommand:
    """A command that runs until it exits or is stopped. Make one with `start_command`.

    Once it has ended by itself, `result` says how, or `error` says why the sandbox could not run it.
    """

    def __init__(self, sandbox: Sandbox, command: str, held: contextlib.ExitStack) -> None:
        self.command = command
        self.is_running = True
        self._held = held
        self.result: CommandResult | None = None
        self.error: Exception | None = None
        self._unread = ""
        self._left_out = 0
        self._has_printed = False
        self._changed = asyncio.Event()
        self._after_end: list[Callable[[], Awaitable[None]]] = []
        self._stopping = asyncio.Event()
        self._task = asyncio.create_task(self._supervise(sandbox))

    def read(self) -> str:
        """Return what it has printed since the last read. Of a long output, that is the end."""
        text = f"[{self._left_out:,} characters left out]\n{self._unread}" if self._left_out else self._unread
        self._unread, self._left_out = "", 0
        return text

    async def wait(self, seconds: float, until: str | None = None) -> None:
        """Wait until it ends, its unread output holds the text `until`, or the time is over.

        Any output will do if `until` is "".
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.is_running and not (until is not None and self._unread and until in self._unread):
                    self._changed.clear()
                    await self._changed.wait()

    async def stop(self) -> None:
        """End it with every process that it started, and wait until they are gone."""
        self._stopping.set()
        await asyncio.wait([self._task])

    def after_end(self, work: Callable[[], Awaitable[None]]) -> None:
        """Have this done once the running command has ended, and before `stop` returns.

        :meta private:
        """
        self._after_end.append(work)

    def _add(self, text: str) -> None:
        self._has_printed = True
        self._left_out += max(0, len(self._unread) + len(text) - _KEPT_UNREAD)
        self._unread = (self._unread + text)[-_KEPT_UNREAD:]
        self._changed.set()

    async def _supervise(self, sandbox: Sandbox) -> None:
        try:
            await uninterrupted(self._run(sandbox), self._stopping.set)
        except Exception as error:  # A user's backend may raise anything.
            self.error = error
        finally:
            self.is_running = False
            self._changed.set()
        for work in self._after_end:
            try:
                await work()
            except Exception as error:
                log.error("What a background command changed could not be recorded: %s", error)

    async def _run(self, sandbox: Sandbox) -> None:
        with self._held:
            running = asyncio.ensure_future(sandbox.execute(self.command, timeout=MAX_SECONDS, on_output=self._add))
            stopping = asyncio.ensure_future(self._stopping.wait())
            await asyncio.wait([running, stopping], return_when=asyncio.FIRST_COMPLETED)
            stopping.cancel()
            running.cancel()
            await asyncio.wait([running])
        if not running.cancelled():
            self.result = running.result()
            if not self._has_printed:  # A backend need not pass output on as it arrives.
                self._add(self.result.output)


async def start_command(sandbox: Sandbox, command: str) -> BackgroundCommand:
    """Start a shell command in the sandbox's root, and return without waiting for it. The caller must `stop` it.

    While it runs, the sandbox's other commands can reach what it serves on the loopback address.
    """
    if not sandbox.can_execute:
        raise SandboxError("permission_denied", "This sandbox runs no commands. Use the file tools.")
    check_command(command, MAX_SECONDS)
    held = contextlib.ExitStack()
    try:
        await off_loop(held.enter_context, sandbox._shared_loopback())
    except BaseException:
        held.close()
        raise
    started = BackgroundCommand(sandbox, command, held)
    if call := activity.current():
        call.background.append(started)
    return started
