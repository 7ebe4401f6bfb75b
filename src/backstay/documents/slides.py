"""Converts a PowerPoint presentation, with python-pptx."""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from pptx.package import Package
from pptx.shapes.group import GroupShape
from pptx.shapes.picture import Picture

from backstay.documents.limits import DocumentTooLarge, TextBuilder
from backstay.documents.markdown import picture, table_header, table_row

MAX_CHART_POINTS = 100_000


def write(data: bytes, text: TextBuilder) -> None:
    """Add each slide's text, tables and chart values, and its speaker's notes."""
    # `pptx.Presentation` would refuse a slide show or a template, which hold the same.
    package: Any = Package.open(io.BytesIO(data))
    for number, slide in enumerate(package.main_document_part.presentation.slides, 1):
        hidden = " (hidden)" if slide.element.get("show") in ("0", "false") else ""
        text.add(f"## Slide {number}{hidden}", "")
        title = slide.shapes.title
        _write_shapes(sorted(slide.shapes, key=lambda shape: shape != title), text)
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        if notes is not None and notes.text.strip():
            text.add(f"Notes: {notes.text}".replace("\v", "\n"), "")


def _write_shapes(shapes: Iterable[Any], text: TextBuilder) -> None:
    for shape in shapes:
        if isinstance(shape, GroupShape):
            _write_shapes(shape.shapes, text)
        elif isinstance(shape, Picture):
            text.add(picture(next(iter(shape.element.xpath(".//p:cNvPr/@descr")), None)), "")
        elif shape.has_text_frame:
            if shape.text_frame.text.strip():
                lines = ["  " * each.level + each.text.replace("\v", "\n") for each in shape.text_frame.paragraphs]
                text.add(*lines, "")
        elif getattr(shape, "has_table", False):
            _write_table(_rows_of(shape), text)
        elif getattr(shape, "has_chart", False):
            _write_chart(shape.chart, text)
        elif hasattr(shape, "has_chart"):
            text.add("[diagram or embedded object]", "")


def _rows_of(shape: Any) -> Iterator[list[str]]:
    """Yield the texts of each row of a table. `table.rows` would list all the rows again for each one."""
    cells = shape.table.iter_cells()
    for row in shape.element.xpath(".//a:tr"):
        yield [cell.text for cell in itertools.islice(cells, len(row.xpath("a:tc")))]


def _write_table(rows: Iterable[list[str]], text: TextBuilder) -> None:
    for number, row in enumerate(rows):
        text.add(table_row(row) if number else table_header(row))
    text.add("")


def _write_chart(chart: Any, text: TextBuilder) -> None:
    if any(int(count) > MAX_CHART_POINTS for count in chart.element.xpath(".//c:ptCount/@val")):
        raise DocumentTooLarge(f"{MAX_CHART_POINTS:,} points in a chart")
    title = "".join(chart.element.xpath("c:chart/c:title//a:t/text()"))
    text.add(f"[chart: {title}]" if title else "[chart]")
    for series in chart.element.xpath(".//c:ser"):
        # python-pptx reads the values of only some kinds of chart, and as floats. These are the digits as stored.
        name = "".join(series.xpath("c:tx//c:v/text()"))
        labels = _points(series, "(c:cat|c:xVal)")
        values = _points(series, "(c:val|c:yVal)")
        rows = ([labels.get(index, ""), value] for index, value in values.items())
        _write_table(itertools.chain([["", name]], rows), text)


def _points(series: Any, path: str) -> dict[str, str]:
    """Return the points of a series by their index. Of labels in several levels, the innermost are kept."""
    points: dict[str, str] = {}
    for point in series.xpath(f"{path}//c:pt"):
        points.setdefault(point.get("idx"), "".join(point.itertext()).strip())
    return points
