import codecs
import os
import random
import tracemalloc

import pytest

from backstay.core.messages import Image
from backstay.core.text import PIECE
from backstay.loop.failures import UnknownOutcome
from backstay.sandbox import SandboxError, SandboxUnavailable, execute, from_exec, local
from backstay.sandbox.edits import diff, edited
from backstay.sandbox.tools import edit_file, grep, ls, read_file, write_file
from tests.sandbox.conftest import context

TEXT = "café “menu”\nx=1\ny=2\n"
SAVED = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "windows-1252": lambda text: text.encode("cp1252"),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
}


def fails(start):
    return pytest.raises(SandboxError, match=f"(?s)^{start}")


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
async def test_a_file_is_read_edited_and_replaced_in_its_own_format(root, saved):
    box, ctx, file = local(root), context(), root / "f"
    file.write_bytes(saved(TEXT))
    assert (await read_file(ctx, box, "f")).startswith("     1\tcafé “menu”\n     2\tx=1\n     3\ty=2\n[Lines 1-3 of 3")
    await edit_file(ctx, box, "f", "”\nx=1", "”\nx=é\nz=3")
    assert file.read_bytes() == saved("café “menu”\nx=é\nz=3\ny=2\n")
    await write_file(ctx, box, "f", "thé\nnew\n")
    assert file.read_bytes() == saved("thé\nnew\n")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"caf\xe9\nx=1\n", b"caf\xe9\nx=2\ny\n"),
        (b"a\nb\nx=1\r\nc", b"a\nb\nx=2\r\ny\r\nc"),
        (b"a\r\nx=1", b"a\r\nx=2\r\ny"),
        (b"\xc3\xa9\xc3\xa9\xff x=1 \xc3", b"\xc3\xa9\xc3\xa9\xff x=2\ny \xc3"),
        (b"\x81\x8d\x90 x=1", b"\x81\x8d\x90 x=2\ny"),
        (b"\xff\xfex\0=\x001\0!", b"\xff\xfex\0=\x002\0\n\0y\0!"),
    ],
)
def test_an_edit_keeps_every_other_byte(before, after):
    assert edited(before, "x=1", "x=2\ny", False) == (after, 1)


def test_an_edit_of_random_bytes_changes_only_the_match():
    chance = random.Random(1)
    pieces = [b"\r", b"\n", b"\r\n", b"a", b"\xe9", b"\xc3\xa9", b"\xf0\x9f", b"\x81", b"\xef\xbb\xbf"]
    for _ in range(1000):
        data = b"".join(chance.choices([*pieces, b" OLD"], k=chance.randrange(12))) + b" OLD" + chance.choice(pieces)
        assert edited(data, "OLD", "newer", True)[0] == data.replace(b"OLD", b"newer")


async def test_a_character_that_the_encoding_lacks_is_never_lost(root):
    (root / "f").write_bytes(b"caf\xe9\n")
    with fails("unencodable.*'→'"):
        await edit_file(context(), local(root), "f", "caf", "→")
    assert "UTF-8 now" in await write_file(context(), local(root), "f", "café →\n")
    assert (root / "f").read_text() == "café →\n"


async def test_an_edit_needs_one_match_unless_all(root):
    box, ctx, text = local(root), context(), "def one():\n    return 1\n\ndef total(x):\n    return sum(x)\n"
    (root / "f").write_text(text)
    with fails(r"string_not_unique.*lines 2, 5\."):
        await edit_file(ctx, box, "f", "return", "yield")
    with fails(r"string_not_found.*line 4:\ndef total\(x\):\n    return sum\(x\)$"):
        await edit_file(ctx, box, "f", "def total(x):\n\treturn sum(xs)", "")
    with fails("invalid_edit"):
        await edit_file(ctx, box, "f", "", "x")
    assert (root / "f").read_text() == text
    assert await edit_file(ctx, box, "f", "return", "yield", all=True) == "Edited f: 2 replacements."
    assert (root / "f").read_text() == text.replace("return", "yield")


async def test_overwriting_a_file_that_changed_since_it_was_read_is_refused(box, root):
    ctx, file = context(), root / "f"
    (root / "alias").symlink_to("f")
    file.write_text("a\nb\n")
    await read_file(ctx, box, "f", limit=1)
    stamp = file.stat().st_mtime_ns
    file.write_text("a\nB\n")
    os.utime(file, ns=(stamp, stamp))
    with fails("file_changed"):
        await write_file(ctx, box, "./alias", "mine")
    assert "have changed" in await edit_file(ctx, box, "f", "a", "A")
    with fails("file_changed"):
        await write_file(ctx, box, "f", "mine")
    assert file.read_text() == "A\nB\n"
    await read_file(ctx, box, "f")
    await write_file(ctx, box, "f", "mine")
    await write_file(ctx, box, "f", "mine again")
    assert file.read_text() == "mine again"


async def test_a_write_replaces_the_file_in_one_step(box, root):
    (root / "f").write_text("old")
    with open(root / "f") as reader:
        await write_file(context(), box, "f", "new" * 50_000)
        assert reader.read() == "old"
    assert os.listdir(root) == ["f"]


async def test_a_window_says_where_it_is(box, root):
    (root / "f").write_text("".join(f"line {n}\n" for n in range(1, 101)) + "last")
    (root / "empty").touch()
    assert await read_file(context(), box, "f", 9, 2) == (
        "     9\tline 9\n    10\tline 10\n[Lines 9-10 of 101; go on with offset=11]"
    )
    assert await read_file(context(), box, "f", 101) == "   101\tlast\n[Lines 101-101 of 101]"
    assert await read_file(context(), box, "f", 500) == "[No line 500: the file has 101 lines]"
    assert await read_file(context(), box, "empty") == "[The file is empty]"


