"""The limits on a conversion, and its refusals."""

from backstay.core.messages import MAX_DOCUMENT

MAX_BYTES = 20 * 2**20


class UnreadableDocument(Exception):
    """A file is refused. The message follows the file's name, and gives the cause and the fix."""


class DocumentTooLarge(UnreadableDocument):
    """A file is past a limit."""

    def __init__(self, limit: str) -> None:
        super().__init__(f"is too large: the limit is {limit}. Save a part of it as a file of its own.")


class TextBuilder:
    """Collects the lines of a converted file, and stops the conversion when they are too long."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0

    def add(self, *lines: str) -> None:
        self._lines += lines
        self._size += sum(len(line) + 1 for line in lines)
        self.check()

    def check(self, pending: int = 0) -> None:
        """Raise `DocumentTooLarge` if there is no room for so many more characters."""
        if self._size + pending > MAX_DOCUMENT:
            raise DocumentTooLarge(f"{MAX_DOCUMENT:,} characters of text")

    def finished(self) -> str:
        return "\n".join(self._lines).strip("\n")
