"""The pieces of Markdown that the converters share."""

import re
from collections.abc import Iterable


def picture(description: str | None = None) -> str:
    """Return what stands in the text for a picture."""
    return f"[picture: {' '.join(description.split())}]" if description else "[picture]"


def table_row(cells: Iterable[str]) -> str:
    """Return one line of a table. Nothing in a cell can end the cell or the line."""
    escaped = (re.sub(r"\r\n|[\r\n\v]", "<br>", cell.replace("|", r"\|")) for cell in cells)
    return f"| {' | '.join(escaped)} |"


def table_header(cells: list[str]) -> str:
    """Return the first two lines of a table."""
    return f"{table_row(cells)}\n{table_row(['---'] * len(cells))}"
