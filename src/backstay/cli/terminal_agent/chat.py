"""A conversation in the terminal: one run for each message, all on one thread."""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from backstay import Budget, Run, Runtime
from backstay.cli import agents, approval_prompt, apps
from backstay.cli import follower as following
from backstay.cli.apps import App
from backstay.cli.commands import undo
from backstay.cli.config import models
from backstay.cli.console import console, count, note, spent
from backstay.cli.options import BudgetOptions, Common, Decider, ModelOptions, Prompt, StartOptions, flag
from backstay.cli.piped import prompt_from
from backstay.cli.stored import full_id, last_changed, stored, take_up
from backstay.core.budget import DEFAULT_STEPS
from backstay.core.errors import BackstayError, InvalidInput, NotFound
from backstay.core.model import Models
from backstay.core.names import nearest
from backstay.journal.runs import UNFINISHED

_RECALLED = 4


def chat(
    common: Common,
    budget: BudgetOptions,
    model: ModelOptions,
    start: StartOptions,
    prompt: Prompt = None,
    latest: Annotated[bool, flag("--continue", "Go on with this agent's latest conversation here.")] = False,
) -> None:
    """Talk with an agent in the terminal. Limits apply to each message."""
    first = prompt_from(prompt)
    if common.json or not approval_prompt.can_ask():
        raise InvalidInput("chat needs a terminal, and has no JSON. In a script, use `backstay run --thread ID`.")
    budget.budget(), start.mode()  # a mistake in these should show before the first message is typed
    app, chosen = agents.for_new_run(common, start, model)
    with apps.opened(app.settings, "own") as rt:
        thread = start.thread and full_id(rt, "thread", start.thread)
        if latest and not thread:
            here = (run for run in rt.runs(agent=app.agent.name) if stored(rt, run).context == app.context)
            if (thread := next((run.thread for run in here), None)) is None:
                raise NotFound("There is no conversation to continue here. Leave --continue out.")
        Chat(common, rt, app, chosen, dataclasses.replace(start, thread=thread), budget).talk(first)


