"""Converts HTML to Markdown, with markdownify."""

import contextlib
import re
import textwrap
from urllib.parse import urljoin

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

from backstay.documents.limits import TextBuilder


class HtmlConverter(MarkdownConverter):
    """Converts one page. markdownify would number each item of a list by counting all those before it."""

    def __init__(self, **options: str | bool) -> None:
        super().__init__(heading_style="atx", escape_underscores=False, **options)  # type: ignore[arg-type]
        self._next_numbers: dict[int, int] = {}

    def convert_li(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        if el.parent is None or el.parent.name != "ol":
            return str(super().convert_li(el, text, parent_tags))  # type: ignore[misc]
        start = str(el.parent.get("start"))
        number = self._next_numbers.get(id(el.parent), int(start) if re.fullmatch("[0-9]{1,9}", start) else 1)
        self._next_numbers[id(el.parent)] = number + 1
        label = f"{number}. "
        return f"{label}{textwrap.indent(text.strip(), ' ' * len(label)).lstrip()}\n" if text.strip() else "\n"


def page_text(html: str, url: str = "") -> str:
    """Return what a page says, as Markdown, with its links made whole from its `url`."""
    page = BeautifulSoup(html, "html.parser")
    for unseen in page(["script", "style", "template", "svg", "img"]):
        unseen.decompose()
    for link in page("a", href=True):
        with contextlib.suppress(ValueError):
            link["href"] = urljoin(url, str(link["href"]))
    try:
        text = HtmlConverter().convert_soup(page)
    except RecursionError:  # Tags that are never closed can nest without limit.
        text = page.get_text("\n")
    TextBuilder().check(len(text))
    return re.sub(r"\n{3,}", "\n\n", text).strip()