async def test_lines_are_whole_across_the_pieces_of_a_large_file(root):
    (root / "f").write_bytes(b"".join(f"é{n:07}é\r\n".encode() for n in range(1, 700_001)))
    n = PIECE // 13
    lines = "".join(f"{number}\té{number:07}é\n" for number in range(n, n + 3))
    assert await read_file(context(), local(root), "f", n, 3) == (
        f"{lines}[Lines {n}-{n + 2} of 700000; CRLF; go on with offset={n + 3}]"
    )
    assert await grep(local(root), "0699999", "f") == "f:699999:é0699999é"


@pytest.mark.long
@pytest.mark.parametrize("start", [b"line\n" * 5000, b"x" * 9000], ids=["lines", "one endless line"])
async def test_a_10_gb_file_costs_bounded_memory(root, start):
    box, ctx = local(root), context()
    (root / "f").write_bytes(start)
    os.truncate(root / "f", 10 * 2**30)
    tracemalloc.start()
    try:
        text = await read_file(ctx, box, "f")
        with fails("too_large"):
            await edit_file(ctx, box, "f", "x", "y")
        assert await grep(box, "absent") == "No matches."
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()
    assert len(text) < 60_000 and "of at least" in text
    os.truncate(root / "f", 2**30)
    with fails("file_changed"):
        await write_file(ctx, box, "f", "")
    (root / "f").unlink()


async def test_an_image_goes_to_the_model_and_a_binary_does_not(box, root):
    (root / "a").write_bytes(png := b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
    (root / "b").write_bytes(b"\x7fELF" + bytes(range(256)))
    (root / "c").write_text("GIF89a is a format\n")
    assert await read_file(context(), box, "a") == Image(png)
    assert "is a format" in await read_file(context(), box, "c")
    with fails("binary_file"):
        await read_file(context(), box, "b")
    with fails("binary_file"):
        await edit_file(context(), box, "b", "ELF", "x")


async def test_links_never_lead_out_of_the_root(box, root, home):
    (home / "diary").write_text("private")
    (root / "out").symlink_to(home)
    (root / "dangling").symlink_to(home / "new")
    (root / "winding").symlink_to("absent/../out/new")
    for path in ("out/diary", "out/new/deep", "dangling", "winding", str(home / "diary")):
        with fails("invalid_path"):
            await read_file(context(), box, path)
        with fails("invalid_path"):
            await box.write(path, b"")
    with fails("invalid_path"):
        await ls(box, "out")
    assert await grep(box, "private") == "No matches."
    assert os.listdir(home) == ["diary"]


async def test_a_listing_shows_kinds_and_keeps_odd_names_on_one_line(box, root):
    (root / "dir").mkdir()
    (root / "a\nb").write_text("123")
    (root / os.fsdecode(b"caf\xe9")).touch()
    (root / "link").symlink_to("dir")
    os.mkfifo(root / "pipe")
    assert await ls(box) == "'a\\nb'\t3\n'caf\\udce9'\t0\ndir/\nlink@\npipe|"


def ended(box, code):
    """A command that could reach the network may have had any effect by the time it is ended."""
    return fails(code) if box.offline else pytest.raises(UnknownOutcome, match=f"^{code}")


async def test_a_command_gives_its_output_live_and_its_exit_code(box):
    live = []
    command = "echo one; echo two >/dev/stderr; printf three; exit 2"
    assert await execute(context(live.append), box, command) == "one\ntwo\nthree\n[exit code 2]"
    assert "".join(live) == "one\ntwo\nthree"
    long = await execute(context(), box, "seq 100000")
    assert long.startswith("1\n2\n") and "bytes left out" in long and long.endswith("100000\n[exit code 0]")
    for timeout in (0.2, 2, 20):  # until the command had the time to start
        with ended(box, "timed_out") as caught:
            await execute(context(), box, "echo so far; sleep 100", timeout)
        if "so far" in str(caught.value):
            break
    assert "so far" in str(caught.value)
    with fails("invalid_command"):
        await execute(context(), box, "echo \0")


@pytest.mark.parametrize(
    ("run", "cause"), [(lambda c: 1 / 0, "ZeroDivision"), (lambda c: (0, ""), "Return"), (lambda c: "denied", "denied")]
)
async def test_a_broken_exec_function_is_reported(run, cause):
    with pytest.raises(SandboxUnavailable, match=cause):
        await from_exec(run, "/work").entries()


def test_a_diff_has_the_files_own_line_numbers():
    before = "".join(f"{n}\n" for n in range(1, 5001)).encode()
    assert diff("f", before, before.replace(b"\n3000\n", b"\nnew\n")) == (
        "--- f\n+++ f\n@@ -2997,7 +2997,7 @@\n 2997\n 2998\n 2999\n-3000\n+new\n 3001\n 3002\n 3003"
    )


async def test_a_command_that_keeps_forking_is_stopped(box, monkeypatch):
    for module in ("host", "shell"):
        monkeypatch.setattr(f"backstay.sandbox.{module}.PROCESSES", 20)
    with ended(box, "limit_exceeded.*processes"):
        await execute(context(), box, "for n in $(seq 60); do sleep 100 & done; wait")


async def test_a_file_that_became_binary_can_be_replaced_once_that_is_known(root):
    box, ctx = local(root), context()
    await write_file(ctx, box, "f", "text")
    (root / "f").write_bytes(b"\0\1\2")
    with fails("file_changed"):
        await write_file(ctx, box, "f", "again")
    with fails("binary_file"):
        await read_file(ctx, box, "f")
    await write_file(ctx, box, "f", "again")
    assert (root / "f").read_text() == "again"
