"""What the server and the commands need of a runtime beyond its public methods, under the same rules."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from backstay.core.budget import Budget, Per, Window
from backstay.core.errors import NotFound
from backstay.core.messages import AssistantMessage, Document, Image, Message, ToolResult, UserMessage
from backstay.core.model import Models
from backstay.core.redact import redact
from backstay.guard.meter import window
from backstay.journal import clock, ledger, runs, threads
from backstay.journal import entries as e
from backstay.journal.store import Connection
from backstay.loop.draft import inherited
from backstay.loop.state import State
from backstay.runtime import operations, undoing
from backstay.runtime.access import find_run, find_thread, require
from backstay.runtime.decisions import Desk
from backstay.runtime.facets import Facet
from backstay.runtime.timeline import Step, steps_of
from backstay.runtime.views import Approval, Run, Thread, approval_view, moment, thread_view
from backstay.undo import deeds
from backstay.undo.files.contents import Missing
from backstay.undo.files.nodes import parts_of
from backstay.undo.report import UndoItem

T = TypeVar("T")


@dataclass(frozen=True)
class Attachment:
    name: str
    media_type: str
    size: int


@dataclass(frozen=True)
class Call:
    """`arguments` is JSON text as the model wrote it, which may be broken."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Said:
    """A message. `run` is null if it was inherited or imported. A `notice` is the runtime's word, not a person's."""

    index: int
    role: str
    run: str | None
    notice: bool
    text: str
    attachments: list[Attachment]
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call: str | None = None
    tool: str | None = None
    outcome: str | None = None


@dataclass(frozen=True)
class Offered(Approval):
    """An approval, and whether this caller may approve or answer it."""

    may_approve: bool = False


@dataclass(frozen=True)
class File:
    """A file as the thread last left it. `digest` is the SHA-256 of its bytes."""

    path: str
    run: str
    at: datetime
    digest: str


@dataclass(frozen=True)
class Standing:
    """One spend limit as it applies to the caller. What was spent is null if other tenants' runs count towards it."""

    per: Per
    window: Window
    subject: str
    usd: float | None
    tokens: int | None
    spent_usd: float | None
    spent_tokens: int | None
    since: datetime | None
    until: datetime | None


