"""`backstay serve` and `backstay users` as real processes: streams over sockets, signals and kills."""

import contextlib
import itertools
import socket

import httpx
import pytest

from backstay import Runtime
from tests.cli.conftest import call, cli, model, wall
from tests.server.desk import WORDS
from tests.server.serving import Served, events_in
from tests.waiting import until

__all__ = ["cli", "model", "wall"]


def start(client, prompt, agent="desk"):
    return f"/runs/{client.post('/runs', json={'agent': agent, 'prompt': prompt}).json()['id']}"


def events(client, run, after=""):
    return list(events_in(client.get(f"{run}/events", headers={"Last-Event-ID": str(after)}).text.splitlines()))


def entries(seen):
    return [each for each in seen if each.get("id")]


def shown(seen):
    """The text that a client has on screen."""
    text = ""
    for each in seen:
        if each["type"] in ("reset", "text_delta"):
            text = text + each["text"] if "text" in each else ""
    return text


def test_a_stream_resumes_across_a_kill_with_no_entry_missed_or_repeated(served, tmp_path):
    with served.client() as client:
        run, seen = start(client, f"slowly {tmp_path}/go"), []
        with pytest.raises(httpx.TransportError), client.stream("GET", f"{run}/events") as response:
            for event in events_in(response.iter_lines()):
                seen.append(event)
                if shown(seen).startswith("word0 word1"):
                    served.kill()
        (tmp_path / "go").touch()
        served.start()
        seen += events(client, run, entries(seen)[-1]["id"])
        whole = entries(events(client, run))
        assert entries(seen) == whole and seen[-1] == {"type": "end"}
        assert shown(seen) == whole[-1]["output"] == WORDS
        for place, entry in enumerate(whole, 1):
            assert entries(events(client, run, entry["id"])) == whole[place:]
        steps = client.get(f"{run}/timeline").json()["items"]
        assert [each["kind"] for each in steps] == ["message", "model", "crash", "resume", "model", "end"]
        assert [each["status"] for each in steps if each["kind"] == "model"] == ["interrupted", "ok"]


