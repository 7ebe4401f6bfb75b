"""A backend that runs commands on this machine, with no isolation."""

import asyncio
import os
import secrets
import subprocess
import sys
import threading

from backstay.sandbox import activity, process
from backstay.sandbox.base import CommandResult, Limit, OnOutput, Sandbox
from backstay.sandbox.blocking_work import stoppable
from backstay.sandbox.folder import Folder
from backstay.sandbox.options import Environment, StrPath, variables
from backstay.sandbox.output import SHELL, OutputBuffer, check_command

PROCESSES = 1024
# Standard input is a pipe that only this process holds. If this process dies, the pipe closes, and the command's
# process group is killed.
_KILL_IF_ORPHANED = "exec 3<&0 </dev/null; ( (read _ <&3; kill -9 0) >/dev/null 2>&1 & ); exec 3<&-; "


class Local(Folder):
    """A folder of this machine whose commands run with the user's own rights. Make one with `local`."""

    can_execute = True

    def __init__(self, root: StrPath, env: Environment, write_git: bool) -> None:
        super().__init__(root, write_git)
        self._env = variables(env)

    async def execute(self, command: str, *, timeout: float = 120, on_output: OnOutput | None = None) -> CommandResult:
        """Run a shell command in the root, and return how it ended. No process that it started outlives the call."""
        check_command(command, timeout)
        loop = asyncio.get_running_loop()

        def on_loop(text: str) -> None:
            if on_output:
                loop.call_soon_threadsafe(on_output, text)

        def work(stop: threading.Event) -> int | Limit:
            with activity.running_command() as running:
                stopwatch = process.Stopwatch()
                end = self._run(command, output, stop, timeout, stopwatch)
                if sys.platform != "win32":  # There the stopwatch is given no samples.
                    running.own_seconds = stopwatch.seconds()
                return end

        output = OutputBuffer(on_loop)
        end = await stoppable(work)
        text = output.finish()
        await asyncio.sleep(0)  # lets the last piece of output through
        return CommandResult(None, text, end) if isinstance(end, str) else CommandResult(end, text)

    def _run(
        self, command: str, output: OutputBuffer, stop: threading.Event, timeout: float, stopwatch: process.Stopwatch
    ) -> int | Limit:
        if sys.platform == "win32":
            from backstay.sandbox.windows.process import SHELL_VARIABLES, shell_line

            given = {name.upper(): value for name, value in (self._env | SHELL_VARIABLES).items()}
            line, tree = shell_line(command), process.Tree(PROCESSES)
            return process.run(line, output.add, stop, timeout, tree, cwd=self.root, env={**os.environ, **given})
        marker = f"BACKSTAY_COMMAND_{secrets.token_hex(8)}"
        argv = ["/bin/sh", "-c", _KILL_IF_ORPHANED + SHELL, "sh", command]
        env = {**os.environ, **self._env, marker: "1"}
        tree = process.Tree(PROCESSES, marker=marker)
        return process.run(
            argv, output.add, stop, timeout, tree, stopwatch, cwd=self.root, env=env, stdin=subprocess.PIPE
        )


def local(root: StrPath, *, env: Environment = None, write_git: bool = False) -> Sandbox:
    """Return a sandbox on a folder of this machine, with no isolation for commands.

    The file tools stay inside the folder, but a command can do whatever you can. On Windows it runs in cmd.exe.

    Args:
        env: Variables for commands, on top of this process's own.
        write_git: Let the file tools change `.git`.
    """
    return Local(root, env, write_git)
