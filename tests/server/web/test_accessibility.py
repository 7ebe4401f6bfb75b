"""axe, on every page and dialog of `backstay demo --web`."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.components import missing
from tests.server.web.conftest import press, signed_in
from tests.server.web.test_demo import TOUR, follow

# The page, and the button that opens the dialog.
DIALOGS = [
    ("skills", "New skill"),
    ("skills/order-status", "Delete"),
    ("agents/front-desk", "Delete"),
    ("memory", "Add a fact"),
    ("schedules", "New schedule"),
    ("users", "Add a user"),
    ("users", "Sign-in link for you"),
]
SERIOUS = """async () => (await axe.run({ resultTypes: ["violations"] })).violations
    .filter((each) => ["serious", "critical"].includes(each.impact))
    .flatMap((each) => each.nodes.map((node) => `${each.id}: ${node.html} ${node.failureSummary}`))"""


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with signed_in(browser, tmp_path_factory.mktemp("demo"), "demo", "--web") as server:
        yield server


@pytest.fixture
def serious(page):
    """Gives axe's serious and critical findings on the page as it is."""
    source = Path(os.environ.get("BACKSTAY_TEST_PEERS", ""), "node_modules/axe-core/axe.min.js")
    if not source.exists():
        missing('axe is not installed. Run: eval "$(.ci/peers)"')
    page.evaluate(source.read_text())
    return lambda: page.evaluate(SERIOUS)


def test_axe_notices_a_fault(page, serious):
    page.evaluate("document.querySelector('main').append(document.createElement('button'))")
    assert [each.partition(":")[0] for each in serious()] == ["button-name"]
    page.reload()


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_no_page_has_a_serious_fault(page, serious, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    found = {}
    for route, shown, link in TOUR:
        if route:
            page.visit(route)
        expect(page.get_by_role("main")).to_contain_text(shown)
        found[shown] = serious()
        if link:
            follow(page, link)
    assert {shown: faults for shown, faults in found.items() if faults} == {}


def test_no_dialog_has_a_serious_fault(page, serious):
    for route, opener in DIALOGS:
        page.visit(route)
        expect(page.get_by_role("heading", level=1)).to_have_text(route.rpartition("/")[2], ignore_case=True)
        press(page, opener)
        expect(page.get_by_role("dialog")).to_be_visible()
        assert serious() == [], opener
        page.keyboard.press("Escape")
        expect(page.get_by_role("button", name=opener, exact=True)).to_be_focused()
