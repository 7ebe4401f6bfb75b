import re

import pytest
from playwright.sync_api import expect

from tests.server.web import lab
from tests.server.web.conftest import confirm, press, say, signed_in
from tests.server.web.lab import FIRST, SECOND


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "files").mkdir()
    with signed_in(browser, folder, "serve", "--app", f"{lab.__file__}:rt") as server:
        yield server


@pytest.fixture(autouse=True)
def new_chat(server, page):
    (server.folder / "go").unlink(missing_ok=True)
    (server.folder / "paid.txt").write_text("")
    page.visit("chat")
    expect(page.get_by_text("What needs doing?")).to_be_visible()


def paid(server):
    return (server.folder / "paid.txt").read_text().split()


def answers(page):
    return page.locator(".reply .prose")


def test_a_conversation_goes_on_and_is_the_same_after_a_reload(page):
    say(page, "think about it", turns=1)
    say(page, "pay 5", turns=2)
    say(page, "count", turns=3)
    for _ in range(2):
        expect(answers(page)).to_have_text(["Decided.", "The tool said: Paid 5.", "I have 7 messages."])
        expect(page.get_by_text("Weighing it up.")).to_be_hidden()
        page.get_by_text("Reasoning").first.click()
        expect(page.get_by_text("Weighing it up.")).to_be_visible()
        page.locator("summary", has_text="pay").click()
        expect(page.locator("details[open] pre").first).to_contain_text('"cents": 5')
        page.reload()


def test_a_reload_in_mid_answer_picks_up_where_it_was_and_keeps_the_draft(server, page):
    say(page, "slow")
    expect(answers(page)).to_contain_text("The first half")
    page.get_by_label("Message", exact=True).fill("half a thought")
    page.reload()
    expect(answers(page)).to_contain_text("The first half")
    expect(page.get_by_label("Message", exact=True)).to_have_value("half a thought")
    (server.folder / "go").touch()
    expect(answers(page)).to_have_text([FIRST + SECOND])
    expect(page.locator(".said")).to_have_text(["slow"])


def test_runs_outlive_a_kill_of_the_server_and_pay_once_or_ask_what_happened(server, page):
    page.expected.append("net::ERR_")
    shipping = {"agent": "lab", "prompt": "ship", "thread": "parcel"}
    assert page.request.post(f"{server.url}/v1/runs", data=shipping, headers={"X-Backstay-CSRF": "1"}).ok
    while not (server.folder / "shipping").exists():
        page.wait_for_timeout(20)
    say(page, "pay 500 slowly")
    press(page, "Approve")
    expect(answers(page)).to_contain_text("The first half")
    server.kill()
    offline = page.get_by_role("status").filter(has_text="The server cannot be reached")
    expect(offline).to_be_visible()
    (server.folder / "go").touch()
    server.start()
    expect(page.locator(".turn footer")).to_have_count(1)
    expect(answers(page)).to_have_text([FIRST + SECOND])
    expect(offline).to_be_hidden()
    assert paid(server) == ["500"]
    page.get_by_role("link", name="Timeline").last.click()
    expect(page.locator(".is-crash")).to_contain_text("The process died")
    expect(page.locator(".is-call")).to_have_count(1)
    page.visit("chat/parcel")
    expect(page.locator(".approval")).to_contain_text("Was cut off in ship")
    press(page, "It happened")
    expect(answers(page)).to_contain_text("The tool said")


def test_stop_keeps_what_was_said_and_the_thread_goes_on(page):
    say(page, "slow")
    expect(answers(page)).to_contain_text("The first half")
    press(page, "Stop")
    expect(page.get_by_text("Cancelled.", exact=True)).to_be_visible()
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    say(page, "echo next", turns=2)
    expect(answers(page)).to_have_text([FIRST, "next"])


