"""The options that several commands share. `program` turns each field of these classes into an option."""

import getpass
import json
import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast, get_args

from typer import Argument, Option

from backstay import Budget, Caller, InvalidInput
from backstay.cli.console import note, say, say_json, say_table
from backstay.stores import display_name, is_url
from backstay.types import Mode

_MODES = get_args(Mode)


def option(metavar: str, help: str, *names: str) -> Any:
    """Declare an option that takes a value. Unless `names` are given, it is named after its parameter."""
    return Option(*names, metavar=metavar, help=help, show_default=False)


def argument(help: str) -> Any:
    """Declare a positional argument."""
    return Argument(help=help, show_default=False)


def flag(name: str, help: str) -> Any:
    """Declare an option that takes no value."""
    return Option(name, help=help)


Prompt = Annotated[list[str] | None, argument("What to do. Piped input joins it.")]
RunId = Annotated[str, argument("A run's id.")]
LatestRun = Annotated[str | None, argument("A run's id. By default the latest run.")]
Limit = Annotated[int, option("N", "How many; 20 unless set.")]
Yes = Annotated[bool, flag("--yes", "Do not ask first.")]


@dataclass(frozen=True)
class Common:
    """The options of every command, and printing that follows `--json`."""

    store: Annotated[str | None, option("PATH", "A file or URL. By default BACKSTAY_STORE, or the project's.")] = None
    app: Annotated[str | None, option("MODULE:NAME", "Your Runtime, agent or list of agents.")] = None
    json: Annotated[bool, flag("--json", "Print the result as JSON, and ask nothing.")] = False

    def command(self, *words: str) -> str:
        """Return a command for the user to type next, on the same store and app."""
        parts = ["backstay", *words]
        if self.store and is_url(self.store):
            parts += ["--store", display_name(self.store)]
        elif self.store:
            parts += ["--store", os.path.abspath(Path(self.store).expanduser())]
        if self.app:
            parts += ["--app", self.app]
        return shlex.join(parts)

    def print_result(self, value: Any, text: str, *, exact: bool = False) -> None:
        """Print a command's result: `value` with `--json`, and otherwise `text`."""
        if self.json:
            say_json(value, exact=exact)
        else:
            say(text, exact=exact)

    def print_list(
        self, items: Sequence[Any], head: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str
    ) -> None:
        """Print a list: `items` with `--json`, and otherwise a table of `rows`, or the note `if_empty`."""
        if self.json:
            say_json(items)
        elif items:
            say_table(head, rows)
        else:
            note(if_empty)


@dataclass(frozen=True)
class ModelOptions:
    """The options that choose or adjust the model."""

    model: Annotated[str | None, option("NAME", "provider:name, or a profile of backstay.toml.")] = None
    base_url: Annotated[str | None, option("URL", "Where the model's API is.")] = None
    price: Annotated[str | None, option("IN,OUT", "The model's price, in dollars per million tokens.")] = None
    temperature: Annotated[float | None, option("NUMBER", "The sampling temperature.")] = None
    max_output_tokens: Annotated[int | None, option("N", "The most that one reply may use.")] = None
    context_tokens: Annotated[int | None, option("N", "The model's context window, if it is not known.")] = None


@dataclass(frozen=True)
class BudgetOptions:
    """The options that limit a run."""

    max_usd: Annotated[float | None, option("USD", "The most that the run may cost.")] = None
    max_tokens: Annotated[int | None, option("N", "The most tokens, in and out.")] = None
    max_steps: Annotated[int | None, option("N", "The most requests to the model; 50 unless set.")] = None
    max_tool_calls: Annotated[int | None, option("N", "The most tool calls.")] = None
    max_seconds: Annotated[float | None, option("SECONDS", "The most time, apart from waits for a person.")] = None

    def budget(self) -> Budget | None:
        """Check the limits, and return them as a budget, or None if none was given."""
        given = {name.removeprefix("max_"): value for name, value in vars(self).items() if value is not None}
        for name, value in given.items():
            if not 0 <= value < 10**15:
                raise InvalidInput(f"--max-{name.replace('_', '-')} must be from 0 to 10^15, not {value}.")
        return Budget(**given) if given else None


@dataclass(frozen=True)
class StartOptions:
    """The options for a new run."""

    agent: Annotated[str | None, option("NAME", "Which agent of the app, of backstay.toml or of the store.")] = None
    thread: Annotated[str | None, option("ID", "Continue this conversation, or start one with this id.")] = None
    approval: Annotated[str | None, option("MODE", f"Applies beside the agent's own: {', '.join(_MODES)}.")] = None
    skill: Annotated[str | None, option("NAME", "Apply this skill from the start.")] = None
    caller: Annotated[str | None, option("ID", "Who the run acts for.")] = None
    context: Annotated[str | None, option("JSON", "The run's context, for an agent of the app.")] = None
    restart: Annotated[bool, flag("--restart", "Go to the agent itself, if it has handed the thread on.")] = False

    def mode(self) -> Mode | None:
        """Check `--approval`, and return it."""
        if self.approval not in (None, *_MODES):
            raise InvalidInput(f"--approval must be one of {', '.join(_MODES)}, not {self.approval!r:.40}.")
        return cast(Mode | None, self.approval)


@dataclass(frozen=True)
class Decider:
    """The options that say who makes a decision."""

    by: Annotated[str | None, option("ID", "Who decides. By default your user name.")] = None
    role: Annotated[list[str] | None, option("ROLE", "A role of theirs, for the app's rules. Repeatable.")] = None

    def caller(self) -> Caller:
        """Return who decides. By default that is the user of the operating system, with no roles."""
        try:
            name = self.by or getpass.getuser()
        except (KeyError, OSError):  # A container's user may have no name.
            name = f"uid-{os.getuid()}"
        return Caller(name, self.role or ())


def parse_json(name: str, text: str | None) -> Any:
    """Return the value of the option `name`, which holds JSON, or None if it was not given."""
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"""{name} is not JSON ({error}). Write it as in '{{"key": "value"}}'.""") from None
