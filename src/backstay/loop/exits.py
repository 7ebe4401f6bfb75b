"""Keeps `sys.exit` in a user's function from ending the event loop, and lets a signal's exit through.

asyncio ends the loop when any task raises `SystemExit`, whoever waits for that task. So the tasks that a user's
function starts are wrapped, by a task factory that leaves all other tasks as they are.
"""

import asyncio
import contextvars
import signal
import threading
import traceback
from collections.abc import Coroutine
from typing import Any

from backstay.loop import activity

in_user_code = contextvars.ContextVar("backstay_in_user_code", default=False)


def raise_if_from_signal(error: BaseException) -> None:
    """Raise the exit again if it is the process that was told to stop, and not the function that gave up."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            raise_if_from_signal(member)
    if threading.current_thread() is not threading.main_thread():
        return
    if isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and _came_from_signal_handler(error)):
        raise error


def _came_from_signal_handler(error: BaseException) -> bool:
    """Return whether a signal handler raised the error.

    A handler is known by being installed or, since it may remove itself, by being given the frame that it interrupted.
    """
    installed = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    interrupted = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        values = list(frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value]
        if frame.f_code in installed or (interrupted and any(value is interrupted for value in values)):
            return True
        interrupted = frame
    return False


def contain_exits() -> None:
    """Mark the running task as a user's, so that the tasks that it starts cannot end the loop."""
    in_user_code.set(True)
    loop = asyncio.get_running_loop()
    if not isinstance(factory := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(factory))


class _TaskFactory:
    """Makes each task with the host's own factory, if it has one."""

    def __init__(self, previous: Any) -> None:
        self._previous = previous

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
        if not (in_user_code.get() and asyncio.iscoroutine(coroutine)):
            return self._create(loop, coroutine, options)
        task = self._create(loop, _contained(coroutine), options)
        task.add_done_callback(lambda _: coroutine.close())  # It is never awaited if the task is cancelled at once.
        if observed := activity.current.get():
            observed.tasks.add(task)
            task.add_done_callback(observed.tasks.discard)
        return task

    def _create(self, loop: asyncio.AbstractEventLoop, coroutine: Any, options: dict[str, Any]) -> asyncio.Task[Any]:
        if self._previous is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        task: asyncio.Task[Any] = self._previous(loop, coroutine, **options)
        return task


async def _contained(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:
        raise_if_from_signal(error)
        raise RuntimeError(f"A task raised {error!r}.") from error
