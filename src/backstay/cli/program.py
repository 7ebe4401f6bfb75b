"""Builds the program from the table of commands, and turns a command's error into a message and an exit code."""

import contextlib
import dataclasses
import inspect
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from backstay import BackstayError, DefinitionError, InvalidInput, NotFound, RunConflict
from backstay.cli.command_table import COMMAND_SETS, Command
from backstay.cli.console import note, prepare_streams, say, say_json
from backstay.cli.options import Common

INTERRUPTED = 130
_USAGE_ERRORS = (DefinitionError, InvalidInput, NotFound, RunConflict)


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its code."""
    prepare_streams()
    logging.getLogger("backstay").addHandler(_NoteHandler(logging.WARNING))
    logging.getLogger("backstay").propagate = False
    first_word = sys.argv[1] if len(sys.argv) > 1 else ""
    program(first_word)(prog_name="backstay")


def program(first_word: str = "") -> typer.Typer:
    """Return the program. If the first word that was typed is a command, only that command's module is loaded."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_for_typer(_top_level))
    selected = [each for each in COMMAND_SETS if each.handles(first_word)]
    for command_set in selected or COMMAND_SETS:
        parent = app
        if command_set.group:
            parent = typer.Typer(no_args_is_help=True, help=command_set.help)
            app.add_typer(parent, name=command_set.group)
        for name, command in zip(command_set.names, command_set.load(), strict=True):
            summary = (command.__doc__ or "").partition("\n")[0]  # Typer's own summary is cut to one line's width.
            parent.command(name, short_help=summary)(_for_typer(command))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"backstay {version('backstay')}")
        raise typer.Exit


def _top_level(
    common: Common,
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Run LLM agents that take real actions, safely. To see how, try `backstay demo`."""


def _for_typer(command: Command) -> Callable[..., None]:
    """Return the command as Typer needs it: a parameter whose type is a dataclass becomes one option for each field."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in declared.items() if dataclasses.is_dataclass(each.annotation)
    }

    def call(typer_context: typer.Context, **arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field.name: arguments.pop(field.name) for field in dataclasses.fields(group)})
        # The common options may stand before the command's name or after it. Those after it win.
        later = {name: value for name, value in vars(arguments["common"]).items() if value not in (None, False)}
        arguments["common"] = typer_context.obj = dataclasses.replace(typer_context.obj or Common(), **later)
        if code := _run_command(command, arguments):
            raise typer.Exit(code)

    parameters = [inspect.Parameter("typer_context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)]
    parameters += [each for name, each in declared.items() if name not in groups]
    for group in reversed(groups.values()):
        parameters += inspect.signature(group).parameters.values()
    vars(call)["__signature__"] = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    call.__name__ = command.__name__
    call.__doc__ = command.__doc__
    return call


def _run_command(command: Command, arguments: dict[str, Any]) -> int | None:
    """Call a command, and report any error that it raises. Return the exit code, where None means 0."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return command(**arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except Exception as error:
        if os.environ.get("BACKSTAY_DEBUG"):
            raise
        message = str(error)
        if not isinstance(error, BackstayError | OSError):
            message = f"{type(error).__name__}: {error}. Set BACKSTAY_DEBUG=1 to see where."
        elif "price=Price(" in message:
            message += " On the command line: --price 1,5 or --max-tokens."
        note(f"Error: {message}", "red")
        if arguments["common"].json:
            say_json({"error": type(error).__name__, "message": message})
        return 2 if isinstance(error, _USAGE_ERRORS) else 1


class _NoteHandler(logging.Handler):
    """Prints the library's warnings on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), "yellow")
