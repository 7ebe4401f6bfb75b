"""Which names a search leaves out, and names that only look alike."""

import json
import random
import re
import subprocess
import unicodedata

import pytest

from backstay.sandbox import SandboxError, local
from backstay.sandbox.tools import edit_file, glob, grep, ls, read_file, write_file
from tests.components import program
from tests.sandbox.conftest import context

PATTERNS = [
    "a",
    "a/",
    "/a",
    "b/*",
    "!b/a",
    "*.js",
    "!x.js",
    "**/b/",
    "a/**/x.js",
    "!a/",
    "[ab]/y",
    "# a",
    "y ",
    "!",
    "\\",
]


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


async def test_bringing_a_folder_back_does_not_bring_back_its_ignored_files(box, root):
    make(root, {".gitignore": "*.log\n", "a/.gitignore": "!b\n", "a/b/x.log": "", "a/b/x.js": ""})
    assert await glob(box, "x.*") == "a/b/x.js"


async def test_built_files_do_not_hide_the_real_match(box, root):
    make(root, {".gitignore": "\ufeffdist/\r\n", "dist/app.js": "total\n" * 300, "src/app.js": "total\n"})
    assert await grep(box, "total") == "src/app.js:1:total"
    assert await glob(box, "*.js") == "src/app.js"
    assert (await grep(box, "total", ignored=True)).startswith("dist/app.js:1:")
    assert await glob(box, "dist/*.js") == await glob(box, "*.js", "dist") == "dist/app.js"
    assert "set `ignored`" in await grep(box, "nowhere")


@pytest.mark.long
@pytest.mark.parametrize("ripgrep", [True, False])
async def test_searches_leave_out_what_git_does(ripgrep, tmp_path, request):
    git = program("git")
    if not ripgrep:
        request.getfixturevalue("no_ripgrep")
    dice = random.Random(0)
    for attempt in range(25):
        root = tmp_path / str(attempt)
        folders = ["", "a/", "b/", "a/b/", "b/a/", "a/b/a/"]
        make(root, {folder + name: "" for folder in folders for name in ("x.js", "z.js", "y")})
        subprocess.run([git, "init", "-q", root], check=True)
        places = [".git/info/exclude", *(f"{folder}.gitignore" for folder in dice.sample(folders, 2))]
        rules = {place: "\n".join(dice.sample([*PATTERNS, "!*/", "a/**", "!b"], 3)) + "\n" for place in places}
        make(root, rules)
        listed = subprocess.run([git, "ls-files", "-o", "--exclude-standard"], cwd=root, capture_output=True, text=True)
        found = await glob(local(root), "*")
        assert found.split() == sorted(listed.stdout.split()) or (not listed.stdout and "No files" in found), rules


@pytest.mark.parametrize(
    ("there", "asked"),
    [
        (unicodedata.normalize("NFD", "café/é.txt"), "café/é.txt"),
        ("README.md", "Readme.md"),
        ("Shot 9.41\u202fAM.txt", "Shot 9.41 AM.txt"),
        ("Ann’s  \u200bnotes ", "ann's notes"),
    ],
)
async def test_a_look_alike_is_suggested_and_never_twinned(box, root, there, asked):
    make(root, {there: "old\n"})
    ctx = context()
    for attempt in (
        lambda: read_file(ctx, box, asked),
        lambda: edit_file(ctx, box, asked, "old", "new"),
        lambda: write_file(ctx, box, asked, "new"),
        lambda: grep(box, "old", asked),
    ):
        with pytest.raises(SandboxError) as refused:
            await attempt()
        assert json.loads(re.search(r'Did you mean (".*")\?', str(refused.value))[1]) == there
    assert json.dumps(there) in await glob(box, asked)
    assert [path.read_text() for path in root.rglob("*") if path.is_file()] == ["old\n"]


async def test_a_folder_is_not_twinned_and_twins_that_exist_stay_usable(box, root):
    make(root, {"src/a": "", "Makefile": "", "makefile": ""})
    with pytest.raises(SandboxError, match=r'similar_name.*"src/new/b"'):
        await write_file(context(), box, "Src/new/b", "")
    with pytest.raises(SandboxError, match='Did you mean "src"'):
        await ls(box, "SRC")
    await write_file(context(), box, "makefile", "new")
    await write_file(context(), box, "src/new/b", "")
    assert [(root / name).read_text() for name in ("Makefile", "makefile")] == ["", "new"]
