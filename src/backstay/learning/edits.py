"""Applies a model's edits to the text of a SKILL.md, and leaves every other character as it is. Pure."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from backstay.skills.format import body_start

MAX_EDITS = 4
FENCED = re.compile(r"^[ \t]*(`{3,}|~{3,}).*?(?:^[ \t]*\1|\Z)", re.DOTALL | re.MULTILINE)
_HEADING = re.compile(r"^(#{1,6})[ \t]+(.*)", re.MULTILINE)
ALLOWED = re.compile(r"^allowed-tools:[^\r\n]*", re.MULTILINE)


class EditRefused(Exception):
    """A change cannot be made. The message is a sentence for a person."""


class Edit(BaseModel):
    action: Literal["replace", "insert_after", "add_pitfall"]
    anchor: str = Field("", description="Text that is in the skill exactly once. Empty for add_pitfall.")
    text: str = Field(description="What replaces the anchor, the lines that follow its line, or the pitfall.")


def apply_edits(text: str, edits: Sequence[Edit]) -> str:
    """Return the text with the edits applied in order. Raises `EditRefused` if one cannot be applied."""
    if len(edits) > MAX_EDITS:
        raise EditRefused(f"It has {len(edits)} edits, and the limit is {MAX_EDITS}.")
    for edit in edits:
        if edit.action == "add_pitfall":
            text = _with_pitfall(text, edit.text)
            continue
        start, end = _find_anchor(text, edit)
        if edit.action == "insert_after":
            start = end = _line_end(text, start + len(text[start:end].rstrip("\r\n")))
        new = edit.text if edit.action == "replace" else "\n" + edit.text.strip("\r\n")
        text = _spliced(text, start, end, new)
    return text


def section(text: str, title: str) -> tuple[int, int] | None:
    """Return the span of the first section whose heading has this word, or None if there is none."""
    masked = FENCED.sub(lambda block: "x" * len(block[0]), text)  # a comment in code is no heading
    headings = list(_HEADING.finditer(masked, body_start(text)))
    for index, heading in enumerate(headings):
        if re.search(rf"\b{title}\b", heading[2], re.IGNORECASE):
            end = next((each.start() for each in headings[index + 1 :] if len(each[1]) <= len(heading[1])), len(text))
            return heading.start(), _line_end(text, len(text[:end].rstrip()))
    return None


def _find_anchor(text: str, edit: Edit) -> tuple[int, int]:
    """Return the span of the edit's anchor, which must occur once in the body or in the `allowed-tools` line."""
    pattern, body = r"\r?\n".join(map(re.escape, re.split(r"\r?\n", edit.anchor))), body_start(text)
    found = [each.span() for each in re.compile(pattern).finditer(text, body)] if edit.anchor.strip() else []
    if not found and edit.anchor.strip() and (line := ALLOWED.search(text, 0, body)):
        fits = edit.action == "replace" and edit.text.isprintable()
        found = [each.span() for each in re.compile(pattern).finditer(text, *line.span()) if fits]
    if len(found) != 1:
        raise EditRefused(
            f"The anchor {edit.anchor!r:.100} is in the skill's body {len(found)} times, and must be once."
        )
    return found[0]


def _with_pitfall(text: str, pitfall: str) -> str:
    if not (line := " ".join(pitfall.split()).removeprefix("- ")) or f"- {line}" in text.splitlines():
        return text
    if span := section(text, "pitfalls"):
        return _spliced(text, span[1], span[1], f"\n- {line}")
    gap = "" if text.endswith("\n") else "\n"
    return _spliced(text, len(text), len(text), f"{gap}\n## Pitfalls\n\n- {line}\n")


def _line_end(text: str, at: int) -> int:
    return found.start() if (found := re.compile(r"\r?\n").search(text, at)) else len(text)


def _spliced(text: str, start: int, end: int, new: str) -> str:
    """Replace a span with new text, whose line endings are made to match those of the line that it joins."""
    near = text.find("\n", start) if "\n" in text[start:] else text.rfind("\n")
    newline = "\r\n" if text[near - 1 : near] == "\r" else "\n"
    return text[:start] + re.sub(r"\r?\n", newline, new) + text[end:]
