"""Describes changes and conflicts in files, as text of bounded size for a person."""

import os

from backstay.core.text import format_of
from backstay.sandbox import edits
from backstay.sandbox.base import MAX_FILE
from backstay.sandbox.paths import shown
from backstay.undo.files.contents import Contents
from backstay.undo.files.nodes import Node

MAX_DIFF = 20_000
MAX_DIFFS = 1_000_000
MAX_SIDE = 2000


class Descriptions:
    """Describes the places of one report, with about `MAX_DIFFS` characters for all of them."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._characters_left = MAX_DIFFS

    def diff(self, target: str, old: Node | None, new: Node | None) -> str:
        """Return a unified diff, or a summary in brackets of what is not text."""
        if self._characters_left <= 0:
            return "[There are too many diffs to show this one.]"
        lines = []
        if self._kind(old) != self._kind(new):
            lines.append(f"[{self._kind(old)} -> {self._kind(new)}]")
        one, other = self._bytes(old), self._bytes(new)
        if one != other:
            is_text = all(len(data) <= MAX_FILE and format_of(data) for data in (one, other))
            sizes = f"[{len(one):,} bytes -> {len(other):,} bytes]"
            lines.append((edits.diff(target, one, other) if is_text else "") or sizes)
        text = "\n".join(lines)
        self._characters_left -= min(len(text), MAX_DIFF)
        return text if len(text) <= MAX_DIFF else text[:MAX_DIFF] + "\n[more lines differ]"

    def side(self, node: Node | None, diff: str, sign: str) -> str:
        """Return one side of a diff: its lines with that sign, or else what kind of thing it is."""
        changed = diff.partition("\n@@")[2].split("\n")
        lines = [line[1:] for line in changed if line.startswith(sign)]
        if lines:
            text = "\n".join(lines)
            return text if len(text) <= MAX_SIDE else text[:MAX_SIDE] + "\n[more lines]"
        if node and node.kind == "file":
            return "[no such lines]" if len(changed) > 1 else f"[{self._kind(node)}, {len(self._bytes(node)):,} bytes]"
        return f"[{self._kind(node)}]"

    def _kind(self, node: Node | None) -> str:
        if node is None:
            return "nothing"
        if node.unkept:
            return f"something that {node.unkept}"
        if node.kind == "link":
            return f"link to {shown(os.fsdecode(self._contents.get(node.hash)))}"
        return f"{node.kind}, mode {node.mode:o}" if node.mode else node.kind

    def _bytes(self, node: Node | None) -> bytes:
        return self._contents.get(node.hash) if node and node.kind == "file" else b""
