"""The calls of a trial. Each is either known to stay inside its copy of the files, or is given a stand-in."""

import copy
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from backstay.core.errors import DefinitionError, ToolError
from backstay.core.messages import Text, text_of
from backstay.core.signature import Function, json_arguments, read_function
from backstay.core.tool import Tool
from backstay.evals.cases import ToolCall
from backstay.journal import entries as e
from backstay.journal import runs
from backstay.journal.run_entries import entries_of
from backstay.journal.store import Connection
from backstay.loop.protocols import Allowed, Denied, Gate
from backstay.loop.state import CallState, State

Simulators = Mapping[str, Callable[..., Any]]


def calls_of(db: Connection, run: str) -> list[ToolCall]:
    """Those whose result is known, in the order in which they ended. A subagent's come before the call that made it."""
    calls, arguments, started, changed = list[ToolCall](), dict[str, str](), dict[str, e.CallIntent](), set[str]()
    for entry in entries_of(db, record) if (record := runs.find(db, run)) else ():
        match body := entry.body:
            case e.ModelReplied(message):
                arguments |= {each.id: each.arguments for each in message.calls}
            case e.CallIntent():
                arguments[body.call], started[body.call] = body.arguments, body
            case e.ChangesRecorded() if any(change.kind == "file" for change in body.changes):
                changed.add(body.call)
            case e.CallEnded() if not body.resumable:
                start = started.get(body.call)
                calls += calls_of(db, start.child) if start and start.child else []
                if body.outcome in ("ok", "failed", "denied") and (given := _object(arguments[body.call])) is not None:
                    how = (body.outcome != "ok", body.parts, not start or start.effect == "read", body.call in changed)
                    calls.append(ToolCall(body.tool, given, text_of(body.parts), *how))
    return calls


def _object(arguments: str) -> dict[str, Any] | None:
    try:
        return given if isinstance(given := json_arguments(arguments), dict) else None
    except ValueError:
        return None


def check_simulators(given: Simulators | None) -> dict[str, Function]:
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise DefinitionError("simulators must be functions by tool name, as in {'refund': lambda order_id: 'Done'}.")
    return {
        name: each.function if isinstance(each, Tool) else read_function(each, f"The simulator of {name!r}")
        for name, each in (given or {}).items()
    }


class Replay:
    """The outside world of one trial, its subagents included."""

    def __init__(self, recorded: Sequence[ToolCall], simulators: Mapping[str, Function]) -> None:
        self.simulators = simulators
        self._recorded = [each for each in recorded if not each._changed_files]
        self._used: set[int] = set()
        self._last_write = -1

    def function(self, tool: Tool, arguments: str) -> Function | None:
        """A simulator goes first: it may keep state, so it must see every call."""
        if tool.name in self.simulators:
            return self.simulators[tool.name]
        if (place := self._place(tool, arguments)) is None:
            return None

        async def replay() -> Any:
            call = self._recorded[place]
            if call.arguments is not None:
                self._used.add(place)
            self._last_write = self._last_write if tool.effect == "read" else place
            if call.failed:
                raise ToolError(str(call.result))
            if not call._parts or all(isinstance(part, Text) for part in call._parts):
                return call.result
            return [part.text if isinstance(part, Text) else part for part in call._parts]

        return Function(replay, True, {}, None, None, {})

    def _place(self, tool: Tool, arguments: str) -> int | None:
        """A read gets what was read between the same two writes, if it can. A write's result is given only once."""
        mine = [(place, each.arguments) for place, each in enumerate(self._recorded) if each.tool == tool.name]
        same = [
            place
            for place, given in mine
            if given is not None and tool.compare_calls(json.dumps(given, default=str), arguments) == "identical"
        ]
        unused = [place for place in same if place not in self._used]
        writes = (
            place for place, each in enumerate(self._recorded) if place > self._last_write and not each._only_read
        )
        end = next(writes, len(self._recorded))
        now = [place for place in same if self._last_write < place < end] if tool.effect == "read" else unused
        fitting = [place for place in now if place in unused] + now[-1:] + same[-1:] * (tool.effect != "write")
        return next(iter(fitting + [place for place, given in mine if given is None]), None)


class TrialGate:
    """A run's own gate, except that it asks nobody, and lets no outside tool run.

    Every call passes here, wherever its tool came from. `give_up` ends the trial as inconclusive.
    """

    def __init__(
        self,
        gate: Gate,
        replay: Replay,
        is_inside: Callable[[Tool, CallState], Awaitable[bool]],
        give_up: Callable[[str], Awaitable[None]],
    ) -> None:
        self._gate, self._replay, self._is_inside, self._give_up = gate, replay, is_inside, give_up
        self.offers, self.refusal, self.recheck_approver, self.ask = (
            gate.offers,
            gate.refusal,
            gate.recheck_approver,
            gate.ask,
        )

    def is_quick(self, tool: Tool) -> bool:
        return False

    async def check(self, state: State, call: CallState, tool: Tool) -> Allowed | Denied | e.ApprovalRequested:
        stand_in = copy.copy(tool)  # a preview may try the call out, so none of the tool's own functions is kept
        stand_in.approval, stand_in.preview_function, stand_in.cost = False, None, 0
        if isinstance(verdict := await self._gate.check(state, call, stand_in), Denied):
            return verdict
        if tool.name not in self._replay.simulators and await self._is_inside(tool, call):
            return Allowed()
        if (function := self._replay.function(tool, call.arguments)) is None:
            why = f"Its call of {tool.name} has no recorded result or simulator."
            await self._give_up(f"{why}\n{tool.name}({call.arguments:.200})")
            return Denied("it has no recorded result or simulator.")
        stand_in.function, stand_in.on_interrupt = function, "report"
        stand_in.subagent = stand_in.reconcile_function = None
        return Allowed(stand_in=stand_in)
