"""OAuth, credentials for each caller, and the variables that a server's program gets."""

import asyncio
import json
import os
import stat
import urllib.request
import webbrowser
from pathlib import Path

import httpx
import pytest

from backstay import Caller, DefinitionError, NotAllowed, Runtime
from backstay.cli.config.files import user_file
from backstay.integrations.mcp import McpServer, McpService, OAuth
from backstay.stores import data_folder
from backstay.testing import call
from tests.cli import conftest as commands
from tests.cli.conftest import cli, model, project  # noqa: F401
from tests.integrations.mcp_secured import secured
from tests.integrations.test_mcp_client import _in_a_folder, agent_of, results, rt, unruly, used  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def remote():
    with secured() as server:
        yield server


def visit(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).close()


def sign_in(rt, remote, server, caller, person):
    remote.at_browser = person
    rt.service(McpService).sign_in(server, caller=caller, open_url=lambda url: asyncio.to_thread(visit, url))


def whoami(rt, server, caller):
    run = rt.run(agent_of(server, call("s__whoami")), "go", caller=caller)
    return results(rt, run)[0].text if run.status == "completed" else run.message


@pytest.mark.long
def test_each_caller_signs_in_for_themselves_and_stays_signed_in_after_a_restart(store, remote):
    server = McpServer("s", url=remote.url, oauth=True)
    namesake = Caller("ann", tenant="other")
    with Runtime(store) as rt:
        assert "backstay login s" in whoami(rt, server, "ann")
        sign_in(rt, remote, server, "ann", "Ann")
        sign_in(rt, remote, server, "bob", "Bob")
        assert whoami(rt, server, "ann") == "Ann with [redacted]"
    with Runtime(store) as rt:
        assert [whoami(rt, server, each)[:3] for each in ("bob", "ann")] == ["Bob", "Ann"]
        assert all("must sign in" in whoami(rt, server, each) for each in (namesake, "eve", None))
        with pytest.raises(NotAllowed):
            rt.as_caller("eve").service(McpService).sign_out(server, caller="ann")
    assert all(len(people) == 1 for people in remote.sessions.values())


def test_tokens_are_refreshed_and_are_in_no_file(tmp_path, remote, caplog):
    server = McpServer("s", url=remote.url, oauth=True)
    with Runtime(tmp_path / "a.db") as rt:
        sign_in(rt, remote, server, "ann", "Ann")
        assert whoami(rt, server, "ann").startswith("Ann")
        remote.access.clear()
        assert whoami(rt, server, "ann") == "Ann with [redacted]"
        assert [each["grant_type"] for each in remote.grants] == ["authorization_code", "refresh_token"]
        remote.access.clear()
        remote.refresh.clear()
        assert "must sign in" in whoami(rt, server, "ann") and remote.calls == ["Ann", "Ann"]
    kept = b"".join(each.read_bytes() for each in tmp_path.glob("a.db*") if each.is_file()) + caplog.text.encode()
    assert b"Ann with" in kept and not any(token.encode() in kept for token in remote.issued)
    assert stat.S_IMODE((data_folder() / "credentials.key").stat().st_mode) == 0o600


def test_signing_out_and_erasing_remove_one_callers_tokens(rt, remote):
    server, service = McpServer("s", url=remote.url, oauth=True), rt.service(McpService)
    for name in ("ann", "bob", "eve"):
        sign_in(rt, remote, server, name, name)
    assert whoami(rt, server, "ann").startswith("ann")
    assert service.sign_out(server, caller="ann") and "ann" not in remote.refresh.values()
    assert "must sign in" in whoami(rt, server, "ann")
    assert rt.erase("bob").removed["credentials"] >= 1
    assert [service.is_signed_in(server, caller=name) for name in ("ann", "bob", "eve")] == [False, False, True]


