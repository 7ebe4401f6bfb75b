"""Stated limits that no feature's own tests reach: the last size that is taken, and the first that is refused."""

import gzip

import pytest

from backstay import (
    Agent,
    AsyncRuntime,
    DefinitionError,
    Image,
    InvalidInput,
    Model,
    Runtime,
    Template,
    Templates,
    Undo,
)
from backstay.sandbox import Sandbox, execute, file_tools, local
from backstay.sql import Database, Table
from backstay.testing import call
from tests.engine.stage import parrot, results, scripted
from tests.models.server import Answer, Server
from tests.sql.world import World, cells, query

MIB = 2**20


@pytest.mark.parametrize(
    ("attempt", "most"),
    [
        (lambda rt, n: Image(b"GIF8".ljust(n)), 20 * MIB),
        (lambda rt, n: parrot("a" * n), 64),
        (lambda rt, n: Template("{{ x }}")(x="x" * n), 4_000_000),
        (lambda rt, n: rt.run(parrot(), "Go", caller="c" * n), 200),
        (lambda rt, n: rt.map(parrot(), ["Go"], concurrency=n), 10_000),
        (lambda rt, n: rt.memory.add("x" * n, scope="ann"), 100_000),
        (lambda rt, n: rt.schedules.add(parrot(), "x" * n, cron="@yearly"), 100_000),
    ],
    ids=["image", "name", "template", "caller", "concurrency", "memory", "schedule"],
)
def test_a_limit_is_exact_and_its_refusal_names_it(rt, attempt, most):
    attempt(rt, most)
    with pytest.raises((InvalidInput, DefinitionError), match=f"{most:,}|{most}|{most // MIB} MiB"):
        attempt(rt, most + 1)


def test_a_folder_holds_a_thousand_templates(tmp_path):
    for number in range(1000):
        (tmp_path / f"{number}.md").write_text("x")
    assert Templates(tmp_path)["999"]() == "x"
    (tmp_path / "more.md").write_text("x")
    with pytest.raises(DefinitionError, match="1,000"):
        Templates(tmp_path)


@pytest.fixture
def used(store, tmp_path):
    (tmp_path / "root").mkdir()
    with Runtime(store, resources={Sandbox: lambda run: local(tmp_path / "root")}, undo=Undo(files=False)) as rt:

        def use(name, **arguments):
            agent = scripted(call(name, **arguments), "Done", tools=[*file_tools, execute])
            return results(rt, rt.run(agent, "Go"))[0].text

        yield use


def test_the_file_tools_refuse_or_cut_what_is_past_their_limits(used, tmp_path):
    root = tmp_path / "root"
    (root / "full").write_bytes(b"a".ljust(16 * MIB))
    assert used("edit_file", path="full", old="a", new="b").startswith("Edited")
    assert used("edit_file", path="full", old="b", new="cc").startswith("too_large")
    (root / "many").write_text("a" * 100_001)
    assert "100,000" in used("edit_file", path="many", old="a", new="b", all=True)
    (root / "big.gif").write_bytes(b"GIF89a".ljust(20 * MIB + 1, b"\0"))
    assert used("read_file", path="big.gif").startswith("too_large")
    for number in range(998):
        (root / str(number)).touch()
    assert used("ls").endswith("[Only the first 1000 are shown. Use glob to find the others.]")
    assert used("read_file", path="a/" * 2049).startswith("invalid_path")
    assert used("glob", pattern="{a,b}" * 7).startswith("invalid_pattern")


def test_a_command_is_limited_in_size_and_time(used):
    assert used("execute", command="#".ljust(50_000), timeout=3600) == "[exit code 0]"
    assert "50,000" in used("execute", command="#".ljust(50_001))
    assert "3600" in used("execute", command="true", timeout=3601)


@pytest.mark.long
def test_a_query_is_limited_in_conditions_values_and_rows(rt, tmp_path):
    world = World(f"sqlite:///{tmp_path}/shop.db", rt)
    world.sql("CREATE TABLE notes (id INTEGER PRIMARY KEY, body text)")
    world.sql(
        "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 201) INSERT INTO notes SELECT i, '' FROM n"
    )
    db = Database(world.engine, [Table("notes", write=True, allow=["query", "delete"])])

    def among(count):
        return [{"column": "id", "op": "in", "value": [*range(count)]}]

    assert len(world.rows(db, "notes", where=among(500) * 20, limit=201)) == 200
    conditions, values = world.say(db, query("notes", where=among(1) * 21), query("notes", where=among(501)))
    assert "20" in conditions and "500" in values
    world.sql("UPDATE notes SET body = hex(zeroblob(8000001)) WHERE id = 1")
    assert "too large" in world.say(db, call("db_delete", table="notes", where=cells(id=1)))[0]
    assert world.sql("SELECT count(*) FROM notes") == [(201,)]
    world.engine.dispose()


async def test_a_compressed_reply_is_limited_by_what_it_comes_to(store):
    answer = Answer([gzip.compress(b"{".ljust(65 * MIB), 1)], headers={"content-encoding": "gzip"})
    async with Server(answer) as server, AsyncRuntime(store) as rt:
        run = await rt.run(Agent("a", model=Model("openai-chat:m", base_url=server.url)), "Go")
    assert "64 MiB" in run.message and len(server.requests) == 1
