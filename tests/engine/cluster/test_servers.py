"""Two real servers and a worker, each as if on a machine of its own."""

import json
import subprocess
import sys

import httpx
import pytest

from backstay import Runtime
from tests.components import ROOT
from tests.engine.cluster import app


def serve(stack, store, token):
    command = [
        sys.executable,
        "-m",
        "backstay",
        "serve",
        "--port",
        "0",
        "--json",
        "--app",
        "tests.engine.cluster.app:runtime",
    ]
    process = stack.enter_context(subprocess.Popen([*command, "--store", store], cwd=ROOT, stdout=subprocess.PIPE))
    stack.callback(process.kill)
    url = json.loads(process.stdout.readline())["url"].rstrip("/")
    client = httpx.Client(base_url=f"{url}/v1", headers={"authorization": f"Bearer {token}"}, timeout=60)
    return stack.enter_context(client)


def events(response):
    return (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))


@pytest.mark.long
def test_an_approval_through_one_server_goes_on_in_a_worker_and_streams_from_another(store, crew, world):
    with Runtime(store, drive="none") as rt:
        token = rt.users.add("ann", roles=["admin"])
    deciding, streaming = (serve(crew, f"{store}&machine={name}", token) for name in "ab")
    (worker,) = crew.start([f"{store}&machine=c"])

    started = deciding.post("/runs", json={"agent": "clerk", "prompt": "seven refund charge"}).raise_for_status()
    run = f"/runs/{started.json()['id']}"
    with streaming.stream("GET", f"{run}/events") as response:
        last = max(event.get("id") or 0 for event in events(response))
    (approval,) = streaming.get(run).json()["approvals"]
    assert (approval["tool"], world.lines()) == ("refund", [])

    (trap := app.trap(world, worker.pid)).touch()
    deciding.post(f"/approvals/{approval['id']}/approve", json={}).raise_for_status()
    seen = []
    with streaming.stream("GET", f"{run}/events", params={"after": last}) as response:
        for event in events(response):
            seen.append(event)
            if event.get("tool") == "charge":  # the run cannot end before this has come, so the stream is live
                trap.unlink(missing_ok=True)
    assert world.lines("did") == [["did", f"seven/{tool}", str(worker.pid)] for tool in ("refund", "charge")]
    assert [event["tool"] for event in seen if event["type"] == "call_finished"] == ["refund", "charge"]
    assert (seen[-2]["status"], deciding.get(run).json()["output"]) == ("completed", "Finished seven.")
