"""What a page shows is what happens, also while someone else acts, and nothing that was typed is lost or leaked."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from playwright.sync_api import expect

from backstay import Runtime
from tests.server.web import lab
from tests.server.web.conftest import confirm, press, say, signed_in
from tests.server.web.test_accessibility import serious

__all__ = ["serious"]


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "files").mkdir()

    def add_users():
        with Runtime(folder / "store.db", drive="none") as rt:
            return {name: rt.users.add(name, roles=[role]) for name, role in (("bob", "member"), ("max", "admin"))}

    with ThreadPoolExecutor() as pool:  # Playwright has this thread's event loop.
        tokens = pool.submit(add_users).result()
    with signed_in(browser, folder, "serve", "--app", f"{lab.__file__}:rt") as server:
        server.tokens = tokens
        yield server


class Colleague:
    """Someone who acts through the API while the page is open."""

    def __init__(self, server, name):
        self.url, self.headers = f"{server.url}/v1", {"Authorization": f"Bearer {server.tokens[name]}"}

    def __call__(self, line, body=None, **params):
        method, path = line.split()
        answer = httpx.request(method, self.url + path, json=body, params=params, headers=self.headers, timeout=90)
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def run(self, prompt, **more):
        return self.settled(self("POST /runs", {"agent": "lab", "prompt": prompt, **more}))

    def settled(self, run):
        return self(f"GET /runs/{run['id']}", wait=60)


@pytest.fixture(scope="module")
def bob(server):
    return Colleague(server, "bob")


@pytest.fixture(scope="module")
def admin(server):
    return Colleague(server, "max")


@pytest.fixture(autouse=True)
def new_chat(server, page, admin):
    (server.folder / "go").unlink(missing_ok=True)
    (server.folder / "paid.txt").write_text("")
    page.visit("chat")
    expect(page.get_by_text("What needs doing?")).to_be_visible()
    yield
    page.unroute_all()
    for run in admin("GET /runs", status="waiting", everyone=True)["items"]:
        admin(f"POST /runs/{run['id']}/cancel")


def paid(server):
    return (server.folder / "paid.txt").read_text().split()


def answers(page):
    return page.locator(".reply .prose")


def box(page):
    return page.get_by_label("Message", exact=True)


def thread_of(page):
    return page.url.rpartition("/")[2]


def test_cards_keep_their_place_when_someone_else_decides_and_a_confirmation_names_the_call(server, page, bob, admin):
    runs = [bob.run(f"pay {cents}") for cents in (201, 202, 203)]
    page.visit("approvals")
    cards = page.locator(".approval")
    expect(cards).to_have_count(3)
    aimed = cards.nth(1).get_by_role("button", name="Approve").bounding_box()
    admin(f"POST /approvals/{runs[0]['approvals'][0]['id']}/deny", {"reason": "Paid already."})
    expect(cards.first).to_contain_text(re.compile("Denied.*by max.*Paid already."))
    assert cards.nth(1).get_by_role("button", name="Approve").bounding_box() == aimed
    page.mouse.click(aimed["x"] + 9, aimed["y"] + 9)
    expect(page.locator("#toasts")).to_contain_text("Approved: pay (cents: 202")
    bob.settled(runs[1])
    expect(page.locator(".approval:focus-within")).to_contain_text('cents": 202')
    assert paid(server) == ["202"]
    press(page, "Clear the decided ones")
    expect(cards).to_have_count(1)


PRESS_WHEN_HELD = """(button) => { new MutationObserver((_, observer) => {
    observer.disconnect();
    button.click();
    window.pressedWhileHeld = button.ariaDisabled === "true" && !button.ariaBusy;
}).observe(button, { attributeFilter: ["aria-disabled"] }) }"""


def test_an_approver_sees_the_request_and_later_words_and_a_card_that_they_move_takes_no_press(server, page, bob):
    run = bob.run("pay 300 for the teapot")
    page.visit("approvals")
    expect(page.locator(".approval")).to_contain_text("Requested by bobpay 300 for the teapot")
    page.get_by_role("button", name="Approve").evaluate(PRESS_WHEN_HELD)
    bob.run("echo only half of it broke", thread=run["thread"], if_busy="overtake")
    expect(page.locator(".approval")).to_contain_text("Said since by bobecho only half of it broke")
    expect(page.locator("html")).to_have_js_property("ownerDocument.defaultView.pressedWhileHeld", True)
    assert bob.settled(run)["status"] == "waiting"
    press(page, "Approve")
    expect(page.locator(".approval")).to_contain_text("Approved")


def test_an_edit_keeps_the_grant_refuses_null_and_is_shown_as_it_was_paid(server, page):
    say(page, "pay 900")
    page.get_by_label("Allow for the rest of the thread").check()
    press(page, "Edit")
    page.get_by_label("Arguments").fill("null")
    press(page, "Approve with these")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("must be a JSON object")
    page.get_by_label("Arguments").fill('{"cents": 450}')
    confirm(page, "Approve with these")
    expect(page.locator(".approval")).to_contain_text("Approved with changes")
    expect(page.locator(".approval pre")).to_contain_text('"cents": 450')
    expect(page.get_by_role("button", name="1 allowed")).to_be_visible()
    expect(page.locator(".approval:focus-within")).to_have_count(1)
    for _ in range(2):
        expect(page.locator(".turn footer")).to_have_count(1)
        expect(page.locator(".steps summary")).to_contain_text([re.compile(r"pay.*cents: 450.*Edited")])
        page.reload()
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator(":is(.is-approval, .is-call) summary")).to_contain_text(["cents: 450"] * 2)
    assert paid(server) == ["450"]


def test_the_chat_goes_on_while_a_call_waits_and_the_call_ends_in_its_own_place(server, page, admin):
    say(page, "pay 500")
    expect(page.get_by_role("log")).to_contain_text("lab waits for a decision: pay (cents: 500")
    say(page, "echo meanwhile", turns=1)
    expect(page.get_by_role("log")).to_have_text("lab answered: meanwhile")
    expect(page.get_by_role("button", name="1 earlier request still waiting")).to_be_visible()
    (approval,) = admin("GET /approvals")["items"]
    admin(f"POST /approvals/{approval['id']}/approve", {"args": {"cents": 250}})
    for _ in range(2):
        expect(page.locator(".turn footer")).to_have_count(2)
        expect(answers(page)).to_contain_text(["Paid 250.", "meanwhile"])
        expect(page.locator(".turn").first.locator("summary:visible")).to_have_text([re.compile("cents: 250.*Edited$")])
        page.reload()
    assert paid(server) == ["250"]


def test_waits_for_a_result_a_time_and_a_subagent_are_shown_for_what_they_are(page, serious):
    say(page, "claim parcel-7")
    expect(page.locator(".wait")).to_contain_text(re.compile("Waits for the result of claim.*within days"))
    say(page, "nap")
    expect(page.locator(".wait").nth(1)).to_contain_text("Sleeps until")
    expect(box(page)).to_have_value("")
    say(page, "delegate pay 700")
    expect(page.locator(".wait").nth(2)).to_contain_text("Waits for its subagent clerk")
    assert serious() == []
    press(page, "Give the result")
    page.get_by_label("Result", exact=True).fill("4200")
    confirm(page, "Give the result")
    expect(answers(page)).to_contain_text(["4200"])
    press(page, "Wake it now")
    press(page, "Approve")
    expect(page.locator(".turn footer")).to_have_count(3)
    expect(page.locator(".wait")).to_have_count(0)


def test_a_wait_for_a_client_shows_its_call_and_only_its_caller_is_offered_the_result(server, page, bob):
    tools = [{"name": "paint", "description": "Paint the page.", "schema": {"properties": {"colour": {}}}}]
    page.visit(f"runs/{bob.run('paint blue', client_tools=tools)['id']}")
    expect(page.locator(".wait")).to_contain_text("Waits for the app that started it to carry out paint")
    expect(page.get_by_role("button", name="Give the result")).to_have_count(0)
    body = {"agent": "lab", "prompt": "paint red", "client_tools": tools}
    started = page.request.post(f"{server.url}/v1/runs", data=body, headers={"X-Backstay-CSRF": "1"})
    assert started.ok, started.text()
    page.visit(f"chat/{started.json()['thread']}")
    expect(page.locator(".turn .wait")).to_contain_text("to carry out paint")
    page.locator(".wait").get_by_text("Arguments").click()
    expect(page.locator(".wait")).to_contain_text('"colour": "red"')
    say(page, "echo meanwhile", turns=1)
    press(page, "Give the result")
    page.get_by_label("Result", exact=True).fill("It is red.")
    confirm(page, "Give the result")
    expect(answers(page)).to_contain_text(["It is red.", "meanwhile"])
    expect(page.locator(".wait")).to_have_count(0)


def test_a_handoff_is_shown_and_the_thread_can_go_back_to_its_first_agent(page):
    say(page, "transfer", turns=1)
    for _ in range(2):
        expect(page.locator(".handoff")).to_have_text("Handed to billing")
        expect(page.get_by_label("Answered by")).to_have_value("billing")
        page.reload()
    say(page, "who", turns=2)
    page.get_by_label("Answered by").select_option("lab")
    say(page, "who", turns=3)
    expect(answers(page)).to_contain_text(["I am billing.", "I am lab."])


def test_a_workflow_shows_its_calls_and_its_output(page):
    page.get_by_label("Agent", exact=True).select_option("payroll")
    say(page, "60", turns=1)
    for _ in range(2):
        expect(page.locator(".steps summary")).to_contain_text(["cents: 60"])
        expect(page.locator(".turn")).to_contain_text(re.compile('"result": "Paid 60.".*workflow payroll', re.DOTALL))
        page.reload()


def test_a_retry_and_a_fork_keep_the_agent_model_and_skill_and_a_deleted_agent_is_not_replaced(page, admin):
    admin("PUT /skills/bow", {"text": "---\nname: bow\ndescription: Bow.\n---\nBow first.\n"})
    admin("PUT /agents/usher", {"skills": ["bow"]})
    page.reload()
    chosen = {"Agent": "usher", "Model": "terse", "Skill": "bow"}
    for label, value in chosen.items():
        page.get_by_label(label, exact=True).select_option(value)
    say(page, "echo one", turns=1)
    page.get_by_label("Model", exact=True).select_option("usual")
    page.get_by_label("Agent", exact=True).select_option("lab")
    press(page, "Edit and retry")
    confirm(page, "Retry")
    expect(page.locator(".versions")).to_contain_text("Version 2 of 2")
    expect(answers(page)).to_have_text(["Yes."])
    page.get_by_role("link", name="Previous version").click()
    expect(page.locator(".versions")).to_contain_text("Version 1 of 2")
    page.get_by_role("link", name="Timeline").click()
    press(page, "Fork")
    for label, value in chosen.items():
        expect(page.get_by_label(label, exact=True)).to_have_value(value)

    admin("DELETE /agents/usher")
    page.reload()
    expect(page.get_by_text("The agent usher is no longer available.")).to_be_visible()
    say(page, "who")
    expect(page.get_by_role("alert")).to_contain_text("was not sent")
    assert admin("GET /runs", thread=thread_of(page), everyone=True)["items"] == []
    page.get_by_label("Agent", exact=True).select_option("wary")
    press(page, "Send")
    expect(page.locator(".turn footer")).to_contain_text("wary")


def test_a_conflict_has_its_diff_and_author_and_the_preview_follows_choices_and_the_file(server, page, bob, serious):
    page.expected.append("409")
    file = server.folder / "files" / "tea.txt"
    file.write_text("ten\n")
    say(page, "write tea.txt five", turns=1)
    bob.run("write tea.txt seven")
    page.get_by_role("link", name="Timeline").click()
    press(page, "Undo")
    conflict, outcome = (page.get_by_role("region", name=name) for name in ("Conflicts", "Will change"))
    expect(conflict).to_contain_text("an agent working for bob, in write tea.txt seven")
    expect(conflict.locator("del, ins")).to_have_text(["-seven", "+ten"])
    page.get_by_label("Leave it as it is").check()
    expect(page.get_by_role("region", name="Will stay")).to_contain_text("tea.txt")
    page.get_by_label("Overwrite it").check()
    expect(outcome.locator("del, ins")).to_have_text(["-seven", "+ten"])
    assert serious() == []

    def change_first(route):
        if "expect" in route.request.post_data_json:
            file.write_text("eight\n")
        route.continue_()

    page.route("**/undo", change_first)
    press(page.get_by_role("dialog"), "Undo")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("the preview was out of date")
    page.unroute_all()
    expect(conflict.locator("del, ins")).to_have_text(["-eight", "+ten"])
    expect(page.get_by_label("Overwrite it")).not_to_be_checked()
    assert file.read_text() == "eight\n"
    page.get_by_label("Overwrite it").check()
    confirm(page, "Undo")
    assert file.read_text() == "ten\n"


def test_undo_redo_and_rewind_leave_marks_and_a_rewind_names_its_turns(page, admin):
    say(page, "write mark.txt one", turns=1)
    say(page, "echo two", turns=2)
    first = admin("GET /runs", thread=thread_of(page), everyone=True)["items"][-1]
    admin(f"POST /runs/{first['id']}/undo")
    expect(page.locator(".mark")).to_have_text([re.compile("Undone by max .*: mark.txt")])
    page.get_by_role("link", name="Timeline").first.click()
    press(page, "Redo")
    confirm(page, "Redo")
    press(page, "Rewind")
    turns = page.get_by_role("region", name="Turns that leave the conversation")
    expect(turns.locator("p")).to_have_text(["write mark.txt one", "echo two"])
    confirm(page, "Rewind")
    expect(page.locator(":is(.is-undo, .is-redo, .is-rewind)")).to_contain_text(["Undone by max", "Redone", "Rewound"])
    expect(page.get_by_role("button", name="Rewind")).to_have_count(0)
    expect(page.locator("main:focus-within")).to_have_count(1)
    page.get_by_role("link", name="Open the chat").click()
    expect(page.locator(".turn")).to_have_text([re.compile("mark.txt one Rewound"), re.compile("echo two Rewound")])
    page.visit("runs")
    expect(page.locator(".row", has_text="write mark.txt one")).to_contain_text("Rewound")


def test_neither_a_fork_of_anothers_run_nor_an_undo_of_a_payment_is_offered(page, bob):
    page.visit(f"runs/{bob.run('pay 5')['id']}")
    expect(page.get_by_role("region", name="Actions")).to_contain_text("pay")
    expect(page.get_by_role("main").get_by_role("button")).to_have_text(["Rewind"])


def test_a_stopped_answer_shows_its_reservation_as_a_bound_and_a_subagents_row_has_its_cost(page, admin):
    admin("PUT /agents/capped", {"budget": {"usd": 1}})
    page.visit("chat?agent=capped")
    expect(page.get_by_label("Agent", exact=True)).to_have_value("capped")
    say(page, "slow")
    expect(answers(page)).to_contain_text("The first half")
    press(page, "Stop")
    expect(page.locator(".turn footer .facts")).to_have_text(re.compile(r"^cappedup to \$[\d.]+ not reported$"))
    run = admin.run("delegate echo hello")
    page.visit(f"runs/{run['id']}")
    expect(page.locator(".is-call summary")).to_contain_text("$")
    rows = " ".join(page.locator(".timeline summary .facts > *").all_text_contents())
    total = run["usage"]["input_tokens"] + run["usage"]["output_tokens"]
    assert sum(int(each.replace(",", "")) for each in re.findall(r"([\d,]+) tokens?", rows)) == total


def test_a_draft_is_not_shown_to_the_next_person_in_the_tab(server, page):
    box(page).fill("a private thought")
    cookies = page.context.cookies()
    page.request.post(
        f"{server.url}/v1/session", data={"token": server.tokens["bob"]}, headers={"X-Backstay-CSRF": "1"}
    )
    try:
        page.reload()
        expect(page.locator("aside footer")).to_contain_text("bob")
        expect(box(page)).to_have_value("")
        assert "private" not in page.evaluate("JSON.stringify(sessionStorage)")
    finally:
        page.context.add_cookies(cookies)
        page.reload()


def test_a_message_waits_for_an_upload_that_fails_after_enter(page):
    page.expected.append("503")
    held = []
    page.route("**/uploads?*", lambda route: held.append(route))
    with page.expect_request("**/uploads?*"):
        page.locator("input[type=file]").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"tea"})
    say(page, "read it")
    held[0].fulfill(status=503, json={"error": "StoreError", "message": "The store is full."})
    expect(page.get_by_role("alert")).to_contain_text("not sent, because a.txt is not attached")
    expect(box(page)).to_have_value("read it")
    page.unroute_all()
    press(page, "Upload a.txt again")
    expect(page.locator(".composer .chip")).to_have_text("a.txt")
    page.reload()
    press(page, "Send")
    expect(answers(page)).to_have_text(["a.txt holds tea"])


def test_what_is_typed_while_a_new_chat_starts_stays_whole_in_that_chat(page):
    held = []
    page.route("**/v1/runs", lambda route: held.append(route))
    with page.expect_request("**/v1/runs"):
        say(page, "echo first")
    page.keyboard.type("echo sec")
    held[0].continue_()
    expect(page.locator(".turn footer")).to_have_count(1)
    page.keyboard.type("ond")
    page.reload()
    expect(box(page)).to_have_value("echo second")
    page.get_by_role("link", name="New chat").click()
    expect(page.get_by_text("What needs doing?")).to_be_visible()
    expect(box(page)).to_have_value("")


def test_escape_asks_before_it_drops_an_edited_message(page):
    say(page, "echo one", turns=1)
    press(page, "Edit and retry")
    page.get_by_role("dialog").get_by_label("Message").fill("echo a long rewrite")
    page.keyboard.press("Escape")
    press(page, "Keep editing")
    confirm(page, "Retry")
    expect(answers(page)).to_have_text(["a long rewrite"])


def test_a_message_to_a_thread_that_was_deleted_elsewhere_is_kept_and_makes_no_thread(page, admin):
    page.expected.append("404")
    say(page, "echo one", turns=1)
    thread = thread_of(page)

    def delete_first(route):
        admin(f"DELETE /threads/{thread}")
        route.continue_()

    page.route("**/v1/runs", delete_first, times=1)
    say(page, "echo two")
    expect(page.get_by_role("alert")).to_contain_text("was not sent")
    assert thread not in json.dumps(admin("GET /threads", everyone=True))
    press(page, "Go on in a new chat")
    expect(page.get_by_text("What needs doing?")).to_be_visible()
    expect(box(page)).to_have_value("echo two")


STREAM = """async ([text, size]) => {
    const [{ Prose }, { allParsed }] = await Promise.all(["markdown", "markup"].map((m) => import(`./static/${m}.js`)));
    const [streamed, whole, wait] = [new Prose(), new Prose(), setTimeout];
    let first;
    window.setTimeout = (call, ms) => (ms < 100 ? queueMicrotask(call) : wait(call, ms)); // Every piece is parsed.
    for (let at = 0; at < text.length; at += size) {
        streamed.append(text.slice(at, at + size));
        await new Promise((done) => wait(done));
        await allParsed();
        first ??= streamed.node.querySelector("h2");
    }
    window.setTimeout = wait;
    const shown = streamed.node.textContent;
    for (const each of [streamed, whole]) each.set(text);
    await allParsed();
    return { shown, kept: streamed.node.contains(first), html: [streamed, whole].map(({ node }) => node.innerHTML) };
}"""


@pytest.mark.parametrize(
    "body",
    ["A *paragraph* of [words](https://example.com/a).\n\n" * 600, "```text\n" + "a line of the listing\n" * 1400],
    ids=["many blocks", "one block"],
)
def test_a_streamed_answer_costs_a_multiple_of_its_length_and_ends_as_the_whole_does(page, body):
    text, sent = f"# Title\n\n{body}the end", []

    def count(request):
        if request.url.endswith("/markup"):
            sent.extend(len(each["text"]) for each in request.post_data_json["texts"])

    page.on("request", count)
    result = page.evaluate(STREAM, [text, 701])
    page.remove_listener("request", count)
    assert result["shown"].endswith("the end") and result["kept"]
    assert result["html"][0] == result["html"][1]
    assert sum(sent) < 9 * len(text)  # Parsing it all at each piece would send 22 times as much.


def test_markdown_and_code_become_nodes(page):
    say(page, "echo # A\n3. [b [c]](https://example.com/(d)) &amp;\ne\n\n|f|\n|-:|\n|1|\n\n```py\nif g: 1", turns=1)
    prose = answers(page)
    expect(prose.locator("h2, ol[start='3'] > li, td, .t-keyword")).to_have_text(["A", "b [c] &e", "1", "if"])
    expect(prose.get_by_role("link")).to_have_attribute("href", "https://example.com/(d)")
    expect(prose.locator("td")).to_have_css("text-align", "right")
