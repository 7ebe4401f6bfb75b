"""Text handling that the file tools share: refusing a file that turns out to be binary, and shortening lines."""

import contextlib
from collections.abc import Iterator

from backstay.sandbox.errors import SandboxError


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Turn a decoding error into a SandboxError with the code "binary_file"."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise SandboxError("binary_file", f"The file starts as {error.encoding}, but is not text.") from None


def clipped(line: str, most: int, around: int = 0) -> str:
    """Return at most `most` characters of a line, near the position `around`, with a mark at each cut."""
    if len(line) <= most:
        return line
    start = max(0, min(around - most // 4, len(line) - most))
    before = "[…]" if start > 0 else ""
    after = "[…]" if start + most < len(line) else ""
    return before + line[start : start + most] + after