def test_a_web_app_finishes_a_sign_in_only_for_the_caller_who_began_it(rt, remote, monkeypatch):
    client = {"issuer": remote.origin, "client_id": "mine", "client_secret": "hush"}
    oauth = OAuth(**client, scopes=["read"], redirect_uri=f"{remote.origin}/back")
    server, ann = McpServer("s", url=remote.url, oauth=oauth), rt.as_caller("ann").service(McpService)
    back = httpx.get(ann.start_sign_in(server, session="tab"), trust_env=False).headers["location"]
    assert (remote.last_request["client_id"], remote.last_request["scope"]) == ("mine", "read")
    with pytest.raises(NotAllowed):
        rt.as_caller("eve").service(McpService).finish_sign_in(server, back, session="tab")
    ann.finish_sign_in(server, back, session="tab")
    assert whoami(rt, server, "ann").startswith("ann")
    monkeypatch.setenv("BACKSTAY_CREDENTIALS_KEY", "another machine's key, of enough length")
    assert not ann.is_signed_in(server)


def test_declining_in_the_browser_is_an_error(rt, remote):
    with pytest.raises(NotAllowed, match="Signing in to MCP server 's' failed"):
        sign_in(rt, remote, McpServer("s", url=remote.url, oauth=True), "ann", None)


def test_functions_give_each_caller_their_own_headers_and_variables(rt, remote):
    keys = {name: remote.issue(name)["access_token"] for name in ("ann", "bob")}

    async def headers(caller):
        return {"Authorization": f"Bearer {keys[caller.id]}"}

    server = McpServer("s", url=remote.url, headers=headers)
    assert [whoami(rt, server, name) for name in keys] == ["ann with [redacted]", "bob with [redacted]"]
    assert "no credentials for this caller" in whoami(rt, server, "eve")
    keys["ann"] = remote.issue("ann's new account")["access_token"]
    assert whoami(rt, server, "ann").startswith("ann's new account")
    assert all(len(people) == 1 for people in remote.sessions.values())
    local = unruly(env=lambda caller: {"WHO": caller.id})
    assert [json.loads(used(rt, local, call("s__env"), caller=name)[0].text)["WHO"] for name in keys] == [*keys]


@pytest.mark.parametrize(
    "settings",
    [
        {"oauth": True, "per": "all"},
        {"headers": dict, "per": "tenant"},
        {"oauth": True, "headers": {"authorization": "x"}},
    ],
)
def test_settings_that_would_mix_credentials_are_refused(settings):
    with pytest.raises(DefinitionError):
        McpServer("s", url="http://127.0.0.1/mcp", **settings)


def test_a_program_gets_the_proxy_and_certificate_variables(rt, monkeypatch):
    Path("company.pem").touch()
    own = {"HTTPS_PROXY": "http://127.0.0.1:9", "no_proxy": "a", "NODE_EXTRA_CA_CERTS": "company.pem", "OTHER": "b"}
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    got = json.loads(used(rt, unruly(env={"NO_PROXY": "mine"}), call("s__env"))[0].text)
    assert [got.get(name) for name in own] == ["http://127.0.0.1:9", None, os.path.abspath("company.pem"), None]


def test_the_terminal_agent_signs_in_and_out(cli, model, project, remote, monkeypatch):
    user_file().parent.mkdir(parents=True, exist_ok=True)
    servers = {"my tracker": {"url": remote.url, "autoApprove": ["whoami"]}}
    user_file().with_name("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    monkeypatch.setattr(webbrowser, "open", visit)
    assert cli("login").out.strip() == "my_tracker: not signed in"
    assert "my_tracker" in cli("login", "my_traker").err
    assert cli("login", "my tracker").code == 0
    model.script = [commands.call("my_tracker__whoami"), "Done."]
    assert cli("run", "Who am I?", *model.options).code == 0 and remote.calls == ["ann"]
    assert cli("logout", "my_tracker", "--json").json["revoked"]
    assert cli("login", "--json").json == {"my_tracker": False}
