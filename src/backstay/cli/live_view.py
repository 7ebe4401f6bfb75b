"""What only a terminal gets: Markdown, and the live view. This module is slow to import."""

from collections.abc import Callable
from dataclasses import dataclass

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment
from rich.spinner import Spinner
from rich.text import Text

from backstay.cli.console import console, safe
from backstay.core.redact import printable

# rich's own parser reads `<tag>` as HTML and then drops it.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_OUTPUT_LINES = 8


@dataclass(frozen=True)
class Prose:
    """Markdown, or only its `last` lines."""

    text: str
    last: int = 0

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
        markdown.parsed = _PARSER.parse(safe(self.text))
        for line in console.render_lines(markdown, options.update(height=None), pad=False)[-self.last :]:
            yield from (Segment(printable(part.text), part.style) for part in line)  # an entity may spell a control
            yield Segment.line()


def live(now: Callable[[], tuple[str, str, bool]]) -> Live:
    """`now` gives what is being done, the text that has streamed, and whether that is the model's."""
    spinner = Spinner("dots", style="dim")

    def view() -> RenderableType:
        doing, text, is_prose = now()
        spinner.update(text=Text(safe(doing), "dim"))
        if not text.strip():
            return spinner
        if is_prose:
            return Group(Prose(text, max(1, console().height - 3)), spinner)
        return Group(Text("\n".join(safe(text).splitlines()[-_OUTPUT_LINES:]), "dim", no_wrap=True), spinner)

    return Live(console=console(), get_renderable=view, transient=True, refresh_per_second=10)