@dataclass
class Chat:
    common: Common
    rt: Runtime
    app: App
    model: Models | None
    options: StartOptions
    budget: BudgetOptions

    def talk(self, first: str) -> None:
        from backstay.cli.terminal_agent.editor import reader

        read = reader(apps.store_of(self.app.settings), list(COMMANDS))
        name = models.links(self.model or self.app.agent.model)[0].name
        note(f"{self.app.agent.name} on {name}. /help lists the commands, and Ctrl-D leaves.", "dim")
        with contextlib.suppress(EOFError):
            self._guarded(self._recall)
            if first:
                self._guarded(lambda: self.send(first))
            while True:
                self._guarded(lambda: self._take(read().strip()))
        if self.options.thread:
            agent = ["--agent", self.options.agent] if self.options.agent else []
            note(f"To come back: {self.common.command('chat', '--thread', self.options.thread, *agent)}", "dim")

    def send(self, text: str) -> None:
        self._withdraw()
        run = agents.start(self.common, self.rt, self.app, text, self.model, self.options, self.budget)
        self.options = dataclasses.replace(self.options, thread=run.thread)
        self._follow(run, 0)

    def resume(self) -> None:
        """Go on with the last run, if it waits, stopped or failed."""
        if not (runs := self._runs(1)):
            raise NotFound("There is nothing to go on with yet.")
        was = stored(self.rt, runs[0])
        if (runs[0].agent, was.context) != (self.app.agent.name, self.app.context):
            how = self.common.command("resume", runs[0].id)
            raise InvalidInput(f"The last run belongs to another agent or folder. To go on with it: {how}")
        take_up(self.rt, runs[0], model=self.model)
        self._follow(runs[0], was.head)

    def diff(self) -> None:
        """Show the last changes."""
        undo.show_changes(self.rt, self._changed("diff"))

    def undo(self) -> None:
        """Take back the last changes that still stand. It asks first."""
        undo.turn(self.common, self.rt, "undo", self._changed("undo"), undo.ConflictOptions(), Decider().caller())

    def redo(self) -> None:
        """Reverse the last undo."""
        undo.turn(self.common, self.rt, "redo", self._changed("redo"), undo.ConflictOptions(), Decider().caller())

    def compact(self, focus: str = "") -> None:
        """Summarise the older turns before the next reply. Words after it say what matters most."""
        if not self.options.thread:
            raise NotFound("This conversation has nothing to summarise yet.")
        self.rt.compact(self.options.thread, focus)
        note("The older turns will be summarised before the next reply.", "dim")

    def cost(self) -> None:
        """Show what this conversation has cost."""
        used = [run.usage for run in self._runs(10_000)]
        tokens, usd = sum(u.input_tokens + u.output_tokens for u in used), sum(u.usd or 0 for u in used)
        unpriced = ", and replies with no known price" * any(u.unpriced for u in used)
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

    def _take(self, line: str) -> None:
        word, *rest = line.split(maxsplit=1) or [""]
        if word.lower() == "/compact":
            self.compact(*rest)
        elif word.lower() in COMMANDS:
            if rest:  # sent as a message, it would have the model try to do the command's work
                raise InvalidInput(f"{word} takes no words after it. Nothing was done or sent.")
            COMMANDS[word.lower()](self)
        elif line.startswith("/") and line[1:].isalpha():
            raise InvalidInput(f"There is no command {line}.{nearest(line, COMMANDS)} /help lists them.")
        elif line:
            self.send(line)

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except BackstayError as error:
            note(str(error), "red")
        except KeyboardInterrupt:
            pass  # at the prompt it only clears the line

    def _runs(self, limit: int) -> list[Run]:
        return self.rt.runs(thread=self.options.thread, limit=limit) if self.options.thread else []

    def _withdraw(self) -> None:
        for run in self._runs(1):
            if run.status == "waiting":
                note("The call that waited for you is withdrawn.", "dim")
                self.rt.cancel(run)

    def _changed(self, verb: str) -> str:
        if not self.options.thread:
            raise NotFound("This conversation has changed nothing yet.")
        found = last_changed(self.rt, verb, self.options.thread)
        if verb == "undo" and found == self._runs(1)[0].id:
            self._withdraw()
        return found

    def _recall(self) -> None:
        runs = self._runs(_RECALLED)
        for run in reversed(runs):
            note(f"> {run.title}", "bold")
            self._answer(run)
        if runs and runs[0].reason == "restored":
            note(runs[0].message, "yellow")
        elif runs and runs[0].status in UNFINISHED:
            self.resume()

    def _follow(self, run: Run, after: int) -> None:
        follower = following.Follower(self.rt, run, after)
        try:
            while (run := follower.follow(ask=True)).status == "stopped" and (more := self._more(run)):
                take_up(self.rt, run, more, self.model)
        except KeyboardInterrupt:
            self.rt.cancel(run)
            run = follower.follow(ask=False)
        self._answer(run)
        following.report_interrupted(run)
        if run.status != "completed":
            why = "Interrupted." if run.status == "cancelled" else f"{run.message} /resume goes on with it."
            note(why, "yellow")
        note(spent(run.usage), "dim")

    def _more(self, run: Run) -> Budget | None:
        """Offer twice the limit that stopped the run."""
        if run.reason not in following.BUDGET_FIELDS:
            return None
        limit = getattr(Budget(steps=DEFAULT_STEPS) | self.app.agent.budget | stored(self.rt, run).budget, run.reason)
        more, unit = 2 * limit or 1, run.reason.replace("_", " ").replace("usd", "dollars")
        wanted = approval_prompt.confirm(f"It has reached its limit of {limit:,} {unit}. Go on, up to {more:,}?")
        return Budget(**{run.reason: more}) if wanted else None

    def _answer(self, run: Run) -> None:
        from backstay.cli.live_view import Prose

        if run.status == "completed" and isinstance(run.output, str):
            console().print(Prose(run.output))
        elif run.status == "completed":
            following.say_answer(run)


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
