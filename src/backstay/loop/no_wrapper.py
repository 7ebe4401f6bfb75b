"""The call wrapper of a run whose calls need nothing around them."""

import contextlib
from collections.abc import Awaitable, Callable, Hashable, Sequence

from backstay.core.caller import RunInfo
from backstay.core.tool import Tool
from backstay.loop.protocols import RecoveryResult, WrappedCall


class NoWrapper:
    """A `CallWrapper` that covers no tool."""

    def covers(self, tool: Tool) -> bool:
        return False

    def around(self, call: WrappedCall) -> contextlib.AbstractAsyncContextManager[object]:
        return contextlib.nullcontext()

    async def recover(self, call: WrappedCall, memo: object) -> RecoveryResult:
        return RecoveryResult()

    async def begin(
        self, run: RunInfo, tools: Sequence[Tool], provide: Callable[[Hashable], Awaitable[object]]
    ) -> None:
        return None
