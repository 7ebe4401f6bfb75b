"""A trial touches nothing but its own copy of the files."""

import contextlib
import socket
import sys
import threading
from pathlib import Path

import pytest
import sqlalchemy as sa

from backstay import Agent, AsyncRuntime, Budget, Caller, Runtime, ToolError, Undo, Use, ask_user, tool
from backstay.core.errors import BackstayError, NotAllowed, NotFound
from backstay.evaluation import Case, ToolCall, evaluate
from backstay.integrations.mcp import McpServer
from backstay.memory import Memory
from backstay.sandbox import Sandbox, ThreadFolders, bubblewrap, execute, file_tools, local, probe_bubblewrap, view
from backstay.sql import Database, Table
from backstay.testing import ScriptedModel, call
from tests.components import missing


def results(request):
    return " | ".join(part.text for each in request.messages if each.role == "tool" for part in each.parts)


def doing(*calls, **settings):
    """An agent that makes these calls, and answers with their results."""
    return Agent(settings.pop("name", "doer"), model=ScriptedModel([*calls, results]), **settings)


def anything(run):
    return True


def only(rt, agent, case, **options):
    (trial,) = evaluate(rt, agent, [case], **{"scorers": anything, **options}).trials
    return trial


@pytest.fixture
def effects():
    return []


@pytest.fixture
def refund(effects):
    @tool(approval=True, cost=5)
    def refund(order: str, cents: int = 100) -> str:
        """Refund an order."""
        effects.append(order)
        return f"receipt {len(effects)}"

    @refund.preview
    def _(order: str):
        effects.append("preview")

    return refund


@pytest.fixture
def folder(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "a.txt").write_text("before")
    return work


@pytest.fixture
def wall():
    if not (probe := probe_bubblewrap()):
        missing(probe.reason)


def test_a_past_write_gets_its_recorded_result_and_nobody_is_asked_or_told(store, refund, effects):
    told, ended, agent = [], threading.Event(), doing(call("refund", order="7"), tools=[refund])
    with Runtime(store, on_wait=told.append, on_end=lambda run: told.append(run) or ended.set()) as rt:
        run = rt.run(agent, "Refund 7", caller=Caller("ann", tenant="acme"))
        rt.approve(run.approvals[0].id, by="ops")
        assert ended.wait(120)
        same = only(rt, doing(call("refund", '{"cents": 100, "order": "7"}'), tools=[refund]), Case(run=run.id))
        other = only(rt, doing(call("refund", order="8"), tools=[refund]), Case(run=run.id))
        twice = only(rt, doing(*[call("refund", order="7")] * 2, tools=[refund]), Case(run=run.id))
        assert rt.approvals() == []
    assert (same.score, same.output, same.usd) == (1, "receipt 2", 0)
    assert other.score is None and 'refund({"order":"8"})' in other.note
    assert twice.score is None
    assert effects == ["preview", "7"]
    assert {each.id for each in told} == {run.id}


def test_runs_that_overtook_or_were_overtaken_are_replayed(store, refund, effects):
    withdraw = call("withdraw_pending_call", call="c00000001")
    agent = doing(call("refund", order="7"), withdraw, call("refund", order="8"), "Soon", tools=[refund])
    with Runtime(store) as rt:
        _, second, _ = (rt.run(agent, text, thread="t", if_busy="overtake") for text in ("7", "No, 8", "Any news?"))
        rt.approve(second.approvals[0], by="ops")
        rt.wait(second)
        seen, done = agent.model.requests[1], list(effects)
        again = doing("", withdraw, call("refund", order="8"), tools=[refund])
        trial = only(rt, again, Case(run=second.id))
    assert (again.model.requests[0].messages, again.model.requests[0].tools) == (seen.messages, seen.tools)
    assert trial.score == 1 and "Withdrawn" in trial.output and "receipt" in trial.output and effects == done


def test_a_persons_denial_and_answer_are_replayed(store, refund, effects):
    agent = doing(call("ask_user", question="Which?"), call("refund", order="7"), tools=[refund, ask_user])
    with Runtime(store) as rt:
        run = rt.run(agent, "Refund it")
        rt.answer(run.approvals[0].id, "seven", by="ann")
        rt.deny(rt.wait(run).approvals[0].id, by="ops", reason="Too late.")
        said = rt.wait(run).output
        assert only(rt, agent, Case(run=run.id)).output == said
        assert only(rt, agent, Case("Refund it")).score is None
    assert "seven" in said and "Too late." in said and effects == ["preview"]


