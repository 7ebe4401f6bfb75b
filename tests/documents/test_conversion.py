"""Office files and notebooks as attachments."""

import subprocess
import sys
import textwrap
from datetime import date, datetime, time, timedelta

import pytest

from backstay import InvalidInput, attachment
from backstay.documents.conversion import file_text
from tests.documents.samples import PLOT, notebook, repacked, slides, word, workbook

SHEET = "xl/worksheets/sheet1.xml"
COMPOUND = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600)


def text(data):
    return attachment("no suffix", data).text


def test_a_word_file_keeps_its_headings_columns_and_comments():
    shown = text(word("order_id 5 * 3 für Zoë"))
    assert shown.startswith("# Offer") and "\norder_id 5 * 3 für Zoë\n\n[picture]\n" in shown
    assert "| North | a\\|b | 007 |\n|  | bolt | 12 |" in shown
    assert "Check the price" in shown and len(shown) < 300


def test_tracked_changes_are_read_as_accepted():
    change = b"<w:del><w:r><w:delText>five</w:delText></w:r></w:del><w:ins><w:r><w:t>six</w:t></w:r></w:ins>"
    data = repacked(word("X"), "word/document.xml", lambda xml: xml.replace(b"<w:r><w:t>X</w:t></w:r>", change))
    assert "six" in text(data) and "five" not in text(data)


def test_slides_have_their_groups_tables_charts_and_notes():
    expected = """\
        ## Slide 1
        Plan
        Ship in May
        [picture: image.png]
        Grouped
        |  | Owner |
        | --- | --- |
        [chart]
        |  | Sales |
        | --- | --- |
        | Q1 | 12 |
        | Q2 | 30.5 |
        Notes: Speak slowly"""
    assert text(slides()).replace("\n\n", "\n") == textwrap.dedent(expected)


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        ("00123", "@", "00123"),
        ("NA", "General", "NA"),
        ("a|b\nc", "General", "a\\|b<br>c"),
        (4111111111111111, "General", "4111111111111111"),
        (1.5e20, "0.00E+00", "150000000000000000000"),
        (1.25e-7, "General", "0.000000125"),
        (1234567.891, "#,##0.00", "1234567.891"),
        (-12.5, '#,##0.00 "€"', "-12.50"),
        (0.07, "0%", "7%"),
        (501, "00000", "00501"),
        (1234567, "000\\-00\\-0000", "001-23-4567"),
        (42, '"A0-"0000', "A0-0042"),
        (0, "General", "0"),
        (False, "General", "FALSE"),
        (date(2024, 2, 1), "dd/mm/yy", "2024-02-01"),
        (datetime(2024, 2, 1, 9, 30, 5), "m/d/yy h:mm", "2024-02-01 09:30:05"),
        (time(9, 30), "h:mm", "09:30:00"),
        (timedelta(hours=37, seconds=5), "[h]:mm:ss", "37:00:05"),
        ("=1+2", "General", "=1+2"),
    ],
)
def test_a_cell_keeps_its_digits(value, code, shown):
    data = workbook({"B3": value}, {"B3": code})
    assert file_text(data) == f"## Sheet: Sheet\n\n|  | B |\n| --- | --- |\n| 3 | {shown} |"


def test_a_formula_gives_its_saved_result():
    def computed(xml):
        xml = xml.replace(b"<v/>", b"<v></v>").replace(b"<v />", b"<v></v>")
        return xml.replace(b"1+2</f><v>", b"1+2</f><v>3").replace(b'r="B1"', b'r="B1" t="str"')

    data = repacked(workbook({"A1": "=1+2", "B1": '=""', "C1": "=A1"}), SHEET, computed)
    assert text(data).endswith("|  | A | C |\n| --- | --- | --- |\n| 1 | 3 | =A1 |")


def test_a_sheet_is_read_by_what_it_holds_and_not_by_the_size_it_states():
    assert text(workbook({"A1": "a", "XFD200000": "z"})).endswith("| 1 | a |  |\n| 200000 |  | z |")
    understated = repacked(workbook({"A1": "a", "B2": "b"}), SHEET, lambda xml: xml.replace(b"A1:B2", b"A1"))
    assert text(understated).endswith("| 2 |  | b |")


def test_a_notebook_has_its_outputs_as_text_and_no_base64():
    data = notebook(
        {"output_type": "display_data", "data": {"image/png": PLOT, "text/plain": ["<Figure>"]}},
        {"output_type": "display_data", "data": {"text/html": [f'<b>Sum</b><img src="data:image/png;base64,{PLOT}">']}},
        {"output_type": "stream", "text": ["1%\r100%\n", textwrap.fill(PLOT, 76), "\n", "ACGT" * 200]},
        {"output_type": "error", "traceback": ["\x1b[0;31mKeyError\x1b[0m: 'x'"]},
    )
    assert text(data) == (
        '## Cell 1 (markdown)\n# Sales\n![x]([embedded data])\n\n## Cell 2 (code)\nprint("é")\ndraw(sales)\n'
        f"## Output of cell 2\n[picture: <Figure>]\n**Sum**\n100%\n[embedded data]\n{'ACGT' * 200}\nKeyError: 'x'"
    )


def test_a_notebooks_html_is_read_though_its_tags_are_never_closed():
    shown = file_text(notebook({"output_type": "display_data", "data": {"text/html": "<p>A line" * 600}}))
    assert shown.count("A line") == 600


def entities(xml):
    return b'<!DOCTYPE a [<!ENTITY b "c">]>' + xml


REFUSED = {
    "old.doc": (lambda: COMPOUND, "old Office format.*Save it as .docx"),
    "locked.xlsx": (lambda: COMPOUND + "EncryptedPackage".encode("utf-16-le"), "encrypted"),
    "empty.xlsx": (bytes, "is empty"),
    "cut.docx": (lambda: word()[:9000], "damaged"),
    "broken.xlsx": (lambda: repacked(workbook({"A1": 1}), SHEET, lambda xml: xml[:-30]), "damaged"),
    "entities.xlsx": (lambda: repacked(workbook({}), SHEET, entities), "XML entities"),
    "bomb.xlsx": (lambda: repacked(workbook({}), "xl/a.bin", lambda _: bytes(101 * 2**20)), "100 MiB when unpacked"),
    "tags.docx": (lambda: repacked(word(), "word/document.xml", lambda _: b"<p/>" * 10**6), "1,000,000 XML tags"),
    "sparse.xlsx": (lambda: workbook({f"XFD{row}": 1 for row in range(1, 400)}), "5,000,000 cells"),
    "long.xlsx": (lambda: workbook({f"A{row}": "x" * 30_000 for row in range(1, 200)}), "4,000,000 characters"),
    "cut.ipynb": (lambda: notebook()[:900], "not a valid notebook"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(name):
    make, cause = REFUSED[name]
    with pytest.raises(InvalidInput, match=f"^'{name}' .*{cause}"):
        attachment(name, make())


def test_without_the_extra_the_refusal_names_it_and_a_notebook_is_still_read(tmp_path):
    (tmp_path / "a.docx").write_bytes(word())
    (tmp_path / "a.ipynb").write_bytes(notebook())
    # As a frozen program it converts in its own process, which is the one that lacks the packages.
    program = """import sys; sys.modules.update(mammoth=None, openpyxl=None, pptx=None); sys.frozen = True
from backstay import attachment
print(attachment("a.ipynb").text); attachment("a.docx")"""
    done = subprocess.run([sys.executable, "-Xutf8", "-c", program], cwd=tmp_path, capture_output=True)
    assert b"draw(sales)" in done.stdout and b"pip install 'backstay[office]'" in done.stderr
