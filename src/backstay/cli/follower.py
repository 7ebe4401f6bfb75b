"""Follows one run until it ends or waits, and reports how it came out."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

from backstay import Run, Runtime
from backstay.cli import approval_prompt
from backstay.cli.console import note, plain, say, say_json, spent
from backstay.cli.display import Display, summary
from backstay.cli.options import Common
from backstay.cli.stored import is_behind_a_run
from backstay.core.errors import ThreadBusy
from backstay.core.redact import printable, redact_value
from backstay.journal import holds
from backstay.runtime.inspection import stored_output

EXIT_CODES = {"completed": 0, "failed": 1, "cancelled": 1, "waiting": 3, "stopped": 4}
BUDGET_FIELDS = ("usd", "tokens", "steps", "tool_calls", "seconds")
_GRACE = 5


class Follower:
    def __init__(self, rt: Runtime, run: Run, after: int = 0) -> None:
        self._rt, self._run, self.after = rt, run, after
        self.display = Display(self._arguments)

    def follow(self, *, ask: bool) -> Run:
        """With `ask`, approvals are put to the person at the terminal."""
        while True:
            if (run := self._rt.get(self._run)).reason == "thread_busy" and is_behind_a_run(self._rt, run):
                raise ThreadBusy(f"Run {run.id} cannot go on yet. {run.message} Resume or cancel that one first.")
            if run.status in ("queued", "running") and run.reason in holds.MESSAGES:
                raise ThreadBusy(f"Run {run.id} cannot go on yet. {run.message}")
            with self.display.live():
                for event in self._rt.events(run, self.after):
                    self.after = event.id or self.after
                    self.display.show(event)
            run = self._rt.get(run)
            if run.status in ("queued", "running") or run.reason == "deadline":
                time.sleep(0.02)
            elif not (ask and run.approvals and approval_prompt.ask(self._rt, run.approvals[0])):
                return run

    def _arguments(self, call: str) -> str:
        calls = (each for message in self._rt.messages(self._run.thread) for each in getattr(message, "calls", ()))
        return next((each.arguments for each in calls if each.id == call), "")


def drive(common: Common, rt: Runtime, run: Run, after: int) -> int:
    """Follow, report, and give the exit code. Ctrl-C leaves the run as it is, to be resumed."""
    follower = Follower(rt, run, after)
    try:
        run = follower.follow(ask=approval_prompt.can_ask() and not common.json)
    except KeyboardInterrupt:
        with _quitting_at_once():
            note(f"\nInterrupted. Nothing is lost. To go on: {common.command('resume', run.id)}", "yellow")
            if follower.display.calls:
                note(f"The running call has {_GRACE} seconds to finish. Press Ctrl-C again to quit now.", "dim")
            rt.close(_GRACE if follower.display.calls else 0)
        raise
    if common.json:
        say_json(as_data(run))
    elif run.status == "completed":
        say_answer(run)
    report(common, run)
    return EXIT_CODES[run.status]


def as_data(run: Run) -> dict[str, Any]:
    return {**plain(run), "output": stored_output(run)}


def say_answer(run: Run) -> None:
    if run._ended and run._ended.structured:  # redacted as data, so that it stays JSON
        say(printable(json.dumps(redact_value(stored_output(run)), indent=2, ensure_ascii=False)), exact=True)
    else:
        say(run.output)


def report(common: Common, run: Run) -> None:
    """How the run stands, and what to type next."""
    report_interrupted(run)
    note(f"{run.id} {run.status}: {spent(run.usage)}", "dim")
    if run.status != "waiting" and run.message:
        note(run.message, "yellow")
    for each in run.approvals:
        note(f"It waits for a person: {each.tool} {summary(each.tool, dict(each.arguments))}", "yellow")
        reply = {"question": ["answer", each.id, "TEXT"], "interrupted": ["answer", each.id, "YES_OR_NO"]}
        note(f"  {common.command(*reply.get(each.kind, ['approve', each.id]))}")
        note(f"  {common.command('deny', each.id)}")
    if run.approvals:
        note(f"To read it in full first: {common.command('approvals')}")
    if run.status in ("stopped", "failed"):
        more = [f"--max-{run.reason.replace('_', '-')}", "MORE"] if run.reason in BUDGET_FIELDS else []
        note(f"To go on: {common.command('resume', run.id, *more)}")


def report_interrupted(run: Run) -> None:
    for call in run.interrupted:
        fate = f"has since ended ({call.late_outcome})" if call.late_outcome else "may have happened"
        note(f"! {call.tool} {summary(call.tool, dict(call.arguments))} was interrupted, and {fate}.", "yellow")


@contextlib.contextmanager
def _quitting_at_once() -> Iterator[None]:
    """Dying is safe at any instant, so a second Ctrl-C does just that."""
    before = signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
