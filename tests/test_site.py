"""The manual as a site: it builds, refuses broken links, and can be searched with nothing from other hosts."""

import functools
import re
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.components import ROOT, program
from tests.server.web.conftest import OFFLINE, watched

CONFIG = (ROOT / "mkdocs.yml").read_text("utf-8")


def build(folder, config):
    (folder / "mkdocs.yml").write_text(config, "utf-8")
    return subprocess.run([sys.executable, "-m", "zensical", "build"], cwd=folder, capture_output=True, text=True)


@pytest.fixture
def site(tmp_path):
    """The address of a server that has the built site."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    built = build(tmp_path, CONFIG)
    assert built.returncode == 0, built.stdout + built.stderr
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_navigation_lists_every_page_once():
    pages = [page.relative_to(ROOT / "docs").as_posix() for page in (ROOT / "docs").rglob("*.md")]
    assert sorted(re.findall(r"\S+\.md$", CONFIG, re.MULTILINE)) == sorted(pages)


@pytest.mark.parametrize("tier", ["guides", "reference"])
def test_an_index_links_to_every_page_beside_it(tier):
    index = (ROOT / "docs" / tier / "index.md").read_text("utf-8")
    assert [page.name for page in (ROOT / "docs" / tier).glob("*.md") if f"]({page.name})" not in index] == ["index.md"]


@pytest.mark.parametrize(("link", "builds"), [("other.md#a--b", True), ("gone.md", False), ("other.md#gone", False)])
def test_a_broken_link_fails_the_build(tmp_path, link, builds):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/index.md").write_text(f"# Home\n\n[A link]({link})\n")
    (tmp_path / "docs/other.md").write_text("# Other\n\n## A & `b`\n")
    built = build(tmp_path, CONFIG.partition("\nnav:")[0])
    assert (built.returncode == 0) == builds, built.stdout + built.stderr


@pytest.mark.long
def test_a_reader_can_search_and_copy_a_command_without_reaching_another_host(site):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)
        with watched(browser.new_page(permissions=["clipboard-read", "clipboard-write"]), site) as page:
            page.goto(f"{site}/tutorial/")
            session = page.locator(".highlight", has_text="$ python main.py")
            session.get_by_role("button", name="Copy to clipboard").click()
            assert page.evaluate("navigator.clipboard.readText()").strip() == "python main.py"

            page.get_by_role("button", name="Search").first.click()
            page.get_by_role("combobox").fill("idempotency key")
            expect(page.get_by_role("option", name="Idempotency key", exact=True)).to_be_visible()
