"""What the journal holds of one workflow run: how it began, what its function asked for, and the results."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from backstay.core.messages import Text, text_of
from backstay.journal import entries as e
from backstay.workflows.entries import ClockRead, FlowRequest, PatchTaken


class CallResult(NamedTuple):
    """The result of the call at index `request` of the run's requests."""

    request: int
    end: e.CallEnded | e.LateOutcome


class FlowHistory(msgspec.Struct):
    """`requests` and `results` are in the order of their commits. `indexes` has each call's place in `requests`."""

    run: str
    input: str = ""
    context: str = "null"
    requests: list[FlowRequest] = msgspec.field(default_factory=list)
    results: list[CallResult] = msgspec.field(default_factory=list)
    indexes: dict[str, int] = msgspec.field(default_factory=dict)
    _resolved: dict[str, str] = msgspec.field(default_factory=dict)
    _ended: set[int] = msgspec.field(default_factory=set)

    def add(self, entries: Iterable[e.Entry]) -> None:
        """Take in the thread's next entries."""
        for entry in entries:
            if entry.run != self.run:
                continue
            match body := entry.body:
                case e.CallProposed():
                    self.indexes[body.call] = len(self.requests)
                    self.requests.append(body)
                case e.CallResolved(error=None):
                    self._resolved[body.call] = body.result
                case e.CallDeferred():
                    self._resolved.pop(body.call, None)
                case e.CallEnded(resumable=True):
                    pass  # The call was opened again, or will be.
                case e.CallEnded() | e.LateOutcome():
                    index = self.indexes.get(body.call)
                    if index is not None and index not in self._ended:  # Only its first result counts.
                        self._ended.add(index)
                        if body.call in self._resolved and body.outcome == "ok":  # Only this has it as exact JSON.
                            body = replace(body, parts=(Text(self._resolved[body.call]),))
                        self.results.append(CallResult(index, body))
                case ClockRead() | PatchTaken():
                    self.requests.append(body)
                case e.Submitted():
                    self.context = body.context
                case e.MessageReceived():
                    self.input = text_of(body.parts)

    def cut(self, requests: int, results: int) -> None:
        """Keep only this many requests and results. The rest were in a draft that has been dropped."""
        self._ended.difference_update(each.request for each in self.results[results:])
        del self.requests[requests:], self.results[results:]
