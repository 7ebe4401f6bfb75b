"""Routes for threads: their messages, and the files that go in and come out."""

from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Path, Query, Request, Response

from backstay.engine.titles import cleaned
from backstay.engine.views import Thread
from backstay.guard.grants import Grant
from backstay.runtime.inspection import Attachment, MessageView, described
from backstay.server.front import Browse, Id, View
from backstay.server.shapes import Name, Page, Paging, RequestBody, Routes
from backstay.undo.written_files import File
from backstay.uploads.service import Uploads

route = Routes("threads")
Place = Annotated[int, Path(ge=0, le=10**9)]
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
    """Newest first. `q` keeps those with all its words in their title or at the start of a prompt."""
    return page.of(await rt.threads(search=q, limit=page.limit + 1, before=page.cursor, everyone=everyone))


@route("POST /threads", 201)
async def create_thread(rt: View, browse: Browse, body: NewThread | None = None) -> Thread:
    body = body or NewThread()
    title = body.title and cleaned(body.title)
    thread = await rt.create_thread(id=body.id, history=body.history)
    if title:
        await rt.rename(thread, title)
    return await browse.thread(thread)


@route("GET /threads/{thread}")
async def get_thread(browse: Browse, thread: Id) -> Thread:
    return await browse.thread(thread)


@route("PATCH /threads/{thread}")
async def rename_thread(rt: View, browse: Browse, thread: Id, body: NewTitle) -> Thread:
    await rt.rename(thread, body.title)
    return await browse.thread(thread)


@route("DELETE /threads/{thread}")
async def delete_thread(rt: View, thread: Id) -> None:
    await rt.delete(thread)


@route("GET /threads/{thread}/messages")
async def list_messages(browse: Browse, thread: Id, page: Paging) -> Page[MessageView]:
    """Newest first, without those of rewound runs."""
    return page.of(await browse.messages(thread, page.limit + 1, page.number), lambda each: each.index)


@route("GET /threads/{thread}/messages/{index}/attachments/{number}", responses={200: _BYTES}, response_class=Response)
async def get_attachment(browse: Browse, thread: Id, index: Place, number: Place) -> Response:
    about, data = await browse.attachment(thread, index, number)
    is_picture = about.media_type in ("image/png", "image/jpeg", "image/gif", "image/webp")
    return Response(data, media_type=about.media_type) if is_picture else _download(about.name, data)


@route("GET /threads/{thread}/files")
async def list_files(browse: Browse, thread: Id, page: Paging) -> Page[File]:
    """The files that the thread's runs wrote, unless that was undone, in the order of their paths."""
    return page.of(await browse.files(thread, page.limit + 1, page.cursor), lambda each: each.path)


@route("GET /threads/{thread}/file", responses={200: _BYTES}, response_class=Response)
async def get_file(browse: Browse, thread: Id, path: str) -> Response:
    return _download(path, await browse.file(thread, path))


@route("GET /threads/{thread}/export", responses={200: _BYTES}, response_class=Response)
async def export_thread(rt: View, thread: Id) -> Response:
    """The thread's entries as JSON Lines."""
    return _download(f"{thread}.jsonl", (await rt.export(thread)).encode())


@route("GET /threads/{thread}/grants")
async def list_grants(rt: View, thread: Id, page: Paging) -> Page[Grant]:
    return page.within(await rt.grants(thread))


@route("POST /uploads", 201, openapi_extra={"requestBody": {"content": {"application/octet-stream": {}}}})
async def upload(request: Request, rt: View, name: Name) -> Uploaded:
    """Keep a text file, a picture or a PDF for a day, for a run to name in `uploads`. The body is the file's bytes."""
    id, part = await Uploads(rt._opening, rt._viewer).add(name, await request.body())
    return Uploaded(**vars(described(part)), id=id)


def _download(path: str, data: bytes) -> Response:
    """Never shown as a page: a model may have written it."""
    disposition = f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2], safe='')}"
    return Response(data, headers={"Content-Disposition": disposition}, media_type="application/octet-stream")
