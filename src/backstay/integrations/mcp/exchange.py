"""A call that is in flight, during which a server of the older protocol may ask questions."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any

from mcp import types

_CANCEL_SECONDS = 0.5


class Exchange:
    """One request to call a tool. `task` ends with the server's reply."""

    task: asyncio.Task[Any]

    def __init__(self, report: Callable[[str], None]) -> None:
        self.report = report
        self._question: types.ElicitRequestParams | None = None
        self._answer: asyncio.Future[types.ElicitResult] | None = None
        self._changed = asyncio.Event()

    @property
    def is_asking(self) -> bool:
        return self._answer is not None and not self._answer.done()

    @property
    def has_failed(self) -> bool:
        """Whether it has ended, and without a result that says it succeeded."""
        task = self.task
        return task.done() and bool(task.cancelled() or task.exception() or getattr(task.result(), "is_error", False))

    def follow(self, task: asyncio.Task[Any]) -> None:
        self.task = task
        task.add_done_callback(self._on_reply)

    def _on_reply(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # Nobody may be left to read it.
        self.answer(types.ElicitResult(action="cancel"))
        self._changed.set()

    async def on_progress(self, progress: float, total: float | None, message: str | None) -> None:
        amount = f"{progress:g} of {total:g}" if total else f"{progress:g}"
        self.report(message or amount)

    async def ask(self, question: types.ElicitRequestParams) -> types.ElicitResult:
        """Put the server's question to whoever waits in `next`, and return the answer."""
        self._question = question
        self._answer = asyncio.get_running_loop().create_future()
        self._changed.set()
        return await self._answer

    def answer(self, result: types.ElicitResult) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(result)

    async def abandon(self) -> None:
        """Stop waiting for the reply. The library tells the server so."""
        if self.task.cancel():
            await asyncio.wait([self.task], timeout=_CANCEL_SECONDS)

    async def next(self) -> Any:
        """Wait for the reply or for a question, and return it."""
        while not (self.task.done() or self.is_asking):
            self._changed.clear()
            await self._changed.wait()
        return self.task.result() if self.task.done() else self._question


class QuestionRouter:
    """Finds the call that a question belongs to. The protocol does not say, so it must be the only one at work."""

    def __init__(self, exchanges: Collection[Exchange]) -> None:
        self._exchanges = exchanges
        self._unplaced = 0

    async def __call__(self, context: Any, params: types.ElicitRequestParams) -> types.ElicitResult | types.ErrorData:
        working = [each for each in self._exchanges if not each.is_asking and not each.task.done()]
        self._unplaced += 1
        try:
            # The call that asks cannot end, so it is the one that is left.
            while len(working) > self._unplaced:
                await asyncio.wait([each.task for each in working], return_when=asyncio.FIRST_COMPLETED)
                if any(each.task.cancelled() for each in working):
                    working = []
                working = [each for each in working if not each.task.done()]
        finally:
            self._unplaced -= 1
        if len(working) != 1 or working[0].is_asking:
            return types.ErrorData(code=types.INVALID_REQUEST, message="The question fits no single call of a tool")
        return await working[0].ask(params)
