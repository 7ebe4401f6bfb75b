"""The tools that run commands, and look after those in the background. Their docstrings are what the model reads."""

import re
from typing import Annotated, TypeAlias

from pydantic import Field

from backstay.core.caller import ToolContext
from backstay.core.signature import Use
from backstay.core.tool import tool
from backstay.loop import background as run_background
from backstay.loop.failures import UnknownOutcome
from backstay.sandbox.background import BackgroundCommand, start_command
from backstay.sandbox.base import Sandbox
from backstay.sandbox.errors import SandboxError

MAX_RUNNING = 8
# How long a background command's first output is waited for, so that one which fails at once says so.
START_SECONDS = 1.5
Timeout: TypeAlias = Annotated[float, Field(gt=0, le=3600)]
# In the thread's notes: how many background commands it has had, and those that the model takes to be running.
_COUNT, _RUNNING = "background:count", "background:running"
_STOPPED = {
    "timeout": ("timed_out", "ran out of time. Give a longer `timeout`, or do less at once"),
    "output": ("limit_exceeded", "printed over 100 MiB. Send its output to a file, or filter it"),
    "processes": ("limit_exceeded", "started too many processes"),
    "memory": ("limit_exceeded", "used too much memory"),
}
_GONE = "is not running any more: it ended with the run or the process that started it"


@tool(same_call=["command"])
async def execute(
    ctx: ToolContext, sandbox: Use[Sandbox], command: str, timeout: Timeout = 120, background: bool = False
) -> str:
    """Run a shell command in the working folder, and get its output and exit code.

    Each command has a new shell and no input. Whatever it leaves running is ended. The middle of a long output is left
    out.

    Args:
        timeout: Seconds.
        background: Leave it running, with no timeout, until you stop it or give your final answer. Later commands can
            reach it on localhost. Do not add `&`.
    """
    if background:
        return await _start(ctx, sandbox, command)
    result = await sandbox.execute(command, timeout=timeout, on_output=lambda text: ctx.progress(text, partial=True))
    if result.stopped:
        code, cause = _STOPPED[result.stopped]
        error = SandboxError(code, f"The command {cause}. It was ended, and what it did stands.\n{result.output}")
        if sandbox.offline:
            raise error
        raise UnknownOutcome(str(error))  # it may have been waiting for the reply to a request that was served
    remarks = [*_newly_ended(ctx), *_remark_on_jobs(command), f"[exit code {result.exit_code}]"]
    return _with_lines(result.output, remarks)


@tool(effect="read")
async def command_output(
    ctx: ToolContext, id: int, wait: Annotated[float, Field(ge=0, le=3600)] = 5, until: str = ""
) -> str:
    """Get what a background command has printed since you last asked, and whether it still runs.

    Args:
        wait: The most seconds to wait for output, or for its end.
        until: Wait for this text in particular, such as "Listening".
    """
    if command := _find(ctx, id):
        await command.wait(wait, until)
    return _report(ctx, id, command)


# It counts as a read, since it only brings forward what the end of the run would do, and there is nothing to undo.
@tool(effect="read")
async def stop_command(ctx: ToolContext, id: int) -> str:
    """Stop a background command, with all that it started, and get the rest of its output."""
    if command := _find(ctx, id):
        await command.stop()
    return _report(ctx, id, command)


background_tools = (command_output, stop_command)
"""`command_output` and `stop_command`, for the commands that `execute` has started in the background."""

execute.confined_to = "commands"
for _background_tool in background_tools:
    _background_tool.confined_to = "definition"
    _background_tool.overlaps = False


async def _start(ctx: ToolContext, sandbox: Sandbox, text: str) -> str:
    if (work := run_background.current.get()) is None:
        raise SandboxError("invalid_command", "A background command needs a run to end with. Use start_command.")
    running = [id for id, command in _commands().items() if command.is_running]
    if len(running) >= MAX_RUNNING:
        raise SandboxError("limit_exceeded", f"{MAX_RUNNING} background commands are running. Stop one of {running}.")
    if re.search(r"(?<![&\\])&\s*$", text):  # The shell would exit at once, and its job would be ended.
        text += "\nwait"
    command = await start_command(sandbox, text)
    id = max([int(ctx.thread_notes.get(_COUNT, 0)), *_commands()]) + 1
    work().started[str(id)] = command
    ctx.thread_notes[_COUNT] = str(id)
    await command.wait(START_SECONDS)
    if command.error:
        raise command.error
    remarks = [*_newly_ended(ctx), *(() if command.is_running else _remark_on_jobs(text))]
    ctx.thread_notes[_RUNNING] = f"{ctx.thread_notes.get(_RUNNING, '')} {id}".strip()
    return _with_lines(_report(ctx, id, command), remarks)


def _commands() -> dict[int, BackgroundCommand]:
    """Return the background commands that this process has started for the run."""
    work = run_background.current.get()
    started = work().started if work else {}
    return {int(id): command for id, command in started.items() if isinstance(command, BackgroundCommand)}


def _find(ctx: ToolContext, id: int) -> BackgroundCommand | None:
    """Return a background command, or None if it belonged to an earlier run or process."""
    commands = _commands()
    if id not in commands and not 0 < id <= int(ctx.thread_notes.get(_COUNT, 0)):
        raise SandboxError("invalid_command", f"There is no background command {id}. This run has {list(commands)}.")
    return commands.get(id)


def _report(ctx: ToolContext, id: int, command: BackgroundCommand | None) -> str:
    return _with_lines(command.read() if command else "", [_status(ctx, id, command)])


def _status(ctx: ToolContext, id: int, command: BackgroundCommand | None) -> str:
    """Return a line that says how a command stands. If it has ended, note that the model has been told so."""
    if command and command.is_running:
        return f"[Background command {id} is running]"
    ctx.thread_notes[_RUNNING] = " ".join(
        each for each in ctx.thread_notes.get(_RUNNING, "").split() if each != str(id)
    )
    if command is None:
        state = _GONE
    elif command.error:
        state = f"failed: {command.error}"
    elif command.result is None:
        state = "was stopped"
    elif command.result.stopped:
        state = f"was ended at its limit of {command.result.stopped.replace('timeout', '24 hours')}"
    else:
        state = f"has ended with exit code {command.result.exit_code}"
    return f"[Background command {id} {state}]"


def _newly_ended(ctx: ToolContext) -> list[str]:
    """Return a line for each background command that has ended, and that the model still takes to be running."""
    believed = [int(id) for id in ctx.thread_notes.get(_RUNNING, "").split()]
    commands = _commands() if believed else {}
    return [_status(ctx, id, commands.get(id)) for id in believed if not (id in commands and commands[id].is_running)]


def _remark_on_jobs(command: str) -> list[str]:
    """Return a line for a command that seems to count on a job outliving it."""
    if re.search(r"(?m)\bnohup\s|\s&(?:\s|$)|[^\s&\\]&$", command) and not re.search(r"\b(?:wait|kill)\b|<<", command):
        return ["[Whatever it left running was ended. To keep a server running, set `background` and leave out `&`]"]
    return []


def _with_lines(output: str, lines: list[str]) -> str:
    return "\n".join([output.removesuffix("\n"), *lines] if output else lines)
