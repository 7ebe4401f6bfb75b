"""Measures an Office file's archive before any converter parses it, and chooses the converter."""

import io
import zipfile

from backstay.documents.limits import DocumentTooLarge, TextBuilder, UnreadableDocument

MAX_PARTS = 10_000
MAX_UNPACKED = 100 * 2**20
# Word and PowerPoint files are parsed whole, in time and memory that go by their tags. Sheets are read as a stream.
MAX_TAGS = 1_000_000
MAX_WORKBOOK_TAGS = 4_000_000
_CONTENT_TYPES = "[Content_Types].xml"
_STRICT = b"http://purl.oclc.org/ooxml/"


def write(data: bytes, text: TextBuilder) -> None:
    """Add the text of a Word, Excel or PowerPoint file."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        _check_parts(archive.infolist())
        types = _part(archive, _CONTENT_TYPES)
        names = archive.namelist()
        if "xl/workbook.bin" in names:
            raise UnreadableDocument("is a binary workbook (.xlsb). Save it as .xlsx.")
        # The types also name embedded files, such as a chart's workbook, so the folders tell the kind.
        folders = {name.partition("/")[0] for name in names}
        _check_tags(archive, MAX_WORKBOOK_TAGS if folders & {"word", "ppt", "xl"} == {"xl"} else MAX_TAGS)
        is_strict = _STRICT in _part(archive, "_rels/.rels")
    if "word" in folders and b"wordprocessingml" in types:
        from backstay.documents import word

        word.write(data, text)
    elif is_strict:
        raise UnreadableDocument("is saved as Strict Open XML. Save it as an ordinary .xlsx or .pptx.")
    elif "ppt" in folders:
        from backstay.documents import slides

        slides.write(data, text)
    elif "xl" in folders:
        from backstay.documents import sheets

        sheets.write(data, text)
    else:
        raise UnreadableDocument("is not a Word, Excel or PowerPoint file. Save it as one, or as a PDF.")


def _check_parts(parts: list[zipfile.ZipInfo]) -> None:
    if len(parts) > MAX_PARTS:
        raise DocumentTooLarge(f"{MAX_PARTS:,} parts")
    if sum(part.file_size for part in parts) > MAX_UNPACKED:
        raise DocumentTooLarge("100 MiB when unpacked")
    if any(part.flag_bits & 1 for part in parts):
        raise UnreadableDocument("is encrypted. Save a copy without a password.")
    if any(part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in parts):
        raise ValueError("it is packed in a way that Office does not use")


def _check_tags(archive: zipfile.ZipFile, limit: int) -> None:
    tags = 0
    for part in archive.infolist():
        content = _part(archive, part)
        is_xml = content[:64].lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"<")
        if part.filename.endswith((".xml", ".rels")) or (is_xml and "/media/" not in part.filename):
            tags += content.count(b"<")
            if tags > limit:
                raise DocumentTooLarge(f"{limit:,} XML tags")
            if b"<!ENTITY" in content.replace(b"\0", b""):
                raise ValueError("it declares XML entities, which Office never does")


def _part(archive: zipfile.ZipFile, part: str | zipfile.ZipInfo) -> bytes:
    """Return a part. Reading a byte too many shows a false size by its checksum, before the rest is unpacked."""
    info = archive.getinfo(part) if isinstance(part, str) else part
    with archive.open(info) as file:
        content = file.read(info.file_size + 1)
    if info.compress_size > len(content) + len(content) // 100 + 1024:
        raise ValueError("a part is larger than it states")
    return content
