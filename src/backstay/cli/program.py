"""The table of commands, and what becomes of their errors."""

import contextlib
import dataclasses
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from backstay.cli import (
    chat,
    deciding,
    demo,
    doctor,
    evaluating,
    learning,
    looking,
    mcp,
    moving,
    remembering,
    running,
    scheduling,
    serving,
    skills,
    trust,
    undoing,
    users,
    worker,
)
from backstay.cli.options import Common
from backstay.cli.printing import note, say, say_json
from backstay.core import errors

INTERRUPTED = 130
_MISUSE = (errors.DefinitionError, errors.InvalidInput, errors.NotFound, errors.RunConflict)
COMMANDS: tuple[Callable[..., int | None], ...] = (
    *(running.run, chat.chat, running.resume, running.cancel),
    *(deciding.approvals, deciding.approve, deciding.deny, deciding.answer, deciding.revoke),
    *(looking.runs, looking.show, looking.export, looking.usage),
    *(undoing.diff, undoing.undo, undoing.redo, undoing.rewind, undoing.fork, undoing.gc, undoing.delete),
    *(learning.feedback, learning.learn, evaluating.eval),
    *(serving.serve, worker.worker, mcp.mcp, moving.backup, moving.migrate),
    *(trust.trust, doctor.doctor, demo.demo),
)
GROUPS: dict[str, tuple[str, tuple[Callable[..., int | None], ...]]] = {
    "memory": (
        "Add, search, list and forget what agents remember.",
        (remembering.add, remembering.search, remembering.list_, remembering.forget),
    ),
    "skills": ("Look at skills and their history, and review changes to them.", skills.COMMANDS),
    "schedule": ("Start agents at set times.", scheduling.COMMANDS),
    "users": ("Add, list and revoke the users of the server.", (users.add, users.link, users.list_, users.revoke)),
}


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logging.getLogger("backstay").addHandler(_Notes(logging.WARNING))
    logging.getLogger("backstay").propagate = False
    program()(prog_name="backstay")


def program() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_spread(_top))
    for command in COMMANDS:
        app.command(command.__name__.rstrip("_"))(_spread(command))
    for name, (about, commands) in GROUPS.items():
        app.add_typer(group := typer.Typer(no_args_is_help=True, help=about), name=name)
        for command in commands:
            group.command(command.__name__.rstrip("_"))(_spread(command))
    return app


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"backstay {version('backstay')}")
        raise typer.Exit


def _top(
    common: Common,
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_version)] = False,
) -> None:
    """Run LLM agents that take real actions, safely. To see how, try `backstay demo`."""


def _spread(command: Callable[..., int | None]) -> Callable[..., None]:
    """The command as typer needs it: a parameter whose type is a dataclass becomes one option for each field."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}

    def call(typed: typer.Context, **given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        after = {name: value for name, value in vars(given["common"]).items() if value not in (None, False)}
        given["common"] = typed.obj = dataclasses.replace(typed.obj or Common(), **after)
        if code := _guarded(command, given):
            raise typer.Exit(code)

    context = inspect.Parameter("typed", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters = [context, *(each for name, each in own.items() if name not in groups)]
    parameters += [each for group in reversed(groups.values()) for each in inspect.signature(group).parameters.values()]
    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    vars(call)["__signature__"] = signature
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    call.__name__, call.__doc__ = command.__name__, command.__doc__
    return call


def _guarded(command: Callable[..., int | None], given: dict[str, Any]) -> int | None:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return command(**given)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except Exception as error:
        if os.environ.get("BACKSTAY_DEBUG"):
            raise
        message = str(error)
        if not isinstance(error, errors.BackstayError | OSError):
            message = f"{type(error).__name__}: {error}. Set BACKSTAY_DEBUG=1 to see where."
        elif "price=Price(" in message:
            message += " On the command line: --price 1,5 or --max-tokens."
        note(f"Error: {message}", "red")
        if given["common"].json:
            say_json({"error": type(error).__name__, "message": message})
        return 2 if isinstance(error, _MISUSE) else 1


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), "yellow")
