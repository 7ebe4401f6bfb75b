"""Reverses outside effects through their tool's own undo function."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from backstay.core.change import Change
from backstay.core.redact import redact
from backstay.loop.failures import UnknownOutcome
from backstay.loop.invocation import describe
from backstay.undo.action_log import ActionRecord, ChangeState
from backstay.undo.reverser import Obstacle, Origin, Reversal, ReversalRequest


class CompensationInterrupted(Exception):
    """The undo function was cut off, or raised what the message says, and may or may not have had its effect."""


class Compensator:
    """The reverser that calls undo functions.

    Unlike the other reversers it cannot tell what an earlier attempt did, so it is never asked twice.
    """

    def hold(self, changes: Sequence[Change]) -> AbstractAsyncContextManager[object]:
        return contextlib.nullcontext()

    async def plan(self, wanted: Sequence[ReversalRequest], *, diffs: bool) -> list[Reversal | Obstacle]:
        return [await self._plan(each) for each in wanted]

    async def _plan(self, wanted: ReversalRequest) -> Reversal | Obstacle:
        tool = wanted.origin.tool
        if tool is None or tool.undo_function is None:
            return Obstacle("Its tool is not loaded here. Undo it from a runtime that has its agent.", forceable=False)
        try:
            tool.parameters.parse(wanted.origin.arguments, wanted.origin.pinned)
            async with asyncio.timeout(tool.timeout):
                for key in tool.undo_function.needs.values():
                    await wanted.origin.provide(key)
        except Exception as error:
            return Obstacle(f"Its undo function cannot start: {redact(describe(error))}", forceable=False)
        return Reversal(wanted.change)

    async def apply(self, key: str, origin: Origin, changes: Sequence[Change]) -> list[Obstacle | None]:
        (change,) = changes
        tool = origin.tool
        assert tool and tool.undo_function
        arguments = tool.parameters.parse(origin.arguments, origin.pinned)
        extra = {"before": change.before}
        for name, value in (("target", change.target), ("result", origin.result)):
            if name not in arguments:
                extra[name] = value
        given = arguments | {name: value for name, value in extra.items() if name in tool.undo_function.arguments}
        limit = asyncio.timeout(tool.timeout)
        try:
            async with limit:
                await origin.call(tool.undo_function, given, dataclasses.replace(origin.context, idempotency_key=key))
        except UnknownOutcome as error:
            raise CompensationInterrupted(f"Its undo function raised {redact(str(error))}") from None
        except Exception as error:
            if limit.expired():
                raise CompensationInterrupted from None
            return [Obstacle(f"Its undo function failed: {redact(describe(error))}")]
        return [None]


def why_irreversible(action: ActionRecord, state: ChangeState, origin: Origin, *, redo: bool, insisted: bool) -> str:
    """Return why an outside effect cannot be reversed, or "" if it can.

    `insisted` means that the user forced this very target by name.
    """
    if redo:
        return "A compensation cannot be redone. Run the tool again."
    if (tool := origin.tool) is None:
        unless = "." if origin.has_agent else ", unless its tool has an undo function. Its agent is not loaded here."
        return "" if action.recorded else f"The call cannot be undone{unless}"
    if tool.undo_function is None:
        return "Its tool has no undo function."
    if not action.recorded and "before" in tool.undo_function.arguments:
        return "The call recorded no undo data."
    if state.lost and not insisted:
        return "Its undo was interrupted, and may have happened. Check, then force this target by name to repeat it."
    if action.outcome != "ok" and not insisted:
        return f"The call was not seen to succeed ({action.outcome}). If it did happen, force this target by name."
    return ""
