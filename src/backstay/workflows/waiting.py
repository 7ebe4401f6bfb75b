"""The tools behind `Flow.sleep` and `Flow.wait_for`. Their times count from a call's first start, across restarts."""

import json
from dataclasses import dataclass
from typing import Any

import pydantic

from backstay.core.caller import ToolContext
from backstay.core.deferred import Deferred, DeferredToTime
from backstay.core.tool import tool
from backstay.journal import clock


@dataclass(frozen=True, kw_only=True)
class _DeferredWithSchema(Deferred[Any]):
    expected: dict[str, Any] | None

    def schema(self) -> str | None:
        return json.dumps(self.expected) if self.expected else None


@tool(effect="read")
async def sleep(ctx: ToolContext, seconds: float = 0, until: pydantic.AwareDatetime | None = None) -> DeferredToTime:
    """Wait for some seconds, or until a moment. One that has passed ends the wait at once."""
    left = max(0, clock.time_at(until.timestamp()) - clock.now()) if until else _left_of(seconds, ctx)
    return DeferredToTime(timeout=left)


@tool(effect="read", same_call=["key"])
async def wait_for(
    ctx: ToolContext, key: str, timeout: float | None = None, schema: dict[str, Any] | None = None
) -> Any:
    """Wait for the result that the host gives under this key."""
    return _DeferredWithSchema(key, timeout=None if timeout is None else _left_of(timeout, ctx), expected=schema)


def _left_of(seconds: float, ctx: ToolContext) -> float:
    passed = clock.now() - ctx.first_started_at if ctx.first_started_at else 0
    return min(seconds, max(0, seconds - passed))
