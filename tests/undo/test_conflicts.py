"""What a conflict says, and what forcing one overwrites."""

import os

import pytest

from backstay import UndoConflict
from backstay.undo.files.merge import merged
from tests.undo.file_world import edit, sh, write
from tests.undo.test_files import did, opened, root, rt  # noqa: F401
from tests.undo.test_merge import text

# ruff: noqa: F811


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "result"),
    [
        ("a B c d", "a b c d", "a mine c D", "a b c D"),
        ("a B c", "a b c", "x y z", "x b z"),
        ("a size=2 c", "a size=1 c", "a note size=3 more c", "a note size=1 more c"),
        ("a B c d", "a b c d", "a d", "a b d"),
        ("a c", "a b c", "a mine c", "a b mine c"),
        ("a c d", "a b c d", "a b C d", "a b C d"),
        ("a x y b", "a b", "a x mine y b end", "a b end"),
        ("A b c", "a b c", "all new", "a b c"),
    ],
)
def test_a_forced_merge_overwrites_only_the_lines_in_conflict(base, ours, theirs, result):
    assert merged(text(base), text(ours), text(theirs), force=True) == text(result)


def test_a_forced_merge_does_not_join_lines():
    assert merged(b"a\r\nB\r\n", b"a\r\nb", b"a\r\nB\r\nmine\r\n", force=True) == b"a\r\nb\r\nmine\r\n"


def test_forcing_keeps_other_later_edits_and_redo_brings_back_the_rest(rt, root):
    run = did(rt, edit("a", "one", "1"))
    (root / "a").write_text(mine := "mine\nTWO\nthree\nfour\n5\n")
    (root / "a").chmod(0o600)
    rt.undo(run, force=True)
    assert (root / "a").read_text() == "one\nTWO\nthree\nfour\n5\n" and (root / "a").stat().st_mode & 0o777 == 0o600
    rt.redo(run)
    assert (root / "a").read_text() == mine


def test_a_conflict_says_what_is_there_what_would_be_and_which_run_changed_it(rt, root):
    run = did(rt, edit("a", "one", "1"), edit("b", "one", "1"), write("new", "x"))
    later = did(rt, sh("sed -i s/1/uno/ a; printf '\\0\\0\\0' >new"))
    (root / "b").write_text((root / "b").read_text().replace("1", "mine"))
    with pytest.raises(UndoConflict, match=f"now: 'uno'\n +would be: 'one'\n +changed by: {later.id}") as caught:
        rt.undo(run)
    assert caught.value.conflicts == rt.undo(run, dry_run=True).conflicts
    said = {each.target: (each.now, each.would_be, each.changed_by) for each in caught.value.conflicts}
    assert said["a"] == ("uno", "one", later.id) and said["b"] == ("mine", "one", None)
    assert said["new"][0].endswith("3 bytes]") and said["new"][1:] == ("[nothing]", later.id)


def test_a_write_and_its_undo_keep_a_files_extended_attributes(rt, root):
    os.setxattr(root / "a", "user.label", b"mine")
    rt.undo(did(rt, edit("a", "one", "1")))
    assert os.getxattr(root / "a", "user.label") == b"mine"
