"""Shows a run's events on standard error. A terminal also gets a live view of what is streaming."""

import contextlib
import difflib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from backstay import events
from backstay.cli.console import console, note, one_line, sanitize
from backstay.text import redact_value

_RESULT_LINES = 4
_DIFF_LINES = 40
_LIVE_CHARACTERS = 8000
_COMMAND_TOOLS = ("execute", "command_output", "stop_command")
_PLAN_STYLES = {"[x]": "dim", "[>]": "bold"}
DIFF_STYLES = {"+": "green", "-": "red"}


class Display:
    """Prints the events of one run. `calls` holds the arguments of the calls that are running, by id.

    `full_arguments` returns a call's arguments by its id, for when those in its event were cut short.
    """

    def __init__(self, full_arguments: Callable[[str], str]) -> None:
        self.calls: dict[str, dict[str, Any]] = {}
        self._full_arguments = full_arguments
        self._reply = ""  # It is held back until it is clear that it is not the answer.
        self._failure = ""  # It is shown if another attempt follows. Otherwise the run's own message says it.
        self._streamed = ""
        self._activity = "thinking"

    @contextlib.contextmanager
    def live(self, typed: Callable[[], str] | None = None) -> Iterator[None]:
        """Show a spinner, the streaming text and what is `typed` while the block runs, in a terminal."""
        if not sys.stderr.isatty():
            yield
            return
        from backstay.cli import live_view

        with live_view.live(lambda: (self._activity, self._streamed, not self.calls), typed):
            yield

    def show(self, event: events.Event) -> None:
        """Print an event, or update the live view with it."""
        if isinstance(event, events.CallStarted | events.CallFailed | events.ApprovalAsked | events.AttemptStarted):
            self._show_reply()
        match event:
            case events.TextDelta(text=text) | events.Progress(text=text):
                self._streamed = (self._streamed + text)[-_LIVE_CHARACTERS:]
            case events.Reset():
                self._streamed = ""
            case events.Replied(text=text):
                self._reply = text
                self._streamed = ""
            case events.AttemptFailed():
                self._reply = event.kept
                self._streamed = ""
                self._failure = event.message
            case events.AttemptStarted() if self._failure:
                note(f"! {self._failure} Trying {event.model}.", "yellow")
                self._failure = ""
            case events.CallStarted():
                arguments = _parse_arguments(event.arguments) or _parse_arguments(self._full_arguments(event.call))
                self.calls[event.call] = arguments
                self._activity = event.tool
                note(f"→ {event.tool} {summarize_call(event.tool, arguments)}".rstrip(), "cyan")
            case events.CallWaiting():
                self._activity = "waiting"
                if event.note:
                    note(f"  {one_line(event.note, 160)}", "dim")
            case events.CallFinished() if event.tool.startswith("transfer_to_") and event.call not in self.calls:
                self._show_reply()  # The handoff follows, and its result is only for the model.
            case events.CallFinished() | events.CallFailed():
                self._show_result(event, self.calls.pop(event.call, None))
            case events.HandedOff():
                note(f"→ {event.by} handed over to {event.agent}", "cyan")
            case events.RunEnded() if event.status != "completed":
                self._show_reply()
                self._failure = ""
            case events.Note(kind="crashed"):
                note("! The last process died. Going on from the journal.", "yellow")
            case events.Note(kind="attempted"):
                self._activity = "summarising"
            case events.Note(kind="compacted" | "compaction_failed"):
                self._activity = "thinking"
                note(f"· {one_line(event.text, 300)}", "dim" if event.kind == "compacted" else "yellow")
            case events.Note(kind="hooked") if event.text.endswith(": passed."):
                pass
            case events.Note() if event.text and event.kind != "halted":
                note(f"! {one_line(event.text, 300)}", "yellow")

    def _show_result(self, event: events.CallFinished | events.CallFailed, arguments: dict[str, Any] | None) -> None:
        self._streamed = ""
        if not self.calls:
            self._activity = "thinking"
        if isinstance(event, events.CallFailed):
            note(f"  ✗ {event.tool} {event.outcome.replace('_', ' ')}: {one_line(event.result, 300)}", "red")
        elif event.tool == "update_plan":
            show_plan(event.result)
        elif arguments and (change := _file_diff(event.tool, arguments)):
            _show_diff(change[:_DIFF_LINES])
            if len(change) > _DIFF_LINES:
                note(f"  … {len(change) - _DIFF_LINES:,} more lines", "dim")
        else:
            lines = sanitize(event.result).strip("\n").splitlines()
            if len(lines) > _RESULT_LINES:  # A command's outcome is at the end of its output.
                lines = ["…", *lines[-_RESULT_LINES:]] if event.tool in _COMMAND_TOOLS else [f"{lines[0]} …"]
            for line in lines:
                note(f"  {line[:160]}…" if len(line) > 160 else f"  {line}", "dim")

    def _show_reply(self) -> None:
        """Print the model's text that was held back."""
        text = self._reply.strip()
        self._reply = ""
        if text and sys.stderr.isatty():
            from backstay.cli import live_view

            console().print(live_view.Prose(text))
        elif text:
            note(text)


def summarize_call(tool: str, arguments: dict[str, Any]) -> str:
    """Return a call's arguments on one line, redacted. For a call that writes a file, that is only the path."""
    if tool == "update_plan":  # Its result shows the steps.
        return ""
    shown = redact_value({"path": arguments["path"]} if _file_diff(tool, arguments) else arguments)
    words = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in shown.items()]
    if tool == "execute" and next(iter(shown), None) == "command":
        words[0] = str(shown["command"])
    return one_line(" ".join(words), 200)


def show_plan(checklist: str) -> None:
    """Print a plan, with the step in hand standing out."""
    for line in checklist.splitlines():
        note(f"  {line}", _PLAN_STYLES.get(line[:3], ""))


def _show_diff(lines: list[str]) -> None:
    for line in lines:
        note(f"  {line[:300]}", DIFF_STYLES.get(line[:1], "dim"))


def _file_diff(tool: str, arguments: dict[str, Any]) -> list[str]:
    """Return what a call of a file tool writes, as the lines of a diff. For any other call, return no lines."""
    if tool not in ("edit_file", "write_file") or "path" not in arguments:
        return []
    old = arguments.get("old", "")
    new = arguments.get("new" if tool == "edit_file" else "content")
    if not (isinstance(old, str) and isinstance(new, str)):
        return []
    before, after = (sanitize(text).splitlines()[:2000] for text in (old, new))
    lines = list(difflib.unified_diff(before, after, lineterm=""))
    return [line for line in lines[2:] if not line.startswith("@@")]  # The first two lines would name the files.


def _parse_arguments(arguments: str) -> dict[str, Any]:
    try:
        found = json.loads(arguments)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
