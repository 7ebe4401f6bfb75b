"""The options that several commands share. `program` spreads each of these classes into its fields."""

import getpass
import json
import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, cast, get_args

from typer import Argument, Option

from backstay.cli.console import note, say, say_json, table
from backstay.core.agent import Mode
from backstay.core.budget import Budget
from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput
from backstay.journal.location import is_url, shown

_MODES = get_args(Mode)


def option(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


def argument(help: str) -> Any:
    return Argument(help=help, show_default=False)


def flag(name: str, help: str) -> Any:
    return Option(name, help=help)


Prompt = Annotated[list[str] | None, argument("What to do. Piped input joins it.")]
RunId = Annotated[str, argument("A run's id.")]
LatestRun = Annotated[str | None, argument("A run's id. By default the latest run.")]
Limit = Annotated[int, option("N", "How many; 20 unless set.")]
Yes = Annotated[bool, flag("--yes", "Do not ask first.")]


@dataclass(frozen=True)
class Common:
    store: Annotated[str | None, option("PATH", "A file or URL. By default BACKSTAY_STORE, or the project's.")] = None
    app: Annotated[str | None, option("MODULE:NAME", "Your Runtime, agent or list of agents.")] = None
    json: Annotated[bool, flag("--json", "Print the result as JSON, and ask nothing.")] = False

    def command(self, *words: str) -> str:
        """A command for the user to type next, on the same store and app."""
        where = self.store and (
            shown(self.store) if is_url(self.store) else os.path.abspath(Path(self.store).expanduser())
        )
        store = ["--store", where] if where else []
        return shlex.join(["backstay", *words, *store, *(["--app", self.app] if self.app else [])])

    def tell(self, value: Any, text: str, *, exact: bool = False) -> None:
        """A command's result: `value` with `--json`, and otherwise `text`."""
        say_json(value, exact=exact) if self.json else say(text, exact=exact)

    def tabulate(self, items: Sequence[Any], head: Sequence[str], rows: Iterable[Sequence[object]], none: str) -> None:
        """A list as a result: `items` with `--json`, and otherwise their `rows`, or a note that there are `none`."""
        if self.json:
            say_json(items)
        elif items:
            table(head, rows)
        else:
            note(none)


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[str | None, option("NAME", "provider:name, or a profile of backstay.toml.")] = None
    base_url: Annotated[str | None, option("URL", "Where the model's API is.")] = None
    price: Annotated[str | None, option("IN,OUT", "The model's price, in dollars per million tokens.")] = None
    temperature: Annotated[float | None, option("NUMBER", "The sampling temperature.")] = None
    max_output_tokens: Annotated[int | None, option("N", "The most that one reply may use.")] = None
    context_tokens: Annotated[int | None, option("N", "The model's context window, if it is not known.")] = None


@dataclass(frozen=True)
class BudgetOptions:
    max_usd: Annotated[float | None, option("USD", "The most that the run may cost.")] = None
    max_tokens: Annotated[int | None, option("N", "The most tokens, in and out.")] = None
    max_steps: Annotated[int | None, option("N", "The most requests to the model; 50 unless set.")] = None
    max_tool_calls: Annotated[int | None, option("N", "The most tool calls.")] = None
    max_seconds: Annotated[float | None, option("SECONDS", "The most time, apart from waits for a person.")] = None

    def budget(self) -> Budget | None:
        given = {name.removeprefix("max_"): value for name, value in vars(self).items() if value is not None}
        for name, value in given.items():
            if not 0 <= value < 10**15:
                raise InvalidInput(f"--max-{name.replace('_', '-')} must be from 0 to 10^15, not {value}.")
        return Budget(**given) if given else None


@dataclass(frozen=True)
class StartOptions:
    agent: Annotated[str | None, option("NAME", "Which agent of the app, of backstay.toml or of the store.")] = None
    thread: Annotated[str | None, option("ID", "Continue this conversation, or start one with this id.")] = None
    approval: Annotated[str | None, option("MODE", f"Applies beside the agent's own: {', '.join(_MODES)}.")] = None
    skill: Annotated[str | None, option("NAME", "Apply this skill from the start.")] = None
    caller: Annotated[str | None, option("ID", "Who the run acts for.")] = None
    context: Annotated[str | None, option("JSON", "The run's context, for an agent of the app.")] = None

    def mode(self) -> Mode | None:
        if self.approval not in (None, *_MODES):
            raise InvalidInput(f"--approval must be one of {', '.join(_MODES)}, not {self.approval!r:.40}.")
        return cast(Mode | None, self.approval)


@dataclass(frozen=True)
class Decider:
    by: Annotated[str | None, option("ID", "Who decides. By default your user name.")] = None
    role: Annotated[list[str] | None, option("ROLE", "A role of theirs, for the app's rules. Repeatable.")] = None

    def caller(self) -> Caller:
        try:
            name = self.by or getpass.getuser()
        except (KeyError, OSError):  # a container's user may have no name
            name = f"uid-{os.getuid()}"
        return Caller(name, self.role or ())


def parsed(name: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"""{name} is not JSON ({error}). Write it as in '{{"key": "value"}}'.""") from None
