"""What the server and the commands need of a runtime beyond its public methods, under the same rules."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from backstay.core.budget import Budget, Per, Window
from backstay.core.errors import NotFound
from backstay.core.messages import AssistantMessage, Document, Image, Message, ToolResult, text_of
from backstay.core.model import Models
from backstay.core.redact import redact
from backstay.engine import operations
from backstay.engine.access import find_run, find_thread, require
from backstay.engine.decisions import ApprovalService
from backstay.engine.message_pages import Conversation
from backstay.engine.service import Service
from backstay.engine.timeline import TimelineStep, first_steps
from backstay.engine.views import Approval, Run, Thread, approval_view, moment, thread_view
from backstay.guard.meter import window
from backstay.journal import approvals, clock, ledger, memories, threads
from backstay.journal import entries as e
from backstay.journal.memories import Scope
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord
from backstay.undo import requests
from backstay.undo.files import FileHistory
from backstay.undo.files.contents import ContentsMissing
from backstay.undo.report import UndoItem
from backstay.undo.written_files import File, WrittenFiles

T = TypeVar("T")


@dataclass(frozen=True)
class Attachment:
    name: str
    media_type: str
    size: int


@dataclass(frozen=True)
class CallView:
    """`arguments` is JSON text as the model wrote it, which may be broken."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class MessageView:
    """A message. `run` is null if it was inherited or imported. A `notice` is the runtime's word, not a person's."""

    index: int
    role: str
    run: str | None
    notice: bool
    text: str
    attachments: list[Attachment]
    reasoning: str = ""
    calls: tuple[CallView, ...] = ()
    call: str | None = None
    tool: str | None = None
    outcome: str | None = None


@dataclass(frozen=True)
class Offered(Approval):
    """An approval, and whether this caller may approve or answer it."""

    may_approve: bool = False


@dataclass(frozen=True)
class LimitStatus:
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


