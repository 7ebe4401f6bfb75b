"""The table of commands, and what becomes of their errors."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from backstay.cli.console import note, say, say_json
from backstay.cli.options import Common
from backstay.core import errors

INTERRUPTED = 130
_MISUSE = (errors.DefinitionError, errors.InvalidInput, errors.NotFound, errors.RunConflict)
# Each module with its commands, which are functions of those names.
COMMANDS = {
    "commands.run": "run resume cancel",
    "terminal_agent.chat": "chat",
    "commands.approvals": "approvals approve deny answer revoke",
    "commands.runs": "runs show export usage",
    "commands.undo": "diff undo redo rewind",
    "commands.threads": "fork gc delete",
    "commands.feedback": "feedback learn",
    "commands.evaluation": "eval",
    "commands.serve": "serve",
    "commands.worker": "worker",
    "commands.mcp": "mcp",
    "commands.backup": "backup migrate",
    "config.trust": "trust",
    "commands.doctor": "doctor",
    "demo.command": "demo",
}
GROUPS = {
    "memory": ("commands.memory", "add search list_ forget", "Add, search, list and forget what agents remember."),
    "skills": (
        "commands.skills",
        "list_ show check log diff review rollback",
        "Look at skills, and review changes to them.",
    ),
    "schedule": ("commands.schedules", "add list_ pause resume remove", "Start agents at set times."),
    "users": ("commands.users", "add link list_ revoke", "Add, list and revoke the users of the server."),
}


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logging.getLogger("backstay").addHandler(_Notes(logging.WARNING))
    logging.getLogger("backstay").propagate = False
    program(*sys.argv[1:2])(prog_name="backstay")


def program(first: str = "") -> typer.Typer:
    """If the `first` word that was typed is a command, no other is loaded."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_spread(_top))
    modules = {name: module for module, names in COMMANDS.items() for name in names.split()}
    for name in [first] if first in modules or first in GROUPS else [*modules, *GROUPS]:
        if name in modules:
            _add(app, modules[name], name)
        else:
            module, names, about = GROUPS[name]
            app.add_typer(group := typer.Typer(no_args_is_help=True, help=about), name=name)
            _add(group, module, names)
    return app


def _add(app: typer.Typer, module: str, names: str) -> None:
    for name in names.split():
        command = getattr(importlib.import_module(f"backstay.cli.{module}"), name)
        summary = (command.__doc__ or "").partition("\n")[0]  # typer's own is cut to the width of one line
        app.command(name.rstrip("_"), short_help=summary)(_spread(command))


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
