"""Routes for threads: their messages, and the files that go in and come out."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Path, Query, Request, Response

from backstay import Grant, Image, NotFound, Thread
from backstay.inputs import check_title
from backstay.server.dependencies import Id, View
from backstay.server.messages import Attachment, MessageView, attachments_of, describe_attachment, thread_message_view
from backstay.server.routing import Name, Page, Paging, RequestBody, Routes
from backstay.text import redact
from backstay.types import File, RunChoices

route = Routes("threads")
Index = Annotated[int, Path(ge=0, le=10**9)]
_SHOWN_INLINE = ("image/png", "image/jpeg", "image/gif", "image/webp")
_BYTES: dict[str, Any] = {"content": {"*/*": {}}}


class NewThread(RequestBody):
    """`history` holds messages in the Chat Completions form."""

    id: Name | None = None
    title: Name | None = None
    history: tuple[dict[str, Any], ...] = ()


class NewTitle(RequestBody):
    title: Name


@dataclass(frozen=True)
class Uploaded(Attachment):
    id: str


@route("GET /threads")
async def list_threads(
    rt: View, page: Paging, q: Annotated[str, Query(max_length=200)] = "", everyone: bool = False
) -> Page[Thread]:
    """List threads, newest first. `q` keeps those with all its words in their title or at the start of a prompt."""
    return page.of(await rt.threads(search=q, limit=page.limit + 1, before=page.cursor, everyone=everyone))


@route("POST /threads", 201)
async def create_thread(rt: View, body: NewThread | None = None) -> Thread:
    body = body or NewThread()
    title = check_title(body.title) if body.title else None
    thread = await rt.create_thread(id=body.id, history=body.history)
    if title:
        await rt.rename(thread, title)
    return await rt.thread(thread)


@route("GET /threads/{thread}")
async def get_thread(rt: View, thread: Id) -> Thread:
    return await rt.thread(thread)


@route("GET /threads/{thread}/choices")
async def get_choices(rt: View, thread: Id) -> RunChoices:
    """Return the agent, model and skill of the thread's latest run, or of the run that it was forked before."""
    return await rt.thread_choices(thread)


@route("PATCH /threads/{thread}")
async def rename_thread(rt: View, thread: Id, body: NewTitle) -> Thread:
    await rt.rename(thread, body.title)
    return await rt.thread(thread)


@route("DELETE /threads/{thread}")
async def delete_thread(rt: View, thread: Id) -> None:
    await rt.delete(thread)


@route("GET /threads/{thread}/messages")
async def list_messages(rt: View, thread: Id, page: Paging) -> Page[MessageView]:
    """List messages, newest first, without those of rewound runs."""
    found = await rt.message_page(thread, limit=page.limit + 1, before=page.number)
    views = await asyncio.to_thread(lambda: [thread_message_view(each) for each in found])
    return page.of(views, lambda each: each.index)


@route("GET /threads/{thread}/messages/{index}/attachments/{number}", responses={200: _BYTES}, response_class=Response)
async def get_attachment(rt: View, thread: Id, index: Index, number: Index) -> Response:
    found = [each for each in await rt.message_page(thread, limit=1, before=index + 1) if each.index == index]
    attachments = attachments_of(found[0].as_written) if found else []
    if number >= len(attachments):
        raise NotFound(f"Message {index} of this thread has no attachment {number}. Both count from 0.")
    part = attachments[number]
    if isinstance(part, Image):
        if part.media_type in _SHOWN_INLINE:
            return Response(part.data, media_type=part.media_type)
        return _download(part.name, part.data)
    return _download(part.name, part.pdf or (await asyncio.to_thread(redact, part.text)).encode())


@route("GET /threads/{thread}/files")
async def list_files(rt: View, thread: Id, page: Paging) -> Page[File]:
    """List the files that the thread's runs wrote, unless that was undone, in the order of their paths."""
    return page.of(await rt.files(thread, limit=page.limit + 1, after=page.cursor), lambda each: each.path)


@route("GET /threads/{thread}/file", responses={200: _BYTES}, response_class=Response)
async def get_file(rt: View, thread: Id, path: str) -> Response:
    return _download(path, await rt.read_file(thread, path))


@route("GET /threads/{thread}/export", responses={200: _BYTES}, response_class=Response)
async def export_thread(rt: View, thread: Id) -> Response:
    """Download the thread's entries as JSON Lines."""
    return _download(f"{thread}.jsonl", (await rt.export(thread)).encode())


@route("GET /threads/{thread}/grants")
async def list_grants(rt: View, thread: Id, page: Paging) -> Page[Grant]:
    return page.within(await rt.grants(thread))


@route("POST /uploads", 201, openapi_extra={"requestBody": {"content": {"application/octet-stream": {}}}})
async def upload(request: Request, rt: View, name: Name) -> Uploaded:
    """Keep a document or a picture for a day, for a run to name in `uploads`. The body is the file's bytes."""
    id, part = await rt.uploads.add(name, await request.body())
    return Uploaded(**vars(describe_attachment(part)), id=id)


def _download(path: str, data: bytes) -> Response:
    """Return a file as a download. It is never shown as a page, because a model may have written it."""
    disposition = f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2], safe='')}"
    return Response(data, headers={"Content-Disposition": disposition}, media_type="application/octet-stream")
