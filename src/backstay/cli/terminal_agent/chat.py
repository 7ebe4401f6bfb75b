"""A conversation in the terminal. Each message starts a run, and all the runs are on one thread."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from backstay import BackstayError, Budget, InvalidInput, NotFound, Run, Runtime
from backstay.cli import agents, approval_prompt, follower, lookup, undo_prompt
from backstay.cli.apps import App
from backstay.cli.config import models
from backstay.cli.console import console, count, format_usage, note, one_line
from backstay.cli.options import BudgetOptions, Common, Decider, StartOptions
from backstay.inputs import DEFAULT_STEPS
from backstay.models import Models
from backstay.text import nearest

_RECENT_RUNS_SHOWN = 4


@dataclass
class Chat:
    """One conversation. The docstring of each method in `COMMANDS` is what `/help` shows for it."""

    common: Common
    rt: Runtime
    app: App
    model: Models | None
    options: StartOptions
    budget: BudgetOptions

    def talk(self, first_message: str) -> None:
        """Send the first message, if there is one, and then read messages and commands until the user leaves."""
        from backstay.cli.terminal_agent.editor import reader

        read = reader(self.app.settings.location, list(COMMANDS))
        model = self.model or models.fixed(self.app.agent.model)
        name = models.fallback_chain(model)[0].name if model else "the model that it chooses"
        note(f"{self.app.agent.name} on {name}. /help lists the commands, and Ctrl-D leaves.", "dim")
        with contextlib.suppress(EOFError):
            self._reporting_errors(self._show_recent_runs)
            if first_message:
                self._reporting_errors(lambda: self.send(first_message))
            while True:
                self._reporting_errors(lambda: self._handle_line(read().strip()))
        if self.options.thread:
            agent = ["--agent", self.options.agent] if self.options.agent else []
            note(f"To come back: {self.common.command('chat', '--thread', self.options.thread, *agent)}", "dim")

    def send(self, text: str) -> None:
        """Start a run for a message, and follow it. It overtakes the runs that wait."""
        run = agents.start(
            self.common,
            self.rt,
            self.app,
            text,
            model=self.model,
            options=self.options,
            budget=self.budget,
            overtake=True,
        )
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
        note("This is a new conversation.", "dim")

    def help(self) -> None:
        """List these commands."""
        for name, command in COMMANDS.items():
            note(f"{name:<9} {command.__doc__}")
        note("Ctrl-C interrupts the agent. Alt-Enter starts a new line.", "dim")

    def exit(self) -> None:
        """Leave."""
        raise EOFError

    def _handle_line(self, line: str) -> None:
        word, *rest = line.split(maxsplit=1) or [""]
        if word.lower() == "/compact":
            self.compact(*rest)
        elif word.lower() in COMMANDS:
            if rest:  # If the line were sent as a message, the model would try to do the command's work.
                raise InvalidInput(f"{word} takes no words after it. Nothing was done or sent.")
            COMMANDS[word.lower()](self)
        elif line.startswith("/") and line[1:].isalpha():
            raise InvalidInput(f"There is no command {line}.{nearest(line, COMMANDS)} /help lists them.")
        elif line:
            self.send(line)

    def _reporting_errors(self, step: Callable[[], None]) -> None:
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
            note(f"> {run.title}", "bold")
            self._show_answer(run)
        if runs and runs[0].reason == "restored":
            note(runs[0].message, "yellow")
        elif runs and not lookup.run_to_continue(self.rt, runs[0]).has_ended:
            self.resume()

    def _follow(self, run: Run, after: int) -> None:
        run_follower = follower.Follower(self.rt, run, after=after)
        try:
            run = run_follower.follow(ask=True)
            while run.status == "stopped" and (budget := self._offer_higher_limit(run)):
                self.rt.resume(run, budget=budget, model=self.model, wait=False)
                run = run_follower.follow(ask=True)
        except KeyboardInterrupt:
            self.rt.cancel(run)
            run = run_follower.follow(ask=False)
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


COMMANDS: dict[str, Callable[[Chat], None]] = {
    "/resume": Chat.resume,
    "/diff": Chat.diff,
    "/undo": Chat.undo,
    "/redo": Chat.redo,
    "/compact": Chat.compact,
    "/cost": Chat.cost,
    "/new": Chat.new,
    "/help": Chat.help,
    "/exit": Chat.exit,
}