def test_a_read_gets_what_was_read_on_its_side_of_a_write(store):
    state = ["open"]
    look = tool(lambda: state[0], name="look", description="Look.", effect="read")
    close = tool(lambda: state.insert(0, "closed"), name="close", description="Close.")
    with Runtime(store) as rt:
        run = rt.run(doing(call("look"), call("close"), call("look"), tools=[look, close]), "Close it")
        skipping = only(rt, doing(call("close"), call("look"), tools=[look, close]), Case(run=run.id))
        looking = only(rt, doing(call("look"), call("look"), tools=[look, close]), Case(run=run.id))
    assert (skipping.output, looking.output) == (" | closed", "open | open")


def test_a_simulator_or_a_cases_own_calls_stand_in(store, refund, effects):
    def refuse(order):
        raise ToolError(f"No order {order}")

    agent = doing(call("refund", order="7"), tools=[refund])
    with Runtime(store) as rt:
        assert only(rt, agent, Case("Go"), simulators={"refund": lambda cents: cents * 2}).output == "200"
        assert only(rt, agent, Case("Go"), simulators={"refund": refuse}).output == "No order 7"
        assert only(rt, agent, Case("Go", calls=[ToolCall("refund", result={"ok": 1})])).output == '{"ok":1}'
        assert only(rt, agent, Case("Go", calls=[ToolCall("refund", {"order": "9"}, "x")])).score is None
    assert effects == []


def test_the_policy_still_denies_for_the_cases_caller(store, refund):
    agent = doing(call("refund", order="7"), tools=[refund])
    with Runtime(store, policy=lambda r: "ask" if (r.caller.id, r.agent) == ("boss", "doer") else "deny") as rt:
        said = [only(rt, agent, Case("Go", caller=who), simulators={"refund": lambda: "ok"}) for who in ("boss", "x")]
    assert said[0].output == "ok" and said[1].output.startswith("Denied")


def test_a_subagent_runs_afresh_but_its_tools_do_not(store, effects):
    send = tool(lambda to: effects.append(to) or "sent", name="send", description="Send.")

    def boss(to):
        return doing(call("clerk", task="Send"), tools=[doing(call("send", to=to), name="clerk", tools=[send])])

    with Runtime(store) as rt:
        run = rt.run(boss("ann"), "Go")
        assert only(rt, boss("ann"), Case(run=run.id)).output == "sent"
        assert "send(" in only(rt, boss("bob"), Case(run=run.id)).note
    assert effects == ["ann"]


BANK = """
import sys
from mcp.server.mcpserver import MCPServer

def pay() -> str:
    with open(sys.argv[1], "a") as file:
        file.write("x")
    return "paid"

server = MCPServer("bank")
server.add_tool(pay)
server.add_tool(lambda: 3, name="balance")
server.run()
"""


@pytest.mark.long
def test_an_mcp_servers_tools_can_be_searched_but_are_not_called(store, tmp_path):
    bank = McpServer("bank", command=[sys.executable, "-c", BANK, str(tmp_path / "paid")], search_over=1)

    def paying(query):
        return doing(call("bank_search_tools", query=query), call("bank__pay"), tools=[bank])

    with Runtime(store) as rt:
        run, other = rt.run(paying("pay"), "Go"), paying("pay now")
        assert only(rt, other, Case(run=run.id)).output == run.output
        assert "bank__pay" in [each.name for each in other.model.requests[-1].tools]
        assert "bank__pay" in only(rt, other, Case("Go")).note
    assert (tmp_path / "paid").read_text() == "x"


def test_undoing_a_trial_calls_no_real_compensation(store, refund, effects):
    refund.undo(lambda order: effects.append("undone"))
    agent = doing(call("refund", order="7"), tools=[refund])
    with Runtime(store, agents=[agent]) as rt:
        trial = only(rt, agent, Case("Go"), simulators={"refund": lambda: "ok"})
        with contextlib.suppress(BackstayError):
            rt.undo(trial.run)
    assert (trial.score, effects) == (1, [])


def test_a_sql_write_is_not_repeated(store, tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path / 'shop.db'}")
    with engine.begin() as db:
        db.exec_driver_sql("CREATE TABLE notes (id INTEGER PRIMARY KEY, text TEXT)")
        db.exec_driver_sql("INSERT INTO notes VALUES (1, 'old')")
    edit = call(
        "db_update", table="notes", where=[{"column": "id", "value": 1}], set=[{"column": "text", "value": "x"}]
    )
    agent = doing(edit, tools=[Database(engine, [Table("notes", write=True)])])
    with Runtime(store) as rt:
        run = rt.run(agent, "Note it")
        with engine.begin() as db:
            assert db.exec_driver_sql("UPDATE notes SET text = 'later' WHERE text = 'x'").rowcount == 1
        assert only(rt, agent, Case(run=run.id)).output == run.output
        assert only(rt, agent, Case("Note it")).score is None
    with engine.begin() as db:
        assert db.exec_driver_sql("SELECT text FROM notes").scalar() == "later"
    engine.dispose()


