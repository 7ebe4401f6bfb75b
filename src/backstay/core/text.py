"""Files as people save them: encodings and line ends, read so that writing them back changes no byte. No I/O."""

import codecs
import re
from dataclasses import dataclass

PIECE = 4 * 2**20  # files are read in pieces, and the first one settles the format
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_ESCAPED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Format:
    """Any 8-bit file that is not UTF-8 is taken for Windows-1252, which holds Latin-1 and keeps every byte."""

    encoding: str = "utf-8"
    bom: bytes = b""
    newline: str = "\n"

    @property
    def _errors(self) -> str:
        return "surrogatepass" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"

    def decoder(self) -> codecs.IncrementalDecoder:
        return codecs.getincrementaldecoder(self.encoding)(self._errors)

    def decode(self, data: bytes) -> tuple[str, bytes]:
        """The text, and the bytes of a character that the end of the file cuts off. May raise `UnicodeError`."""
        decoder = self.decoder()
        return decoder.decode(data.removeprefix(self.bom)), decoder.getstate()[0]

    def encode(self, text: str) -> bytes:
        return self.bom + text.encode(self.encoding, self._errors)

    def with_lf(self, text: str) -> str:
        """A lone CR ends a line only in a file that has no other line end."""
        text = text.replace("\r\n", "\n")
        return text.replace("\r", "\n") if self.newline == "\r" else text

    def describe(self) -> str:
        marks = [self.encoding] * (self.encoding != "utf-8") + ["BOM"] * bool(self.bom)
        return ", ".join(marks + {"\r\n": ["CRLF"], "\r": ["CR"]}.get(self.newline, []))


def format_of(data: bytes) -> Format | None:
    """None for a binary file."""
    head = data[:PIECE]
    bom = next((bom for bom in _BOMS if head.startswith(bom)), b"")
    encoding = _BOMS.get(bom) or _guess(head)
    try:
        text = Format(encoding, bom).decode(head)[0] if encoding else "\0"
    except UnicodeDecodeError:
        return None
    if encoding is None or "\0" in text[:8192]:
        return None
    lf, crlf = text.count("\n"), text.count("\r\n")
    return Format(encoding, bom, "\r\n" if crlf * 2 > lf else "\r" if not lf and "\r" in text else "\n")


def _guess(head: bytes) -> str | None:
    if b"\0" in (start := head[:8192]):
        even, odd, half = start[::2].count(0), start[1::2].count(0), len(start) / 4
        encoding = "utf-16-le" if odd > half > even * 8 else "utf-16-be" if even > half > odd * 8 else None
        readable = encoding and "".join(start.decode(encoding, "ignore").split()).isprintable()
        return encoding if readable else None
    if head.isascii():
        return "utf-8"
    text = codecs.utf_8_decode(head, "surrogateescape", len(head) < PIECE)[0]
    if not _ESCAPED.search(text):
        return "utf-8"
    # UTF-8 with a stray byte has more good characters than bad ones. In Latin-1, hardly any happen to be good.
    good = len(text.encode(errors="ignore").decode()) - len(text.encode("ascii", "ignore"))
    return "utf-8" if good >= len(head) - len(text.encode(errors="ignore")) else "cp1252"
