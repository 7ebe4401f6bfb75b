"""The app inside a host's own, under a prefix, for people with different roles."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect

from backstay import Agent, Caller, Runtime, tool
from backstay.server import create_app
from backstay.testing import ScriptedModel, call
from tests.server.web.conftest import press, say, watched


@tool(approval=True)
def publish() -> str:
    """Publish the site."""
    return "Published."


def staff(request):
    name = request.cookies.get("staff")
    return Caller(name, ["approver"]) if name else None


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    agent = Agent("editor", model=ScriptedModel([call(publish), "It is live."]), tools=[publish])
    with Runtime(tmp_path_factory.mktemp("site") / "store.db", agents=[agent]) as rt:
        host, listener = FastAPI(), socket.create_server(("127.0.0.1", 0))
        host.mount("/tools/agents", create_app(rt))
        host.mount("/staff", create_app(rt, authenticate=staff))
        server = uvicorn.Server(uvicorn.Config(host, ws="none", log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield SimpleNamespace(rt=rt, url=f"http://127.0.0.1:{listener.getsockname()[1]}/tools/agents")
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def visitor(browser, site, role):
    with browser.new_context() as context, watched(context.new_page(), site.url) as page:
        page.expected.append("401")
        page.visit("chat")
        page.get_by_label("Token").fill(f" {site.rt.users.add(f'the-{role}', tenant='acme', roles=[role])} ")
        page.keyboard.press("Enter")
        expect(page.get_by_text(f"acme · {role}")).to_be_visible()
        yield page


def test_a_member_waits_for_an_approver_who_needs_only_the_keyboard(browser, site):
    with visitor(browser, site, "member") as member, visitor(browser, site, "approver") as approver:
        say(member, "Publish it")
        expect(member.get_by_text("It waits for someone who may approve it.")).to_be_visible()
        expect(member.get_by_role("button", name="Approve")).to_have_count(0)
        approver.visit("approvals")
        expect(approver.locator(".approval")).to_contain_text("for the-member")
        approver.keyboard.press("Tab")  # the arguments, which may need scrolling
        approver.keyboard.press("Tab")
        expect(approver.get_by_role("button", name="Approve")).to_be_focused()
        approver.keyboard.press("Enter")
        expect(member.locator(".reply .prose")).to_have_text("It is live.")


def test_with_the_hosts_own_sign_in_no_token_is_asked_for(browser, site):
    url = site.url.replace("tools/agents", "staff")
    with browser.new_context() as context, watched(context.new_page(), url) as page:
        page.expected.append("401")
        page.visit("chat")
        expect(page.get_by_role("alert")).to_contain_text("Sign in to the site")
        context.add_cookies([{"name": "staff", "value": "ann", "url": f"{url}/"}])
        press(page, "Try again")
        say(page, "Publish it")
        press(page, "Approve")
        expect(page.locator(".reply .prose")).to_have_text("It is live.")


def test_a_viewer_sees_empty_pages_with_nothing_to_change_and_signs_out(browser, site):
    with visitor(browser, site, "viewer") as page:
        for route, shown in {
            "chat": "Your role lets you read",
            "approvals": "Nothing waits for you",
            "runs": "No runs yet",
            "spend": "Nothing was spent",
            "memory": "Nothing is remembered yet",
            "skills": "No skills yet",
            "agents": "In code",
            "schedules": "No schedules yet",
        }.items():
            page.visit(route)
            expect(page.get_by_role("main")).to_contain_text(shown)
            expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
        press(page, "Sign out")
        page.get_by_label("Token").fill("bst_wrong")
        press(page, "Sign in")
        expect(page.get_by_role("alert")).to_contain_text("token")
