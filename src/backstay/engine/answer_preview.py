"""Turns the pieces of a structured answer into whole JSON values, as it is streamed."""

import pydantic_core

from backstay.core.redact import StreamRedactor

# A value is made only once the text has grown by this fraction. All the values of one answer then add up to at most
# 17 times its length, however small its pieces are.
_GROWTH = 1 / 16


class AnswerPreview:
    """The structured answer of one attempt, so far."""

    def __init__(self) -> None:
        self._redactor = StreamRedactor()
        self._pieces: list[str] = []
        self._length = 0
        self._read = 0
        self._is_wrapped = False
        self.shown = ""

    def add(self, piece: str, *, is_wrapped: bool) -> None:
        """Add a piece of the JSON. An answer that `is_wrapped` stands under the key "value"."""
        self._pieces.append(safe := self._redactor.feed(piece))
        self._length += len(safe)
        self._is_wrapped = is_wrapped

    def next_value(self) -> str | None:
        """Return the answer so far as valid JSON, or None if there is too little that is new."""
        if self._length - self._read <= self._read * _GROWTH:
            return None
        self._read = self._length
        self._pieces = ["".join(self._pieces)]
        try:
            value = pydantic_core.from_json(self._pieces[0], allow_partial="trailing-strings", allow_inf_nan=False)
            text = pydantic_core.to_json(value["value"] if self._is_wrapped else value).decode()
        except (ValueError, KeyError, TypeError):  # It has not begun, or it is not what was asked for.
            return None
        if text == self.shown:
            return None
        self.shown = text
        return text