def test_a_message_during_a_run_steers_it(server, page):
    say(page, "slow")
    expect(answers(page)).to_contain_text("The first half")
    say(page, "echo and this")
    expect(page.locator(".said")).to_have_count(2)
    (server.folder / "go").touch()
    expect(answers(page)).to_have_text([FIRST + SECOND, "and this"])
    expect(page.locator(".turn")).to_have_count(1)


def test_a_failed_run_says_why_and_resumes(server, page):
    say(page, "fail", turns=1)
    expect(page.locator(".notice.bad").first).to_contain_text("The model is down.")
    (server.folder / "go").touch()
    press(page, "Resume")
    expect(answers(page)).to_have_text(["Recovered."])


def test_a_run_that_has_spent_its_budget_is_resumed_with_a_larger_one(page):
    page.get_by_label("Agent", exact=True).select_option("thrifty")
    say(page, "pay 5", turns=1)
    press(page, "Resume")
    page.get_by_label("New budget, in steps").fill("3")
    confirm(page, "Resume")
    expect(answers(page)).to_have_text(["The tool said: Paid 5."])


def test_the_inbox_shows_exact_arguments_and_takes_an_edit(server, page):
    page.expected.append("422")
    big = 2**53 + 1
    say(page, f"pay {big} to \u202eevil")
    expect(page.get_by_role("link", name="Approvals")).to_contain_text("1")
    page.get_by_role("link", name="Approvals").click()
    expect(page.get_by_role("heading", name="Approvals")).to_be_visible()
    expect(page.locator(".approval pre")).to_contain_text(f'"cents": {big}')
    expect(page.locator(".approval pre")).to_contain_text("⟨U+202E⟩evil")
    press(page, "Edit")
    for wrong, why in (("{cents", "not valid JSON"), ('{"cents": "many"}', "cents")):
        page.get_by_label("Arguments").fill(wrong)
        press(page, "Approve with these")
        expect(page.get_by_role("alert")).to_contain_text(why)
    page.get_by_label("Arguments").fill(f'{{"cents": {big + 2}}}')
    confirm(page, "Approve with these")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    page.go_back()
    expect(answers(page)).to_contain_text(f"Paid {big + 2}.")
    assert paid(server) == [str(big + 2)]


def test_a_write_is_approved_by_its_diff_and_a_grant_covers_the_next_until_it_is_revoked(server, page):
    file = server.folder / "files" / "sign.txt"
    file.write_text("closed\n")
    page.get_by_label("Agent", exact=True).select_option("wary")
    say(page, "write sign.txt open")
    expect(page.locator(".approval").locator("del, ins")).to_have_text(["-closed", "+open"])
    page.get_by_label("Allow for the rest of the thread").check()
    press(page, "Approve")
    expect(page.locator(".turn footer")).to_contain_text("wary")
    say(page, "write sign.txt lunch", turns=2)
    assert file.read_text() == "lunch\n"
    press(page, "1 allowed")
    confirm(page, "Ask again")
    say(page, "write sign.txt gone")
    expect(page.locator(".approval ins").last).to_have_text("+gone")
    press(page, "Cancel this request")
    expect(page.locator(".turn footer")).to_have_count(3)


def test_a_long_thread_opens_at_its_end_and_shows_the_rest_when_asked(server, page):
    history = [{"role": ("user", "assistant")[n % 2], "content": f"line {n}"} for n in range(210)]
    made = page.request.post(f"{server.url}/v1/threads", data={"history": history}, headers={"X-Backstay-CSRF": "1"})
    page.visit(f"chat/{made.json()['id']}")
    expect(page.get_by_text("line 209")).to_be_in_viewport()
    expect(answers(page)).to_have_count(100)
    page.get_by_role("link", name="Show earlier messages").click()
    expect(answers(page)).to_have_count(105)


