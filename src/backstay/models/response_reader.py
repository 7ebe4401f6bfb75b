"""Turns the bytes of a response into a reply. They may be server-sent events or one JSON document, split anywhere."""

import json
import re

import msgspec

from backstay.core.endpoint import Reply
from backstay.core.messages import storable
from backstay.models import text_protocol
from backstay.models.wire import Decoder, Kind, Reported, TooLarge

MAX_RESPONSE_BYTES = 64 * 2**20
MAX_LINES = 1_000_000
_BOM = b"\xef\xbb\xbf"
_PADDING = re.compile(rb"\A(?:\s++|%b)++" % _BOM)
_check = msgspec.json.Decoder(Reply).decode


class Unfinished(Exception):
    """The response ended before the reply did."""


class ResponseReader:
    """Reads one response. Its first byte decides how, since servers mislabel responses and ignore `stream`."""

    def __init__(self, decoder: Decoder, by_text: bool) -> None:
        self.decoder = decoder
        self.start = b""
        self._actions = text_protocol.TextCallParser(decoder.admit) if by_text else None
        self._size = self._line_count = 0
        self._is_stream: bool | None = None
        self._pending: list[bytes] = []
        self._after_cr = False
        self._event = b""
        self._data = bytearray()
        self._stray = bytearray()
        self._ready: list[tuple[Kind, str]] = []
        self._half: dict[Kind, str] = {"text": "", "reasoning": "", "answer": ""}

    def feed(self, data: bytes) -> bool:
        """Read more of the body, and return whether it shows progress. Pings, comments and padding do not."""
        self._grow(len(data))
        if self._is_stream is None:
            self.start = data = _PADDING.sub(b"", self.start + data)
            if _BOM.startswith(data):
                return False
            self._is_stream = data[:1] not in b"{["
        if not self._is_stream:
            self._pending.append(data)
            return not data.isspace()
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        self._pending.append(data)
        if b"\n" not in data and b"\r" not in data:
            return False
        self._grow(0, max(data.count(b"\n"), data.count(b"\r")))
        lines = b"".join(self._pending).splitlines()  # For bytes, that is at CR and LF only.
        self._pending = [] if data.endswith((b"\n", b"\r")) else [lines.pop()]
        return self._lines(lines)

    def piece(self, kind: Kind | None, text: str) -> None:
        """Take a piece of a stream that another library decodes, in place of `feed`. One of no kind is not shown."""
        self._grow(len(text), 1)
        self._is_stream = True
        if kind:
            self.decoder.deltas.append((kind, text))

    def _grow(self, size: int, lines: int = 0) -> None:
        self._size += size
        self._line_count += lines
        if self._size > MAX_RESPONSE_BYTES:
            raise TooLarge(f"{MAX_RESPONSE_BYTES >> 20} MiB")
        if self._line_count > MAX_LINES:
            raise TooLarge(f"{MAX_LINES:,} lines")

    def _lines(self, lines: list[bytes]) -> bool:
        progressed = False
        for line in lines:
            if not line:
                event, data, self._event = self._event, bytes(self._data.strip()), b""
                self._data.clear()
                if event == b"error":
                    raise Reported(data)
                if data and event not in (b"ping", b"keepalive") and not self.decoder.closed:
                    self.decoder.admit(data)
                    progressed |= self.decoder.event(data)
            elif line.startswith(b"data:"):
                self._data += line[5:].lstrip() + b"\n"
            elif line.startswith(b"event:"):
                self._event = line[6:].strip()
            elif line.startswith(b"error:"):
                raise Reported(line[6:])
            elif self._stray or line.startswith(b"{"):  # Gemini breaks a stream off with an error in bare JSON.
                self._stray += line
        return progressed

    def end(self) -> None:
        """Finish reading the body. Raise Unfinished if the reply is incomplete."""
        rest, self._pending = b"".join(self._pending), []
        if self._is_stream is False:
            self.decoder.admit(rest)
            self.decoder.whole(rest)
        elif not self.decoder.closed:
            try:
                self._lines([rest, b""])
            except ValueError:
                raise Unfinished from None
        if not self.decoder.finished:
            raise Reported(bytes(self._stray)) if b'"error"' in self._stray else Unfinished

    def deltas(self) -> list[tuple[Kind, str]]:
        """Return the streamed pieces that have arrived since the last call."""
        self._collect()
        ready, self._ready = self._ready, []
        return ready

    def _collect(self) -> None:
        for kind, piece in self.decoder.deltas:
            text, self._half[kind] = self._half[kind] + piece, ""
            if text and "\ud800" <= text[-1] <= "\udbff":  # The other half of the character may be next.
                text, self._half[kind] = text[:-1], text[-1]
            self._show(kind, storable(text))
        self.decoder.deltas.clear()

    def _show(self, kind: Kind, text: str) -> None:
        if text:
            self._ready += self._actions.feed(text) if self._actions and kind == "text" else [(kind, text)]

    def reply(self, origin: str, *, needs_reason: bool = True) -> Reply:
        reply = self.decoder.reply(origin, needs_reason=needs_reason)
        if not self._is_stream:  # Not every decoder previews what came in one piece.
            self.decoder.deltas[:] = ("reasoning", reply.message.reasoning), ("text", reply.message.text)
        self._collect()
        if self._actions and self.decoder.has_retracted:
            self._actions = text_protocol.TextCallParser(self.decoder.admit)
            self._actions.feed(reply.message.text)
        if self._actions:
            self._ready += self._actions.feed("", last=True)
            reply = self._actions.reply(reply)
        # The round trip proves that the reply can be stored and read again, whatever the server put in it.
        try:
            return _check(msgspec.json.encode(reply))
        except UnicodeError:
            return _check(storable(json.dumps(msgspec.to_builtins(reply), ensure_ascii=False)))
