"""The pages that list and manage things. Ann and Eve are admins, each on a server process of her own."""

import contextlib
import os
import re

import pytest
from playwright.sync_api import expect

from backstay import Agent, Caller, Runtime
from tests.server.serving import ROOT, Served
from tests.server.web import office
from tests.server.web.conftest import confirm, press, watched

ANN, EVE, BOB = (Caller(name, [role], "acme") for name, role in (("ann", "admin"), ("eve", "admin"), ("bob", "member")))
LEAP_DAY = "0 9 29 2 *"
HAS_FOCUS = "document.activeElement !== document.body"
HAS_OPEN_STREAMS = "(count) => streams.filter((each) => each.readyState !== EventSource.CLOSED).length === count"
SET_HIDDEN = """(value) => {
    Object.defineProperty(document, "hidden", { value, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""
COUNT_STREAMS = """
    window.streams = [];
    window.EventSource = class extends EventSource {
        constructor(url) { super(url); streams.push(this); }
    };"""


def skill(version, name="wrap"):
    return f'---\nname: {name}\ndescription: Wraps.\nmetadata:\n  version: "{version}"\n---\nText of {version}.\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("office")


@pytest.fixture(scope="module")
def rt(folder):
    with Runtime(folder / "store.db", drive="own", **office.SETTINGS) as rt:
        for each in (ANN, EVE, BOB):
            rt.users.ensure(each)
        yield rt


@pytest.fixture(scope="module")
def tabs(browser, rt, folder):
    """The address of each admin's server, and her tab, which is in Auckland's time zone."""
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    with contextlib.ExitStack() as stack:
        found = {}
        for name in ("ann", "eve"):
            server = stack.enter_context(Served("--app", "tests.server.web.office:runtime", cwd=folder, env=env))
            context = stack.enter_context(browser.new_context(locale="en-US", timezone_id="Pacific/Auckland"))
            context.add_init_script(COUNT_STREAMS)
            assert context.request.get(f"{server.url}/v1/sign-in?code={rt.users.link(name, tenant='acme')}").ok
            found[name] = (context.new_page(), server.url)
        yield found


@pytest.fixture
def ann(tabs):
    with watched(*tabs["ann"]) as page:
        yield page


@pytest.fixture
def eve(tabs):
    with watched(*tabs["eve"]) as page:
        yield page


def open_page(page, route, heading):
    page.visit(route)
    expect(page.get_by_role("heading", name=heading, exact=True, level=1)).to_be_visible()


def row(page, text):
    return page.locator(".row", has_text=text)


def alert(page):
    return page.get_by_role("alert")


def discard(page):
    page.keyboard.press("Escape")
    press(page.get_by_role("alertdialog"), "Discard")
    expect(page.locator("dialog")).to_have_count(0)


def test_runs_appear_live_over_one_connection_and_back_keeps_the_search_and_the_place(ann, rt):
    open_page(ann, "runs", "Runs")
    waiting = rt.run(office.desk, "pay", caller=BOB)
    expect(row(ann, "bob").locator(".badge")).to_have_text("Waiting")
    expect(ann.get_by_role("link", name="Approvals")).to_contain_text("1")
    row(ann, "bob").get_by_role("link").focus()
    rt.cancel(waiting)
    expect(row(ann, "bob").locator(".badge")).to_have_text("Cancelled")
    expect(row(ann, "bob").get_by_role("link")).to_be_focused()
    ann.wait_for_function(HAS_OPEN_STREAMS, arg=1)
    ann.evaluate(SET_HIDDEN, True)
    ann.wait_for_function(HAS_OPEN_STREAMS, arg=0)
    rt.run(office.desk, "While she was away", caller=EVE)
    ann.evaluate(SET_HIDDEN, False)
    expect(row(ann, "While she was away")).to_be_visible()

    for number in range(55):
        rt.run(office.desk, f"Parcel {number:02}", caller=ANN)
    ann.get_by_label("Search runs").fill("parcel")
    ann.wait_for_url("**q=parcel")
    ann.get_by_label("Period").select_option("Last 7 days")
    expect(ann.locator(".row .title").first).to_have_text("Parcel 54")
    press(ann.get_by_role("main"), "Show more")
    expect(ann.locator(".row")).to_have_count(55)
    last = ann.get_by_role("main").get_by_role("link", name="Parcel 00")
    last.click()
    expect(ann.get_by_role("heading", name="Parcel 00")).to_be_visible()
    ann.go_back()
    expect(last).to_be_focused()
    expect(last).to_be_in_viewport()
    expect(ann.get_by_label("Search runs")).to_have_value("parcel")
    ann.get_by_label("Status").select_option("Cancelled")
    expect(ann.get_by_text("No run matches")).to_be_visible()


def test_two_edits_of_an_agent_are_combined_and_the_history_restores_one(ann, eve, rt):
    rt.agents.save("till", tools=["pay"], tenant="acme")
    for page in (ann, eve):
        open_page(page, "agents/till", "till")
    eve.get_by_role("checkbox", name="pay").uncheck()
    eve.get_by_label("Ask for approval").select_option("always")
    press(eve, "Save")
    expect(eve.get_by_text("Version 2. A run keeps")).to_be_visible()
    expect(eve.get_by_role("button", name="Save")).to_be_focused()

    ann.expected.append("409")
    ann.get_by_label("Instructions").fill("Mind the till.")
    press(ann, "Save")
    expect(alert(ann)).to_contain_text("eve saved version 2 while you were editing")
    assert rt.agents.get("till", tenant="acme").instructions == ""
    press(ann, "Save")
    expect(ann.get_by_text("Version 3. A run keeps")).to_be_visible()
    saved = rt.agents.get("till", tenant="acme")
    assert (saved.instructions, saved.tools, saved.approval) == ("Mind the till.", (), "always")

    expect(row(eve, "Current")).to_contain_text("by ann")
    expect(row(eve, "by eve")).to_contain_text("Tools removed: pay")
    press(eve, "Restore version 1")
    expect(eve.get_by_role("dialog")).to_contain_text("Tools added: pay")
    confirm(eve, "Restore")
    expect(eve.get_by_role("checkbox", name="pay")).to_be_checked()


def test_a_rollback_restores_what_it_showed_and_a_second_edit_of_a_skill_is_held_back(ann, eve, rt):
    for version in ("1", "1.1", "2", "3"):
        rt.skills.save("wrap", skill(version), tenant="acme")
    for page in (ann, eve):
        open_page(page, "skills/wrap", "wrap")
    press(eve, "Edit")
    eve.get_by_label("SKILL.md").fill(skill("4"))
    press(ann.locator(".row", has=ann.locator(".title", has_text="Version 1.1")), "Roll back")
    expect(ann.get_by_role("dialog")).to_contain_text("Text of 1.1.")
    confirm(ann, "Roll back")
    for page in (ann, eve):
        expect(page.locator(".prose")).to_have_text("Text of 1.1.")
    assert ann.evaluate(HAS_FOCUS)

    eve.expected.append("409")
    press(eve, "Save")
    expect(alert(eve)).to_contain_text("ann changed this skill while you were editing")
    expect(eve.get_by_role("dialog").locator("ins").last).to_have_text("+Text of 1.1.")
    expect(eve.get_by_label("SKILL.md")).to_have_value(skill("4"))
    confirm(eve, "Save")
    expect(ann.locator(".prose")).to_have_text("Text of 4.")


def test_escape_back_and_links_ask_before_they_drop_text(ann):
    question = ann.get_by_role("alertdialog")
    open_page(ann, "skills", "Skills")
    press(ann, "New skill")
    ann.keyboard.press("Escape")
    expect(ann.locator("dialog")).to_have_count(0)
    press(ann, "New skill")
    ann.get_by_label("SKILL.md").fill("An hour's work")
    for _ in range(3):
        ann.keyboard.press("Escape")
        expect(question).to_be_visible()
        ann.keyboard.press("Escape")
        expect(ann.locator("dialog")).to_have_count(1)
    expect(ann.get_by_label("SKILL.md")).to_have_value("An hour's work")
    discard(ann)
    expect(ann.get_by_role("button", name="New skill")).to_be_focused()

    open_page(ann, "agents?new=1", "New agent")
    ann.get_by_label("Instructions").fill("Another hour's")
    for leave in (ann.go_back, ann.get_by_role("link", name="Spend").click):
        leave()
        press(question, "Keep editing")
        ann.wait_for_url("**/agents?new=1")
        expect(ann.get_by_label("Instructions")).to_have_value("Another hour's")
    assert not ann.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")
    ann.get_by_role("link", name="Spend").click()
    press(question, "Discard")
    expect(ann.get_by_role("heading", name="Spend", exact=True)).to_be_visible()


def test_deleting_names_what_uses_it_and_the_history_brings_it_back(ann, rt):
    rt.skills.save("bows", skill("1", "bows"), tenant="acme")
    rt.agents.save("wrapper", skills=["bows"], tenant="acme")
    schedule = rt.schedules.add("wrapper", "Wrap the gifts", cron=LEAP_DAY, caller=BOB)
    for kind, name, restore in (("skills", "bows", "Roll back"), ("agents", "wrapper", "Restore")):
        open_page(ann, f"{kind}/{name}", name)
        press(ann, "Delete")
        for text in ("wrapper", "Wrap the gifts", "owned by bob"):
            expect(ann.get_by_role("dialog")).to_contain_text(text)
        confirm(ann, "Delete")
        ann.locator("summary", has_text=f"Deleted {kind}").click()
        ann.get_by_role("link", name=name, exact=True).click()
        expect(ann.get_by_text("was deleted.")).to_be_visible()
        ann.get_by_role("button", name=restore).click()
        confirm(ann, restore)
        expect(ann.get_by_role("button", name="Delete", exact=True)).to_be_visible()
    rt.schedules.remove(schedule)


def test_a_fact_needs_an_agent_with_a_memory_and_a_stale_edit_is_held_back(ann, rt):
    open_page(ann, "memory", "Memory")
    expect(ann.get_by_text("No agent here recalls facts")).to_be_visible()
    expect(ann.get_by_role("button", name="Add a fact")).to_have_count(0)
    open_page(ann, "agents?new=1", "New agent")
    ann.get_by_label("Name", exact=True).fill("recaller")
    ann.get_by_label("Remember across threads").check()
    press(ann, "Save")
    expect(ann.get_by_role("heading", name="recaller")).to_be_visible()

    open_page(ann, "memory", "Memory")
    press(ann, "Add a fact")
    expect(ann.get_by_label("For", exact=True).locator("option")).to_have_text(["recaller"])
    ann.get_by_label("Fact", exact=True).fill("The kettle leaks.")
    confirm(ann, "Add")
    press(ann, "Edit: The kettle leaks.")
    ann.get_by_label("Fact", exact=True).fill("The kettle drips.")
    (old,) = rt.as_caller(ANN).memory.list()
    rt.memory.add("The kettle is mended.", scope=old.scope, replaces=old)
    ann.expected.append("409")
    press(ann, "Save")
    expect(alert(ann)).to_contain_text("changed or forgotten meanwhile")
    discard(ann)
    expect(ann.locator(".row .title")).to_have_text(["The kettle is mended."])
    press(ann, "Forget: The kettle is mended.")
    confirm(ann, "Forget")
    expect(ann.get_by_text("Nothing is remembered yet")).to_be_visible()
    assert ann.evaluate(HAS_FOCUS)


def test_messages_speak_of_the_form(ann):
    ann.expected += ["422", "404"]
    open_page(ann, "skills", "Skills")
    press(ann, "New skill")
    for name, example in (("gift wrap", "gift-wrap"), ("..", "refunds"), ("A/B", "a-b")):
        ann.get_by_label("SKILL.md").fill(skill("1", name))
        press(ann, "Save")
        expect(alert(ann)).to_have_text(re.compile(f"^The name “{name}” cannot be used.*as in “{example}”.$"))
    discard(ann)

    open_page(ann, "schedules", "Schedules")
    press(ann, "New schedule")
    ann.get_by_label("Prompt").fill("Count the cups")
    ann.get_by_label("When").select_option("Once")
    ann.get_by_label("Time", exact=True).fill("2020-03-04T05:06")
    press(ann, "Create")
    expect(alert(ann)).to_have_text("2020-03-04 05:06 in Pacific/Auckland has passed. Choose a later time.")
    discard(ann)

    for route, noun in (("runs/run_0123456789abcdef", "run"), ("proposals/x", "proposal"), ("chat/x", "thread")):
        ann.visit(route)
        expect(alert(ann).locator("p")).to_have_text(re.compile(f"^This {noun} does not exist. It may"))
    for kind in ("skill", "agent"):
        ann.visit(f"{kind}s/absent")
        expect(alert(ann).locator("p")).to_have_text(f"There is no {kind} “absent”.")

    open_page(ann, "agents?new=1", "New agent")
    ann.get_by_label("Name", exact=True).fill("Front desk")
    press(ann, "Save")
    expect(alert(ann)).to_contain_text("as in “Front-desk”")
    expect(ann.get_by_label("Name", exact=True)).to_be_focused()
    ann.get_by_label("Name", exact=True).fill("")


def test_the_runtimes_refusals_lose_their_ids_and_their_python(ann, rt):
    ann.expected += ["405", "409", "422"]
    open_page(ann, "agents", "Agents")
    ended, waiting = (rt.run(office.desk, prompt, caller=ANN) for prompt in ("hello", "pay"))
    send = """([method, route, body]) => import("./static/api.js")
        .then((api) => api[method](route, body)).catch((error) => error.message)"""
    for request, message in [
        (["post", f"/runs/{ended.id}/messages", {"text": "x"}], "This run has ended."),
        (
            ["remove", f"/threads/{waiting.thread}"],
            "This thread is busy with a run. Cancel that, or wait for it, first.",
        ),
        (["put", "/skills", {}], "That cannot be done here. Reload the page, and try again."),
        (["patch", f"/threads/{ended.thread}", {"title": ""}], "Check the title. It should have at least 1 character."),
    ]:
        assert ann.evaluate(send, request) == message
    rt.cancel(waiting)


def test_a_schedule_shows_its_owner_who_alone_can_edit_it(ann, eve, rt):
    made = rt.schedules.add("desk", "Count the trays", at="2099-03-04 05:06", tz="Europe/Paris", caller=ANN)
    for page in (ann, eve):
        open_page(page, "schedules", "Schedules")
    expect(row(eve, "owned by ann")).to_contain_text("Mar 4, 2099, 5:06 PM")
    expect(eve.get_by_role("button", name="Edit")).to_have_count(0)
    press(eve, "Pause")
    expect(eve.get_by_role("button", name="Resume")).to_be_focused()
    expect(row(ann, "owned by you").locator(".badge")).to_have_text("Paused")

    press(ann, "Edit: Count the trays")
    ann.get_by_label("Prompt").fill("Count the spoons")
    rt.schedules.add("desk", "Count the forks", cron=LEAP_DAY, caller=ANN, id=made.id, replaces=made.digest)
    ann.expected.append("409")
    press(ann, "Save")
    expect(ann.get_by_role("dialog")).to_contain_text("Count the forks")
    confirm(ann, "Save")
    expect(row(eve, "Count the spoons").locator(".badge")).to_have_text("Paused")
    assert rt.schedules.get(made).at == made.at


def test_spend_has_today_and_each_persons_limit_and_its_parts_add_up(ann, rt):
    open_page(ann, "spend", "Spend")
    ann.get_by_label("Period").select_option("Today")
    expect(ann.get_by_role("region", name="By day")).to_have_count(0)
    ann.get_by_label("Period").select_option("Last 7 days")
    for name in ("cy", "di", "ed"):
        rt.add_usage(agent=f"of-{name}", model="m", caller=Caller(name, tenant="acme"), usd=1.004)
    expect(ann.get_by_role("region", name="By person")).to_contain_text("ed$1.0")
    expect(ann.get_by_role("meter", name="ed, in all")).to_have_attribute("aria-valuetext", "$1.00 of $5.00")
    cost = ann.locator(".stats dd").first.inner_text()
    for title in ("By agent", "By model", "By person"):
        *parts, total = re.findall(r"\$[\d.]+", ann.get_by_role("region", name=title).inner_text())
        assert total == cost == f"${sum(float(each[1:]) for each in parts):.2f}"


def test_an_admin_adds_a_user_who_signs_in_and_is_removed(ann, eve, browser, rt):
    for page in (ann, eve):
        open_page(page, "users", "Users")
    press(ann, "Add a user")
    ann.get_by_label("Name", exact=True).fill("Flo Ng")
    press(ann, "Add")
    link = ann.get_by_role("textbox", name="Link").input_value()
    confirm(ann, "Close")
    with browser.new_context() as context:
        flo = context.new_page()
        flo.goto(link)
        expect(flo.locator("aside footer")).to_contain_text("Flo Ng")
        expect(flo.get_by_role("link", name=re.compile("Users|Queue"))).to_have_count(0)

        for page, role in ((ann, "approver"), (eve, "viewer")):
            press(page, "Change the roles of Flo Ng")
            page.get_by_label("Role", exact=True).select_option(role)
        confirm(eve, "Save")
        ann.expected.append("409")
        press(ann, "Save")
        expect(alert(ann)).to_contain_text("They are now: viewer.")
        confirm(ann, "Cancel")
        press(eve, "Remove Flo Ng")
        confirm(eve, "Remove")
        expect(row(ann, "Flo Ng")).to_have_count(0)
        flo.reload()
        expect(flo.get_by_role("heading", name="Sign in to Backstay")).to_be_visible()


def test_the_queue_shows_what_no_worker_takes(ann, folder):
    open_page(ann, "queue", "Queue")
    with Runtime(folder / "store.db", drive="none") as elsewhere:
        run = elsewhere.start(Agent("absent", model=office.model), "Anyone there?", caller=BOB)
        expect(ann.get_by_role("region", name="Waiting now")).to_contain_text("A worker for: absent")
        ann.get_by_role("link", name="1 queued").click()
        expect(ann.locator(".row .title")).to_have_text(["Anyone there?"])
        elsewhere.cancel(run)
