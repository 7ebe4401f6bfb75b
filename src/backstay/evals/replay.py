"""Handles the calls of a trial. Each is known to stay inside the trial's copy of the files, or gets a stand-in."""

import copy
import dataclasses
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import pydantic_core

from backstay.context.transcript import Transcript
from backstay.core.caller import ToolContext
from backstay.core.errors import DefinitionError, ToolError
from backstay.core.messages import Text, ToolResult, text_of
from backstay.core.signature import Function, json_arguments, read_function
from backstay.core.tool import Tool
from backstay.evals.cases import ToolCall
from backstay.journal import entries as e
from backstay.journal import runs
from backstay.journal.run_entries import entries_of
from backstay.journal.store import Connection, Store
from backstay.loop.protocols import Allowed, Denied, Gate
from backstay.loop.state import CallState, State

Simulators = Mapping[str, Callable[..., Any]]


def calls_of(db: Connection, run: str) -> list[ToolCall]:
    """Return a run's calls whose result is known, in the order in which they ended.

    A subagent's calls come before the call that started it.
    """
    record = runs.find(db, run)
    if record is None:
        return []
    calls: list[ToolCall] = []
    arguments: dict[str, str] = {}
    started: dict[str, e.CallIntent] = {}
    changed: set[str] = set()
    context_changes: dict[str, tuple[str, str]] = {}
    positions: dict[str, int] = {}
    resolved: dict[str, tuple[Text]] = {}
    is_workflow = False
    for entry in entries_of(db, record):
        match body := entry.body:
            case e.ModelReplied(message):
                arguments |= {each.id: each.arguments for each in message.calls}
            case e.CallProposed():
                arguments[body.call] = body.arguments
            case e.Submitted():
                context, is_workflow = body.context, body.workflow
            case e.CallResolved(error=None) if is_workflow:  # A workflow gets the value, which only this has exactly.
                resolved[body.call] = (Text(body.result),)
            case e.ContextChanged():
                context_changes[body.call] = (context, body.context)
                context = body.context
            case e.CallIntent():
                arguments[body.call], started[body.call] = body.arguments, body
            case e.ChangesRecorded() if any(change.kind == "file" for change in body.changes):
                changed.add(body.call)
            case e.CallEnded() if not body.resumable:
                start = started.get(body.call)
                if start and start.child:
                    calls += calls_of(db, start.child)
                if (
                    body.outcome in ("ok", "failed", "denied")
                    and (given := _parse_arguments(arguments[body.call])) is not None
                ):
                    call = ToolCall(
                        tool=body.tool,
                        arguments=given,
                        result=text_of(body.parts),
                        failed=body.outcome != "ok",
                        _parts=resolved.get(body.call, body.parts),
                        _only_read=not start or start.effect == "read",
                        _changed_files=body.call in changed,
                    )
                    positions[body.call] = len(calls)
                    calls.append(call)
    for id in context_changes.keys() & positions.keys():
        calls[positions[id]] = dataclasses.replace(calls[positions[id]], _context_change=context_changes[id])
    return calls


def _parse_arguments(arguments: str) -> dict[str, Any] | None:
    try:
        return given if isinstance(given := json_arguments(arguments), dict) else None
    except ValueError:
        return None


def _change_context(ctx: ToolContext, before: str, after: str) -> None:
    """Make the change that a recorded call made. The fields that it left alone keep the trial's values."""
    old, new, now = (
        json.loads(before),
        json.loads(after),
        pydantic_core.to_jsonable_python(ctx.context, round_trip=True),
    )
    if isinstance(old, dict) and isinstance(new, dict) and isinstance(now, dict):
        kept = {name: value for name, value in now.items() if name in new or name not in old}
        new = kept | {name: value for name, value in new.items() if name not in old or old[name] != value}
    object.__setattr__(ctx, "context", new)


def check_simulators(given: Simulators | None) -> dict[str, Function]:
    """Return the simulators as functions by tool name. Raises `DefinitionError` if one is unfit."""
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise DefinitionError("simulators must be functions by tool name, as in {'refund': lambda order_id: 'Done'}.")
    return {
        name: each.function if isinstance(each, Tool) else read_function(each, f"The simulator of {name!r}")
        for name, each in (given or {}).items()
    }


