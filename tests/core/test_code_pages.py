import io
import subprocess
import sys
import tarfile

import pytest

from backstay import attachment
from backstay.core.text import PIECE, format_of, text_of
from backstay.evaluation import read_cases
from backstay.sandbox import SandboxError, local
from backstay.sandbox.edits import edited
from backstay.sandbox.tools import edit_file, grep, read_file
from backstay.skills.format import parse
from tests.sandbox.conftest import context

RUSSIAN = "Проверьте итоговую сумму счёта до пятницы."
JAPANESE = "請求書の合計金額を確認してください。"
POLISH = "Proszę sprawdzić łączną kwotę, jeśli są błędy."
GREEK = "Άλλη μια φορά ελέγξτε το σύνολο του τιμολογίου."
SENTENCES = {
    "cp1250": POLISH,
    "cp1251": RUSSIAN,
    "cp1252": "Veuillez vérifier le total à payer: 5 €.",
    "cp1253": GREEK,
    "cp1254": "Lütfen faturanın toplamını doğrulayın ve işleme alın.",
    "cp1255": "נא לבדוק את סכום החשבונית עד יום שישי.",
    "cp1256": "يرجى التحقق من إجمالي الفاتورة قبل يوم الجمعة.",
    "cp1257": "Prašome patikrinti sąskaitos sumą iki penktadienio, ačiū už pagalbą.",
    "cp1258": "Vui lo\u0300ng kiê\u0309m tra tô\u0309ng sô\u0301 tiê\u0300n cu\u0309a ho\u0301a đơn.",
    "cp866": RUSSIAN,
    "cp874": "กรุณาตรวจสอบยอดรวมของใบแจ้งหนี้",
    "koi8-r": RUSSIAN,
    "iso8859-2": POLISH,
    "iso8859-5": RUSSIAN,
    "shift-jis": JAPANESE,
    "euc-jp": JAPANESE,
    "iso2022-jp": JAPANESE,
    "gbk": "请在星期五之前核对发票的总金额，谢谢。",
    "big5": "請在星期五之前核對發票的總金額，謝謝。",
    "euc-kr": "금요일까지 청구서의 총액을 확인해 주세요.",
    "utf-8": RUSSIAN,
    "utf-16": JAPANESE,
    "utf-16-be": RUSSIAN,
    "utf-32-le": JAPANESE,
}
CODE = "def total(lines):\n    return sum(line.price for line in lines)\n" * 40
each_encoding = pytest.mark.parametrize(("encoding", "sentence"), SENTENCES.items(), ids=SENTENCES)


@each_encoding
async def test_a_comment_amid_code_is_read_found_and_edited(tmp_path, encoding, sentence):
    box, text, word = local(tmp_path), f"{CODE}# {sentence}\nlimit = 1\n", sentence[:4]
    (tmp_path / "a.py").write_bytes(text.encode(encoding))
    assert f"81\t# {sentence}\n" in await read_file(context(), box, "a.py")
    assert await grep(box, word, "a.py") == f"a.py:81:# {sentence}"
    if encoding not in ("utf-16-be", "utf-32-le"):  # ripgrep takes these for binaries, as they have no BOM
        assert await grep(box, word) == f"a.py:81:# {sentence}"
    await edit_file(context(), box, "a.py", "limit = 1", f"limit = 2  # {word}")
    assert (tmp_path / "a.py").read_bytes() == text.replace("limit = 1", f"limit = 2  # {word}").encode(encoding)


@each_encoding
def test_attachments_cases_and_skills_read_alike(tmp_path, encoding, sentence):
    assert attachment("a.txt", f"{sentence}\r\nok\r\n".encode(encoding)).text == f"{sentence}\nok\n"
    (tmp_path / "cases.csv").write_bytes(f"prompt;expected\r\n{sentence};ok\r\n".encode(encoding))
    assert [case.prompt for case in read_cases(tmp_path / "cases.csv")] == [sentence]
    assert parse(f"---\nname: a\ndescription: b\n---\n{sentence}\n".encode(encoding), "a").body == sentence


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
async def test_letters_that_first_come_after_megabytes_of_ascii_are_read(tmp_path, encoding):
    count = PIECE // 100 + 10
    (tmp_path / "log").write_bytes((("x" * 99 + "\n") * count + RUSSIAN).encode(encoding))
    assert RUSSIAN in await read_file(context(), local(tmp_path), "log", offset=count + 1)


@pytest.mark.parametrize("text", ["Price: £5\n", "© 2020 Acme\n", "naïve café\n", "¿Qué tal?\n", "très bien\n"])
def test_a_few_western_signs_are_not_taken_for_another_script(text):
    assert text_of(text.encode("cp1252")) == text


def test_the_encoding_that_a_file_declares_settles_a_single_word():
    for text in ('<?xml version="1.0" encoding="windows-1250"?>\n<a>Łódź</a>\n', "# coding: cp1250\ncity = 'Łódź'\n"):
        assert text_of(text.encode("cp1250")) == text


@pytest.mark.parametrize("text", ["BMI,age\n", "BMW;München\n", "ID3,naïve\n", "\x1b[31mred\x1b(B\x1b[m\n", "a\x1fb\n"])
def test_text_that_starts_like_a_binary_or_holds_controls_is_text(text):
    assert text_of(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("middle", ["\0", "café\0\n", "\0\0\0\0"])
def test_stray_zeros_amid_code_do_not_make_it_utf_16(encoding, middle):
    text = f"# {SENTENCES['cp1252']}\n{CODE}{middle}{CODE}"
    assert text_of(text.encode(encoding)) == text.replace("\0", "")


def test_utf_8_with_a_damaged_byte_after_its_start_is_read_and_edited_as_utf_8():
    start = f"{RUSSIAN}\n" * 20
    data = start.encode() + b"\xff limit = 1\n"
    assert text_of(data) == start + "\ufffd limit = 1\n"
    assert edited(data, "= 1", "= é", False)[0] == data.replace(b"= 1", "= é".encode())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_the_end_mark_of_dos_amid_a_file_does_not_make_it_a_binary(encoding):
    text = f"café 1\n\x1a\n{CODE}"
    assert text_of(text.encode(encoding)) == text


def test_an_archive_of_text_is_not_text():
    archive, content = io.BytesIO(), RUSSIAN.encode()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        entry = tarfile.TarInfo("notes.txt")
        entry.size = len(content)
        tar.addfile(entry, io.BytesIO(content))
    assert format_of(archive.getvalue()) is None


def test_an_edit_keeps_a_character_that_has_two_codes():
    other_code = b"\xfa\x5b"
    assert other_code.decode("cp932").encode("cp932") != other_code
    data = JAPANESE.encode("cp932") + other_code + b"\nx=1\n" + other_code + b"\nx=1\n"
    assert edited(data, "x=1", "x=金額", True) == (data.replace(b"x=1", "x=金額".encode("cp932")), 2)


def test_text_that_the_code_page_cannot_hold_is_refused():
    with pytest.raises(SandboxError, match="cp1251, which has no 'é'"):
        edited(RUSSIAN.encode("cp1251"), "сумму", "café", False)


def test_ascii_is_read_without_importing_the_detector():
    program = "import sys, backstay; backstay.attachment('a', b'x = 1'); sys.exit('chardet' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