class Browsing(Service):
    async def thread(self, id: str) -> Thread:
        return await self.read(lambda db: thread_view(db, find_thread(db, id, self._viewer)))

    async def messages(self, thread: str, limit: int, before: int | None = None) -> list[MessageView]:
        """Return the last messages before that index, newest first, without what was added for the model alone."""
        conversation = Conversation(*await self._find_thread(thread))
        end = await conversation.length()
        end = end if before is None else min(end, before)
        page = reversed(await conversation.between(max(0, end - limit), end))
        return await asyncio.to_thread(lambda: [said(m.number, m.as_written, m.run, m.is_notice) for m in page])

    async def last_messages(self, thread: str, limit: int) -> list[Message]:
        """Return the last messages, newest first and not redacted."""
        conversation = Conversation(*await self._find_thread(thread))
        found = await conversation.between(max(0, await conversation.length() - limit))
        return [each.message for each in reversed(found)]

    async def sent_to(self, id: str) -> list[str]:
        """Return the text of each message that was sent to a run, as it was sent. It is for comparing, not showing."""

        def read(db: Connection) -> list[str]:
            run = find_run(db, id, self._viewer)
            entries = threads.read(db, find_thread(db, run.thread, None), of_run=run.id)
            return [text_of(entry.body.parts) for entry in entries if isinstance(entry.body, e.MessageReceived)]

        return await self.read(read)

    async def attachment(self, thread: str, index: int, number: int) -> tuple[Attachment, bytes]:
        for found in await Conversation(*await self._find_thread(thread)).between(index, index + 1):
            for part in _attached(found.as_written)[number : number + 1]:
                if isinstance(part, Document) and not part.pdf:
                    return described(part), (await asyncio.to_thread(redact, part.text)).encode()
                return described(part), _bytes(part)
        raise NotFound(f"Message {index} of this thread has no attachment {number}. Both count from 0.")

    async def timeline(self, id: str, count: int) -> list[TimelineStep]:
        """Return at least so many of a run's first steps, if it has them."""
        run = await self.read(lambda db: find_run(db, id, self._viewer))
        thread = await self.read(lambda db: find_thread(db, run.thread, None))
        return await first_steps((await self._opening.engine()).store, thread, run, count)

    async def diff(self, id: str) -> list[UndoItem]:
        return await requests.diff(await self._opening.engine(), id, self._viewer)

    async def files(self, thread: str, limit: int, after: str | None) -> list[File]:
        return await WrittenFiles(*await self._find_thread(thread)).page(after or "", limit)

    async def file(self, thread: str, path: str) -> bytes:
        if (file := await WrittenFiles(*await self._find_thread(thread)).find(path)) is None:
            raise NotFound(f"This thread has written no file {path!r:.200}. List its files to see which it has.")
        try:
            return await (await self._opening.engine()).extensions.get(FileHistory).contents(file.digest)
        except ContentsMissing as error:
            raise NotFound(f"{path!r} cannot be read. {error}") from None

    async def approvals_of(self, run: str, start: int, limit: int) -> list[Offered]:
        """Return a page of all that a run and its subagents have asked."""
        asked = await self.read(lambda db: approvals.of_run(db, find_run(db, run, self._viewer).id))
        return await self.approvals([each.id for each in asked[start : start + limit]])

    async def memory_scopes(self, caller: Scope) -> list[Scope]:
        """Return the scopes in which something is remembered of a caller, whatever the agent."""
        return await self.read(lambda db: memories.scopes_of(db, caller))

    async def approvals(self, ids: Sequence[str]) -> list[Offered]:
        desk = ApprovalService(self._opening.settings.policy, self._viewer, self._opening.settings.agents)

        def read(db: Connection) -> list[Offered]:
            found = (desk.find(db, id) for id in ids)
            return [Offered(**vars(approval_view(db, each)), may_approve=desk.may_approve(db, each)) for each in found]

        return await self.read(read)

    async def take_up(self, id: str, budget: Budget | None, model: Models | None = None) -> None:
        """`resume` without its wait."""
        require(self._viewer, "admin" if budget else "member", "change a budget" if budget else "resume a run")
        record = await self.read(lambda db: find_run(db, id, self._viewer))
        await operations.resume(await self._opening.engine(), record, budget, model)

    async def limits(self) -> list[LimitStatus]:
        settings, viewer = self._opening.settings, self._viewer
        tenant, caller = (viewer.tenant or "", viewer.id) if viewer else ("", "")
        agents = [*settings.agents] if not tenant else [""]

        def look(db: Connection) -> list[LimitStatus]:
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
                        LimitStatus(limit.per, limit.window, subject, limit.usd, limit.tokens, usd, tokens, *span)
                    )
            return found

        return await (await self._opening.engine()).store.write(look, durable=False)

    async def check(self) -> None:
        await (await self._opening.engine()).store.check()

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await (await self._opening.engine()).store.read(work)

    async def _find_thread(self, thread: str) -> tuple[Store, ThreadRecord]:
        store = (await self._opening.engine()).store
        return store, await store.read(lambda db: find_thread(db, thread, self._viewer))


def stored_output(run: Run) -> Any:
    """The answer as text or plain JSON, whatever type its agent has now. None unless the run completed."""
    if run._ended is None or run._ended.output is None:
        return None
    return json.loads(run._ended.output) if run._ended.structured else run._ended.output


def said(index: int, message: Message, run: str | None = None, notice: bool = False) -> MessageView:
    head = (index, message.role, run, notice, redact(message.text), [described(each) for each in _attached(message)])
    if isinstance(message, AssistantMessage):
        calls = (CallView(each.id, each.name, redact(each.arguments)) for each in message.calls)
        return MessageView(*head, redact(message.reasoning), tuple(calls))
    if isinstance(message, ToolResult):
        return MessageView(*head, call=message.call, tool=message.tool, outcome=message.outcome)
    return MessageView(*head)


def described(part: Image | Document) -> Attachment:
    kind = part.media_type if isinstance(part, Image) else "application/pdf" if part.pdf else "text/plain"
    return Attachment(part.name, kind, len(_bytes(part)))


def _attached(message: Message) -> list[Image | Document]:
    return [part for part in message.parts if isinstance(part, Image | Document)]


def _bytes(part: Image | Document) -> bytes:
    return part.data if isinstance(part, Image) else part.pdf or part.text.encode()
