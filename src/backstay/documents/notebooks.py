"""Reads a Jupyter notebook as its cells and the text of their outputs. It is JSON, so it needs no converter."""

import json
import re
from typing import Any

from backstay.core.text import text_of
from backstay.documents.limits import DocumentTooLarge, TextBuilder, UnreadableDocument
from backstay.documents.markdown import picture

MAX_CELLS = 100_000
MAX_HTML = 500_000
_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"cells"\s*:\s*\[\s*\{.{0,200}?"cell_type"', re.S)
_COLAB_START = re.compile(rb'\s*\{\s*"nbformat"\s*:\s*4\b')
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LONG_RUN = re.compile(r"(?<![A-Za-z0-9+/])(?:[A-Za-z0-9+/]{60,}+(?:\\n|\n)?)++(?:[A-Za-z0-9+/]*+=++)?")
_MIN_BASE64 = 400


def has_notebook_name(name: str) -> bool:
    return name.lower().endswith(".ipynb")


def is_notebook(name: str, head: bytes) -> bool:
    """Return whether a file that starts with these bytes is a notebook, though perhaps a damaged one."""
    if has_notebook_name(name):
        return bool(head.strip())  # Editors make an empty file for a new one.
    return bool(_START.match(head, 0, 1024) or _COLAB_START.match(head, 0, 1024))


def parsed(text: str) -> dict[str, Any]:
    """Return a notebook's JSON. Raise `ValueError` unless it has cells, each with a type and a source."""
    try:
        notebook = json.loads(text, strict=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(notebook, dict) or not isinstance(notebook.get("cells"), list):
        raise ValueError("it has no list of cells, as a notebook of format 4 has")
    for cell in notebook["cells"]:
        if not isinstance(cell, dict) or not isinstance(cell.get("cell_type"), str):
            raise ValueError("a cell has no cell_type")
        source = cell.get("source") or ""
        if not isinstance(source, str | list) or not all(isinstance(line, str) for line in source):
            raise ValueError("a cell's source is not text")
    return notebook


def joined(lines: str | list[str] | None) -> str:
    """Return a text that a notebook holds either whole or as a list of lines."""
    return "".join(lines or "")


def write(data: bytes, text: TextBuilder) -> None:
    """Add each cell, with its outputs."""
    try:
        cells = parsed(text_of(data) or "")["cells"]
    except ValueError as error:
        raise UnreadableDocument(f"is not a valid notebook ({error}). Repair it, or save it again.") from None
    if len(cells) > MAX_CELLS:
        raise DocumentTooLarge(f"{MAX_CELLS:,} cells")
    for number, cell in enumerate(cells, 1):
        text.add(f"## Cell {number} ({cell['cell_type']})", _without_base64(joined(cell.get("source"))))
        if outputs := [_without_base64(_output(each)).rstrip("\n") for each in cell.get("outputs") or ()]:
            text.add(f"## Output of cell {number}", *outputs)
        text.add("")


def _output(output: dict[str, Any]) -> str:
    if "data" in output:
        return _richest_text(output["data"])
    if output.get("output_type") == "error":
        shown = "\n".join(output.get("traceback") or [f"{output.get('ename')}: {output.get('evalue')}"])
    else:
        shown = joined(output.get("text"))
    # A progress bar writes its line over and over.
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in _TERMINAL_CODE.sub("", shown).split("\n"))


def _richest_text(forms: dict[str, Any]) -> str:
    """Return one of the forms in which an output is saved."""
    plain = joined(forms.get("text/markdown") or forms.get("text/latex") or forms.get("text/plain"))
    if any(kind.startswith("image/") for kind in forms):
        return picture(plain)
    if "text/html" in forms and (not plain or re.fullmatch(r"<[^\n]*>", plain)):
        from backstay.documents.html import page_text

        html = _without_base64(joined(forms["text/html"]))
        if len(html) > MAX_HTML:
            return plain or "[HTML that is too long to show]"
        return page_text(html) or "[HTML without text]"
    if "application/json" in forms:
        return json.dumps(forms["application/json"], ensure_ascii=False)
    return _TERMINAL_CODE.sub("", plain) or f"[{', '.join(forms)}]"


def _without_base64(text: str) -> str:
    def replaced(run: re.Match[str]) -> str:
        # A long number, a hash or a DNA sequence does not have all three kinds of character.
        is_base64 = len(run[0]) >= _MIN_BASE64 and all(re.search(kind, run[0]) for kind in ("[0-9]", "[A-Z]", "[a-z]"))
        return "[embedded data]" if is_base64 else run[0]

    return _LONG_RUN.sub(replaced, text)
