"""Follows one run until it ends or waits, and reports its outcome."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from backstay import ClientWait, ResultWait, Run, Runtime, ThreadBusy, TimeWait
from backstay.cli import approval_prompt
from backstay.cli.console import format_time, format_usage, note, say, say_json, to_json_data
from backstay.cli.display import Display, summarize_call
from backstay.cli.options import Common
from backstay.models import Call
from backstay.text import printable, redact_value

if TYPE_CHECKING:
    from backstay.cli.terminal_agent.keys import Keyboard

EXIT_CODES = {"completed": 0, "failed": 1, "cancelled": 1, "waiting": 3, "stopped": 4}
BUDGET_FIELDS = ("usd", "tokens", "steps", "tool_calls", "seconds")
GRACE_SECONDS = 5
# A command stays through a sleep that ends so soon.
SHORT_SLEEP = timedelta(seconds=60)


class Follower:
    """Shows a run's events, starting after the position `after` in its thread. Meanwhile it reads the `keyboard`."""

    def __init__(self, rt: Runtime, run: Run, after: int = 0, keyboard: "Keyboard | None" = None) -> None:
        self._keyboard = keyboard
        self._rt = rt
        self._run = run
        self.after = after
        self.display = Display(full_arguments=self._full_arguments)

    def follow(self, *, ask: bool) -> Run:
        """Show events until the run ends or waits, and return it. With `ask`, the user decides its approvals."""
        while True:
            run = self._rt.get(self._run)
            if run.reason == "thread_busy" and self._is_behind_another_run(run):
                raise ThreadBusy(f"Run {run.id} cannot go on yet. {run.message} Resume or cancel that one first.")
            if run.status in ("queued", "running") and run.is_held:
                raise ThreadBusy(f"Run {run.id} cannot go on yet. {run.message}")
            with self._live():
                for event in self._rt.events(run, self.after):
                    self.after = event.id or self.after
                    self.display.show(event)
            run = self._rt.get(run)
            if run.status in ("queued", "running") or run.reason == "deadline":
                time.sleep(0.02)
            elif not run.approvals and run.wakes_at and run.wakes_at < datetime.now(UTC) + SHORT_SLEEP:
                time.sleep(0.1)
            elif not (ask and run.approvals and approval_prompt.ask(self._rt, run.approvals[0])):
                return run

    @contextlib.contextmanager
    def _live(self) -> Iterator[None]:
        if keyboard := self._keyboard:
            with keyboard.listening(), self.display.live(lambda: keyboard.line):
                yield
        else:
            with self.display.live():
                yield

    def _is_behind_another_run(self, run: Run) -> bool:
        """Return whether an earlier run is unfinished. An undo does not count, as the runtime finishes it."""
        if run.usage.steps:  # It has begun, so the runs that hold it up are those that overtook it.
            return False
        return any(not each.has_ended for each in self._rt.runs(thread=run.thread, before=run.id))

    def _full_arguments(self, call: str) -> str:
        parts = (part for message in self._rt.messages(self._run.thread) for part in message.parts)
        return next((part.arguments for part in parts if isinstance(part, Call) and part.id == call), "")


def drive(common: Common, rt: Runtime, run: Run, after: int) -> int:
    """Follow a run, print its outcome, and return the exit code. Ctrl-C leaves the run as it is, to be resumed."""
    follower = Follower(rt, run, after=after)
    try:
        run = follower.follow(ask=approval_prompt.can_ask() and not common.json)
    except KeyboardInterrupt:
        with _exit_on_next_interrupt():
            note(f"\nInterrupted. Nothing is lost. To go on: {common.command('resume', run.id)}", "yellow")
            if follower.display.calls:
                note(f"The running call has {GRACE_SECONDS} seconds to finish. Press Ctrl-C again to quit now.", "dim")
            rt.close(GRACE_SECONDS if follower.display.calls else 0)
        raise
    if common.json:
        say_json(run_to_json(run))
    elif run.status == "completed":
        say_answer(run)
    report(common, run)
    return EXIT_CODES[run.status]


def run_to_json(run: Run) -> dict[str, Any]:
    """Return a run as `--json` prints it."""
    return {**to_json_data(run), "output": run.json_output, "context": run.json_context}


def say_answer(run: Run) -> None:
    """Print a completed run's answer, as JSON if it is structured."""
    if run.is_structured:  # It is redacted as data, so that it stays JSON.
        say(printable(json.dumps(redact_value(run.json_output), indent=2, ensure_ascii=False)), exact=True)
    else:
        say(run.output)


def report(common: Common, run: Run) -> None:
    """Print the run's status, and the command to type next."""
    report_interrupted(run)
    note(f"{run.id} {run.status}: {format_usage(run.usage)}", "dim")
    if run.status != "waiting" and run.message:
        note(run.message, "yellow")
    for each in run.approvals:
        note(f"It waits for a person: {each.tool} {summarize_call(each.tool, dict(each.arguments))}", "yellow")
        if each.kind == "question":
            note(f"  {common.command('answer', each.id, 'TEXT')}")
        elif each.kind == "interrupted":
            note(f"  {common.command('answer', each.id, 'YES_OR_NO')}")
        else:
            note(f"  {common.command('approve', each.id)}")
        note(f"  {common.command('deny', each.id)}")
    if run.approvals:
        note(f"To read it in full first: {common.command('approvals')}")
    for wait in run.waits:
        if isinstance(wait, TimeWait) and wait.deadline:
            note(
                f"It sleeps until {format_time(wait.deadline)}. A running worker goes on with it then, or else:",
                "yellow",
            )
            note(f"  {common.command('resume', wait.run)}")
        elif isinstance(wait, ResultWait | ClientWait):
            note(f"It waits for a result: {wait.tool} {summarize_call(wait.tool, dict(wait.arguments))}", "yellow")
            tenant = ["--tenant", run.caller.tenant] if run.caller.tenant else []
            note(f"  {common.command('resolve', wait.key, 'JSON', *tenant)}")
    if run.status in ("stopped", "failed"):
        higher_limit = [f"--max-{run.reason.replace('_', '-')}", "MORE"] if run.reason in BUDGET_FIELDS else []
        note(f"To go on: {common.command('resume', run.id, *higher_limit)}")


def report_interrupted(run: Run) -> None:
    """Warn of each call that was interrupted."""
    for call in run.interrupted:
        outcome = f"has since ended ({call.late_outcome})" if call.late_outcome else "may have happened"
        note(
            f"! {call.tool} {summarize_call(call.tool, dict(call.arguments))} was interrupted, and {outcome}.", "yellow"
        )


@contextlib.contextmanager
def _exit_on_next_interrupt() -> Iterator[None]:
    """Make Ctrl-C exit at once. That is safe, because a run survives the death of its process at any instant."""
    previous = signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
