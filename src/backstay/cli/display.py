"""Shows a run's events on standard error. A terminal also gets a live view of what is streaming."""

import contextlib
import difflib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from backstay import events as ev
from backstay.cli.console import brief, console, note, safe
from backstay.core.redact import redact_value

_RESULT_LINES = 4
_DIFF_LINES = 40
_LIVE_CHARACTERS = 8000
DIFF_STYLES = {"+": "green", "-": "red"}


class Display:
    """`whole` gives a call's arguments by its id, for when those of its event were cut."""

    def __init__(self, whole: Callable[[str], str]) -> None:
        self.calls: dict[str, dict[str, Any]] = {}
        self._whole = whole
        self._reply = ""  # held back until it is clear that it is not the answer
        self._failure = ""  # shown if another attempt follows; otherwise the run's own message says it
        self._streamed, self._doing = "", "thinking"

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        if not sys.stderr.isatty():
            yield
            return
        from backstay.cli import live_view

        with live_view.live(lambda: (self._doing, self._streamed, not self.calls)):
            yield

    def show(self, event: ev.Event) -> None:
        if isinstance(event, ev.CallStarted | ev.CallFailed | ev.ApprovalAsked | ev.AttemptStarted):
            self._release()
        match event:
            case ev.TextDelta(text=text) | ev.Progress(text=text):
                self._streamed = (self._streamed + text)[-_LIVE_CHARACTERS:]
            case ev.Reset():
                self._streamed = ""
            case ev.Replied(text=text):
                self._reply, self._streamed = text, ""
            case ev.AttemptFailed():
                self._reply, self._streamed, self._failure = event.kept, "", event.message
            case ev.AttemptStarted() if self._failure:
                note(f"! {self._failure} Trying {event.model}.", "yellow")
                self._failure = ""
            case ev.CallStarted():
                self.calls[event.call] = arguments = _parsed(event.arguments) or _parsed(self._whole(event.call))
                self._doing = event.tool
                note(f"→ {event.tool} {summary(event.tool, arguments)}".rstrip(), "cyan")
            case ev.CallFinished() | ev.CallFailed():
                self._ended(event, self.calls.pop(event.call, None))
            case ev.RunEnded() if event.status != "completed":
                self._release()
                self._failure = ""
            case ev.Note(kind="crashed"):
                note("! The last process died. Going on from the journal.", "yellow")
            case ev.Note(kind="attempted"):
                self._doing = "summarising"
            case ev.Note(kind="compacted" | "compaction_failed"):
                self._doing = "thinking"
                note(f"· {brief(event.text, 300)}", "dim" if event.kind == "compacted" else "yellow")
            case ev.Note() if event.text and event.kind != "halted":
                note(f"! {brief(event.text, 300)}", "yellow")

    def _ended(self, event: ev.CallFinished | ev.CallFailed, arguments: dict[str, Any] | None) -> None:
        self._streamed, self._doing = "", self._doing if self.calls else "thinking"
        if isinstance(event, ev.CallFailed):
            note(f"  ✗ {event.tool} {event.outcome.replace('_', ' ')}: {brief(event.result, 300)}", "red")
        elif arguments and (change := _change(event.tool, arguments)):
            show_diff(change[:_DIFF_LINES])
            if len(change) > _DIFF_LINES:
                note(f"  … {len(change) - _DIFF_LINES:,} more lines", "dim")
        else:
            lines = safe(event.result).strip("\n").splitlines()
            if len(lines) > _RESULT_LINES:  # a command's verdict is at its end
                lines = ["…", *lines[-_RESULT_LINES:]] if event.tool == "execute" else [f"{lines[0]} …"]
            for line in lines:
                note(f"  {line[:160]}{'…' * (len(line) > 160)}", "dim")

    def _release(self) -> None:
        text, self._reply = self._reply.strip(), ""
        if text and sys.stderr.isatty():
            from backstay.cli import live_view

            console().print(live_view.Prose(text))
        elif text:
            note(text)


def summary(tool: str, arguments: dict[str, Any]) -> str:
    shown = redact_value({"path": arguments["path"]} if _change(tool, arguments) else arguments)
    words = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in shown.items()]
    if tool == "execute" and next(iter(shown), None) == "command":
        words[0] = str(shown["command"])
    return brief(" ".join(words), 200)


def show_diff(lines: list[str]) -> None:
    for line in lines:
        note(f"  {line[:300]}", DIFF_STYLES.get(line[:1], "dim"))


def _change(tool: str, arguments: dict[str, Any]) -> list[str]:
    """What a call of a file tool writes, as the lines of a diff."""
    old, new = arguments.get("old", ""), arguments.get("new" if tool == "edit_file" else "content")
    if tool not in ("edit_file", "write_file") or "path" not in arguments or {type(old), type(new)} != {str}:
        return []
    before, after = (safe(str(text)).splitlines()[:2000] for text in (old, new))
    return [line for line in list(difflib.unified_diff(before, after, lineterm=""))[2:] if not line.startswith("@@")]


def _parsed(arguments: str) -> dict[str, Any]:
    try:
        found = json.loads(arguments)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
