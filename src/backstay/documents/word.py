"""Converts a Word document, with mammoth to HTML and with markdownify from there."""

import io
from typing import Any

import mammoth  # type: ignore[import-untyped]
from bs4 import BeautifulSoup, Tag

from backstay.documents.html import HtmlConverter
from backstay.documents.limits import DocumentTooLarge, TextBuilder
from backstay.documents.markdown import picture

MAX_COLUMNS = 63  # Word's own limit
_STYLES = "comment-reference => sup\np[style-name='Title'] => h1:fresh"


def write(data: bytes, text: TextBuilder) -> None:
    """Add the document's body, with tracked changes accepted, and then its footnotes and comments."""
    html = mammoth.convert_to_html(
        io.BytesIO(data),
        style_map=_STYLES,
        include_embedded_style_map=False,
        convert_image=mammoth.images.img_element(_no_source),
    ).value
    page = BeautifulSoup(html, "html.parser")
    text.check(len(page.get_text()))
    for image in page.select("img"):
        image.replace_with(picture(str(image.get("alt", ""))))
    for link in page.select('a[href^="#"]'):
        link.unwrap()
    for table in page.select("table"):
        _unmerge(page, table)
    for inside_cell in page.select("td, th"):
        for string in list(inside_cell.strings):
            if "|" in string:
                string.replace_with(string.replace(r"\|", "|").replace("|", r"\|"))
    converter = HtmlConverter(
        bullets="-", sup_symbol="^", sub_symbol="~", table_infer_header=True, escape_asterisks=False
    )
    text.add(converter.convert_soup(page))


def _no_source(image: Any) -> dict[str, str]:
    return {}


def _unmerge(page: BeautifulSoup, table: Tag) -> None:
    """Put an empty cell in each place that a merged cell covers, so that the others stay in their columns."""
    covered_until: dict[int, int] = {}
    rows = table.select(":scope > tr, :scope > thead > tr, :scope > tbody > tr")
    for number, row in enumerate(rows):
        column = 0
        for cell in row.select(":scope > td, :scope > th"):
            while covered_until.get(column, 0) > number:
                cell.insert_before(page.new_tag("td"))
                column += 1
            width = int(str(cell.attrs.pop("colspan", 1)))
            height = int(str(cell.attrs.pop("rowspan", 1)))
            if width > MAX_COLUMNS:
                raise DocumentTooLarge(f"{MAX_COLUMNS} columns in a table")
            for _ in range(width - 1):
                cell.insert_after(page.new_tag("td"))
            covered_until |= dict.fromkeys(range(column, column + width), number + height)
            column += width
