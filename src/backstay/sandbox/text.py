"""What the file tools do with text: refuse a file that turns out not to be any, and shorten a long line."""

import contextlib
from collections.abc import Iterator

from backstay.sandbox.errors import SandboxError


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise SandboxError("binary_file", f"The file starts as {error.encoding}, but is not text.") from None


def clipped(line: str, most: int, around: int = 0) -> str:
    if len(line) <= most:
        return line
    start = max(0, min(around - most // 4, len(line) - most))
    return "[…]" * (start > 0) + line[start : start + most] + "[…]" * (start + most < len(line))
