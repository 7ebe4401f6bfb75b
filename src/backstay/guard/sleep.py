"""The tool with which a model waits for a time."""

from datetime import UTC, datetime
from typing import Annotated

import pydantic

from backstay.core.caller import ToolContext
from backstay.core.deferred import LONGEST_WAIT, DeferredToTime
from backstay.core.errors import ToolError
from backstay.core.tool import tool
from backstay.journal import clock

_LONGEST = LONGEST_WAIT.total_seconds()


@tool(effect="read")
def sleep(
    ctx: ToolContext,
    seconds: Annotated[float, pydantic.Field(ge=0, le=_LONGEST)] | None = None,
    until: pydantic.AwareDatetime | None = None,
) -> DeferredToTime:
    """Wait for some seconds, or until a moment given with its UTC offset, and then go on. You may wait for days."""
    now = clock.now()
    if seconds is not None and until is None:
        end = (ctx.first_started_at or now) + seconds  # A crash must not start the time again.
    elif until is not None and seconds is None:
        end = clock.time_at(until.timestamp())
        if end < now and not ctx.first_started_at:
            shown = f"{datetime.fromtimestamp(now, UTC):%Y-%m-%d %H:%M:%S} UTC"
            raise ToolError(f"That moment has passed: it is now {shown}. Give a later one, or go on.")
    else:
        raise ToolError("Give either seconds or until.")
    if end - now > _LONGEST + 1:
        raise ToolError("The longest wait is 100 years. Give an earlier moment.")
    return DeferredToTime(timeout=min(max(0, end - now), _LONGEST))


sleep.overlaps = False
sleep.confined_to = "definition"
