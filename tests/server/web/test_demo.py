"""The pages, on the data of `backstay demo --web`."""

import pytest
from playwright.sync_api import expect

from tests.server.web.conftest import confirm, press, redrawn, say, signed_in

# What a page shows, and the link of that page to follow next.
TOUR = [
    ("chat", "What needs doing?", None),
    ("approvals", "Pay back $84.00 for order 15.", None),
    ("runs", "Order 7 arrived broken.", "What sold best last week?"),
    (None, "Tokens in / out", "Open the chat"),
    (None, "$1302", None),
    ("spend", "of $25.00", None),
    ("memory", "The shop closes on Mondays.", None),
    ("skills", "Answer a customer who asks", "Review"),
    (None, "Only new passed", None),
    ("skills/order-status", "Version 1.0", None),
    ("agents", "Answers customers about their orders.", "assistant"),
    (None, "cannot be edited here", None),
    ("agents/front-desk", "Budget of a run", None),
    ("schedules", "0 9 * * 1", None),
    ("queue", "How runs have ended", None),
    ("users", "The people who can sign in", None),
]
UNLABELLED = """() => [...document.querySelectorAll("a, button, input, select, textarea")]
    .filter((each) => each.checkVisibility() && !each.ariaLabel && !each.labels?.length)
    .filter((each) => !each.matches("a, button") || !each.textContent.trim()).map((each) => each.outerHTML)"""
SIDEWAYS = "[...document.querySelectorAll('html, main, .scroller')].some((each) => each.scrollWidth > each.clientWidth)"


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with signed_in(browser, tmp_path_factory.mktemp("demo"), "demo", "--web") as server:
        yield server
    assert list(server.folder.iterdir()) == []