def test_a_denial_and_an_answer_reach_the_model(server, page):
    say(page, "pay 900")
    press(page, "Deny")
    page.get_by_label("Reason", exact=True).fill("Too dear.")
    confirm(page, "Deny")
    expect(answers(page)).to_contain_text("Too dear.")
    expect(page.locator(".turn footer")).to_have_count(1)
    say(page, "ask")
    press(page, "M")
    expect(answers(page).last).to_have_text(re.compile(r"said: .*\bM\b"))
    assert paid(server) == []


def test_an_attachment_is_read_and_goes_with_an_edited_turn(page):
    say(page, "echo one", turns=1)
    page.locator("input[type=file]").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"oolong"})
    say(page, "read it", turns=2)
    expect(answers(page).last).to_have_text("a.txt holds oolong")
    first = page.url
    page.get_by_role("button", name="Edit and retry").last.click()
    page.get_by_role("dialog").get_by_label("Message").fill("read it again")
    confirm(page, "Retry")
    expect(page.locator(".said p")).to_have_text(["echo one", "read it again"])
    expect(answers(page)).to_have_text(["one", "a.txt holds oolong"])
    page.goto(first)
    expect(page.locator(".said p")).to_have_text(["echo one", "read it"])


GIVE = """async (box, [type, name]) => {
    const [canvas, data] = [new OffscreenCanvas(40, 30), new DataTransfer()];
    canvas.getContext("2d").fillRect(0, 0, 40, 30);
    data.items.add(new File([await canvas.convertToBlob()], name));
    const how = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    box.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, how));
}"""


def test_pictures_are_pasted_or_dropped_and_need_no_words(page):
    for how in ("paste", "drop"):
        page.get_by_label("Message", exact=True).evaluate(GIVE, [how, f"{how}.png"])
    say(page, "", turns=1)
    for how in ("paste", "drop"):
        expect(page.get_by_alt_text(f"{how}.png")).to_have_js_property("naturalWidth", 40)


def test_a_written_file_can_be_mentioned_and_downloaded(page):
    say(page, "write menu.txt sencha", turns=1)
    press(page, "1 file")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download menu.txt").click()
    assert download.value.path().read_text() == "sencha\n"
    page.keyboard.press("Escape")
    page.get_by_label("Message", exact=True).fill("read @me")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message", exact=True)).to_have_value("read @menu.txt ")
    page.keyboard.press("Enter")
    expect(answers(page).last).to_have_text(re.compile("@menu.txt holds.*sencha", re.DOTALL))


def test_feedback_is_kept(page):
    say(page, "echo wrong", turns=1)
    press(page, "Bad answer")
    page.get_by_label("Correction").fill("Say right.")
    confirm(page, "Send feedback")
    page.reload()
    expect(page.get_by_role("button", name="Bad answer")).to_have_attribute("aria-pressed", "true")
    press(page, "Bad answer")
    expect(page.get_by_label("Correction")).to_have_value("Say right.")


def test_threads_are_searched_renamed_and_deleted(page):
    page.expected.append("404")  # The open chat looks for its thread once more.
    say(page, "echo a rare bergamot", turns=1)
    threads = page.get_by_role("navigation", name="Threads").get_by_role("link")
    page.get_by_label("Search threads").fill("bergamot")
    expect(threads).to_have_text(["echo a rare bergamot"])
    press(page, "Rename echo a rare bergamot")
    page.get_by_label("Title").fill("Bergamot <b>notes</b>")
    confirm(page, "Rename")
    expect(page.get_by_role("heading", level=1)).to_have_text("Bergamot <b>notes</b>")
    press(page, "Delete Bergamot <b>notes</b>")
    confirm(page, "Delete")
    expect(page.get_by_text("No thread matches.")).to_be_visible()
    expect(page.get_by_text("What needs doing?")).to_be_visible()
    page.get_by_label("Search threads").fill("")  # the next test has the same tab
    expect(page.get_by_text("No thread matches.")).to_be_hidden()


