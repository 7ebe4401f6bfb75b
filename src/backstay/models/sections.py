"""Splits streamed text at markers such as `<think>` or `ACTION:`, wherever the pieces happen to be cut."""

import re
from collections.abc import Mapping

from backstay.models.wire import check_parts

_MAX_LEADING_SPACE = 1024


class Sections:
    """Splits one streamed text into named sections.

    `markers` maps each section to the lower-case markers that end it, and each marker to the section that it opens. The
    markers of `start` count only before any other text. Without one of them, the section is `text`.
    A marker may lead back to `start`. Sections whose names have the same first word count as one.
    """

    def __init__(self, markers: Mapping[str, Mapping[str, str]]) -> None:
        self.section = "start"
        self._markers = markers
        self._held = ""
        self._opening = False
        self._opened = 0
        self._pieces: dict[str, list[str]] = {}

    def text(self, section: str) -> str:
        return "".join(self._pieces.get(section, ()))

    def feed(self, text: str, *, last: bool = False) -> list[tuple[str, str]]:
        """Add text, and return the pieces whose section is now certain, each with that section."""
        if text and self.section == "text" and not (self._held or self._opening or "text" in self._markers):
            self._pieces.setdefault("text", []).append(text)  # Nothing can end this section any more.
            return [("text", text)]
        self._held += text
        found: list[tuple[str, str]] = []
        while True:
            if self.section == "start" and not self._begin(last):
                return found
            markers = self._markers.get(self.section, {})
            if not (markers and (match := re.search("|".join(map(re.escape, markers)), self._held, re.I | re.A))):
                break
            self._release(match.start(), found)
            self._open(markers[match[0].lower()], self._held[len(match[0]) :])
        self._release(len(self._held) - (0 if last else _overlap(self._held, markers)), found)
        return found

    def _begin(self, last: bool) -> bool:
        text = self._held.lstrip()
        for marker, section in self._markers["start"].items():
            start = text[: len(marker)].lower()
            if start == marker:
                self._open(section, text[len(marker) :])
                return True
            if marker.startswith(start) and not last and len(self._held) < _MAX_LEADING_SPACE:
                return False
        self.section = "text"
        return True

    def _open(self, section: str, rest: str) -> None:
        self._opened += 1
        check_parts(self._opened)
        self.section = section
        self._held = rest
        self._opening = True

    def _release(self, end: int, found: list[tuple[str, str]]) -> None:
        piece, self._held = self._held[:end], self._held[end:]
        if piece := piece.lstrip() if self._opening else piece:
            self._opening = False
            kind = self.section.partition(" ")[0]
            self._pieces.setdefault(kind, []).append(piece)
            found.append((kind, piece))


def _overlap(text: str, markers: Mapping[str, str]) -> int:
    """Return how many characters at the text's end could start a marker. No marker repeats its first character."""
    starts = ((marker, text.rfind(marker[0], 1 - len(marker))) for marker in markers)
    return max((len(text) - at for marker, at in starts if at >= 0 and marker.startswith(text[at:].lower())), default=0)