class Browsing(Facet):
    async def thread(self, id: str) -> Thread:
        return await self.read(lambda db: thread_view(db, find_thread(db, id, self._viewer)))

    async def messages(self, thread: str, limit: int, before: int | None) -> list[Said]:
        """Newest first."""

        def read(db: Connection) -> list[Said]:
            page = list(enumerate(self._conversation(db, thread)))[:before][-limit:]
            return [said(index, *each) for index, each in reversed(page)]

        return await self.read(read)

    async def attachment(self, thread: str, index: int, number: int) -> tuple[Attachment, bytes]:
        for message, _, _ in (await self.read(lambda db: self._conversation(db, thread)))[index : index + 1]:
            for part in _attached(message)[number : number + 1]:
                is_text = isinstance(part, Document) and not part.pdf
                return described(part), redact(_bytes(part).decode()).encode() if is_text else _bytes(part)
        raise NotFound(f"Message {index} of this thread has no attachment {number}. Both count from 0.")

    async def timeline(self, id: str) -> list[Step]:
        def read(db: Connection) -> list[Step]:
            run = find_run(db, id, self._viewer)
            return steps_of(threads.read(db, find_thread(db, run.thread, None), run.first - 1, of_run=run.id))

        return await self.read(read)

    async def diff(self, id: str) -> list[UndoItem]:
        return await undoing.diff(await self._opening.engine(), id, self._viewer)

    async def files(self, thread: str) -> list[File]:
        """From the journal, so that nothing else in a shared folder can be reached."""

        def read(db: Connection) -> list[File]:
            tops = runs.newest(db, limit=2**31, thread=find_thread(db, thread, self._viewer).id)[::-1]
            found: dict[str, File | None] = {}
            for deed in deeds.read(db, tops).deeds.values():
                for change in (s.original for s in deed.slots if s.original.kind == "file" and not s.undone):
                    node = parts_of(change)[2]
                    kept = node.hash if node and node.kind == "file" and not node.unkept and not change.doubt else ""
                    found[change.target] = File(change.target, deed.run.id, moment(deed.at), kept) if kept else None
            return [file for _, file in sorted(found.items()) if file]

        return await self.read(read)

    async def file(self, thread: str, path: str) -> bytes:
        for file in await self.files(thread):
            if file.path == path:
                try:
                    return await (await self._opening.engine()).hub.files.contents(file.digest)
                except Missing as error:
                    raise NotFound(f"{path!r} cannot be read. {error}") from None
        raise NotFound(f"This thread has written no file {path!r:.200}. List its files to see which it has.")

    async def approvals(self, ids: Sequence[str]) -> list[Offered]:
        desk = Desk(self._opening.settings.policy, self._viewer)

        def read(db: Connection) -> list[Offered]:
            found = (desk.find(db, id) for id in ids)
            return [Offered(**vars(approval_view(db, each)), may_approve=desk.may_approve(db, each)) for each in found]

        return await self.read(read)

    async def take_up(self, id: str, budget: Budget | None, model: Models | None = None) -> None:
        """`resume` without its wait."""
        require(self._viewer, "admin" if budget else "member", "change a budget" if budget else "resume a run")
        record = await self.read(lambda db: find_run(db, id, self._viewer))
        await operations.resume(await self._opening.engine(), record, budget, model)

    async def limits(self) -> list[Standing]:
        settings, viewer = self._opening.settings, self._viewer
        tenant, caller = (viewer.tenant or "", viewer.id) if viewer else ("", "")
        agents = [*settings.agents] if not tenant else [""]

        def look(db: Connection) -> list[Standing]:
            found = []
            for limit in (each for each in settings.limits if each.per != "group"):
                since, until = window(limit, clock.now())
                span = (None, None) if limit.window == "total" else (moment(since), moment(until))
                for agent in agents if limit.per == "agent" else [""]:
                    scope = ledger.Payer("", tenant, caller, agent, agent, "").scope(limit.per)
                    usd = tokens = None
                    if not tenant or limit.per in ("tenant", "caller"):
                        usd = ledger.standing(db, ledger.Cap(scope, "usd", 0, since, until)).spent / ledger.NANO
                        tokens = ledger.standing(db, ledger.Cap(scope, "tokens", 0, since, until)).spent
                    subject = scope[-1] if scope[1:] else ""
                    found.append(
                        Standing(limit.per, limit.window, subject, limit.usd, limit.tokens, usd, tokens, *span)
                    )
            return found

        return await (await self._opening.engine()).store.write(look, durable=False)

    async def check(self) -> None:
        await (await self._opening.engine()).store.check()

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await (await self._opening.engine()).store.read(work)

    def _conversation(self, db: Connection, thread: str) -> list[tuple[Message, str | None, bool]]:
        """Each message with its run, and whether it is a notice. What was added for the model alone is left out."""
        record = find_thread(db, thread, self._viewer)
        state, found = State(record.id, record.key, whole=True), list[tuple[Message, str | None, bool]]()
        for entry in threads.read(db, record):
            state.apply(inherited(db, entry) if isinstance(entry.body, e.Forked) else entry)
            del found[state.length :]
            for message in state.messages[len(found) :]:
                found.append((message, entry.run or None, bool(entry.run) and message.role == "user"))
            if isinstance(entry.body, e.Heard):
                parts = state.messages[-1].parts
                found[-1] = UserMessage(parts[: len(parts) - len(entry.body.added)]), entry.run, False  # type: ignore[arg-type]
        return found


def stored_output(run: Run) -> Any:
    """The answer as text or plain JSON, whatever type its agent has now. None unless the run completed."""
    if run._ended is None or run._ended.output is None:
        return None
    return json.loads(run._ended.output) if run._ended.structured else run._ended.output


def said(index: int, message: Message, run: str | None = None, notice: bool = False) -> Said:
    head = (index, message.role, run, notice, redact(message.text), [described(each) for each in _attached(message)])
    if isinstance(message, AssistantMessage):
        calls = (Call(each.id, each.name, redact(each.arguments)) for each in message.calls)
        return Said(*head, redact(message.reasoning), tuple(calls))
    if isinstance(message, ToolResult):
        return Said(*head, call=message.call, tool=message.tool, outcome=message.outcome)
    return Said(*head)


def described(part: Image | Document) -> Attachment:
    kind = part.media_type if isinstance(part, Image) else "application/pdf" if part.pdf else "text/plain"
    return Attachment(part.name, kind, len(_bytes(part)))


def _attached(message: Message) -> list[Image | Document]:
    return [part for part in message.parts if isinstance(part, Image | Document)]


def _bytes(part: Image | Document) -> bytes:
    return part.data if isinstance(part, Image) else part.pdf or part.text.encode()
