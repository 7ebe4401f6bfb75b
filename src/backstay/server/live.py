"""One stream for all that a page shows: which of its lists have changed, and the events of the runs that it follows.

A topic is read again and again through the caller's own view, and only a hash of the result is sent. So the stream
tells a caller nothing that a request would not, and it notices what any process has written to the store.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import msgspec
from fastapi import Query, Request, Response
from pydantic import Field

from backstay import AsyncRuntime, InvalidInput, NotAllowed, NotFound
from backstay.server.dependencies import State, View
from backstay.server.routing import MAX_PAGE, PageRequest, Routes, json_response
from backstay.server.runs import RunResponse, get_run, list_runs
from backstay.server.sse import stream
from backstay.server.state import AppState
from backstay.text import nearest

route = Routes("live")
MAX_WATCHED = 20
# The seconds between two looks at the store.
INTERVAL = 1.0
# A pause lasts at least this many times as long as the look before it, so a busy server looks less often.
_PAUSE_PER_LOOK = 10
_NEWEST = 50
_UNFINISHED = ("queued", "running", "waiting")
_EVENTS: dict[int, Any] = {200: {"content": {"text/event-stream": {}}}}
Topic = Annotated[str, Field(max_length=1000)]
Position = Annotated[str, Field(max_length=1000, pattern="^[0-9]{1,15}:.")]


@route("GET /live", responses=_EVENTS, response_class=Response)
async def follow_changes(
    request: Request,
    rt: View,
    state: State,
    topic: Annotated[Sequence[Topic], Query(max_length=MAX_WATCHED)] = (),
    follow: Annotated[Sequence[Position], Query(max_length=MAX_WATCHED)] = (),
) -> Response:
    """Stream a stamp for each `topic`, at first and whenever it changes, and the events of each run to `follow`.

    A topic is a list, such as `approvals`, or `thread:ID` or `run:ID`. A run to follow is given as `AFTER:ID`.
    """
    topics = _Topics(rt, state)
    readers = {name: topics.reader(name) for name in topic}
    sources = [_stamps(readers)] if readers else []
    for position in follow:
        after, _, run = position.partition(":")
        sources.append(_run_frames(rt, state, run, int(after)))
    return stream(request, _merged(sources))


class _Topics:
    """Reads what each topic stands for. Of a long list, that is the part in which changes happen."""

    def __init__(self, rt: AsyncRuntime, state: AppState) -> None:
        self._rt = rt
        self._state = state
        self._everyone = rt.has_role("admin")

    def reader(self, topic: str) -> Callable[[], Awaitable[object]]:
        """Return the function that reads a topic, or refuse an unknown one."""
        rt = self._rt
        kind, _, id = topic.partition(":")
        if kind == "run" and id:
            return lambda: get_run(rt, self._state, id, details=True)
        if kind == "thread" and id:
            return lambda: self._thread(id)
        lists: dict[str, Callable[[], Awaitable[object]]] = {
            "agents": rt.agents.list,
            "approvals": lambda: rt.approvals(limit=MAX_PAGE),
            "memory": lambda: rt.memory.list(limit=MAX_PAGE),
            "proposals": lambda: rt.learning.proposals(limit=_NEWEST),
            "queue": self._queue,
            "runs": self._runs,
            "schedules": rt.schedules.list,
            "skills": rt.skills.list,
            "spend": self._spend,
            "threads": lambda: rt.threads(limit=_NEWEST),
            "users": rt.users.list,
        }
        if topic not in lists:
            choices = nearest(topic, lists) or f" Use {', '.join(lists)}, thread:ID or run:ID."
            raise InvalidInput(f"There is no topic {topic!r:.80}.{choices}")
        return lists[topic]

    async def _thread(self, id: str) -> object:
        runs = await list_runs(self._rt, PageRequest(_NEWEST, None), thread=id, everyone=self._everyone, details=True)
        return await self._rt.thread(id), runs

    async def _queue(self) -> object:
        """Return the queue's health without its times, which change at every look."""
        health = await self._rt.operations.health()
        waiting = [(each.agent, each.depth, each.oldest_seconds // 60) for each in health.queues]
        counts = (health.runs, health.held, health.busy_workers, health.approvals, health.results)
        return waiting, counts, health.outcomes, health.interrupted

    async def _runs(self) -> object:
        newest = await list_runs(self._rt, PageRequest(_NEWEST, None), everyone=self._everyone, details=True)
        unfinished = [
            [run.id for run in await self._rt.runs(status=status, everyone=self._everyone, limit=_NEWEST)]
            for status in _UNFINISHED
        ]
        return newest, unfinished

    async def _spend(self) -> object:
        yesterday = datetime.now(UTC).date() - timedelta(days=1)
        return await self._rt.usage(since=yesterday, everyone=self._everyone)


async def _stamps(readers: dict[str, Callable[[], Awaitable[object]]]) -> AsyncIterator[bytes]:
    sent: dict[str, str] = {}
    while True:
        started = time.monotonic()
        for topic, read in readers.items():
            if (stamp := await _stamp(read)) != sent.get(topic):
                sent[topic] = stamp
                yield _frame("stamp", {"topic": topic, "stamp": stamp})
        await asyncio.sleep(max(INTERVAL, _PAUSE_PER_LOOK * (time.monotonic() - started)))


async def _stamp(read: Callable[[], Awaitable[object]]) -> str:
    try:
        return hashlib.sha256(json_response(await read()).body).hexdigest()[:16]
    except (NotFound, NotAllowed):
        return "gone"


async def _run_frames(rt: AsyncRuntime, state: AppState, id: str, after: int) -> AsyncIterator[bytes]:
    """Yield a run's events, and the run itself whenever it waits. The last frame has the run once it has ended."""
    try:
        run = await get_run(rt, state, id)
        while True:
            async for event in rt.events(id, after):
                after = event.id or after
                yield b"event: event\ndata: %s\n\n" % msgspec.json.encode({"run": id, "event": event})
            before, run = run, await get_run(rt, state, id)
            if run != before:  # It may have gone on since the last event, so look for more.
                continue
            yield _frame("run", {"run": id, "state": run})
            if run.status not in _UNFINISHED:
                return
            run = await _next_state(rt, state, run)
    except NotFound:
        yield _frame("gone", {"run": id})


async def _next_state(rt: AsyncRuntime, state: AppState, run: RunResponse) -> RunResponse:
    while True:
        await asyncio.sleep(INTERVAL)
        if (now := await get_run(rt, state, run.id)) != run:
            return now


async def _merged(sources: Sequence[AsyncIterator[bytes]]) -> AsyncIterator[bytes]:
    """Yield the frames of all the sources as they come. A source is asked for one only once its last was sent."""

    async def next_frame(source: AsyncIterator[bytes]) -> bytes | None:
        return await anext(source, None)

    yield b"retry: 1000\n\n"
    pending = {asyncio.create_task(next_frame(source)): source for source in sources}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                source = pending.pop(task)
                if frame := task.result():
                    yield frame
                    pending[asyncio.create_task(next_frame(source))] = source
    finally:
        for task in pending:
            task.cancel()


def _frame(name: str, data: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (name.encode(), bytes(json_response(data).body))