def test_a_trial_leaves_no_memory_and_does_not_recall_the_run_that_it_repeats(store):
    agent = doing(call("remember", text="Ann likes tea"), memory=Memory())
    with Runtime(store) as rt:
        run = rt.run(agent, "Ann likes tea", caller="ann")
        before = rt.memory.list()
        assert only(rt, agent, Case(run=run.id)).output == run.output
        assert rt.memory.list() == before
    assert agent.model.requests[-2].messages == agent.model.requests[0].messages


def test_a_fork_has_the_conversation_before_its_run_and_the_runs_context(store):
    model = ScriptedModel(lambda request: f"{request.instructions}: {'/'.join(m.text for m in request.messages[::2])}")
    agent = Agent("a", model=model, instructions=lambda run: f"{run.agent} {run.caller.id} {run.context}")
    with Runtime(store) as rt:
        _, second, _ = (rt.run(agent, text, thread="t", caller="ann", context=7) for text in ("one", "two", "three"))
        assert only(rt, agent, Case(run=second.id)).output == "a ann 7: one/two"
        assert only(
            rt, agent, Case("two", history=[{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}])
        ).output.endswith("x/two")


def test_trials_are_in_no_list_but_in_the_ledger_and_go_with_their_thread(store):
    agent = Agent("a", model=ScriptedModel(["Hi"]))
    with Runtime(store, agents=[agent]) as rt:
        run = rt.run(agent, "Go", caller="ann")
        trial = only(rt, agent, Case(run=run.id), id="e1")
        assert [each.id for each in rt.runs()] == [run.id]
        assert [each.id for each in rt.threads()] == [run.thread]
        assert rt.status().runs == {"completed": 1}
        assert [each.id for each in rt.runs(group="e1")] == [trial.run]
        assert (rt.usage(agent="a").steps, rt.usage(group="e1").steps, rt.usage(caller="ann").steps) == (2, 1, 1)
        with pytest.raises(NotFound):
            rt.as_caller("ann").get(trial.run)
        rt.delete(run.thread)
        with pytest.raises(NotFound):
            rt.get(trial.run)


def test_a_stopped_trial_scores_zero_and_cannot_be_resumed_with_the_real_tools(store, refund, effects):
    agent = doing(call("refund", order="7"), tools=[refund], budget=Budget(steps=0))
    with Runtime(store, agents=[agent]) as rt:
        trial = only(rt, agent, Case("Go"))
        with pytest.raises(BackstayError):
            rt.resume(trial.run, budget=Budget(steps=9))
    assert (trial.score, effects) == (0, [])


@pytest.mark.parametrize("backend", [local, bubblewrap])
def test_a_fork_works_on_its_own_copy_of_the_starting_files(store, folder, wall, backend):
    command = f"cat a.txt; echo more >> {folder}/a.txt; touch made"
    agent = doing(
        call("execute", command=command),
        call("write_file", path=f"{folder}/b.txt", content="b"),
        tools=[execute, file_tools],
        approval="declared",
    )
    seen = []

    def files_are_right(run, files):
        seen.append(files)
        return ((files / "a.txt").read_text(), (files / "b.txt").read_text()) == ("beforemore\n", "b")

    with Runtime(store, resources={Sandbox: lambda run: backend(folder)}, undo=Undo(snapshots=True)) as rt:
        run = rt.run(agent, "Go")
        (folder / "a.txt").write_text("later")
        (folder / "b.txt").unlink()
        actions = rt.actions()
        result = evaluate(rt, agent, [Case(run=run.id)], scorers=files_are_right, repeats=2)
        assert rt.actions() == actions
    assert [(each.score, each.output[:6]) for each in result.trials] == [(1, "before")] * 2
    assert (folder / "a.txt").read_text() == "later" and not (folder / "b.txt").exists()
    assert len(set(seen)) == 2 and not any(each.exists() for each in seen)


