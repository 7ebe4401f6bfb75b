"""A run as learning reads it: what people said, and what was called, with its subagents' calls in their place."""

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

MAX_STORY = 12_000
_MESSAGE, _RESULT = 2000, 800
_EXIT = re.compile(r"\[exit code -?[1-9]\d*\]\Z")


@dataclass(frozen=True)
class SummaryCall:
    """Redacting is slow, and most runs are never shown to anyone, so a text is redacted when it is first read."""

    tool: str
    outcome: Outcome
    _arguments: str = field(repr=False)
    _result: str = field(repr=False)

    @functools.cached_property
    def arguments(self) -> str:
        return excerpt(self._arguments, _RESULT)

    @functools.cached_property
    def result(self) -> str:
        return excerpt(self._result, _RESULT)


@dataclass
class RunSummary:
    """Texts are redacted and clipped. `overruled` has a sentence for each call that a person denied or edited."""

    said: list[str] = field(default_factory=list)
    steps: list[SummaryCall] = field(default_factory=list)
    overruled: list[str] = field(default_factory=list)
    skills: dict[str, str] = field(default_factory=dict)
    ended: e.Ended | None = None
    _told: list[SummaryCall | tuple[str, str]] = field(default_factory=list, repr=False)

    @property
    def text(self) -> str:
        """Later lines are indented, so that no output can pass for a person's words."""
        return clip("\n".join(f"{who}: " + "\n    ".join(text.splitlines()) for who, text in self._lines()), MAX_STORY)

    def _lines(self) -> Iterator[tuple[str, str]]:
        for each in self._told:
            if isinstance(each, SummaryCall):
                yield "Call", f"{each.tool}({each.arguments})"
                yield f"Result ({each.outcome})", each.result
            else:
                yield each[0], excerpt(each[1], _MESSAGE)

    def _tell(self, who: str, text: str) -> None:
        self._told.append((who, text))


def story_of(db: Connection, run: RunRecord, story: RunSummary | None = None) -> RunSummary:
    story, sent, arguments = story or RunSummary(), list[str](), dict[str, str]()
    asked, children = dict[str, e.ApprovalRequested](), dict[str, str | None]()
    story.skills |= loaded(entries := list(entries_of(db, run)))
    for entry in entries:
        match body := entry.body:
            case e.MessageReceived():
                sent.append(text_of(body.parts[:1]))
            case e.MessageRead() if not run.parent:
                own = sent.pop(0)
                story.said.append(excerpt(said := own if body.text is None else body.text, _MESSAGE))
                story._tell("User", said)
            case e.ModelReplied():
                arguments |= {call.id: call.arguments for call in body.message.calls}
                if body.message.text.strip():
                    story._tell(f"Agent {run.agent}", body.message.text)
            case e.ApprovalRequested():
                asked[body.approval] = body
            case e.ApprovalResolved() if body.by and (question := asked.get(body.approval)):
                _decided(story, question, body)
            case e.CallIntent():
                arguments[body.call], children[body.call] = body.arguments, body.child
            case e.CallEnded():
                if (id := children.pop(body.call, None)) and (child := runs.find(db, id)):
                    story_of(db, child, story)
                result = text_of(body.parts)
                outcome = "failed" if body.outcome == "ok" and _EXIT.search(result[-40:]) else body.outcome
                story.steps.append(step := SummaryCall(body.tool, outcome, arguments.get(body.call, ""), result))
                story._told.append(step)
            case e.Ended() if not run.parent:
                story.ended = body
                story._tell(f"Ended ({body.status})", body.message)
    return story


def _decided(story: RunSummary, asked: e.ApprovalRequested, decided: e.ApprovalResolved) -> None:
    call = f"{asked.tool}({excerpt(asked.arguments, _RESULT)})"
    if decided.verdict == "denied" and asked.kind == "call":
        story.overruled.append(f"A person denied {call}. {excerpt(decided.reason, _MESSAGE)}".strip())
    elif decided.arguments and asked.shown(decided.arguments) != asked.shown():
        story.overruled.append(f"A person changed the arguments of {call} to {excerpt(decided.arguments, _RESULT)}.")
    elif decided.verdict == "answered":
        story._tell("User's answer", json.dumps(decided.answer, ensure_ascii=False))
