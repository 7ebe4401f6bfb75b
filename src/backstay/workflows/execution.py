"""One execution of a workflow's function, from its first line.

The function is given one result at a time, in the order of the history, and runs as far as it can after each. So it
makes the same requests in the same order every time. Those that the history already has are compared with it, and the
rest are new. Replaying is therefore no mode of its own: it is running against a history that is ahead.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NoReturn, TypeAlias

from backstay.core.errors import DefinitionError
from backstay.core.redact import excerpt
from backstay.core.tool import Tool
from backstay.journal import clock
from backstay.journal import entries as e
from backstay.loop.invocation import describe
from backstay.workflows.entries import ClockRead, FlowRequest, PatchTaken
from backstay.workflows.event_loop import WorkflowLoop
from backstay.workflows.history import FlowHistory
from backstay.workflows.waiting import wait_for

MAX_REQUESTS = 100_000
_CANCEL_ROUNDS = 10
Main: TypeAlias = Callable[["FlowExecution"], Coroutine[Any, Any, str]]


class FlowExecution:
    """Runs a function against a history. `requests` are all that it has made, and the first ones are the history's.

    It has `delivered` that many of the history's results. `divergence` says how it differs from that, if it does.
    `abandoned` holds the indexes of the calls whose await was cancelled.
    """

    def __init__(self, history: FlowHistory, main: Main, times: Iterable[float] = ()) -> None:
        """The clock gives the `times` first, if there are any."""
        self._times = iter(times)
        self.requests: list[FlowRequest] = []
        self.delivered = 0
        self.divergence: str | None = None
        self.abandoned: set[int] = set()
        self.output: str | None = None
        self.error: BaseException | None = None
        self._history = history
        self._loop = WorkflowLoop()  # type: ignore[abstract]  # What it leaves out raises NotImplementedError.
        self._awaited: dict[int, asyncio.Future[e.CallEnded | e.LateOutcome]] = {}
        self._patches: dict[str, bool] = {}
        self._has_begun = False
        self._is_closed = False
        self._loop.create_task(self._run(main))

    @property
    def has_ended(self) -> bool:
        """Whether the function has returned, raised or diverged."""
        return self.output is not None or self.error is not None or self.divergence is not None

    @property
    def is_behind(self) -> bool:
        """Whether the function can go on with what the history has."""
        return not self._has_begun or (self.delivered < len(self._history.results) and not self.has_ended)

    def catch_up(self, most: int) -> None:
        """Give the function at most this many more results."""
        if not self._has_begun:
            self._has_begun = True
            self._settle()
        for index, end in self._history.results[self.delivered : self.delivered + most]:
            if self.has_ended or index >= len(self.requests):
                break
            self.delivered += 1
            if (awaited := self._awaited.pop(index, None)) and not awaited.done():
                awaited.set_result(end)
                self._settle()
        else:
            if self.is_behind:
                return
        self._skip_patches()
        if self.divergence is None and len(self.requests) < len(self._history.requests):
            did = "waits" if self.output is None else "returns"
            self._note_divergence(f"raises {describe(self.error)}" if self.error else did)

    def close(self) -> None:
        """Unwind the function. Whatever it asks for on the way, as in a `finally` block, is cancelled."""
        self._is_closed = True
        for _ in range(_CANCEL_ROUNDS):
            for task in list(self._loop.tasks):
                task.cancel()
            with contextlib.suppress(Exception):
                self._loop.settle()

    async def call(self, name: str, arguments: str, tool: Tool | None) -> e.CallEnded | e.LateOutcome:
        """Ask for a call, and return its result."""
        recorded = self._next_recorded()
        if recorded and not (isinstance(recorded, e.CallProposed) and _is_same(recorded, name, arguments, tool)):
            self._diverge(f"calls {name}({excerpt(arguments)[:300]})")
        index = len(self.requests)
        self.requests.append(recorded or e.CallProposed("", name, arguments))
        self._awaited[index] = self._loop.create_future()
        try:
            return await self._awaited[index]
        except asyncio.CancelledError:
            self.abandoned.add(index)
            raise

    def now(self) -> float:
        """Return the time at which this point of the function was first reached."""
        current = ClockRead(next(self._times, None) or clock.now())
        read = self._next_recorded() or current
        if not isinstance(read, ClockRead):
            self._diverge("calls flow.now()")
        self.requests.append(read)
        return read.time

    def patched(self, name: str) -> bool:
        """Return whether the run had yet to pass this point when the code that asks was deployed."""
        is_new = self._next_recorded() is None
        if name not in self._patches:
            self._patches[name] = is_new
            if is_new:
                self.requests.append(PatchTaken(name))
        return self._patches[name]

    async def _run(self, main: Main) -> None:
        try:
            self.output = await main(self)
        except BaseException as error:
            self.error = error
            if isinstance(error, SystemExit | KeyboardInterrupt | GeneratorExit):
                raise

    def _settle(self) -> None:
        try:
            self._loop.settle()
        except Exception as error:
            self.error = error

    def _next_recorded(self) -> FlowRequest | None:
        """Return what the history has as the next request, or None if that one is new."""
        if self._is_closed or self.has_ended:
            raise asyncio.CancelledError
        if asyncio.get_running_loop() is not self._loop:
            raise DefinitionError("A flow can be used only in its workflow's function, and not in a tool or a thread.")
        self._skip_patches()
        if len(self.requests) >= MAX_REQUESTS:
            raise DefinitionError(
                f"A run may ask its flow for at most {MAX_REQUESTS:,} things. Hand parts of the work to other "
                "workflows with flow.run."
            )
        recorded = self._history.requests
        return recorded[len(self.requests)] if len(self.requests) < len(recorded) else None

    def _skip_patches(self) -> None:
        """Pass the patches that the history has next, whether or not the code still asks about them."""
        recorded = self._history.requests
        while len(self.requests) < len(recorded) and isinstance(patch := recorded[len(self.requests)], PatchTaken):
            self._patches[patch.name] = True
            self.requests.append(patch)

    def _diverge(self, did: str) -> NoReturn:
        self._note_divergence(did)
        raise asyncio.CancelledError

    def _note_divergence(self, did: str) -> None:
        recorded = self._history.requests[len(self.requests)]
        held = "flow.now()"
        if isinstance(recorded, e.CallProposed):
            held = f"{recorded.tool}({excerpt(recorded.arguments)[:300]})"
        self.divergence = f"At step {len(self.requests) + 1} the journal has {held}, but the code {did.rstrip('.')}."


def _is_same(recorded: e.CallProposed, name: str, arguments: str, tool: Tool | None) -> bool:
    """Return whether a call is the recorded one. A new alias or default, or the order of a set, makes no difference."""
    if tool is None:
        return (recorded.tool, recorded.arguments) == (name, arguments)
    if recorded.tool not in tool.all_names:
        return False
    if tool.function.call is wait_for.function.call:  # Its type and its timeout may change, as a tool's own may.
        return tool.compare_calls(recorded.arguments, arguments) != "different"
    return recorded.arguments == arguments or tool.compare_calls(recorded.arguments, arguments) == "identical"
