"""Reads a text file of any size in bounded time and memory."""

import hashlib
import time
from collections.abc import AsyncIterator

import msgspec

from backstay.core.errors import InvalidInput
from backstay.core.messages import MAX_IMAGE_BYTES, Image, image_type
from backstay.core.text import PIECE, format_of
from backstay.documents import limits
from backstay.documents.conversion import converted, is_convertible
from backstay.sandbox.base import MAX_FILE, SEARCH_SECONDS, Sandbox
from backstay.sandbox.blocking_work import in_thread, off_loop
from backstay.sandbox.errors import SandboxError
from backstay.sandbox.text import clipped, decoding

MAX_LINE = 2000
MAX_SHOWN = 50_000
MAX_COUNTED = 64 * 2**20  # lines are counted this far into a file, or as far as those that were asked for


class TextFileReader:
    """Reads a file once, from its start. `head` is its first piece."""

    def __init__(self, sandbox: Sandbox, path: str, head: bytes) -> None:
        self._sandbox, self._path, self._head = sandbox, path, head
        self.format = format_of(head)
        self.size = 0
        self.ended = False
        self._digest = hashlib.sha256()
        self._held = ""

    @classmethod
    async def open(cls, sandbox: Sandbox, path: str) -> "TextFileReader":
        return await off_loop(cls, sandbox, path, await sandbox.read(path, 0, PIECE))

    async def image(self) -> Image | None:
        """Return the file as an image, or None if it is not one."""
        if image_type(self._head) is None or (self.format and self._head.isascii()):  # text may start with GIF8
            return None
        data = self._head
        if len(data) == PIECE:
            data += await self._sandbox.read(self._path, PIECE, MAX_IMAGE_BYTES + 1 - PIECE)
        if len(data) > MAX_IMAGE_BYTES:
            raise SandboxError("too_large", f"{self._path!r} is an image of over 20 MiB. Scale it down.")
        return Image(data)

    async def blocks(self) -> AsyncIterator[str]:
        """Yield blocks of whole lines that end in LF, until the file ends or time runs out.

        A line is cut after 4 Mi characters.
        """
        if (form := self.format) is None:
            raise SandboxError("binary_file", f"{self._path!r} is neither text nor a PNG, JPEG, GIF or WebP image.")
        decoder = form.decoder()
        deadline = time.monotonic() + SEARCH_SECONDS
        only_ascii = self._head.isascii() and form.encoding == "utf-8"

        def decode_piece(data: bytes) -> str:
            nonlocal decoder, only_ascii
            if only_ascii and not data.isascii():  # the first piece that says anything about the encoding
                only_ascii = False
                if (found := format_of(data)) and not found.is_wide:
                    self.format = msgspec.structs.replace(form, encoding=found.encoding)
                    decoder = self.format.decoder()
            self._digest.update(data if self.size <= MAX_FILE else b"")
            with decoding():
                text = self._held + decoder.decode(data if self.size else data.removeprefix(form.bom))
            self.size += len(data)
            self.ended = len(data) < PIECE
            if self.ended:
                text = form.with_lf(text + decoder.getstate()[0].decode(form.encoding, "replace"))
                return text + "\n" if text and not text.endswith("\n") else text
            block, end, rest = text.rpartition("\r" if form.newline == "\r" else "\n")
            self._held = rest[:PIECE]
            return form.with_lf(block + end)

        yield await off_loop(decode_piece, self._head)
        while not self.ended and time.monotonic() < deadline:
            yield await off_loop(decode_piece, await self._sandbox.read(self._path, self.size, PIECE))

    async def _converted(self) -> AsyncIterator[str]:
        """Yield the text of an Office file or a notebook, as one block."""
        data = self._head
        if len(data) == PIECE:
            data += await self._sandbox.read(self._path, PIECE, limits.MAX_BYTES + 1 - PIECE)
        try:
            text = await in_thread(converted, self._path, data)
        except InvalidInput as error:
            raise SandboxError("unreadable_document", str(error)) from None
        await off_loop(self._digest.update, data)
        self.size = len(data)
        self.ended = True
        yield f"{text}\n" if text else ""

    async def window(self, offset: int, limit: int) -> str:
        """Return numbered lines, followed by a line that says where they are in the file."""
        shown: list[str] = []
        count = 0
        room = MAX_SHOWN
        is_converted = is_convertible(self._path, self._head)
        longest = MAX_SHOWN if is_converted else MAX_LINE  # A paragraph is one line.

        def take(block: str) -> None:
            nonlocal count, room
            first, count = count + 1, count + block.count("\n")
            if count >= offset + len(shown) and len(shown) < limit and room > 0:
                skip = offset + len(shown) - first
                wanted = min(limit - len(shown), MAX_SHOWN)
                for line in block.split("\n", skip + wanted)[skip:-1]:
                    shown.append(f"{offset + len(shown):6}\t{clipped(line, longest)}")
                    if (room := room - len(shown[-1])) <= 0:
                        break

        async for block in self._converted() if is_converted else self.blocks():
            await off_loop(take, block)
            if self.size >= MAX_COUNTED and count + 1 >= offset and (shown or self._held):
                break
        if not self.ended:
            await off_loop(take, self._held + "\n")
        total = f"{count}" if self.ended else f"at least {count}"
        form = f"; {marks}" if self.format and (marks := self.format.describe()) else ""
        if is_converted:
            form = "; converted to text"
        if not shown:
            return f"[No line {offset}: the file has {total} lines]" if count else "[The file is empty]"
        last = offset + len(shown) - 1
        more = f"; go on with offset={last + 1}" if last < count else ""
        return "\n".join([*shown, f"[Lines {offset}-{last} of {total}{form}{more}]"])

    async def version(self) -> str:
        """Return a hash of the file if all of it was read, and otherwise its size and modification time."""
        if len(self._head) < PIECE:
            return await off_loop(version_of, self._head)
        if self.ended and self.size <= MAX_FILE:
            return self._digest.hexdigest()
        return await large_version(self._sandbox, self._path)


def version_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


async def large_version(sandbox: Sandbox, path: str) -> str:
    info = await sandbox.stat(path)
    return f"{info.size}@{info.modified}"
