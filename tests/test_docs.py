"""The README and every page under docs/: the code runs, and the links lead somewhere."""

import os
import re
import subprocess
import sys
import textwrap
from urllib.parse import unquote

import pytest

from tests.components import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"  # its blocks are several files, which test_tutorial.py runs
FENCE = re.compile(r"^( *)(`{3,})(\w*)[^\n]*\n(.*?)^\1\2 *$", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)")


def named(page):
    return page.relative_to(ROOT).as_posix()


def program(text):
    """The page's Python blocks as one program, each on the lines that it has in the page."""
    code = ""
    for block in FENCE.finditer(text):
        if block[3] == "python":
            code += "\n" * (text.count("\n", 0, block.start(4)) - code.count("\n")) + textwrap.dedent(block[4])
    return code


def anchors(text):
    headings = re.findall(r"^#+ +(.+)$", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page, within):
    """Yield the links that lead to no file or heading within a folder."""
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text("utf-8")))
    for link in LINK.findall(prose):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        exists = target.exists() and target.resolve().is_relative_to(within.resolve())
        if not exists or (anchor and target.suffix == ".md" and anchor not in anchors(target.read_text("utf-8"))):
            yield link


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != TUTORIAL and program(page.read_text("utf-8"))], ids=named
)
def test_the_code_of_a_page_runs(page, tmp_path):
    script, empty = tmp_path / f"page_{page.stem}.py", tmp_path / "empty"
    script.write_text(program(page.read_text("utf-8")), "utf-8")
    empty.mkdir()
    done = subprocess.run(
        [sys.executable, script],
        cwd=empty,
        env={**os.environ, "PYTHONUTF8": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=100,
    )
    assert done.returncode == 0, f"The line numbers are those of {named(page)}.\n{done.stderr}"
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=named)
def test_the_relative_links_of_a_page_resolve(page):
    """The site is made of docs/ alone, so a page there cannot link to the rest of the repository."""
    assert list(broken_links(page, within=ROOT if page.parent == ROOT else ROOT / "docs")) == []


def test_a_missing_or_outside_target_counts_as_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# One, `two`\n[a](#one-two) [b](page.md#three) [c](gone.md) [d](https://example.com) `[e](f)` [g](..)"
    )
    assert list(broken_links(page, within=tmp_path)) == ["page.md#three", "gone.md", ".."]
