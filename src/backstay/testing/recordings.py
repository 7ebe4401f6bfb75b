"""Reads the replies of a stored run, and finds those that answer a request when it is played again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from backstay.context.view import view_of
from backstay.core.endpoint import Request
from backstay.core.errors import ModelError
from backstay.core.messages import UserMessage, text_of
from backstay.core.names import CHILD
from backstay.engine.access import find_run
from backstay.engine.service import Service, access
from backstay.journal import entries as e
from backstay.journal import runs
from backstay.journal.run_entries import entries_of
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection


@dataclass(frozen=True)
class RecordedRun:
    """What one run was asked and what its model said. `path` names the calls that led to it, if it is a subagent."""

    agent: str
    path: str
    prompt: str
    replies: Sequence[e.ModelReplied]
    summary: str
    # Its entry agent, and each one that had the run after a handoff.
    agents: frozenset[str]


class RecordingReader(Service):
    """Reads runs as they are stored, without redaction."""

    @access("host")
    async def recordings(self, id: str) -> list[RecordedRun]:
        """Return the recording of a run, and then those of its subagents and of the runs that its tools made."""

        def read(db: Connection) -> list[RecordedRun]:
            root = find_run(db, id, None)
            inner = [each for each in reversed(runs.inside(db, root)) if not each.parent]
            return [recording for top in (root, *inner) for recording in _recorded(db, top, "")]

        return await self._read(read)


def _recorded(db: Connection, record: RunRecord, path: str) -> Iterator[RecordedRun]:
    bodies = [entry.body for entry in entries_of(db, record)]
    prompts = [text_of(body.parts) for body in bodies if isinstance(body, e.MessageReceived)]
    replies = [body for body in bodies if isinstance(body, e.ModelReplied)]
    summaries = [view_of(body).summary for body in bodies if isinstance(body, e.Compacted)]
    agents = frozenset({record.agent, *(body.agent for body in bodies if isinstance(body, e.Started) and body.agent)})
    yield RecordedRun(record.agent, path, "".join(prompts[:1]), replies, "".join(summaries[-1:]), agents)
    for id in dict.fromkeys(body.child for body in bodies if isinstance(body, e.CallIntent) and body.child):
        if child := runs.find(db, id):
            yield from _recorded(db, child, path + id.removeprefix(record.id))


def closest(recordings: Sequence[RecordedRun], request: Request) -> int:
    """Return the index of the recording that a request belongs to. The first is that of the run at the top.

    Runs have new ids when they are played again, so the others are known by their prompt, their call and their agent.
    """
    path = "".join(request.thread.partition(CHILD)[1:])
    said = {message.text for message in request.messages if isinstance(message, UserMessage)}
    top = recordings[0]

    def likeness(index: int) -> tuple[bool, ...]:
        each = recordings[index]
        is_asked, is_agent = each.prompt in said, request.agent in each.agents
        return is_asked and is_agent, is_asked, bool(path) and each.path == path, is_agent

    if path:
        candidates = [index for index, each in enumerate(recordings) if each.path and any(likeness(index))]
    else:
        is_top = top.prompt in said and request.agent in top.agents
        inner = (index for index, each in enumerate(recordings) if not each.path and request.agent in each.agents)
        candidates = [0] if is_top else [*inner] or [0]
    if not candidates:
        raise ModelError(f"The recorded run has no subagent like {request.agent!r}. Record it again.", refused=True)
    return max(candidates, key=likeness)