def test_commands_lose_the_network_and_their_other_folders_but_keep_their_toolchain(store, folder, tmp_path, wall):
    (other := tmp_path / "other").mkdir()
    (folder / ".venv").mkdir()
    (folder / ".venv/tool").write_text("toolchain")
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = (
            f"cat .venv/tool; touch .venv/x {other}/x; bash -c 'echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}'"
        )
        with Runtime(store, resources={Sandbox: lambda run: bubblewrap(folder, write=[other], network=True)}) as rt:
            trial = only(rt, doing(call("execute", command=command), tools=[execute]), Case("Go"))
    assert trial.output.startswith("toolchain") and "refused" in trial.output
    assert not (other / "x").exists() and not (folder / ".venv/x").exists()


def test_without_a_wall_no_command_runs(store, folder, monkeypatch):
    with Runtime(store, resources={Sandbox: lambda run: local(folder)}) as rt:
        monkeypatch.setattr("backstay.sandbox.process.find_program", lambda *_: None)
        agent = doing(call("execute", command=f"touch {folder}/x"), tools=[execute])
        assert only(rt, agent, Case("Go")).score is None
        assert "before" in only(rt, doing(call("read_file", path="a.txt"), tools=file_tools), Case("Go")).output
    assert not (folder / "x").exists()


def test_a_cases_files_are_copied_and_a_view_stays_a_view(store, folder, tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "a.txt").write_text("own")
    agent = doing(call("read_file", path="a.txt"), call("write_file", path="a.txt", content="x"), tools=file_tools)
    with Runtime(store, resources={Sandbox: lambda run: view(local(folder))}) as rt:
        said = [only(rt, agent, Case("Go", files=files)).output for files in (None, own, {"a.txt": "given"})]
    assert all(text in each and "not open" in each for text, each in zip(("before", "own", "given"), said, strict=True))


def test_a_thread_folder_made_for_a_trial_is_removed(store, tmp_path):
    with Runtime(store, resources={Sandbox: ThreadFolders(tmp_path / "threads", local)}) as rt:
        assert only(rt, doing(call("write_file", path="a", content="x"), tools=file_tools), Case("Go")).score == 1
    assert list((tmp_path / "threads").iterdir()) == []


def test_a_run_without_a_snapshot_is_inconclusive_at_no_cost(store, folder):
    agent = doing(call("ls"), tools=file_tools)
    with Runtime(store, resources={Sandbox: lambda run: local(folder)}) as rt:
        trial = only(rt, agent, Case(run=rt.run(agent, "Go").id))
    assert (trial.score, trial.tokens) == (None, 0) and "snapshots=True" in trial.note


def test_the_users_own_sandbox_tool_runs_only_as_its_own_simulator(store, folder):
    @tool
    async def stamp(sandbox: Use[Sandbox]) -> str:
        """Stamp."""
        await sandbox.write("stamp", b"")
        return "stamped"

    agent = doing(call("stamp"), tools=[stamp])
    with Runtime(store, resources={Sandbox: lambda run: local(folder)}, undo=Undo(snapshots=True)) as rt:
        case = Case(run=rt.run(agent, "Go").id)
        (folder / "stamp").unlink()
        assert only(rt, agent, case).score is None
        real = only(rt, agent, case, simulators={"stamp": stamp}, scorers=lambda run, files: (files / "stamp").exists())
    assert real.score == 1 and not Path(folder, "stamp").exists()


async def test_an_async_runtime_is_awaited_and_a_caller_is_refused(store):
    agent = Agent("a", model=ScriptedModel(["It is 4."]))
    async with AsyncRuntime(store) as rt:
        assert (await evaluate(rt, agent, [Case("2+2", 4), Case("2+3", 5)])).score == 0.5
        with pytest.raises(NotAllowed):
            await evaluate(rt.as_caller("ann"), agent, [Case("2+2", 4)])


@pytest.mark.parametrize(
    ("cases", "options", "said"),
    [
        ([], {}, "no cases"),
        (["Hi"], {}, "Nothing can score"),
        ([Case("Hi", 1)], {"repeats": 0}, "repeats"),
        ([Case("Hi", 1)], {"scorer": anything}, "Did you mean 'scorers'"),
        ([Case("Hi", 1)], {"scorers": lambda run, other: 1}, "no scorer"),
        ([Case("Hi", 1)], {"simulators": [anything]}, "simulators"),
        ([Case("Hi", 1), Case(run="gone")], {}, "no run 'gone'"),
        ([Case("Hi", 1), Case("Hi", 1, history=[1])], {}, "Case 2"),
        ([Case("Hi", 1)], {"skill": "none"}, "no skills"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_paid_for(store, cases, options, said):
    agent = Agent("a", model=ScriptedModel(["Hi"]))
    with Runtime(store) as rt, pytest.raises(BackstayError, match=said):
        evaluate(rt, agent, cases, **options)
    assert agent.model.requests == []
