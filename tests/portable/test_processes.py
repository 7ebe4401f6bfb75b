"""The demo, the server and MCP as real processes, which are killed."""

import contextlib
import json
import os
import subprocess
import sys

import httpx
import psutil
from mcp import Client, StdioServerParameters

from backstay import Runtime
from tests.components import ROOT
from tests.portable.world import is_gone
from tests.waiting import PATIENCE, until

BACKSTAY = [sys.executable, "-m", "backstay"]
APP = ["--app", "tests.portable.app:runtime"]
HOST = """
import sys, time
from backstay import Agent, Runtime
from backstay.integrations.mcp import McpServer
from backstay.testing import ScriptedModel, call

def hold(request):
    print(ascii(request.messages[-1].text), flush=True)
    time.sleep(600)

server = McpServer("family", command=f'"{sys.executable}" "{sys.argv[2]}"', connect_timeout=250)
model = ScriptedModel([call("family__echo", text="\\u4e16"), hold])
with Runtime(sys.argv[1]) as rt:
    print(rt.run(Agent("host", model=model, tools=[server]), "Go"))
"""


@contextlib.contextmanager
def killed_afterwards(argv, **options):
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, cwd=ROOT, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_demo_kills_its_worker_and_pays_once(root):
    done = subprocess.run([*BACKSTAY, "demo"], stdin=subprocess.DEVNULL, capture_output=True, cwd=root)
    assert done.returncode == 0 and b"exactly once" in done.stdout, done.stderr
    assert done.stderr.decode().count("→ refund") == 1 and b"kept the person's" in done.stdout


def test_a_server_killed_during_a_write_leaves_a_run_that_goes_on_and_is_undone(root, store, monkeypatch):
    monkeypatch.setenv("BACKSTAY_TEST_FOLDER", str(root))
    (paid := root / "paid").touch()

    @contextlib.contextmanager
    def served():
        with (
            killed_afterwards([*BACKSTAY, "serve", *APP, "--store", store, "--port", "0", "--json"]) as process,
            httpx.Client(timeout=PATIENCE) as client,
        ):
            url, link = json.loads(process.stdout.readline()).values()
            client.get(link)
            client.base_url, client.headers["X-Backstay-CSRF"] = f"{url}/v1", "1"
            assert "javascript" in client.get(f"{url}/static/app.js").headers["content-type"]
            yield client

    with served() as client:
        run = client.post("/runs", json={"agent": "payer", "prompt": "Pay"}).json()["id"]
        until(lambda: paid.stat().st_size)
        with Runtime(store, drive="none") as rt:  # Opening the store must not take a live owner for dead.
            assert rt.get(run).status == "running"
    with served() as client:
        assert "interrupted" in client.get(f"/runs/{run}/events").text
        assert client.get(f"/runs/{run}").json()["output"] == "interrupted"
    assert paid.read_bytes() == b"once"
    with Runtime(store) as rt:
        assert rt.undo(run, force=True).reverted and paid.read_bytes() == b""


def test_a_stdio_server_answers_and_dies_with_its_children_when_its_host_is_killed(store):
    with killed_afterwards([sys.executable, "-c", HOST, store, ROOT / "tests" / "portable" / "mcp_server.py"]) as host:
        line = host.stdout.readline().decode()
        text, *pids = line.strip("'\r\n").split()
        assert text == "\\u4e16", line
        family = [psutil.Process(int(pid)) for pid in pids]
    assert len(family) == 2 and until(lambda: all(map(is_gone, family)))


async def test_the_official_client_runs_an_agent_over_stdio(store):
    words = [*BACKSTAY[1:], "mcp", *APP, "--store", str(store)]
    async with Client(
        StdioServerParameters(command=sys.executable, args=words, env=dict(os.environ), cwd=ROOT)
    ) as client:
        result = await client.call_tool("greeter", {"prompt": "Hi"})
    assert result.structured_content["output"] == "Grüße, 世界"
