"""The one mechanism: what is listed, what is checked first, who may ask, and when."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from backstay import (
    Agent,
    Caller,
    InvalidInput,
    NotAllowed,
    NotFound,
    Rule,
    Rules,
    ThreadBusy,
    ToolContext,
    UndoConflict,
    Use,
    tool,
)
from backstay.sandbox import Sandbox, execute, file_tools, local
from backstay.testing import ScriptedModel, call
from tests.engine.stage import Hold, parrot, scripted
from tests.undo.file_world import agent, edit, sh, tree, write


@pytest.fixture
def root(tmp_path):
    (folder := tmp_path / "root").mkdir()
    (folder / "a").write_text("one\n")
    return folder


@pytest.fixture
def opened(runtime, root):
    return lambda **settings: runtime(resources={Sandbox: lambda run: local(root)}, **settings)


@pytest.fixture
def rt(opened):
    return opened()


def doing(*calls, tools=(), **settings):
    """An agent that makes these calls in one turn, wherever its thread has got to."""

    def reply(request):
        *_, last = (each for each in request.messages if not each.text.startswith("A person"))
        return "Done." if last.role == "tool" else list(calls)

    return Agent("coder", model=ScriptedModel(reply), tools=[*file_tools, execute, *tools], **settings)


def texts(root):
    return {path: data.decode() for path, (kind, _, data) in tree(root).items() if kind == "file"}


def targets(items):
    return [each.target for each in items]


def heard(rt, thread):
    """What the model reads at the thread's next turn."""
    listener = parrot()
    rt.run(listener, "Next", thread=thread)
    return [message.text for message in listener.model.requests[-1].messages if message.role == "user"]


def test_each_write_is_an_action_with_its_caller_target_and_status(rt):
    script = [call("read_file", path="a"), edit("a", "one", "two"), edit("a", "absent", "x"), sh("touch b c")]
    run = rt.run(agent(*script), "Go", caller="ann")
    found = rt.actions(run)
    assert [(each.tool, each.targets, each.status) for each in found] == [
        ("edit_file", ("a",), "done"),
        ("edit_file", (), "failed"),
        ("execute", ("b", "c"), "done"),
    ]
    assert {(each.caller.id, each.run, each.agent) for each in found} == {("ann", run.id, "coder")}
    assert found[0].arguments["new"] == "two" and rt.actions(found[0].id) == found[:1]
    rt.undo(run, skip="c")
    assert [each.status for each in rt.actions(run)] == ["undone", "failed", "partly_undone"]


def test_actions_are_found_by_target_however_many_other_runs_came_later(rt):
    first = rt.run(agent(write("src/x.py", "x"), write("b[1].txt", "b")), "Go", caller="ann")
    second = rt.run(agent(write("src/y.md", "y")), "Go", caller="bob")
    for _ in range(3):
        rt.run(parrot(), "Hello")
    assert [each.run for each in rt.actions(limit=1)] == [second.id]
    assert [each.run for each in rt.actions(target="*.py", limit=1)] == [first.id]
    assert [each.run for each in rt.actions(target="src/")] == [first.id, second.id]
    assert targets(rt.actions(first, target="b[1].txt")) == targets(rt.actions(target="b[1].txt")) == ["b[1].txt"]
    assert rt.actions(target="sr") == []
    assert [each.run for each in rt.as_caller("bob").actions()] == [second.id]


def test_a_run_goes_back_with_its_subagents_newest_first_and_so_does_any_part_of_it(rt, root):
    helper = scripted(edit("a", "two", "three"), write("h", "h"), "Done.", name="helper", tools=file_tools)
    run = rt.run(agent(edit("a", "one", "two"), call("helper", task="Go"), sh("echo four >a"), tools=[helper]), "Go")
    found, after = rt.actions(run), texts(root)
    assert [each.agent for each in found] == ["coder", "helper", "helper", "coder"]
    assert targets(rt.undo(found[2]).reverted) == ["h"] and texts(root) == {"a": "four\n"}
    with pytest.raises(UndoConflict):
        rt.undo(found[1].run)
    assert [each.action for each in rt.undo(run).reverted] == [found[n].id for n in (3, 1, 0)]
    assert texts(root) == {"a": "one\n"}
    rt.redo(run)
    assert texts(root) == after
    rt.undo(found[3])
    rt.undo(found[1].run)
    assert texts(root) == {"a": "two\n"}


