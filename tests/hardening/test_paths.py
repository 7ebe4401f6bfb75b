"""Random paths and patterns, against what the file system and Python's own glob make of them."""

import contextlib
import os

import pytest

from backstay.core.paths import Glob
from backstay.sandbox import SandboxError, from_exec, local, view
from tests.hardening.dice import rounds
from tests.sandbox.conftest import run_here

NAMES = ["a", "b", "f", "out", "up", "in", "loop", "secret", "root", "root2", "..", "..", ".", ""]
ODD = ["~", "-n", "'", '"', "$x", "*", " ", "\\", "\n", "\0", "é", "\udc80", "x" * 300]
FILES = ["f", "a/f", "a/b/f", "a/b/g.py", "b/.h", "b/g.py"]


@pytest.fixture
def root(tmp_path):
    for name in [*(f"root/{name}" for name in FILES), "secret", "root2/secret", "root2/f"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    return tmp_path.resolve() / "root"


@pytest.mark.long
@pytest.mark.parametrize(("backend", "count"), [("local", 300), ("view", 200), ("exec", 60)])
async def test_a_path_leads_where_it_says_or_is_refused_and_never_out(root, backend, count):
    for name, target in {"out": "../root2", "a/up": "..", "up": "..", "in": root / "a/b", "loop": "loop"}.items():
        (root / name).symlink_to(target)
    outside = sorted(path for path in root.parent.rglob("*") if root not in path.parents)
    box = {"local": local(root), "view": view(local(root), read="a"), "exec": from_exec(run_here, str(root))}[backend]
    outcomes = set()
    for dice in rounds(count):
        names = [*dice.choices(NAMES * 4 + ODD, k=dice.randrange(4)), dice.choice(["f", "secret", "a/f", *ODD[:2]])]
        path = dice.choice(["", "", f"{root}/", f"/{root}/../"]) + "/".join(names).lstrip("/")
        try:
            data = await box.read(path)
        except SandboxError as error:
            outcomes.add(error.code)
        else:
            real = os.path.realpath(os.path.normpath(root / path))
            assert data.decode() == os.path.relpath(real, root.parent), path
            assert data.startswith(b"root/a/" if backend == "view" else b"root/"), path
            outcomes.add("read")
        with contextlib.suppress(SandboxError):
            await box.write(f"{path}.new", b"")
    assert sorted(path for path in root.parent.rglob("*") if root not in path.parents) == outside
    assert {"read", "invalid_path", "file_not_found"} <= outcomes


def test_a_pattern_matches_what_pythons_glob_finds(root):
    found = 0
    for dice in rounds(500):
        folders = dice.choices(["a", "b", "*", "**", "?", "[ab]", "[!a]"], k=dice.randrange(4))
        pattern = "/".join([*folders, dice.choice(["*", "f", "*.py", "[f-g]*", "?", ".*"])])
        wanted = {str(path.relative_to(root)) for path in root.glob(pattern) if path.is_file()}
        glob = Glob(pattern)
        assert set(filter(glob.matches, FILES)) == wanted, pattern
        assert all(glob.may_match_under(os.path.dirname(path)) for path in wanted), pattern
        found += len(wanted)
    assert found


async def test_any_pattern_is_searched_alike_with_and_without_ripgrep_or_refused(root, monkeypatch):
    async def found(pattern):
        try:
            glob = Glob(pattern)
            return sorted(filter(glob.matches, await local(root)._candidates(".", glob, None, ignored=True)))
        except SandboxError as error:
            return error.code

    patterns = [dice.soup([*"ab*?[]{},!-/\\.^f", "**", "**/", "*", "{a,b}", ".py"], 6) or "*" for dice in rounds(80)]
    with_ripgrep = [await found(pattern) for pattern in patterns]
    monkeypatch.setenv("PATH", "")
    for pattern, expected in zip(patterns, with_ripgrep, strict=True):
        assert await found(pattern) == expected, pattern
    assert any(with_ripgrep)
