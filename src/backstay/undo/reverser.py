"""The protocol for reversing one kind of change, and the values that it takes and returns."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import msgspec

from backstay.core.caller import ToolContext
from backstay.core.change import Change
from backstay.core.signature import Function
from backstay.core.tool import Tool


class Origin(msgspec.Struct, frozen=True):
    """The action that a change came from. `tool` is None if its agent is not loaded, or gets it from a server.

    `provide` returns one of its run's resources. `call` runs a function with them, on their thread if it is sync.
    """

    action: str
    tool: Tool | None
    arguments: str
    result: str
    context: ToolContext
    provide: Callable[[Hashable], Awaitable[Any]]
    call: Callable[[Function, dict[str, Any], ToolContext], Awaitable[Any]]
    has_agent: bool = False
    pinned: str = ""  # The default arguments that the call ran with.


class ReversalRequest(msgspec.Struct, frozen=True):
    """A change to reverse. If `forced`, later work that is in conflict with the reversal is overwritten."""

    change: Change
    origin: Origin
    forced: bool = False


class Reversal(msgspec.Struct, frozen=True):
    """How to reverse a change. `change` is None if there is nothing to do.

    It starts from the place as it is now, so that it keeps what it overwrites.
    """

    change: Change | None
    diff: str = ""
    caveats: tuple[str, ...] = ()  # What stays changed elsewhere, as by a trigger. Each is listed as irreversible.


class Obstacle(msgspec.Struct, frozen=True):
    """Why a change cannot be reversed now, and what to do about it. Missing undo data is not `forceable`.

    `now` is what the place holds, and `would_be` what forcing would put there, both as short text for a person.
    """

    reason: str
    forceable: bool = True
    now: str = ""
    would_be: str = ""
    diff: str = ""


def unattributed(change: Change) -> str:
    """Return the reason to give for leaving a change that has a doubt."""
    return f"It is unattributed: {change.doubt} Force it to revert it all the same."


class Reverser(Protocol):
    """Reverses the changes of one kind. A feature registers one in a `ChangeKind`."""

    def hold(self, changes: Sequence[Change]) -> AbstractAsyncContextManager[object]:
        """Keep agents in every process away from these places. It surrounds the calls of the other two methods."""

    async def plan(self, wanted: Sequence[ReversalRequest], *, diffs: bool) -> list[Reversal | Obstacle]:
        """Return an answer for each change, as if those before it had been reversed. No place is changed.

        The changes come newest first. They may span many actions, and touch one place many times.
        """

    async def apply(self, key: str, origin: Origin, changes: Sequence[Change]) -> list[Obstacle | None]:
        """Make the changes that `plan` gave for one action, each only if its place is still as `before` says.

        After a crash it is called again with the same `key` and changes, and must finish the job exactly once.
        """
