"""Keeps the edit tools from corrupting the files that `read_file` shows as converted text."""

import codecs
import json
import re

from backstay.core.text import text_of
from backstay.documents import notebooks
from backstay.documents.conversion import OFFICE_SUFFIXES, is_office_file
from backstay.sandbox import edits
from backstay.sandbox.errors import SandboxError

_BETWEEN_CELLS = "\n\ufdd0\n"  # Unicode keeps this character out of text, for such uses.


def edited(path: str, data: bytes, old: str, new: str, everywhere: bool) -> tuple[bytes, int]:
    """Return what `edits.edited` does. In a notebook, the replacements are made in the sources of its cells."""
    if is_office_file(path, data):
        raise _office_refusal(path)
    if not notebooks.is_notebook(path, data):
        return edits.edited(data, old, new, everywhere)
    text = text_of(data) or ""
    try:
        notebook = notebooks.parsed(text)
    except ValueError:  # It is damaged already, and this may be its repair.
        return edits.edited(data, old, new, everywhere)
    sources = [notebooks.joined(cell.get("source")) for cell in notebook["cells"]]
    if any(_BETWEEN_CELLS.strip() in each for each in (*sources, old, new)):
        raise SandboxError("invalid_edit", "A notebook with the character U+FDD0 cannot be edited. Use a command.")
    together = codecs.BOM_UTF8 + _BETWEEN_CELLS.join(sources).encode(errors="replace")
    try:
        changed, count = edits.edited(together, old, new, everywhere)
    except SandboxError as error:
        detail = error.detail.replace(_BETWEEN_CELLS.strip(), "[next cell]")
        raise SandboxError(error.code, f"Only the cells' sources are searched, each by itself. {detail}") from None
    after = changed.decode("utf-8-sig").replace("\r\n\ufdd0", "\n\ufdd0").split(_BETWEEN_CELLS)
    if len(after) != len(sources):
        raise SandboxError("invalid_edit", "`old` goes past the start or the end of a cell. Leave out that line end.")
    for cell, before, source in zip(notebook["cells"], sources, after, strict=True):
        if source != before:
            cell["source"] = source if isinstance(cell.get("source"), str) else source.splitlines(keepends=True)
    indent = re.match(r"\{\n([ \t]*)", text)
    content = json.dumps(notebook, indent=indent[1] if indent else None, ensure_ascii=False)
    return edits.rewritten(data, content + "\n" if text.endswith("\n") else content)[0], count


def rewritten(path: str, before: bytes | None, content: str) -> tuple[bytes, str]:
    """Return what `edits.rewritten` does, unless the file's own program could no longer open the result."""
    is_lock_file = path.rpartition("/")[2].startswith("~$")
    if (path.lower().endswith(OFFICE_SUFFIXES) and not is_lock_file) or is_office_file(path, before or b""):
        raise _office_refusal(path)
    if notebooks.has_notebook_name(path):
        try:
            json.loads(content)
            notebooks.parsed(content)
        except (ValueError, RecursionError) as error:
            raise SandboxError(
                "invalid_edit", f"That is not a notebook's JSON ({error}). To change a cell, use edit_file."
            ) from None
    return edits.rewritten(before, content)


def _office_refusal(path: str) -> SandboxError:
    return SandboxError(
        "binary_file", f"{path!r} is an Office file, which text would corrupt. Use a program, or write another file."
    )
