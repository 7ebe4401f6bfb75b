"""Real Chromium against real servers. Every test also fails on a console error, or a request to another origin."""

import contextlib

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.components import program
from tests.server.serving import Served

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-gpu",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE = 60_000
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    """Not for the session: while Playwright is open, its event loop keeps async tests from running."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)


@contextlib.contextmanager
def signed_in(browser, folder, *command):
    """A `backstay` command that serves, with its `folder` and a browser's `tab` that is signed in by its link."""
    with (
        Served(command=command, cwd=folder) as server,
        browser.new_context(locale="en-US", timezone_id="UTC", reduced_motion="reduce") as context,
    ):
        assert context.request.get(server.link).ok
        server.folder, server.tab = folder, context.new_page()
        yield server
        assert server.stop() == 0 and "Traceback" not in server.log, server.log


@contextlib.contextmanager
def watched(page, url):
    """A test that makes the server refuse something adds the console's words for it to `page.expected`."""
    problems, page.expected = [], []
    listeners = {
        "console": lambda said: said.type in ("error", "warning") and problems.append(f"{said.text} {said.location}"),
        "pageerror": lambda error: problems.append(f"{error} {error.stack}"),
        "request": lambda request: request.url.startswith(f"{url}/") or problems.append(f"asked {request.url}"),
    }
    for each in listeners.items():
        page.on(*each)
    page.set_default_timeout(PATIENCE)
    page.visit = lambda route: page.goto(f"{url}/#/{route}")
    yield page
    for each in listeners.items():
        page.remove_listener(*each)
    assert [each for each in problems if not any(words in each for words in page.expected)] == []


@pytest.fixture
def page(server):
    """A module's tests share one tab, since opening one costs more than most of them do."""
    with watched(server.tab, server.url) as page:
        page.emulate_media(color_scheme="light")
        page.set_viewport_size({"width": 1280, "height": 800})
        page.visit("agents")
        expect(page.get_by_role("heading", name="Agents", exact=True)).to_be_visible()
        page.evaluate("sessionStorage.clear()")
        yield page


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def confirm(page, name):
    press(page.get_by_role("dialog"), name)
    expect(page.get_by_role("dialog")).to_have_count(0)


@contextlib.contextmanager
def redrawn(page):
    """Waits until the page has been replaced, so that nothing is done to the one that is about to go."""
    old = page.locator("main > *").element_handle()
    yield
    old.wait_for_element_state("hidden")


def say(page, text, turns=None):
    """With `turns`, wait until the thread has that many that have ended."""
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    if turns:
        expect(page.locator(".turn footer")).to_have_count(turns)
        expect(page.get_by_label("Message", exact=True)).to_have_value("")