def test_a_dropped_client_cancels_nothing_and_one_that_reads_nothing_holds_up_neither_run_nor_sigterm(served, tmp_path):
    with served.client() as client, socket.socket() as stalled:
        dropped = start(client, f"slowly {tmp_path}/go")
        with client.stream("GET", f"{dropped}/events") as response:
            next(events_in(response.iter_lines()))

        flood = start(client, f"flood {tmp_path}/go")
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", served.port))
        head = f"GET /v1{flood}/events HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {served.token}\r\n\r\n"
        stalled.sendall(head.encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        (tmp_path / "go").touch()
        assert client.get(flood, params={"wait": 60}).json()["status"] == "completed"
        assert len(client.get(f"{flood}/events").content) > 8_000_000  # more than the sockets hold
        assert client.get(dropped, params={"wait": 60}).json()["output"] == WORDS
        assert served.stop() == 0
        assert "Traceback" not in served.log and "ERROR" not in served.log


def refuses_connections(served):
    try:
        httpx.get(f"{served.url}/v1/health")
    except httpx.TransportError:
        return True
    return False


def test_sigterm_ends_open_streams_lets_a_tool_finish_and_the_run_goes_on_later(served, tmp_path):
    with served.client() as client:
        run = start(client, f"hold {tmp_path}/go")
        with client.stream("GET", f"{run}/events") as response:
            stream = events_in(response.iter_lines())
            list(itertools.takewhile(lambda each: each["type"] != "call_started", stream))
            served.process.terminate()
            assert list(stream) == []
        until(lambda: refuses_connections(served))  # the server has stopped, and the runtime is closing
        assert served.process.poll() is None
        (tmp_path / "go").touch()
        assert served.process.wait(60) == 0 and "Traceback" not in served.log
        served.process.stdout.close()
        served.start()
        assert client.get(run, params={"wait": 60}).json()["output"] == "Done: It is there."
        kinds = [each["kind"] for each in client.get(f"{run}/timeline").json()["items"]]
        assert kinds.count("call") == 1 and "crash" not in kinds


@pytest.mark.long
def test_it_serves_the_built_in_agent_and_continues_a_commands_run_in_that_ones_folder(
    cli, model, wall, store, tmp_path
):
    model.script = [call("write_file", path="hello.txt", content="hi"), "Written."]
    for folder in (here := tmp_path / "here", there := tmp_path / "there"):
        folder.mkdir()
    options = [*model.options, "--store", store]
    with contextlib.chdir(there):
        cli("run", "Write it", "--approval", "always", *options)
    with Served(*options, cwd=here) as served, httpx.Client(headers={"X-Backstay-CSRF": "1"}) as browser:
        browser.base_url, browser.timeout = f"{served.url}/v1", 60
        assert served.url.startswith("http://127.0.0.1:") and browser.get("/agents").status_code == 401
        assert "text/html" in browser.get(served.link, follow_redirects=True).headers["Content-Type"]
        (asked,) = browser.get("/approvals").json()["items"]
        browser.post(f"/approvals/{asked['id']}/approve")
        assert browser.get(f"/runs/{asked['run']}", params={"wait": 60}).json()["output"] == "Written."
        assert [(folder / "hello.txt").exists() for folder in (here, there)] == [False, True]

        run = start(browser, "Write it", browser.get("/agents").json()["items"][0]["name"])
        ended = browser.get(run, params={"wait": 60}).json()
        assert (ended["output"], (here / "hello.txt").read_text()) == ("Written.", "hi")
        assert ended["usage"]["usd"] > 0
        assert served.stop() == 0


def test_the_command_gives_runs_their_context_and_a_client_cannot(store, tmp_path):
    (tmp_path / "shop.py").write_text(
        "from backstay import Agent\nfrom backstay.testing import ScriptedModel\n"
        "model = ScriptedModel(lambda request: request.instructions)\n"
        "agent = Agent('desk', model=model, context=dict[str, str], instructions=lambda run: run.context['shop'])"
    )
    options = ["--app", "shop:agent", "--store", store, "--context", '{"shop": "Tea House"}']
    with Served(*options, cwd=tmp_path) as served, httpx.Client(headers={"X-Backstay-CSRF": "1"}) as browser:
        browser.base_url, browser.timeout = f"{served.url}/v1", 60
        browser.get(served.link)
        assert browser.get(start(browser, "Where am I?"), params={"wait": 60}).json()["output"] == "Tea House"
        assert browser.post("/runs", json={"agent": "desk", "prompt": "x", "context": {}}).status_code == 422


def test_with_no_model_it_still_serves_the_store_and_a_taken_port_is_a_clear_error(cli, tmp_path):
    with Served("--allow-host", "agents.test", cwd=tmp_path) as served:
        assert "no agent to chat with" in served.log
        codes = [
            httpx.get(f"{served.url}/v1/me", headers={"Host": host}, timeout=60).status_code
            for host in ("agents.test", "b.test")
        ]
        assert codes == [401, 400]
        second = cli("serve", "--port", served.port)
        assert second.code == 2 and "Give another --host or --port" in second.err


def test_users_are_added_listed_linked_and_revoked_while_the_server_runs(cli, served, store):
    def users(*words):
        return cli("users", *words, "--store", store)

    token = users("add", "bea", "--tenant", "acme", "--role", "approver,finance").out.strip()
    with httpx.Client(base_url=f"{served.url}/v1", headers={"Authorization": f"Bearer {token}"}, timeout=60) as bea:
        assert bea.get("/me").json()["roles"] == ["approver", "finance"]
        assert users("list", "--json").json[-1]["tenant"] == "acme"
        assert httpx.get(users("link", "bea", "--tenant", "acme", "--url", served.url).out.strip(), timeout=60).cookies
        assert "without a tenant" in users("revoke", "bea").err
        assert users("revoke", "bea", "--tenant", "acme").code == 0
        assert bea.get("/me").status_code == 401
    with Runtime(store) as rt:
        assert "bea" not in [each.id for each in rt.users.list()]
