"""Text handling that the file tools share: refusing a file that turns out to be binary, and shortening lines."""

import contextlib
from collections.abc import Iterator

from backstay.core.cuts import part_of
from backstay.sandbox.errors import SandboxError


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Turn a decoding error into a SandboxError with the code "binary_file"."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise SandboxError("binary_file", f"The file starts as {error.encoding}, but is not text.") from None


def clipped(line: str, most: int, around: int = 0) -> str:
    """Return at most `most` characters of a line, near the position `around`, with a note at each cut."""
    return part_of(line, max(0, min(around - most // 3, len(line) - most)), most)
