import codecs
import random

import pytest

from backstay.undo.files.merge import Unmergeable, merged


def text(words):
    return "".join(f"{word}\n" for word in words.split()).encode()


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "result"),
    [
        ("a B c", "a b c", "a B C", "a b C"),
        ("a b new", "a b", "a b new mine", "a b mine"),
        ("a c d", "a b c d", "a C d", "a b C d"),
        ("A b c", "a b c", "a b C", "a b C"),
        ("x x A x x b", "x x a x x b", "x x A x x x b", "x x a x x x b"),
        ("a B c", "a b c", "a mine c", None),
        ("a B c", "a b c", "a c", None),
        ("a c", "a b c", "a mine c", None),
        ("a c d", "a b c d", "a b C d", None),
        ("a x x x b", "a x x b", "a x mine x b", None),
        ("b c", "a b c", "all new", None),
    ],
)
def test_other_lines_merge_and_the_same_ones_do_not(base, ours, theirs, result):
    if result is None:
        with pytest.raises(Unmergeable):
            merged(text(base), text(ours), text(theirs))
    else:
        assert merged(text(base), text(ours), text(theirs)) == text(result)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1", "utf-16", "utf-16-be", "utf-32"])
def test_a_merge_keeps_the_encoding_the_bom_and_the_line_ends(encoding, end):
    def saved(*lines):
        return end.join(lines).encode(encoding)

    base, ours, theirs = saved("CAFÉ", "x", "last"), saved("café", "x", "last"), saved("CAFÉ", "x", "åse")
    assert merged(base, ours, theirs) == saved("café", "x", "åse")


def test_a_bom_is_merged_apart_from_the_first_line():
    assert merged(b"a\nb\n", codecs.BOM_UTF8 + b"a\nb\n", b"A\nb\n") == codecs.BOM_UTF8 + b"A\nb\n"


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "why"),
    [
        (b"\0\1A\nb\n", b"\0\1a\nb\n", b"\0\1A\nB\n", "not text"),
        (b"A\nb\n", b"a\nb\n", "A\nB\n".encode("utf-16"), "encoding"),
        (b"A\nb\n\xe9\n", b"\xe9t\xe9\nb\n\xe9\n", "A\nb\né\n".encode(), "encoding"),
        (b"a\nb\n", b"a\nb", b"a\nb\nmine\n", "at its end"),
    ],
)
def test_a_merge_that_would_garble_the_file_is_refused(base, ours, theirs, why):
    with pytest.raises(Unmergeable, match=why):
        merged(base, ours, theirs)


def test_many_scattered_edits_of_a_long_file_merge():
    lines = [b"%d\n" % n if n % 3 else b"}\n" for n in range(60_000)]
    places = random.Random(0).sample(range(1, len(lines), 3), 2000)

    def edited(chosen):
        return b"".join(b"new " + line if n in chosen else line for n, line in enumerate(lines))

    assert merged(edited(()), edited({*places[:1000]}), edited({*places[1000:]})) == edited({*places})
