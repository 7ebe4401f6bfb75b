"""Makes Office files and notebooks for tests."""

import base64
import functools
import io
import json
import random
import zipfile

import docx
import openpyxl
import pptx
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def png():
    Image.frombytes("L", (60, 60), random.Random(0).randbytes(3600)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


PLOT = base64.b64encode(png()).decode()


@functools.cache
def word(*paragraphs):
    document = docx.Document()
    document.add_heading("Offer", 1)
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    document.add_picture(io.BytesIO(png()))
    table = document.add_table(3, 3)
    for row, texts in zip(table.rows, ["Region Item Qty", "North a|b 007", " bolt 12"], strict=True):
        for cell, text in zip(row.cells, texts.split(" "), strict=True):
            cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    for style in [each for each in document.styles if each.name not in ("Normal", "Heading 1")]:
        style.delete()  # They take longer to read than all the rest.
    document.add_comment(document.paragraphs[0].runs, "Check the price", author="", initials="")
    return saved(document)


def workbook(cells, formats=None):
    book = openpyxl.Workbook()
    for place, value in cells.items():
        book.active[place] = value
    for place, code in (formats or {}).items():
        book.active[place].number_format = code
    return saved(book)


def slides():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[1])
    slide.shapes.title.text = "Plan"
    slide.placeholders[1].text = "Ship in May"
    slide.shapes.add_picture(io.BytesIO(png()), 0, 0)
    slide.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grouped"
    slide.shapes.add_table(1, 2, 0, 0, 9, 9).table.cell(0, 1).text = "Owner"
    sales = CategoryChartData()
    sales.categories = ["Q1", "Q2"]
    sales.add_series("Sales", [12, 30.5])
    slide.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, 9, 9, sales)
    slide.notes_slide.notes_text_frame.text = "Speak slowly"
    return saved(deck)


def notebook(*outputs, source='print("é")\ndraw(sales)'):
    cells = [
        {"cell_type": "markdown", "metadata": {}, "source": [f"# Sales\n![x](data:image/png;base64,{PLOT})"]},
        {"cell_type": "code", "metadata": {}, "outputs": outputs, "source": source.splitlines(keepends=True)},
    ]
    whole = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    return json.dumps(whole, indent=1, ensure_ascii=False).encode() + b"\n"


def repacked(data, part, change):
    """Return an Office file with one part changed, or added."""
    with zipfile.ZipFile(io.BytesIO(data)) as old:
        parts = {name: old.read(name) for name in old.namelist()}
    parts[part] = change(parts.get(part))
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new:
        for name, content in parts.items():
            new.writestr(name, content)
    return file.getvalue()
