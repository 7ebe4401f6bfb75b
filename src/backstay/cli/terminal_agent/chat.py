"""A conversation in the terminal. Each message starts a run, and all the runs are on one thread."""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from backstay import (
    BackstayError,
    Budget,
    Document,
    Image,
    InvalidInput,
    Model,
    NotFound,
    Run,
    RunAlreadyEnded,
    Runtime,
)
from backstay.cli import agents, approval_prompt, follower, lookup, undo_prompt
from backstay.cli.apps import App
from backstay.cli.config import models
from backstay.cli.console import console, count, format_usage, note, one_line
from backstay.cli.display import show_plan
from backstay.cli.options import BudgetOptions, Common, Decider, ModelOptions, StartOptions
from backstay.cli.terminal_agent import shell_escape
from backstay.cli.terminal_agent.secret_files import SecretFiles
from backstay.cli.terminal_agent.server_menu import ServerMenu
from backstay.inputs import DEFAULT_STEPS
from backstay.models import Endpoints, Models, ToolResult
from backstay.text import nearest, redact

_RECENT_RUNS_SHOWN = 4
_COMMANDS_SHARED = 5
_COMMANDS_HEADING = "Before this, I ran in my own shell:"


@dataclass
class Chat:
    """One conversation. The docstring of each method in `COMMANDS` is what `/help` shows for it."""

    common: Common
    rt: Runtime
    app: App
    model: Models | None
    options: StartOptions
    budget: BudgetOptions
    # Lines that were entered during a run and are still to be handled, and the line that was not finished.
    _queued: list[str] = field(default_factory=list, init=False)
    _unfinished: str = field(default="", init=False)
    # What the user's `!` commands have printed since the last message.
    _commands_run: list[str] = field(default_factory=list, init=False)

    @functools.cached_property
    def _menu(self) -> ServerMenu:
        return ServerMenu(self.rt, self.app.agent, self.options.caller)

    def talk(self, first_message: str) -> None:
        """Send the first message, if there is one, and then read messages and commands until the user leaves."""
        from backstay.cli.terminal_agent.completion import ChatCompleter
        from backstay.cli.terminal_agent.editor import reader

        folder = Path.cwd() if self.app.agent.mentions else None
        read = reader(self.app.settings.location, ChatCompleter(COMMANDS, self.app.profiles, folder, self._menu))

        def next_line() -> str:
            if self._queued:
                return self._queued.pop(0)
            typed, self._unfinished = self._unfinished, ""
            return read(typed).strip()

        note(f"{self.app.agent.name} on {self._model_name()}. /help lists the commands, and Ctrl-D leaves.", "dim")
        with contextlib.suppress(EOFError):
            self._reporting_errors(self._show_recent_runs)
            if first_message:
                self._reporting_errors(lambda: self.send(first_message))
            while True:
                self._reporting_errors(lambda: self._handle_line(next_line()))
        if self.options.thread:
            agent = ["--agent", self.options.agent] if self.options.agent else []
            note(f"To come back: {self.common.command('chat', '--thread', self.options.thread, *agent)}", "dim")

    def send(self, text: str, attachments: Sequence[Document | Image] = ()) -> None:
        """Start a run for a message, and follow it. It overtakes the runs that wait."""
        if self._commands_run:
            text = f"{text}\n\n{self._account_of_commands()}"
        run = agents.start(
            self.common,
            self.rt,
            self.app,
            text,
            model=self.model,
            options=self.options,
            budget=self.budget,
            attachments=attachments,
            overtake=True,
        )
        self._commands_run.clear()
        self.options = dataclasses.replace(self.options, thread=run.thread, restart=False)
        self._follow(run, after=0)

    def resume(self) -> None:
        """Go on with the run that waits, stopped or failed."""
        if not (runs := self._runs(1)):
            raise NotFound("There is nothing to go on with yet.")
        run = lookup.run_to_continue(self.rt, runs[0])
        request = self.rt.request(run.id)
        if (run.agent, request.context) != (self.app.agent.name, self.app.context):
            command = self.common.command("resume", run.id)
            raise InvalidInput(f"The last run belongs to another agent or folder. To go on with it: {command}")
        self.rt.resume(run, model=self.model, wait=False)
        self._follow(run, after=request.head)

    def diff(self) -> None:
        """Show the last changes."""
        undo_prompt.show_changes(self.rt, self._last_changed("diff"))

    def undo(self) -> None:
        """Take back the last changes that still stand. It asks first."""
        self._reverse("undo")

    def redo(self) -> None:
        """Reverse the last undo."""
        self._reverse("redo")

    def compact(self, focus: str = "") -> None:
        """Summarise the older turns before the next reply. Words after it say what matters most."""
        if not self.options.thread:
            raise NotFound("This conversation has nothing to summarise yet.")
        self.rt.compact(self.options.thread, focus)
        note("The older turns will be summarised before the next reply.", "dim")

    def switch_model(self, name: str = "") -> None:
        """Show the model, or switch to the profile or the provider:name after it."""
        options = ModelOptions(model=name or None)
        profiles = self.app.profiles or agents.profiles_for(options)
        if chosen := models.chosen(options, profiles, self.app.agent.model):
            chosen = chosen if name in profiles else self._on_same_server(chosen)
            Endpoints().resolve(chosen)  # A mistake should show now, and not at the next message.
            self.model = chosen
        others = f" Profiles: {', '.join(profiles)}." if profiles and not name else ""
        note(f"The model is {self._model_name()}.{others}", "dim")

    def plan(self) -> None:
        """Show the agent's plan."""
        messages = self.rt.messages(self.options.thread) if self.options.thread else []
        results = (each for each in messages if isinstance(each, ToolResult))
        plans = [each for each in results if each.tool == "update_plan" and each.outcome == "ok"]
        show_plan(plans[-1].text if plans else "There is no plan yet.")

    def cost(self) -> None:
        """Show what this conversation has cost."""
        used = [run.usage for run in self._runs(10_000)]
        tokens = sum(each.input_tokens + each.output_tokens for each in used)
        usd = sum(each.usd or 0 for each in used)
        unpriced = ", and replies with no known price" if any(each.unpriced for each in used) else ""
        note(f"{count(len(used), 'message')}, {count(tokens, 'token')}, ${usd:,.4f}{unpriced}")

    def new(self) -> None:
        """Start a new conversation."""
        self.options = dataclasses.replace(self.options, thread=None)
        self._commands_run.clear()
        note("This is a new conversation.", "dim")

    def help(self) -> None:
        """List these commands."""
        for name, command in COMMANDS.items():
            note(f"{name:<9} {command.__doc__}")
        for line in self._menu.help():
            note(line)
        note("!COMMAND  Run it in your own shell. The agent sees the output with your next message.")
        note("@ completes a path. Alt-Enter starts a new line. Esc interrupts the agent, and typing steers it.", "dim")

    def exit(self) -> None:
        """Leave."""
        raise EOFError

    def _handle_line(self, line: str) -> None:
        word, *rest = line.split(maxsplit=1) or [""]
        if not _is_command(line):
            if line:
                self.send(line)
        elif line.startswith("!"):
            if not line[1:].strip():
                raise InvalidInput("Type a command after the !, as in !git status.")
            self._commands_run = [*self._commands_run[-_COMMANDS_SHARED + 1 :], shell_escape.run(line[1:].strip())]
        elif self._menu.has_command(word):
            prompt = self._menu.filled_prompt(word, "".join(rest))
            note(one_line(prompt.text, 200), "dim")
            self.send(prompt.text or word, prompt.attachments)
        elif (command := COMMANDS.get(word.lower())) is None:
            hint = nearest(word.lower(), COMMANDS)
            raise InvalidInput(f"There is no command {word:.80}.{hint} Nothing was sent. /help lists the commands.")
        elif rest and len(inspect.signature(command).parameters) == 1:
            raise InvalidInput(f"{word} takes no words after it. Nothing was done or sent.")
        else:
            command(self, *rest)

    def _model_name(self) -> str:
        model = self.model or models.fixed(self.app.agent.model)
        return models.fallback_chain(model)[0].name if model else "the model that it chooses"

    def _on_same_server(self, chosen: Models) -> Models:
        """Keep the present model's address and key for another model of the same provider, such as a local server."""
        present = self.model or models.fixed(self.app.agent.model)
        old, new = models.fallback_chain(present or chosen)[0], models.fallback_chain(chosen)[0]
        if isinstance(old, Model) and isinstance(new, Model) and old.name.split(":")[0] == new.name.split(":")[0]:
            return dataclasses.replace(new, base_url=old.base_url, api_key=old.api_key, headers=old.headers)
        return chosen

    def _account_of_commands(self) -> str:
        """Return what the user's commands printed, without secrets. It is fenced, so an `@` in it mentions nothing."""
        printed = SecretFiles(Path.cwd()).withheld_from("\n\n".join(self._commands_run))
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", printed))])
        return f"{_COMMANDS_HEADING}\n{fence}\n{redact(printed)}\n{fence}"

    def _steer(self, run: Run, line: str) -> None:
        """Give a line to the run that is working. A command, or a message that comes too late, is handled after it."""
        if _is_command(line):
            note(f"> {line} (when the agent has finished)", "dim")
            self._queued.append(line)
            return
        note(f"> {line}", "bold")
        try:
            self.rt.send(run, line)
        except RunAlreadyEnded:
            self._queued.append(line)

    def _reporting_errors(self, step: Callable[[], object]) -> None:
        try:
            step()
        except BackstayError as error:
            note(str(error), "red")
        except KeyboardInterrupt:
            pass  # At the prompt, Ctrl-C only clears the line.

    def _runs(self, limit: int) -> list[Run]:
        return self.rt.runs(thread=self.options.thread, limit=limit) if self.options.thread else []

    def _cancel_if_waiting(self, run: Run) -> None:
        if run.status == "waiting":
            note("The call that waited for you is withdrawn.", "dim")
            self.rt.cancel(run)

    def _show_other_waits(self, run: Run) -> None:
        for other in lookup.unfinished_runs(self.rt, run.thread):
            if other.id != run.id and other.status == "waiting":
                note(f"Still waiting: {one_line(other.title, 60)}. /resume goes back to it.", "yellow")

    def _reverse(self, verb: Literal["undo", "redo"]) -> None:
        id = self._last_changed(verb)
        choices = undo_prompt.ConflictOptions()
        undo_prompt.preview_and_apply(self.common, self.rt, verb, id, choices, by=Decider().caller())

    def _last_changed(self, verb: Literal["diff", "undo", "redo"]) -> str:
        if not self.options.thread:
            raise NotFound("This conversation has changed nothing yet.")
        found = lookup.last_changed(self.rt, verb, self.options.thread)
        if verb == "undo":
            self._cancel_if_waiting(self.rt.get(found))
        return found

    def _show_recent_runs(self) -> None:
        """Show the end of the conversation so far, and continue a run that is unfinished."""
        runs = self._runs(_RECENT_RUNS_SHOWN)
        for run in reversed(runs):
            note(f"> {run.title.partition(_COMMANDS_HEADING)[0].strip()}", "bold")
            self._show_answer(run)
        if runs and runs[0].reason == "restored":
            note(runs[0].message, "yellow")
        elif runs and not lookup.run_to_continue(self.rt, runs[0]).has_ended:
            self.resume()

    def _follow(self, run: Run, after: int) -> None:
        from backstay.cli.terminal_agent.keys import Keyboard

        keyboard = Keyboard(
            interrupt=lambda: self._reporting_errors(lambda: self.rt.cancel(run)),
            enter=lambda line: self._reporting_errors(lambda: self._steer(run, line)),
        )
        run_follower = follower.Follower(self.rt, run, after=after, keyboard=keyboard)
        try:
            run = run_follower.follow(ask=True)
            while run.status == "stopped" and (budget := self._offer_higher_limit(run)):
                self.rt.resume(run, budget=budget, model=self.model, wait=False)
                run = run_follower.follow(ask=True)
        except KeyboardInterrupt:
            self.rt.cancel(run)
            run = run_follower.follow(ask=False)
        self._unfinished = keyboard.line
        self._show_answer(run)
        follower.report_interrupted(run)
        if run.status != "completed":
            why = "Interrupted." if run.status == "cancelled" else f"{run.message} /resume goes on with it."
            note(why, "yellow")
        note(format_usage(run.usage), "dim")
        self._show_other_waits(run)

    def _offer_higher_limit(self, run: Run) -> Budget | None:
        """Offer twice the limit that stopped the run. Return the new budget, or None if there is none."""
        if run.reason not in follower.BUDGET_FIELDS:
            return None
        budget = Budget(steps=DEFAULT_STEPS) | self.app.agent.budget | self.rt.request(run.id).budget
        limit = getattr(budget, run.reason)
        higher = 2 * limit if limit else 1
        unit = "dollars" if run.reason == "usd" else run.reason.replace("_", " ")
        wanted = approval_prompt.confirm(f"It has reached its limit of {limit:,} {unit}. Go on, up to {higher:,}?")
        return Budget(**{run.reason: higher}) if wanted else None

    def _show_answer(self, run: Run) -> None:
        from backstay.cli.live_view import Prose

        if run.status == "completed" and isinstance(run.output, str):
            console().print(Prose(run.output))
        elif run.status == "completed":
            follower.say_answer(run)


def _is_command(line: str) -> bool:
    """Return whether a line is for the chat itself. One that starts with a path, such as /api/users, is a message."""
    return line.startswith("!") or re.match(r"/[^/\s]*(?:\s|$)", line) is not None


COMMANDS: dict[str, Callable[..., None]] = {
    "/resume": Chat.resume,
    "/diff": Chat.diff,
    "/undo": Chat.undo,
    "/redo": Chat.redo,
    "/compact": Chat.compact,
    "/plan": Chat.plan,
    "/model": Chat.switch_model,
    "/cost": Chat.cost,
    "/new": Chat.new,
    "/help": Chat.help,
    "/exit": Chat.exit,
}
