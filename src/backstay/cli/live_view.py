"""Output that only a terminal gets: Markdown, and the live view of a run. This module is slow to import."""

from collections.abc import Callable
from dataclasses import dataclass

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment
from rich.spinner import Spinner
from rich.text import Text

from backstay.cli.console import console, sanitize
from backstay.text import printable

# rich's own parser reads `<tag>` as HTML and then drops it.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_OUTPUT_LINES = 8
_KEYS = " · Esc interrupts, typing steers"


@dataclass(frozen=True)
class Prose:
    """Text to render as Markdown. If `last_lines` is set, only that many lines at its end are shown."""

    text: str
    last_lines: int = 0

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
        markdown.parsed = _PARSER.parse(sanitize(self.text))
        for line in console.render_lines(markdown, options.update(height=None), pad=False)[-self.last_lines :]:
            # An HTML entity may stand for a control character.
            yield from (Segment(printable(part.text), part.style) for part in line)
            yield Segment.line()


def live(current: Callable[[], tuple[str, str, bool]], typed: Callable[[], str] | None = None) -> Live:
    """Return a view that refreshes itself.

    `current` returns what the run is doing, the text that has streamed, and whether that text is the model's.
    `typed` returns the line that the user is typing, if the keyboard is being read.
    """
    spinner = Spinner("dots", style="dim")

    def view() -> RenderableType:
        activity, text, is_prose = current()
        spinner.update(text=Text(sanitize(activity) + (_KEYS if typed else ""), "dim"))
        foot: list[RenderableType] = [spinner]
        if typed and (line := typed()):
            foot.append(Text("> " + printable(line.replace("\n", "↵"))[-(console().width - 4) :], "bold", no_wrap=True))
        if not text.strip():
            return Group(*foot)
        if is_prose:
            return Group(Prose(text, last_lines=max(1, console().height - 4)), *foot)
        return Group(Text("\n".join(sanitize(text).splitlines()[-_OUTPUT_LINES:]), "dim", no_wrap=True), *foot)

    return Live(console=console(), get_renderable=view, transient=True, refresh_per_second=10)
