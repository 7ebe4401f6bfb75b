"""Converts an Excel workbook, with openpyxl. Each sheet becomes a table of the rows and columns that hold something."""

import contextlib
import datetime
import io
import re
import warnings
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TypeAlias

import openpyxl
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape

from backstay.documents.limits import DocumentTooLarge, TextBuilder
from backstay.documents.markdown import table_header, table_row

# It warns of each feature that it would lose on saving, and nothing is saved here.
warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.(reader|worksheet\._reader|styles)")

MAX_PLACES = 5_000_000  # cells, with the empty ones to their left and the empty rows above them
_Rows: TypeAlias = dict[int, dict[int, str]]
_FORMAT_LITERAL = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]')


def write(data: bytes, text: TextBuilder) -> None:
    """Add every sheet. A formula gives its saved result, or itself if the file holds none."""
    reader = _CellReader(text)
    with contextlib.ExitStack() as stack:

        def workbook(*, results: bool) -> Any:
            opened = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=results, keep_links=False)
            stack.callback(opened.close)
            return opened

        with_formulas = workbook(results=False)
        with_results = None
        if not with_formulas.sheetnames:
            raise ValueError("it has no sheets")
        for sheet in with_formulas.worksheets:
            rows, has_formulas = reader.read(sheet)
            if has_formulas:
                with_results = with_results or workbook(results=True)
                for number, results in reader.read(with_results[sheet.title], again=True)[0].items():
                    rows.setdefault(number, {}).update(results)
            text.add(f"## Sheet: {sheet.title}{'' if sheet.sheet_state == 'visible' else ' (hidden)'}", "")
            _write_table(rows, text)


class _CellReader:
    """Reads the sheets of one workbook, within the limits."""

    def __init__(self, text: TextBuilder) -> None:
        self._text = text
        self._places = 0

    def read(self, sheet: Any, *, again: bool = False) -> tuple[_Rows, bool]:
        """Return the texts of the cells by row and column, and whether any is a formula."""
        rows: _Rows = {}
        has_formulas = False
        size = 0
        for cell in self._cells(sheet, counted=not again):
            has_formulas |= cell.data_type == "f"
            shown = _shown(cell)
            rows.setdefault(cell.row, {})[cell.column] = shown
            size += 1 if cell.data_type == "f" else len(shown)
            self._text.check(size)
        return rows, has_formulas

    def _cells(self, sheet: Any, *, counted: bool) -> Iterator[Any]:
        sheet.reset_dimensions()  # The size that a file states may be false, either way.
        for row in sheet.iter_rows():
            if counted:
                self._places += len(row) or 1
            if self._places > MAX_PLACES:
                raise DocumentTooLarge(f"{MAX_PLACES:,} cells, counting the empty ones before them")
            # The type "str" marks a formula whose result is empty text.
            yield from (cell for cell in row if cell.value is not None or cell.data_type == "str")


def _write_table(rows: _Rows, text: TextBuilder) -> None:
    columns = sorted({column for cells in rows.values() for column, shown in cells.items() if shown})
    if not columns:
        text.add("[empty]", "")
        return
    text.add(table_header(["", *map(get_column_letter, columns)]))
    for number, cells in rows.items():
        if any(cells.values()):
            text.add(table_row([str(number), *(cells.get(column, "") for column in columns)]))
    text.add("")


def _shown(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            return unescape(value)
        case bool():
            return "TRUE" if value else "FALSE"
        case int() | float():
            return _number(Decimal(repr(value)), cell.number_format)
        case datetime.datetime():
            return value.date().isoformat() if value.time() == datetime.time() else value.isoformat(" ")
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            minutes, seconds = divmod(abs(value), datetime.timedelta(minutes=1))
            sign = "-" if value < datetime.timedelta() else ""
            return f"{sign}{minutes // 60}:{minutes % 60:02}:{str(seconds).removeprefix('0:00:')}"
    return str(getattr(value, "text", "=TABLE()"))  # An array formula, or else a data table.


def _number(value: Decimal, number_format: str) -> str:
    """Return all of a number's digits, never rounded, with the zeros and the percent sign that its format adds."""
    section = number_format.partition(";")[0]
    codes = _FORMAT_LITERAL.sub("", section)
    if value >= 0 and value == value.to_integral_value() and re.fullmatch(r"[0 ()/-]*00[0 ()/-]*", codes):
        return _in_layout(str(int(value)), section)
    percent = "%" if "%" in codes else ""
    whole, _, fraction = f"{value.scaleb(2) if percent else value:f}".partition(".")
    decimals = re.search(r"\.(0+)", codes) if "E" not in codes.upper() else None
    fraction = fraction.rstrip("0").ljust(len(decimals[1]) if decimals else 0, "0")
    return f"{whole}.{fraction}{percent}" if fraction else f"{whole}{percent}"


def _in_layout(digits: str, layout: str) -> str:
    """Return an id as a format such as 00000 or 000-00-0000 lays it out. The first place takes any extra digits."""
    places = _FORMAT_LITERAL.sub("", layout).count("0")
    digits = digits.zfill(places)
    extra = len(digits) - places
    pieces = iter([digits[: extra + 1], *digits[extra + 1 :]])

    def filled(code: re.Match[str]) -> str:
        if code[0] == "0":
            return next(pieces)
        return "" if code[0][0] in "[_*" else code[0].strip('"').removeprefix("\\")

    return re.sub(f"0|{_FORMAT_LITERAL.pattern}", filled, layout)