def test_what_has_not_changed_keeps_the_focus_when_it_is_looked_up_again(page):
    say(page, "write kept.txt one", turns=1)
    say(page, "ask")
    for control, route in [("1 file", "**/grants?*"), ("Rename write kept.txt one", "**/v1/threads")]:
        page.get_by_role("button", name=control, exact=True).focus()
        for _ in range(2):  # by the second answer the first has been dealt with
            with page.expect_response(route):
                page.evaluate("import('./static/api.js').then(({ tell }) => tell('changed'))")
        assert page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent") == control
    press(page, "Cancel this request")
    expect(page.locator(".turn footer")).to_have_count(2)


def test_an_undo_shows_a_conflict_and_overwrites_only_when_told(server, page):
    file = server.folder / "files" / "price.txt"
    file.write_text("ten\n")
    say(page, "write price.txt five", turns=1)
    file.write_text("seven\n")
    page.get_by_role("link", name="Timeline").click()
    press(page, "Undo")
    expect(page.get_by_role("region", name="Conflicts")).to_contain_text("price.txt")
    press(page.get_by_role("dialog"), "Undo")
    assert page.get_by_role("dialog").is_visible() and file.read_text() == "seven\n"
    page.get_by_label("Overwrite it").check()
    confirm(page, "Undo")
    assert file.read_text() == "ten\n"


def test_rewind_and_fork_keep_only_the_earlier_turns(page):
    say(page, "echo one", turns=1)
    say(page, "echo two", turns=2)
    thread = page.url
    page.get_by_role("link", name="Timeline").last.click()
    press(page, "Fork")
    expect(answers(page)).to_have_text(["one"])
    assert page.url != thread
    page.go_back()
    press(page, "Rewind")
    confirm(page, "Rewind")
    page.get_by_role("link", name="Open the chat").click()
    expect(answers(page)).to_have_text(["one"])
    assert page.url == thread


def test_hostile_markdown_stays_inert(server, page):
    """The other origin is this test's own server under another name; the `page` fixture fails on any request to it."""
    other = f"http://localhost:{server.port}"
    hostile = [
        "<script>window.hit = 1</script>",
        f'<img src="{other}/a.png" onerror="window.hit = 1">',
        f"![secret]({other}/b.png?key=1) ![local](v1/me) ![inline](data:image/svg+xml,x)",
        "[a](javascript:window.hit=1) [b](JaVaScRiPt:window.hit=1) [c](data:text/html,x) [d](v1/sign-in)",
        f'[e]({other}/"onmouseover="window.hit=1)',
        f"<style>@import '{other}/c.css'</style><iframe src='{other}'></iframe><svg onload='window.hit = 1'>",
        '```"><img src=x>\n</code></pre><img src=x>\n```',
    ]
    say(page, "echo " + "\n\n".join(hostile), turns=1)
    expect(answers(page)).to_contain_text(hostile[0])
    expect(answers(page).locator("img, script, style, iframe, [onmouseover], svg:not(button svg)")).to_have_count(0)
    links = answers(page).locator("a").evaluate_all("links => links.map((a) => [a.protocol, a.rel])")
    assert {tuple(each) for each in links} == {("http:", "noopener noreferrer nofollow")}
    expect(page.get_by_role("link", name="Image: secret")).to_be_visible()
    page.get_by_role("link", name="Timeline").click()
    page.locator(".is-model summary").click()
    press(page, "What the model saw")
    expect(page.get_by_role("dialog")).to_contain_text(hostile[1])
    assert page.evaluate("window.hit") is None


def test_the_policy_stops_what_a_fault_in_the_app_would_let_through(server, page):
    page.expected += ["TrustedHTML", "Content Security Policy", "localhost"]
    assert (
        page.evaluate("() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.name } }")
        == "TypeError"
    )
    blocked = """(url) => new Promise((done) => {
        addEventListener("securitypolicyviolation", (event) => done(event.effectiveDirective));
        Object.assign(new Image(), { onload: () => done("loaded"), src: url });
    })"""
    assert page.evaluate(blocked, f"http://localhost:{server.port}/static/icon.svg") == "img-src"