def test_a_dry_run_shows_diffs_conflicts_and_what_is_irreversible_and_changes_nothing(rt, root):
    @tool
    def mail():
        """Send."""

    run = rt.run(agent(edit("a", "one", "two"), write("b", "b\n"), call(mail), tools=[mail]), "Go")
    (root / "b").write_text("mine\n")
    journal, report = rt.export(run.thread), rt.undo(run, dry_run=True)
    assert "-two\n+one" in report.reverted[0].diff
    assert (targets(report.conflicts), targets(report.irreversible)) == (["b"], ["mail"])
    assert texts(root) == {"a": "two\n", "b": "mine\n"} and rt.export(run.thread) == journal


def test_a_conflict_names_each_place_and_changes_nothing_until_they_are_skipped_or_forced(rt, root):
    run = rt.run(agent(sh("echo x | tee a b c")), "Go")
    for name in "ab":
        (root / name).write_text("mine\n")
    edited = texts(root)
    for choice, left in [({}, ["a", "b"]), ({"skip": "a"}, ["b"]), ({"force": ["b"]}, ["a"])]:
        with pytest.raises(UndoConflict, match=f"  {left[0]}: ") as refusal:
            rt.undo(run, **choice)
        assert sorted(targets(refusal.value.conflicts)) == left and texts(root) == edited
    assert sorted(targets(rt.undo(run, skip=True).skipped)) == ["a", "b"]
    assert texts(root) == {"a": "mine\n", "b": "mine\n"}
    rt.undo(run, skip="b", force=True)
    assert texts(root) == {"a": "one\n", "b": "mine\n"}
    rt.redo(run)
    assert texts(root) == edited
    with pytest.raises(UndoConflict, match="  a: "):  # having forced once is no licence for later
        rt.undo(run, skip="b")


def test_a_forced_redo_keeps_what_it_overwrites_too(rt, root):
    run = rt.run(agent(edit("a", "one", "two")), "Go")
    rt.undo(run)
    (root / "a").write_text("mine\n")
    with pytest.raises(UndoConflict):
        rt.redo(run)
    rt.redo(run, force=True)
    assert texts(root) == {"a": "two\n"}
    rt.undo(run)
    assert texts(root) == {"a": "mine\n"}


def test_a_place_that_changes_during_the_undo_stops_it_and_it_can_be_continued(rt, root):
    @tool
    def book():
        """Book."""

    @book.undo
    def meanwhile():
        (root / "a").write_text("mine\n")

    run = rt.run(
        agent(write("first", "1"), edit("a", "one", "two"), call(book), write("last", "2"), tools=[book]), "Go"
    )
    report = rt.undo(run)
    assert (report.partial, targets(report.reverted), targets(report.conflicts)) == (True, ["last", "book"], ["a"])
    assert texts(root) == {"a": "mine\n", "first": "1"}
    rest = rt.undo(run, skip=True)
    assert (rest.partial, targets(rest.reverted), texts(root)) == (False, ["first"], {"a": "mine\n"})


@pytest.mark.parametrize("choice", [{}, {"skip": True}, {"force": True}])
def test_it_happens_once_however_many_ask_at_once(opened, root, choice):
    cancelled = []

    @tool
    def book(ctx: ToolContext, seat: int):
        """Book."""
        ctx.record(target=f"seat {seat}")

    book.undo(lambda seat: cancelled.append(seat))
    coder = agent(call(book, seat=1), edit("a", "one", "two"), sh("echo 3 >a"), call(book, seat=2), tools=[book])
    runtimes = [opened(agents=[coder]) for _ in range(3)]
    run = runtimes[0].run(coder, "Go")
    with ThreadPoolExecutor(6) as pool:
        reports = list(pool.map(lambda rt: rt.undo(run.id, **choice), runtimes * 2))
    assert cancelled == [2, 1] and texts(root) == {"a": "one\n"}
    assert sorted(len(each.reverted) for each in reports) == [0, 0, 0, 0, 0, 4]
    assert not any(each.skipped or each.partial for each in reports)
    assert sum("undid" in text for text in heard(runtimes[0], run.thread)) == 1


def test_the_model_is_told_of_an_undo_and_a_redo_on_its_next_turn(rt):
    run = rt.run(agent(write("b.txt", "b")), "Go")
    assert not rt.redo(run).reverted
    rt.undo(run)
    assert "undid these changes of yours: b.txt" in heard(rt, run.thread)[-2]
    rt.redo(run)
    told = heard(rt, run.thread)
    assert "restored" in told[-2] and len(told) == 5


