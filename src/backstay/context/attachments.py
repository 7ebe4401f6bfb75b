"""Makes a file into something that a model can be shown: text, an image or a PDF. All of this blocks."""

import codecs
import io
import os
import time
from pathlib import Path
from typing import TypeAlias

from backstay.core.errors import InvalidInput
from backstay.core.messages import MAX_DOCUMENT, MAX_IMAGE_BYTES, Document, Image, image_type
from backstay.core.text import normalized, text_of
from backstay.documents.conversion import converted, is_convertible
from backstay.loop.invocation import describe

Attachable: TypeAlias = str | os.PathLike[str] | tuple[str, bytes] | Image | Document
MAX_BYTES = MAX_IMAGE_BYTES
MAX_PAGES = 1000
# The limit on one page's drawing commands, which are all parsed before the time limit can be checked.
MAX_PAGE_BYTES = 8 * 2**20
PDF_SECONDS = 60


def attachment(
    file: str | os.PathLike[str], data: bytes | None = None, *, encoding: str | None = None
) -> Document | Image:
    """Return a file, or `data` under that name, as a document or an image to send with a prompt.

    Its kind is told from its bytes, and so is its `encoding` unless that is given. Word, Excel and PowerPoint files and
    notebooks are converted to text.
    """
    if not isinstance(file, str | os.PathLike) or not isinstance(data, bytes | bytearray | memoryview | None):
        raise InvalidInput("An attachment is a path, or a name and bytes. For text, use Document(name, text).")
    name = Path(file).name if data is None else str(file)
    data = _read(Path(file)) if data is None else bytes(data)
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{name!r} is over 20 MiB, the limit for an attachment. Put it behind a tool.")
    if is_pdf(data):
        return _pdf(name, data)
    if is_convertible(name, data):
        return Document(name, converted(name, data))
    if (image_type(data) and not data.isascii()) or (data.startswith(b"GIF8") and b"\0" in data):
        return Image(data, name=name)
    try:
        text = normalized(data.decode(encoding)) if encoding else text_of(data)
    except (LookupError, UnicodeError) as error:
        raise InvalidInput(f"{name!r} cannot be read as {encoding!r}: {error}. Give another encoding=.") from None
    if text is None:
        raise InvalidInput(
            f"{name!r} is not text, a PDF, a Word, Excel or PowerPoint file, or a PNG, JPEG, GIF or WebP image. "
            "Convert it to one of them."
        )
    return Document(name, text)


def is_pdf(data: bytes) -> bool:
    """Return whether these first bytes of a file are those of a PDF."""
    return data[:1024].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"%PDF-")


def _read(path: Path) -> bytes:
    try:
        path = path.expanduser()
        if path.is_file():
            with path.open("rb") as file:
                return file.read(MAX_BYTES + 1)
        cause = "It is not a regular file" if path.exists() else "It does not exist"
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise InvalidInput(f"{str(path)!r:.200} cannot be attached: {cause}. Give a file's path, or (name, bytes).")


def _pdf(name: str, data: bytes) -> Document:
    """Return a PDF as a document.

    A provider bills each page's picture and text, so a file in which either cannot be measured is refused.
    """
    import pypdf

    texts: list[str] = []
    size = 0
    deadline = time.monotonic() + PDF_SECONDS

    def check(*_: object) -> None:
        if size > MAX_DOCUMENT or time.monotonic() > deadline:
            raise InvalidInput(f"it has over {MAX_DOCUMENT:,} characters, or takes over {PDF_SECONDS} s to read")

    try:
        reader = pypdf.PdfReader(io.BytesIO(data))
        reader.get_page(0)  # This walks the tree of pages. The count that a file states may be false.
        pages = reader.flattened_pages or []
        if len(pages) > MAX_PAGES:
            raise InvalidInput(f"it has {len(pages):,} pages, and the limit is {MAX_PAGES:,}")
        for page in pages:
            if (drawing := page.get_contents()) is not None and len(drawing.get_data()) > MAX_PAGE_BYTES:
                raise InvalidInput("one page has over 8 MiB of text and drawings")
            texts.append(page.extract_text(visitor_operand_before=check))
            size += len(texts[-1])
            check()
    except InvalidInput as error:
        raise InvalidInput(f"The PDF {name!r} is too large: {error}. Attach a part of it.") from None
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        raise InvalidInput(f"The PDF {name!r} is encrypted. Save a copy without a password.") from None
    except Exception as error:  # A damaged file can make the parser raise anything.
        raise InvalidInput(f"The PDF {name!r} cannot be read ({describe(error):.200}). Save it again.") from None
    return Document(name, "\n\n".join(texts), data, len(pages))
