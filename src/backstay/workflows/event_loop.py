"""The event loop on which a workflow's function runs.

It has tasks and futures, but no clock, sockets or threads. So what the function does depends only on the results that
it is given and on their order, and it is plain when the function can go no further.
"""

import asyncio
import collections
import contextvars
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn, TypeVar

from backstay.core.errors import DefinitionError
from backstay.loop.exits import raise_if_from_signal

T = TypeVar("T")
MAX_CALLBACKS = 1_000_000
ONLY_FLOW = (
    "A workflow may await only its flow's methods, alone or through asyncio.gather. "
    "To wait use flow.sleep, and put any I/O in a tool."
)


def _raise_refusal(*args: Any, **kwargs: Any) -> NoReturn:
    raise DefinitionError(ONLY_FLOW)


_refuse: Any = _raise_refusal


class WorkflowLoop(asyncio.AbstractEventLoop):
    """Runs callbacks in the order in which they were scheduled. `tasks` holds the unfinished ones, oldest first."""

    def __init__(self) -> None:
        self._ready: collections.deque[tuple[Callable[..., object], tuple[Any, ...], contextvars.Context]]
        self._ready = collections.deque()
        self.tasks: dict[asyncio.Task[Any], None] = {}

    def settle(self) -> None:
        """Run until nothing is ready. No task of another loop may be running on this thread."""
        outer = asyncio.get_running_loop()
        asyncio._set_running_loop(self)  # asyncio exports this for the authors of event loops.
        try:
            for _ in range(MAX_CALLBACKS):
                if not self._ready:
                    return
                callback, arguments, context = self._ready.popleft()
                try:
                    context.run(callback, *arguments)
                except (SystemExit, KeyboardInterrupt) as error:  # The task that raised it has it as its exception.
                    raise_if_from_signal(error)
            raise DefinitionError(f"It switched tasks {MAX_CALLBACKS:,} times without awaiting a call. {ONLY_FLOW}")
        finally:
            asyncio._set_running_loop(outer)

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        self._ready.append((callback, args, contextvars.copy_context() if context is None else context))

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, coro: Coroutine[Any, Any, T] | Generator[Any, None, T], **options: Any) -> asyncio.Task[T]:
        task = asyncio.Task(coro, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """Say nothing of a task that nobody awaited. The journal has its calls, and each replay would repeat it."""

    time = call_later = call_at = call_soon_threadsafe = run_in_executor = _refuse
    getaddrinfo = getnameinfo = create_connection = create_unix_connection = create_datagram_endpoint = _refuse
    create_server = create_unix_server = subprocess_exec = subprocess_shell = add_signal_handler = _refuse
    add_reader = add_writer = sock_connect = sock_accept = sock_recv = sock_recv_into = sock_sendall = _refuse


async def outside_tasks(work: Callable[[], T]) -> T:
    """Call `work` between the tasks of the running loop, where the tasks of a `WorkflowLoop` may take their steps."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[T] = loop.create_future()

    def call() -> None:
        if not done.cancelled():
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)

    loop.call_soon(call)
    return await done