def test_the_policy_is_asked_about_the_undo_and_about_each_tool(opened, root):
    rules = Rules(
        Rule("deny", tool="undo", role="intern", reason="Ask first."),
        Rule("deny", tool="undo", args={"force": True}),
        Rule("deny", tool="edit_file", role="temp", args={"all": False}),
        Rule("ask", tool="execute", approvers="boss"),
    )
    rt, boss = opened(policy=rules), Caller("bo", ["boss"])
    run = rt.run(agent(edit("a", "one", "two"), sh("touch b")), "Go", caller="ann")
    rt.approve(run.approvals[0], by=boss)
    first, second = rt.actions(rt.wait(run))
    for undo, why in [
        (lambda: rt.undo(first, by=Caller("ivy", ["intern"])), r"let ivy undo \(Ask first\)"),
        (lambda: rt.rewind(run, by=Caller("ivy", ["intern"])), "let ivy undo"),
        (lambda: rt.undo(first, by=Caller("tim", ["temp"])), "a call of edit_file"),
        (lambda: rt.undo(run, by=boss, force=True), "let bo undo"),
        (lambda: rt.as_caller("ann").undo(second), "a call of execute"),
        (lambda: rt.undo(run, by=Caller("bo", ["boss"], tenant="other")), "another tenant"),
    ]:
        with pytest.raises(NotAllowed, match=why):
            undo()
    assert texts(root) == {"a": "two\n", "b": ""}
    rt.as_caller("ann").undo(first)
    rt.undo(run, by=boss)
    assert texts(root) == {"a": "one\n"}


def test_a_caller_reaches_only_their_own_runs(rt, root):
    ann = rt.as_caller(Caller("ann", tenant="acme"))
    run = ann.run(agent(write("b", "b")), "Go", run_id="mine")
    for other in map(rt.as_caller, [Caller("bob", tenant="acme"), Caller("ann", tenant="rival"), "ann"]):
        for method in (other.actions, other.undo, other.redo, other.rewind, other.fork):
            for id in (run.id, rt.actions(run)[0].id):
                with pytest.raises(NotFound):
                    method(id)
    assert targets(ann.undo("mine").reverted) == ["b"]


def test_it_refuses_while_the_run_or_a_later_one_is_going_but_not_while_a_later_one_waits(rt, root):
    hold = Hold()
    first = rt.run(doing(write("b", "b")), "Go")
    later = rt.start(doing(write("c", "c"), call("hold"), tools=[hold.tool]), "More", thread=first.thread)
    hold.entered()
    assert [each.status for each in rt.actions(later)] == ["done", "running"]
    for refused in (lambda: rt.undo(later), lambda: rt.undo(first), lambda: rt.rewind(first)):
        with pytest.raises(ThreadBusy):
            refused()
    rt.cancel(later)
    waiting = rt.run(doing(write("d", "d"), approval="writes"), "More", thread=first.thread)
    with pytest.raises(ThreadBusy, match="still waiting"):
        rt.undo(waiting)
    rt.undo(first)
    rt.undo(later)
    rt.approve(waiting.approvals[0], by="ops")
    assert rt.wait(waiting).status == "completed" and texts(root) == {"a": "one\n", "d": "d"}


def test_an_undo_function_that_has_no_record_beside_the_files_is_reported(rt):
    @tool
    def deploy(sandbox: Use[Sandbox]):
        """Deploy."""

    deploy.undo(lambda: None)
    (left,) = rt.undo(rt.run(agent(call(deploy), tools=[deploy]), "Go")).irreversible
    assert "no ctx.record" in left.reason


def test_mistakes_are_named(rt):
    run = rt.run(agent(write("b", "b")), "Go")
    for wrong in ({"skip": 3}, {"force": [""]}, {"skip": [b"b"]}):
        with pytest.raises(InvalidInput, match="targets of places"):
            rt.undo(run, **wrong)
    with pytest.raises(NotFound, match="no action"):
        rt.undo(run.id + "~~c99")
    with pytest.raises(NotFound, match="no run"):
        rt.undo("nope")
    with pytest.raises(InvalidInput, match="is an action"):
        rt.rewind(rt.actions(run)[0].id)
