"""Each example with no key, in a process as a user runs it, and with `--model` at a server of a provider's protocol."""

import asyncio
import csv
import json
import re
import runpy
import signal
import subprocess
import sys

import httpx
import pytest

from backstay import Runtime
from backstay.core.output import SUBMIT
from backstay.sandbox import probe_bubblewrap
from tests.components import ROOT, missing
from tests.models.server import Server, chat, chunk, sse


def command(name, *arguments):
    return [sys.executable, ROOT / "examples" / f"{name}.py", "--folder", "here", *arguments]


@pytest.fixture
def run(tmp_path):
    def run(*arguments, code=0):
        done = subprocess.run(command(*arguments), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def run_here(tmp_path, monkeypatch, capfd):
    """In this process, which saves starting Python."""

    def run(*arguments, code=0):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", list(map(str, command(*arguments)[1:])))
        with pytest.raises(SystemExit) as end:
            runpy.run_path(sys.argv[0], run_name="__main__")
            sys.exit(0)
        said = end.value.code if isinstance(end.value.code, str) else ""
        output = "".join(capfd.readouterr()) + said
        assert (1 if said else end.value.code or 0) == code, output
        return output

    return run


@pytest.fixture
def run_over_http(run_here, monkeypatch):
    async def over_http(answers, *arguments):
        async with Server(*answers) as server:
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            return await asyncio.to_thread(run_here, *arguments, "--model", "openai-chat:m")

    return over_http


@pytest.fixture
def walled():
    if not (probe := probe_bubblewrap()):
        missing(probe.reason)


def calls(tool, **arguments):
    function = {"name": tool, "arguments": json.dumps(arguments)}
    usage = {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
    return sse(chunk("tool_calls", tool_calls=[{"index": 0, "id": "x", "function": function}]), usage, "[DONE]")


def statuses(output):
    return re.findall(r"(?m)^Orders: .*'lamp', 'status': '(\w+)'", output)


async def test_support_takes_a_model(run_over_http):
    change = {"where": [{"column": "id", "value": 7}], "set": [{"column": "status", "value": "returned"}]}
    refund = [calls("transfer_to_billing"), calls("db_update", table="orders", **change)]
    output = await run_over_http([*refund, chat("Not yet."), chat("Sent back.")], "support")
    assert statuses(output) == ["returned"] and output.index("Billing: Not yet.") < output.index("Billing: Sent back.")


@pytest.mark.long
def test_served_support_lets_only_the_manager_approve_and_only_the_carrier_resolve(tmp_path):
    with subprocess.Popen(command("support", "--serve", "0"), cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            at = json.loads(server.stdout.readline())
            ann, manager, carrier = ({"authorization": f"Bearer {token}"} for token in at["tokens"].values())
            with httpx.Client(base_url=at["api"], headers={"x-backstay-csrf": "1"}, timeout=60) as api:
                asking = {"agent": "triage", "prompt": "My lamp came broken. Please refund order 7.", "run_id": "r"}
                assert api.post("/runs", json=asking).status_code == 401
                api.post("/runs", json=asking, headers=ann).raise_for_status()
                (approval,) = api.get("/runs/r?wait=50", headers=ann).json()["approvals"]
                path = f"/approvals/{approval['id']}/approve"
                assert [api.post(path, json={}, headers=who).status_code for who in (ann, manager)] == [403, 200]
                webhook = f"{at['url']}/carrier/claim-1"
                assert api.post(webhook, json={"paid": True}, headers=ann).status_code == 401
                assert api.post(webhook, json={"paid": "perhaps"}, headers=carrier).status_code == 422
                assert api.post(webhook, json={"paid": True}, headers=carrier).json() == "kept"
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_the_coder_mends_the_test_and_its_change_is_undone(run, walled, tmp_path):
    output = run("coder")
    assert output.index("FAIL") < output.index("PASS") and re.search(r"(?m)^-.*total \+ n", output)
    assert subprocess.run(["sh", "test.sh"], cwd=tmp_path / "here/project").returncode == 1


async def test_the_coder_takes_a_model_and_may_keep_its_change(run_over_http, walled, tmp_path):
    await run_over_http([calls("execute", command="sed -i 's/ - / + /' total.sh"), chat("Mended.")], "coder", "--keep")
    assert subprocess.run(["sh", "test.sh"], cwd=tmp_path / "here/project").returncode == 0


DIES_AT_THE_TWELFTH_REQUEST = """
import os, runpy, sys
from backstay.testing import ScriptedModel

ask = ScriptedModel.ask
ScriptedModel.ask = lambda model, *given: os.kill(os.getpid(), 9) if len(model.requests) >= 11 else ask(model, *given)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.long
def test_the_batch_survives_a_kill_and_keeps_to_its_limit(run_here, tmp_path):
    def progress():
        with Runtime(tmp_path / "here/agents.db", drive="none") as rt:
            return rt.usage(group="reviews")

    python, *words = command("batch", "--usd", "0.08")
    assert subprocess.run([python, "-c", DIES_AT_THE_TWELFTH_REQUEST, *words], cwd=tmp_path).returncode == -9
    assert "left (spend_limit)" in run_here("batch", "--usd", "0.08", code=1)
    assert 0.06 < progress().usd <= 0.08
    assert "100 of 100 labelled" in run_here("batch", "--usd", "1")
    assert 100 <= progress().steps <= 104  # only what was in flight at the kill is asked again
    rows = list(csv.reader((tmp_path / "here/labels.csv").read_text().splitlines()))
    assert len(rows) == 100 and all(("broken" in review) == (mood == "bad") for review, mood in rows)


async def test_the_batch_takes_a_model_and_a_file_as_people_save_it(run_over_http, tmp_path):
    (tmp_path / "in.txt").write_bytes("\ufeffTrès bien\r\n\r\nFine\r\n".encode())
    output = await run_over_http([calls(SUBMIT, mood="good")], "batch", "--reviews", "in.txt", "--price", "1", "10")
    assert "2 of 2 labelled, in 2 model calls, for $0.0004." in output
    assert (tmp_path / "here/labels.csv").read_text("utf-8").splitlines() == ["Très bien,good", "Fine,good"]


def test_a_missing_key_is_named(run_here):
    assert "ANTHROPIC_API_KEY" in run_here("support", "--model", "anthropic:claude-sonnet-4-5", code=1)
