"""Decodes the bytes of a file as text, with chardet to detect the encoding. No other module does this."""

import codecs
import re

import msgspec

PIECE = 4 * 2**20  # large files are read in pieces of this size

# The fewer encodings chardet may choose from, the less often it gets a short file wrong.
ENCODINGS = (
    *("ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp1258", "cp866", "cp874"),
    *("koi8-r", "koi8-u", "iso8859-2", "iso8859-5", "iso8859-7", "iso8859-15"),
    *("cp932", "euc-jp", "iso2022_jp_2", "gb18030", "big5", "cp949"),
)
# One accent or currency sign scores next to nothing in every code page, and this one is by far the commonest.
_PRIOR: dict[str | None, float] = {"cp1252": 0.025}
_START = 8192  # Zero bytes later than this, as in a log after a crash, do not make a file binary.
_SAMPLE_BYTES = 1024  # A larger sample tells chardet nothing new, and one damaged byte rules out the right encoding.
_NOT_PLAIN = re.compile(
    rb"[\x1b\x80-\xff](?:(?<!\x1b)|\$[^\n]{0,200}+)(?:[\x01-\x7f]{0,40}+[\x80-\xff]){0,1024}+[\x01-\x7f]{0,16}"
)
_DECLARATION = re.compile(rb"(?i)<\?xml[ -=?-~]*>|<meta[ -=?-~]*charset[ -=?-~]*>|#[ -~]{,80}coding[:=][ -~]{,40}")
_OUR_TAGS = re.compile(r"<(?=/?(history|message|summary|pinned|result|interrupted|pending|changed)\b)", re.I)


class Format(msgspec.Struct, frozen=True):
    """How a text file is saved. A byte that its encoding does not define is decoded to a lone surrogate, and back."""

    encoding: str = "utf-8"
    bom: bytes = b""
    newline: str = "\n"

    @property
    def is_wide(self) -> bool:
        """Whether ASCII characters take more than one byte."""
        return self.encoding.startswith(("utf-16", "utf-32"))

    @property
    def errors(self) -> str:
        """The codec error handler that lets undecodable bytes survive a round trip."""
        return "surrogatepass" if self.is_wide else "surrogateescape"

    def decoder(self) -> codecs.IncrementalDecoder:
        return codecs.getincrementaldecoder(self.encoding)(self.errors)

    def decode(self, data: bytes) -> tuple[str, bytes]:
        """Return the text, and the bytes of a character that the end of the file cuts off. May raise `UnicodeError`."""
        decoder = self.decoder()
        return decoder.decode(data.removeprefix(self.bom)), decoder.getstate()[0]

    def encode(self, text: str) -> bytes:
        return self.bom + text.encode(self.encoding, self.errors)

    def readable(self, data: bytes) -> str:
        """Return the text for reading only, with LF line ends and U+FFFD for whatever cannot be decoded."""
        return self.with_lf(data.removeprefix(self.bom).decode(self.encoding, "replace"))

    def with_lf(self, text: str) -> str:
        """Return the text with LF line ends. A lone CR ends a line only in a file that has no other line end."""
        text = text.replace("\r\n", "\n")
        return text.replace("\r", "\n") if self.newline == "\r" else text

    def describe(self) -> str:
        """Return how this format differs from plain UTF-8 with LF, such as "cp1252, CRLF"."""
        marks = []
        if self.encoding != "utf-8":
            marks.append(self.encoding)
        if self.bom:
            marks.append("BOM")
        if self.newline == "\r\n":
            marks.append("CRLF")
        elif self.newline == "\r":
            marks.append("CR")
        return ", ".join(marks)


def format_of(data: bytes) -> Format | None:
    """Return how the file is saved, or None if it is not text."""
    encoding = _encoding_of(sample_of(data))
    if encoding is None:
        return None
    if encoding == "ascii":  # Text that an edit adds is then saved as UTF-8.
        encoding = "utf-8"
    if encoding in ("utf-16", "utf-32"):  # these codecs would write the machine's byte order, and not the file's
        encoding += "-le" if data[0] == 0xFF else "-be"
    head = data[:PIECE].decode(encoding, "replace")
    start = head[:_START].removesuffix("\0")
    if start.count("\0") > len(start) // 100:  # as in a tar file, which decodes well enough
        return None
    bom = "\ufeff".encode(encoding) if head.startswith("\ufeff") else b""
    return Format(encoding, bom, _newline_of(head))


def text_of(data: bytes) -> str | None:
    """Return the text of a file with every line end as LF, or None if it is not text."""
    form = format_of(data)
    return None if form is None else normalized(form.readable(data))


def normalized(text: str) -> str:
    """Return the text with LF line ends, and without a BOM, zeros or the end-of-file mark of DOS."""
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff").removesuffix("\x1a").replace("\0", ""))


def sample_of(data: bytes) -> bytes:
    """Return the parts of a file that are not plain ASCII, after the encoding that it declares, if any.

    Shown all of a program with a few Russian comments, chardet goes by the English around them.
    """
    if b"\0" in data[:_START].removesuffix(b"\0"):  # A clipboard ends its text with one.
        return data[:_START]  # chardet goes by the share of zeros, which cutting would raise.
    sample, end = bytearray(), 0
    for passage in _NOT_PLAIN.finditer(data.partition(b"\0")[0].removesuffix(b"\x1a")):
        if not sample and passage.start() >= 4:
            # Something always comes first, or a text that starts with "BM" would be taken for a bitmap.
            declaration = _DECLARATION.search(data, 0, 1024)
            sample += (declaration[0] if declaration else b"") + b"\n\n\n\n"
        # Cuts are at multiples of four, so that none splits a character of UTF-16 or UTF-32.
        start = max(end, passage.start() - 16) // 4 * 4
        end = (passage.end() + 3) // 4 * 4
        sample += passage.string[start:end]
        if len(sample) >= _SAMPLE_BYTES:
            break
    # Files of DOS that were joined have its end mark between them. In a short sample, one would make it a binary.
    return bytes(sample[:_SAMPLE_BYTES]).replace(b"\x1a", b" ")


def _encoding_of(sample: bytes) -> str | None:
    if not sample:
        return "utf-8"
    import chardet  # slow to import, and plain ASCII has no need of it

    guesses = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=ENCODINGS, compat_names=False, prefer_superset=False
    )
    return max(guesses, key=lambda guess: guess["confidence"] + _PRIOR.get(guess["encoding"], 0))["encoding"]


def _newline_of(text: str) -> str:
    lines = text.count("\n")
    if text.count("\r\n") * 2 > lines:
        return "\r\n"
    return "\r" if not lines and "\r" in text else "\n"


def tagged(tag: str, text: str, attributes: str = "") -> str:
    """Return the text inside a tag. It is escaped so that it can neither close that tag nor open another of ours."""
    return f"<{tag}{attributes}>\n{_OUR_TAGS.sub('&lt;', text)}\n</{tag}>"
