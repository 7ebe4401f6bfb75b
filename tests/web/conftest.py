"""Real Chromium against real servers. Every test also fails on a console error, or a request to another origin."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.components import program

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=30_000)


class Server:
    """A `backstay` command that prints its address, in a folder of its own. It starts again on the same port."""

    def __init__(self, folder, *command):
        self.folder, self.command, self.port = folder, command, "0"
        self.start()

    def start(self):
        command = [sys.executable, "-m", "backstay", *self.command, "--json", "--port", self.port]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL)
        said = json.loads(self.process.stdout.readline())
        assert "url" in said, said
        self.url, self.link, self.port = said["url"], said["link"], said["url"].rpartition(":")[2]

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def close(self):
        self.process.terminate()
        try:
            self.process.communicate(timeout=30)
        finally:
            self.process.kill()


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright is open, its event loop keeps async tests from running."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)


@contextlib.contextmanager
def signed_in(browser, server):
    with contextlib.closing(server), browser.new_context(locale="en-US", timezone_id="UTC") as context:
        assert context.request.get(server.link).ok
        server.context = context
        yield server


@contextlib.contextmanager
def watched(context, url):
    """A test that makes the server refuse something adds the console's words for it to `page.expected`."""
    page, problems = context.new_page(), []
    page.expected = []
    page.on(
        "console", lambda said: said.type in ("error", "warning") and problems.append(f"{said.text} {said.location}")
    )
    page.on("pageerror", lambda error: problems.append(f"{error} {error.stack}"))
    page.on("request", lambda request: request.url.startswith(f"{url}/") or problems.append(f"asked {request.url}"))
    page.visit = lambda route: page.goto(f"{url}/#/{route}")
    with page:
        yield page
    assert [each for each in problems if not any(words in each for words in page.expected)] == []


@pytest.fixture
def page(server):
    with watched(server.context, server.url) as page:
        yield page


def lab_in(folder):
    (folder / "files").mkdir()
    return Server(folder, "serve", "--app", f"{Path(__file__).with_name('lab.py')}:rt")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def confirm(page, name):
    press(page.get_by_role("dialog"), name)
    expect(page.get_by_role("dialog")).to_have_count(0)


def say(page, text, turns=None):
    """With `turns`, wait until the thread has that many that have ended."""
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    if turns:
        expect(page.locator(".turn footer")).to_have_count(turns)
        expect(page.get_by_label("Message", exact=True)).to_have_value("")
