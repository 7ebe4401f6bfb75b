"""Recognises a file that needs converting, and returns its text or refuses it."""

import re

from backstay.core.errors import InvalidInput
from backstay.documents import child_process, notebooks
from backstay.documents.limits import MAX_BYTES, DocumentTooLarge, TextBuilder, UnreadableDocument

OFFICE_SUFFIXES = (".docx", ".docm", ".dotx", ".xlsx", ".xlsm", ".xltx", ".pptx", ".pptm", ".ppsx", ".potx")
_ZIP = b"PK\x03\x04"
# The container of the old formats, and of a new file with a password.
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
_OFFICE_PART = re.compile(rb"\[Content_Types\]\.xml|_rels/\.rels|(?:docProps|word|xl|ppt)/")
_DATA_URL = re.compile(r"data:[\w/+.=;-]{0,100};base64,(?:[A-Za-z0-9+/=%]{64,}+|\[embedded data\][A-Za-z0-9+/=]*+)")


def is_office_file(name: str, head: bytes) -> bool:
    """Return whether a file that starts with these bytes is an Office file, though perhaps an unreadable one."""
    if head.startswith(_ZIP):
        return name.lower().endswith(OFFICE_SUFFIXES) or _OFFICE_PART.search(head, 0, 1024) is not None
    return head.startswith(_COMPOUND_FILE)


def is_convertible(name: str, head: bytes) -> bool:
    """Return whether a file that starts with these bytes is for `converted`."""
    is_empty_office_file = not head and name.lower().endswith(OFFICE_SUFFIXES)
    return is_office_file(name, head) or is_empty_office_file or notebooks.is_notebook(name, head)


def converted(name: str, data: bytes) -> str:
    """Return the text of a file that `is_convertible`, as Markdown. Raise `InvalidInput` with the cause and the fix."""
    try:
        if len(data) > MAX_BYTES:
            raise DocumentTooLarge("20 MiB")
        if not data:
            raise UnreadableDocument("is empty. Save it or download it again.")
        if data.startswith(_COMPOUND_FILE):
            raise UnreadableDocument(_compound_file_problem(data))
        return child_process.run(file_text, data)
    except UnreadableDocument as error:
        raise InvalidInput(f"{name!r} {error}") from None


def markdown_of(html: str, url: str = "") -> str:
    """Return what a web page says, as Markdown, with its links made whole from its `url`. It blocks.

    Raise `InvalidInput` if that takes over 60 s or 1 GiB of memory, or gives over 4,000,000 characters.
    """
    from backstay.documents.html import page_text

    try:
        return child_process.run(page_text, html, url)
    except UnreadableDocument as error:
        raise InvalidInput(f"The page {error}") from None


def file_text(data: bytes) -> str:
    """Return the text of an Office file or a notebook, with no limit on time or memory."""
    text = TextBuilder()
    try:
        if data.startswith(_ZIP):
            from backstay.documents import office

            office.write(data, text)
        else:
            notebooks.write(data, text)
    except UnreadableDocument:
        raise
    except ImportError:
        raise UnreadableDocument("needs more packages to be read: pip install 'backstay[office]'.") from None
    except Exception as error:  # A damaged file can make a parser raise anything.
        cause = f"{type(error).__name__}: {error}"
        # Only the start of a long cause would show, and that may end in a part of a value from the file.
        cause = cause if len(cause) <= 200 else type(error).__name__
        raise UnreadableDocument(f"is damaged ({cause}). Open it and save it again.") from None
    return _DATA_URL.sub("[embedded data]", text.finished())


def _compound_file_problem(data: bytes) -> str:
    if "EncryptedPackage".encode("utf-16-le") in data:
        return "is encrypted. Save a copy without a password."
    return "is in an old Office format, such as .doc, .xls or .ppt. Save it as .docx, .xlsx or .pptx."
