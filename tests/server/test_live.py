"""`/v1/live`, over a socket. The changes are made by another process than the server."""

import contextlib
import json

import httpx

from backstay import Caller, Runtime
from tests.server import desk


class Stream:
    def __init__(self, response):
        assert response.status_code == 200, response.read()
        self._lines = response.iter_lines()

    def __iter__(self):
        for line in self._lines:
            if line.startswith("event: "):
                yield line[7:], json.loads(next(self._lines)[6:])

    def stamps(self, count):
        return {data["topic"]: data["stamp"] for _, (_, data) in zip(range(count), self, strict=False)}

    def until_run(self):
        """The events up to the next frame that has the run, and the run."""
        events = []
        for name, data in self:
            if name == "run":
                return events, data["state"]
            events.append(data["event"])
        raise AssertionError("The stream ended.")


@contextlib.contextmanager
def live(served, token, **params):
    headers = {"Authorization": f"Bearer {token}"}
    with httpx.stream("GET", f"{served.url}/v1/live", params=params, headers=headers, timeout=60) as response:
        yield Stream(response)


def test_a_stamp_changes_only_for_those_who_may_see_the_change(served, store, tmp_path):
    with Runtime(store, **desk.settings(tmp_path / "work")) as rt:
        bob = rt.users.add("bob")
        rival = rt.users.add("ann", tenant="rival", roles=["admin"])
        topics = ["threads", "approvals", "runs", "spend", "memory", "schedules", "proposals", "thread:t", "run:r"]

        def stamps(token):
            with live(served, token, topic=topics) as stream:
                return stream.stamps(len(topics))

        before = {token: stamps(token) for token in (bob, rival)}
        with live(served, served.token, topic=["runs"]) as stream:
            first = stream.stamps(1)
            cy = rt.as_caller(Caller("cy"))
            cy.run(cy.agents.load("desk"), "refund", thread="t", run_id="r")
            assert stream.stamps(1) != first
        cy.memory.add("Likes tea", scope="cy")
        cy.schedules.add("desk", "tick", cron="0 9 29 2 *")
        assert {token: stamps(token) for token in (bob, rival)} == before
        assert before[bob]["run:r"] == before[bob]["thread:t"] == "gone" != stamps(served.token)["run:r"]
        with live(served, bob, follow="0:r") as stream:
            assert list(stream) == [("gone", {"run": "r"})]


def test_a_run_is_followed_through_its_wait_with_each_event_once(served, store):
    with served.client() as client, Runtime(store, drive="none") as rt:
        run = client.post("/runs", json={"agent": "desk", "prompt": "refund"}).json()["id"]
        with live(served, served.token, follow=f"0:{run}") as stream:
            seen, state = stream.until_run()
            assert state["status"] == "waiting"
            rt.approve(state["approvals"][0]["id"], by="boss")
            while state["status"] != "completed":
                more, state = stream.until_run()
                seen += more
            assert list(stream) == []
        stored = [each.id for each in rt.events(run) if each.id]
        assert [each["id"] for each in seen if each.get("id")] == stored


async def test_an_unknown_topic_and_too_many_are_refused(ann):
    assert "Did you mean 'runs'?" in (await ann.get("/live?topic=run")).json()["message"]
    for params in ({"topic": ["runs"] * 21}, {"follow": "x"}):
        assert (await ann.get("/live", params=params)).status_code == 422
