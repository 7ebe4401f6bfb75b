"""Every command, in the order of `--help`.

Each entry gives the names that users type, above a function that imports their module and returns their functions in
the same order. So a command loads only its own module, and the type checker sees every reference.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

Command: TypeAlias = Callable[..., int | None]
_Loader: TypeAlias = Callable[[], list[Command]]


@dataclass(frozen=True)
class CommandSet:
    """The commands of one module. With a `group`, they are its subcommands, as in `backstay memory add`."""

    names: tuple[str, ...]
    load: _Loader
    group: str
    help: str

    def handles(self, first_word: str) -> bool:
        """Return whether a command line that starts with this word is for one of these commands."""
        return first_word == self.group if self.group else first_word in self.names


COMMAND_SETS: list[CommandSet] = []


def _commands(*names: str, group: str = "", help: str = "") -> Callable[[_Loader], _Loader]:
    """Return a decorator that adds a loader's commands to the table."""

    def register(load: _Loader) -> _Loader:
        COMMAND_SETS.append(CommandSet(names=names, load=load, group=group, help=help))
        return load

    return register


@_commands("run", "resume", "cancel")
def _run() -> list[Command]:
    from backstay.cli.commands import run

    return [run.run, run.resume, run.cancel]


@_commands("chat")
def _chat() -> list[Command]:
    from backstay.cli.commands import chat

    return [chat.chat]


@_commands("approvals", "approve", "deny", "answer", "revoke")
def _approvals() -> list[Command]:
    from backstay.cli.commands import approvals

    return [approvals.approvals, approvals.approve, approvals.deny, approvals.answer, approvals.revoke]


@_commands("waits", "resolve")
def _waits() -> list[Command]:
    from backstay.cli.commands import waits

    return [waits.waits, waits.resolve]


@_commands("runs", "show", "export", "usage")
def _runs() -> list[Command]:
    from backstay.cli.commands import runs

    return [runs.runs, runs.show, runs.export, runs.usage]


@_commands("diff", "undo", "redo", "rewind")
def _undo() -> list[Command]:
    from backstay.cli.commands import undo

    return [undo.diff, undo.undo, undo.redo, undo.rewind]


@_commands("fork", "gc", "delete")
def _threads() -> list[Command]:
    from backstay.cli.commands import threads

    return [threads.fork, threads.gc, threads.delete]


@_commands("feedback", "learn")
def _feedback() -> list[Command]:
    from backstay.cli.commands import feedback

    return [feedback.feedback, feedback.learn]


@_commands("eval")
def _evaluation() -> list[Command]:
    from backstay.cli.commands import evaluation

    return [evaluation.eval]


@_commands("status", "tracebacks", "erase")
def _status() -> list[Command]:
    from backstay.cli.commands import operations

    return [operations.status, operations.tracebacks, operations.erase]


@_commands("resume", "cancel", group="bulk", help="Resume or cancel many runs at once.")
def _bulk() -> list[Command]:
    from backstay.cli.commands import operations

    return [operations.resume, operations.cancel]


@_commands("serve")
def _serve() -> list[Command]:
    from backstay.cli.commands import serve

    return [serve.serve]


@_commands("worker")
def _worker() -> list[Command]:
    from backstay.cli.commands import worker

    return [worker.worker]


@_commands("mcp")
def _mcp() -> list[Command]:
    from backstay.cli.commands import mcp

    return [mcp.mcp]


@_commands("login", "logout")
def _login() -> list[Command]:
    from backstay.cli.commands import login

    return [login.login, login.logout]


@_commands("backup", "migrate")
def _backup() -> list[Command]:
    from backstay.cli.commands import backup

    return [backup.backup, backup.migrate]


@_commands("trust")
def _trust() -> list[Command]:
    from backstay.cli.commands import trust

    return [trust.trust]


@_commands("doctor")
def _doctor() -> list[Command]:
    from backstay.cli.commands import doctor

    return [doctor.doctor]


@_commands("demo")
def _demo() -> list[Command]:
    from backstay.cli.demo import command

    return [command.demo]


@_commands("add", "search", "list", "forget", group="memory", help="Add, search, list and forget what agents remember.")
def _memory() -> list[Command]:
    from backstay.cli.commands import memory

    return [memory.add, memory.search, memory.list_, memory.forget]


@_commands(
    "list",
    "show",
    "check",
    "log",
    "diff",
    "review",
    "rollback",
    group="skills",
    help="Look at skills, and review changes to them.",
)
def _skills() -> list[Command]:
    from backstay.cli.commands import skills

    return [skills.list_, skills.show, skills.check, skills.log, skills.diff, skills.review, skills.rollback]


@_commands("add", "list", "pause", "resume", "remove", group="schedule", help="Start agents at set times.")
def _schedules() -> list[Command]:
    from backstay.cli.commands import schedules

    return [schedules.add, schedules.list_, schedules.pause, schedules.resume, schedules.remove]


@_commands("add", "link", "list", "revoke", group="users", help="Add, list and revoke the users of the server.")
def _users() -> list[Command]:
    from backstay.cli.commands import users

    return [users.add, users.link, users.list_, users.revoke]
