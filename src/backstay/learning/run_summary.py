"""Summarises a run for learning: what people said and which tools were called, subagents included."""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from backstay.core.messages import Outcome, text_of
from backstay.core.redact import clip, excerpt
from backstay.journal import entries as e
from backstay.journal import runs
from backstay.journal.run_entries import entries_of
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.skills.toolset import loaded

MAX_SUMMARY = 12_000
_MAX_MESSAGE, _MAX_RESULT = 2000, 800
_FAILED_EXIT = re.compile(r"\[exit code -?[1-9]\d*\]\Z")


@dataclass(frozen=True)
class SummaryCall:
    """One call in a summary.

    Its texts are redacted when they are first read, because redacting is slow and most runs are never shown to
    anyone.
    """

    tool: str
    outcome: Outcome
    _arguments: str = field(repr=False)
    _result: str = field(repr=False)

    @functools.cached_property
    def arguments(self) -> str:
        return excerpt(self._arguments, _MAX_RESULT)

    @functools.cached_property
    def result(self) -> str:
        return excerpt(self._result, _MAX_RESULT)


@dataclass
class RunSummary:
    """What happened in a run, with its texts redacted and clipped.

    `said` has the user's messages, and `overruled` has a sentence for each call that a person denied or edited.
    """

    said: list[str] = field(default_factory=list)
    steps: list[SummaryCall] = field(default_factory=list)
    overruled: list[str] = field(default_factory=list)
    skills: dict[str, str] = field(default_factory=dict)
    ended: e.Ended | None = None
    _transcript: list[SummaryCall | tuple[str, str]] = field(default_factory=list, repr=False)

    @property
    def text(self) -> str:
        """The run as a transcript. Continuation lines are indented, so that no output can pass for a person's words."""
        return self._render(self._transcript)

    @property
    def brief(self) -> str:
        """The transcript without the loading of skills, and without the end of a run that completed."""
        kept = [each for each in self._transcript if not (isinstance(each, SummaryCall) and each.tool == "load_skill")]
        return self._render(kept[:-1] if self.ended and self.ended.status == "completed" else kept)

    def _render(self, transcript: list[SummaryCall | tuple[str, str]]) -> str:
        lines = (f"{who}: " + "\n    ".join(text.splitlines()) for who, text in self._lines(transcript))
        return clip("\n".join(lines), MAX_SUMMARY)

    @staticmethod
    def _lines(transcript: list[SummaryCall | tuple[str, str]]) -> Iterator[tuple[str, str]]:
        for each in transcript:
            if isinstance(each, SummaryCall):
                yield "Call", f"{each.tool}({each.arguments})"
                yield f"Result ({each.outcome})", each.result
            else:
                yield each[0], excerpt(each[1], _MAX_MESSAGE)

    def _add_line(self, who: str, text: str) -> None:
        self._transcript.append((who, text))


def summarize(db: Connection, run: RunRecord, summary: RunSummary | None = None) -> RunSummary:
    """Return the summary of a run. Given a `summary`, add to that one, as is done for a subagent."""
    summary = summary or RunSummary()
    sent: list[str] = []
    arguments: dict[str, str] = {}
    asked: dict[str, e.ApprovalRequested] = {}
    children: dict[str, str | None] = {}
    entries = list(entries_of(db, run))
    summary.skills |= loaded(entries)
    for entry in entries:
        match body := entry.body:
            case e.MessageReceived():
                sent.append(text_of(body.parts[:1]))
            case e.MessageRead() if not run.parent:
                own = sent.pop(0)
                said = own if body.text is None else body.text
                summary.said.append(excerpt(said, _MAX_MESSAGE))
                summary._add_line("User", said)
            case e.ModelReplied():
                arguments |= {call.id: call.arguments for call in body.message.calls}
                if body.message.text.strip():
                    summary._add_line(f"Agent {run.agent}", body.message.text)
            case e.ApprovalRequested():
                asked[body.approval] = body
            case e.ApprovalResolved() if body.by and (question := asked.get(body.approval)):
                _add_decision(summary, question, body)
            case e.CallIntent():
                arguments[body.call], children[body.call] = body.arguments, body.child
            case e.CallEnded():
                if (id := children.pop(body.call, None)) and (child := runs.find(db, id)):
                    summarize(db, child, summary)
                result = text_of(body.parts)
                outcome = "failed" if body.outcome == "ok" and _FAILED_EXIT.search(result[-40:]) else body.outcome
                summary.steps.append(step := SummaryCall(body.tool, outcome, arguments.get(body.call, ""), result))
                summary._transcript.append(step)
            case e.Ended() if not run.parent:
                summary.ended = body
                summary._add_line(f"Ended ({body.status})", body.message)
    return summary


def _add_decision(summary: RunSummary, asked: e.ApprovalRequested, decided: e.ApprovalResolved) -> None:
    call = f"{asked.tool}({excerpt(asked.arguments, _MAX_RESULT)})"
    if decided.verdict == "denied" and asked.kind == "call":
        summary.overruled.append(f"A person denied {call}. {excerpt(decided.reason, _MAX_MESSAGE)}".strip())
    elif decided.arguments and asked.shown(decided.arguments) != asked.shown():
        summary.overruled.append(
            f"A person changed the arguments of {call} to {excerpt(decided.arguments, _MAX_RESULT)}."
        )
    elif decided.verdict == "answered":
        summary._add_line("User's answer", json.dumps(decided.answer, ensure_ascii=False))
