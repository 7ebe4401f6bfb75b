"""No route's work grows faster than its answer. Work is SQLite's instructions and the entries that are decoded."""

import contextlib
import sqlite3

import pytest

from backstay import Caller
from backstay.engine import slices
from backstay.journal import codec, ledger, runs
from backstay.journal.sqlite import SqliteConnection
from backstay.journal.store_tasks import StoreTask
from tests.server.conftest import furnish, on_both_stores

BOSS = Caller("boss", roles=["admin"], tenant="acme")
# The answer of these is the whole thread: it never outgrows the model's window here, so a prompt holds it all.
WHOLE = {"/threads/{thread}/export", "latest prompt"}


class Work:
    """Counts the instructions and the decoded entries of all jobs, and the most entries of any one job."""

    def __init__(self, monkeypatch):
        self.instructions = self.entries = self.most_at_once = 0
        attempt, decode = StoreTask.attempt, codec._decode

        def counted_attempt(job, db, fatal):
            before = self.entries
            db.set_progress_handler(self._tick, 10)
            try:
                return attempt(job, db, fatal)
            finally:
                db.set_progress_handler(None, 10)
                self.most_at_once = max(self.most_at_once, self.entries - before)

        def counted_decode(*arguments):
            self.entries += 1
            return decode(*arguments)

        monkeypatch.setattr(StoreTask, "attempt", counted_attempt)
        monkeypatch.setattr(codec, "_decode", counted_decode)

    def _tick(self):
        self.instructions += 10

    async def of(self, client, path):
        """Return the least work of two requests, since the runtime's own jobs may fall into one."""
        counts = []
        for _ in range(2):
            self.instructions = self.entries = 0
            response = await client.get(path)
            assert response.status_code == 200, (path, response.text)
            counts.append((self.instructions, self.entries))
        return min(counts)


async def lengthen(rt, thread, numbers):
    view = rt.as_caller(BOSS)
    desk = await view.agents.load("desk")
    for number in numbers:
        prompt = f"write file{number % 40}.txt {number}" if number % 4 == 1 else "hello"
        run = await view.run(desk, prompt, thread=thread)
        await view.memory.add(f"Fact {number}", scope=BOSS)
    return run


def add_other_tenant(store, numbers):
    """Index rows are all that a list reads, so this tenant's runs have no entries."""
    rival = Caller("boss", tenant="rival")
    with contextlib.closing(sqlite3.connect(store, timeout=60, factory=SqliteConnection)) as db, db:
        for number in numbers:
            id = f"rival~{number}"
            runs.put(db, runs.RunRecord(id, id, "desk", rival, "failed", "hello", 0, 0, 1, 1))
            payer = ledger.Payer(id, "rival", "boss", "desk", "desk", "")
            ledger.post(db, payer, ledger.Charge(ledger.SLOT, "model", "", ledger.Tally(steps=1)))
            db.execute(
                """INSERT INTO approvals (id, run, thread, root, tenant, status, asked)
                   VALUES (?, ?, ?, ?, 'rival', 'pending', 1)""",
                (id, id, id, id),
            )


def paths_of(app, ids):
    described = app.openapi()["paths"]
    routes = [
        path.removeprefix("/v1")
        for path in described
        if "get" in described[path] and path not in ("/v1/sign-in", "/v1/tracebacks")
    ]
    assert len(routes) > 30
    found = {route: route.format(**ids) + "?limit=3&path=a.txt" for route in routes}
    for extra in ("/runs?everyone=true", "/runs?status=failed", "/threads?q=hello", "/usage?everyone=true"):
        found[extra] = f"{extra}&limit=3"
    found["older messages"] = f"/threads/{ids['thread']}/messages?limit=3&cursor=20"
    return found


def grown(before, after):
    """A binary search may take a few more steps, and a small count may double by chance."""
    return {
        name: (before[name], after[name])
        for name in before
        if after[name][0] > 2 * before[name][0] + 500 or after[name][1] > 2 * before[name][1] + 10
    }


@pytest.mark.long
async def test_no_route_grows_with_a_long_thread_or_with_another_tenant(rt, app, boss, store, monkeypatch):
    ids = await furnish(rt, boss)
    paths = paths_of(app, ids)
    for _ in range(4):  # enough to fill a page of a search
        await boss.run("hello")
    latest = await lengthen(rt, ids["thread"], range(16))
    add_other_tenant(store, range(200))
    work = Work(monkeypatch)

    async def measure():
        of_latest = {f"latest {route}": f"/runs/{latest.id}/{route}" for route in ("prompt", "timeline", "events")}
        return {name: await work.of(boss, path) for name, path in (paths | of_latest).items()}

    small = await measure()
    add_other_tenant(store, range(200, 2000))
    assert grown(small, await measure()) == {}

    latest = await lengthen(rt, ids["thread"], range(16, 160))
    for _ in range(4):
        await boss.run("hello")
    work.most_at_once = 0
    growing = grown(small, await measure())
    # A total of spend is a sum over the runs of the caller or the tenant in its span.
    assert {name for name in growing if not name.startswith(("/usage", "/status", "/metrics"))} == WHOLE, growing
    await rt.messages(ids["thread"])
    assert work.most_at_once < 2 * slices.SLICE < work.entries


@on_both_stores
@pytest.mark.parametrize("limit", [1, 50])
async def test_the_pages_of_a_threads_files_have_each_file_as_it_was_last_left(rt, boss, limit):
    deep = "/".join(["d" * 100] * 4)
    first = await boss.run("write b.txt one")
    thread = first["thread"]
    prompts = ["write a.txt one", "write b.txt two", "write c.txt one", f"write {deep}/x 1", f"write {deep}/y 1"]
    made = [await boss.run(prompt, thread=thread) for prompt in prompts]
    for undone in made[1:3]:
        await boss.ok(f"POST /runs/{undone['id']}/undo")
    files = await boss.items(f"/threads/{thread}/files", limit=limit)
    assert [(each["path"], each["run"]) for each in files] == [
        ("a.txt", made[0]["id"]),
        ("b.txt", first["id"]),
        (f"{deep}/x", made[3]["id"]),
        (f"{deep}/y", made[4]["id"]),
    ]
    assert (await boss.get(f"/threads/{thread}/file", params={"path": "b.txt"})).text == "one"
