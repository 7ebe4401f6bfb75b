"""What a run's tools have left running, such as a dev server. It outlasts the run's waits, and ends with the run."""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec

from backstay.journal import entries as e


class Stoppable(Protocol):
    async def stop(self) -> None:
        """End it, and return once what it did is recorded. It may have ended already."""


class Background(msgspec.Struct, frozen=True):
    """One run's background work in this process, by name. `save` commits an entry even after its call has ended."""

    save: Callable[[e.ChangesRecorded], Awaitable[None]]
    started: dict[str, Stoppable] = msgspec.field(default_factory=dict)


# Returns the background work of the run that is being driven. It is made on first use, since few runs have any.
current: contextvars.ContextVar[Callable[[], Background] | None] = contextvars.ContextVar(
    "backstay_background", default=None
)
