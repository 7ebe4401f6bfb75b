"""A small file that would cost a converter hours or gigabytes is stopped."""

import os
import sys
import time

import psutil
import pytest

from backstay import InvalidInput, attachment
from backstay.documents import child_process
from backstay.documents.limits import UnreadableDocument
from backstay.text import markdown_of
from tests.documents.samples import notebook, repacked, workbook


def test_a_formula_that_many_cells_share_is_stopped_at_the_limit_on_memory(monkeypatch):
    monkeypatch.setattr(child_process, "MAX_MEMORY_MIB", 200)
    first = b'<row><c r="A1"><f t="shared" si="0" ref="A1:A900">"%s"</f></c></row>' % (b"a" * 10**6)
    rest = b"".join(b'<row><c r="A%d"><f t="shared" si="0"/></c></row>' % row for row in range(2, 900))
    data = repacked(
        workbook({"A1": 1}),
        "xl/worksheets/sheet1.xml",
        lambda xml: xml[: xml.index(b"<row")] + first + rest + xml[xml.index(b"</sheetData>") :],
    )
    assert len(data) < 20_000
    with pytest.raises(InvalidInput, match=r"'a\.xlsx' is too large: the limit is 200 MiB of memory"):
        attachment("a.xlsx", data)


def test_a_conversion_that_does_not_end_is_killed(monkeypatch):
    monkeypatch.setattr(child_process, "SECONDS", 0.5)
    monkeypatch.setattr(child_process, "_PROGRAM", child_process._PROGRAM.replace("float(seconds)", "600"))
    before = set(psutil.Process().children())
    with pytest.raises(UnreadableDocument, match=r"0\.5 s to read"):
        child_process.run(time.sleep, 600)
    assert set(psutil.Process().children()) <= before


def test_a_converter_that_dies_refuses_the_file():
    with pytest.raises(UnreadableDocument, match="ended with status 7"):
        child_process.run(os._exit, 7)


def test_no_module_is_taken_from_the_working_folder(tmp_path, monkeypatch):
    data = notebook()
    for name in ("json", "msgspec", "backstay"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    assert "draw(sales)" in attachment("a.ipynb", data).text


def test_an_application_that_embeds_python_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/opt/shop/uwsgi")
    assert "draw(sales)" in attachment("a.ipynb", notebook()).text


def test_a_page_keeps_the_numbers_of_its_lists_and_gets_whole_links():
    page = '<ol start="9"><li>a<ol><li>b</li><li>c</li></ol></li><li><a href="d">d</a></li></ol><ul><li>e</li></ul>'
    assert markdown_of(page, "https://example.com/") == "9. a\n   1. b\n   2. c\n10. [d](https://example.com/d)\n\n* e"