def follow(page, name):
    link = page.get_by_role("main").get_by_role("link", name=name, exact=True).last
    link.wait_for()
    with redrawn(page):
        link.click()


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_every_page_has_something_to_show_and_fits_with_its_controls_labelled(page, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    for route, shown, link in TOUR:
        if route:
            page.visit(route)
        expect(page.get_by_role("main")).to_contain_text(shown)
        assert (page.evaluate(UNLABELLED), page.evaluate(SIDEWAYS)) == ([], False), shown
        if link:
            follow(page, link)


def test_a_phone_has_a_menu_and_the_theme_is_remembered(page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.visit("chat")
    press(page, "Menu")
    press(page, "Switch between light and dark")
    page.get_by_role("link", name="Spend").click()
    expect(page.get_by_role("navigation", name="Pages")).to_be_hidden()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(22, 25, 26)")
    page.evaluate("localStorage.clear()")


def test_a_run_is_undone_and_redone_after_a_preview(page):
    page.visit("runs")
    follow(page, "Put the teapot on sale.")
    statuses = page.get_by_role("region", name="Actions").locator(".badge")
    press(page, "Undo")
    expect(page.get_by_role("dialog").locator("ins")).to_have_text(["+teapot 42"])
    expect(statuses).to_have_text(["Done", "Done"])
    confirm(page, "Undo")
    expect(statuses).to_have_text(["Undone", "Undone"])
    press(page, "Redo edit_file prices.txt")
    expect(page.get_by_role("dialog").locator("ins")).to_have_text(["+teapot 21"])
    confirm(page, "Redo")
    expect(statuses).to_have_text(["Done", "Undone"])


def test_a_timeline_opens_a_subagent_and_what_its_model_saw(page):
    page.visit("runs")
    follow(page, "What sold best last week?")
    page.locator(".is-call summary", has_text="analyst").click()
    step = page.locator(".timeline .timeline .is-model").last
    expect(step.locator("summary")).to_contain_text("tokens")
    step.locator("summary").click()
    press(step, "What the model saw")
    expect(page.get_by_role("dialog")).to_contain_text("teapot,31,1302")


def test_an_accepted_proposal_changes_the_agent_and_a_rollback_changes_it_back(page):
    def reply():
        page.visit("chat")
        expect(page.get_by_text("What needs doing?")).to_be_visible()
        say(page, "Where is order 12?", turns=1)
        return page.locator(".reply .prose")

    page.visit("skills")
    follow(page, "Review")
    expect(page.locator(".diff ins").last).to_contain_text("Do not promise a delivery date.")
    expect(page.locator(".stats div", has_text="Only new passed")).not_to_contain_text("passed0")
    press(page, "Accept")
    follow(page, "Open the skill")
    expect(page.locator(".row", has_text="Current")).to_contain_text("Version 1.2")
    expect(reply()).to_contain_text("tracking link")

    page.visit("skills/order-status")
    press(page.locator(".row", has_text="Version 1.1").last, "Roll back")
    confirm(page, "Roll back")
    expect(page.locator(".prose")).not_to_contain_text("delivery date")
    expect(reply()).to_contain_text("tomorrow")


def test_a_skill_and_an_agent_are_made_with_no_code_used_edited_and_deleted(page):
    page.visit("skills")
    press(page, "New skill")
    page.get_by_label("SKILL.md").fill("---\nname: greet\ndescription: Say hello.\n---\nBow first.\n")
    confirm(page, "Save")
    expect(page.locator(".prose")).to_have_text("Bow first.")

    page.visit("agents?new=1")
    page.get_by_label("Name", exact=True).fill("no good/name")
    page.get_by_label("Instructions").fill("Mind the till.")
    page.get_by_label("Ask for approval").select_option("always")
    page.get_by_label("get_order").check()
    page.get_by_label("greet").check()
    page.get_by_label("Dollars").fill("0.25")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("name")
    page.get_by_label("Name", exact=True).fill("clerk")
    press(page, "Save")
    expect(page.get_by_role("heading", name="clerk")).to_be_visible()
    expect(page.get_by_label("Dollars")).to_have_value("0.25")

    follow(page, "Chat with clerk")
    page.get_by_label("Model", exact=True).select_option("small")
    page.get_by_label("Skill", exact=True).select_option("greet")
    say(page, "Refund order 9")
    expect(page.locator(".approval")).to_contain_text("get_order")
    follow(page, "Timeline")
    press(page, "Cancel the run")
    expect(page.locator(".is-end")).to_contain_text("Cancelled")
    page.locator(".is-model summary", has_text="scripted-small").click()
    press(page, "What the model saw")
    for text in ("Mind the till.", "Bow first."):
        expect(page.get_by_role("dialog")).to_contain_text(text)

    page.visit("agents/clerk")
    page.get_by_label("Description").fill("At the till.")
    press(page, "Save")
    expect(page.get_by_text("Version 2. A run keeps")).to_be_visible()
    press(page, "Delete")
    confirm(page, "Delete")
    expect(page.locator(".row .title a:visible")).to_have_text(["assistant", "front-desk"])
    page.visit("skills/greet")
    press(page, "Edit")
    page.get_by_label("SKILL.md").fill("---\nname: greet\ndescription: Say hello.\n---\nWave.\n")
    confirm(page, "Save")
    expect(page.locator(".prose")).to_have_text("Wave.")
    press(page, "Delete")
    confirm(page, "Delete")
    expect(page.get_by_role("region", name="All skills").get_by_role("link")).to_have_text(["order-status"])


def test_a_fact_is_added_found_and_forgotten(page):
    page.visit("memory")
    press(page, "Add a fact")
    page.get_by_label("Fact", exact=True).fill("The kettle leaks.")
    confirm(page, "Add")
    page.get_by_label("Search memory").fill("kettles")
    expect(page.locator(".row .title")).to_have_text(["The kettle leaks."])
    press(page, "Forget: The kettle leaks.")
    confirm(page, "Forget")
    expect(page.get_by_text("Nothing matches")).to_be_visible()


def test_schedules_are_made_paused_and_deleted(page):
    page.expected.append("422")
    page.visit("schedules")
    press(page, "New schedule")
    page.get_by_label("Prompt").fill("Count the cups")
    page.get_by_label("Cron expression").fill("every day")
    press(page, "Create")
    expect(page.get_by_role("alert")).to_contain_text("cron")
    page.get_by_label("When").select_option("Once")
    page.get_by_label("Time", exact=True).fill("2099-03-04T05:06")
    confirm(page, "Create")
    line = page.locator(".row", has_text="Count the cups")
    expect(line).to_contain_text("Mar 4, 2099, 5:06")
    press(line, "Pause")
    expect(line.locator(".badge")).to_have_text("Paused")
    press(line, "Resume")
    expect(line.locator(".badge")).to_have_text("Active")
    press(line, "Delete: Count the cups")
    confirm(page, "Delete")
    expect(page.locator(".row")).to_have_count(1)


def test_a_wrong_address_says_so(page):
    page.expected.append("404")
    for route in ("runs/nothing", "constructor", "chat/nothing"):
        page.visit(route)
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text("Not found")


def test_the_scripted_model_withdraws_a_refund_when_told_never_mind_and_finishes_an_overtaken_one(page):
    answers = page.locator(".reply .prose")
    page.visit("chat?agent=assistant")
    say(page, "Refund order 12")
    expect(page.locator(".approval")).to_contain_text("$48.00")
    say(page, "Never mind the refund", turns=2)
    expect(answers).to_contain_text(["I have withdrawn that request"])
    expect(page.locator(".approval")).to_contain_text("Withdrawn")
    say(page, "Refund order 9")
    expect(page.locator(".approval").last).to_contain_text("$15.00")
    expect(page.get_by_label("Message", exact=True)).to_have_value("")
    say(page, "Remember that trays chip", turns=3)
    press(page, "Approve")
    expect(answers).to_contain_text(["withdrawn", "Order 9 is settled. Refunded $15.00.", "Noted."])