class Replay:
    """Stands in for the outside tools of one trial and its subagents, from recorded calls and simulators."""

    def __init__(self, recorded: Sequence[ToolCall], simulators: Mapping[str, Function]) -> None:
        self.simulators = simulators
        self._recorded = [each for each in recorded if not each._changed_files]
        self._used: set[int] = set()
        self._last_write = -1

    def function(self, tool: Tool, arguments: str) -> Function | None:
        """Return the function that stands in for this call, or None if there is none.

        A simulator is preferred to a recorded result, because it may keep state and so must see every call.
        """
        from backstay.workflows.waiting import sleep  # Defining its tools would slow the start of every learner.

        if tool.name in self.simulators:
            return self.simulators[tool.name]
        if tool.function.call is sleep.function.call:  # A workflow's pause tells it nothing, so a trial skips it.
            return Function(lambda: None, False, {}, None, None, {})
        if (index := self._find_recorded(tool, arguments)) is None:
            return None

        async def replay(ctx: ToolContext) -> Any:
            call = self._recorded[index]
            if call.arguments is not None:
                self._used.add(index)
            if tool.effect != "read":
                self._last_write = index
            if call.failed:
                raise ToolError(str(call.result))
            if call._context_change:
                _change_context(ctx, *call._context_change)
            if not call._parts:
                return call.result
            return call._parts[0] if len(call._parts) == 1 else list(call._parts)

        return Function(replay, True, {}, None, "ctx", {})

    def _find_recorded(self, tool: Tool, arguments: str) -> int | None:
        """Return the index of the recorded call that answers this one, or None.

        A read gets what was read between the same two writes, if possible. A write's result is given only once.
        """
        mine = [(index, each.arguments) for index, each in enumerate(self._recorded) if each.tool == tool.name]
        same = [
            index
            for index, given in mine
            if given is not None and tool.compare_calls(json.dumps(given, default=str), arguments) == "identical"
        ]
        unused = [index for index in same if index not in self._used]
        writes = (
            index for index, each in enumerate(self._recorded) if index > self._last_write and not each._only_read
        )
        end = next(writes, len(self._recorded))
        now = [index for index in same if self._last_write < index < end] if tool.effect == "read" else unused
        candidates = [index for index in now if index in unused] + now[-1:]
        if tool.effect != "write":
            candidates += same[-1:]
        candidates += [index for index, given in mine if given is None]
        return candidates[0] if candidates else None


class ReplayedRuns:
    """Stands in for the runs that were waiting when a replayed run began. Withdrawing a call of theirs does nothing."""

    def __init__(self, store: Store, thread: str) -> None:
        self._transcript = Transcript(store, thread)

    async def is_overtaken_above(self) -> bool:
        return False

    async def withdraw(self, call: str) -> bool:
        results = (each for each in await self._transcript.messages() if isinstance(each, ToolResult))
        return any(each.call == call and each.outcome == "pending" for each in results)


class TrialGate:
    """Wraps a run's gate so that it asks nobody for approval and lets no outside tool run.

    Every call passes through it, wherever its tool came from. `give_up` ends the trial as inconclusive.
    """

    def __init__(
        self,
        gate: Gate,
        replay: Replay,
        is_inside: Callable[[Tool, CallState], Awaitable[bool]],
        give_up: Callable[[str], Awaitable[None]],
    ) -> None:
        self._gate = gate
        self._replay = replay
        self._is_inside = is_inside
        self._give_up = give_up
        self.offers = gate.offers
        self.refusal = gate.refusal
        self.recheck_approver = gate.recheck_approver
        self.ask = gate.ask

    def is_quick(self, tool: Tool) -> bool:
        return False

    async def check(self, state: State, call: CallState, tool: Tool) -> Allowed | Denied | e.ApprovalRequested:
        # A preview may try the call out, so none of the tool's own functions is kept.
        stand_in = copy.copy(tool)
        stand_in.approval = False
        stand_in.preview_function = None
        stand_in.cost = 0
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
