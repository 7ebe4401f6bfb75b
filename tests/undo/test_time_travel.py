import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from backstay import (
    Agent,
    Budget,
    InvalidInput,
    NotAllowed,
    NotFound,
    RunAlreadyEnded,
    ThreadBusy,
    ToolContext,
    Undo,
    UndoConflict,
    tool,
)
from backstay.engine.access import find_thread
from backstay.loop.draft import load
from backstay.testing import ScriptedModel, call
from tests.engine.stage import Hold, parrot
from tests.undo.file_world import sh, write
from tests.undo.test_actions import doing, heard, opened, root, rt, targets, texts  # noqa: F401

# ruff: noqa: F811


def three(rt, thread="t"):
    return [rt.run(doing(write(name, name)), name.upper(), thread=thread) for name in "xyz"]


def test_rewind_undoes_a_run_and_the_later_ones_and_the_journal_keeps_them(rt, root):
    x, y, z = three(rt)
    assert targets(rt.rewind(y, dry_run=True).reverted) == ["z", "y"] and len(texts(root)) == 4
    assert targets(rt.rewind(y).reverted) == ["z", "y"] and set(texts(root)) == {"a", "x"}
    assert heard(rt, "t") == ["X", "Next"]
    assert not rt.rewind(y).reverted and not rt.rewind(z).reverted
    assert heard(rt, "t") == ["X", "Next", "Next"]
    assert rt.get(z).output == "Done." and z.id in {json.loads(line)["run"] for line in rt.export("t").splitlines()}
    rt.redo(z)
    again = rt.run(doing(write("w", "w")), "W", thread="t")
    assert [each.run for each in rt.actions(target="w")] == [again.id] and set(texts(root)) == {"a", "x", "z", "w"}
    assert targets(rt.rewind(x).reverted) == ["w", "z", "x"] and texts(root) == {"a": "one\n"}
    assert heard(rt, "t") == ["Next"]


def test_a_rewind_that_conflicts_changes_nothing_and_the_model_learns_what_was_left(rt, root):
    _, y, z = three(rt)
    (root / "z").write_text("mine")
    with pytest.raises(UndoConflict):
        rt.rewind(y)
    assert len(rt.messages("t")) == 12 and len(texts(root)) == 4
    rt.rewind(z, skip=True)
    assert '"path":"z"' in heard(rt, "t")[-2]
    rt.rewind(y, skip=True)
    assert sum('"path":"z"' in text for text in heard(rt, "t")) == 1


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_rewind_does_not_lose_the_news_that_an_earlier_run_was_undone(rt, when):
    first = rt.run(doing(write("x", "x")), "X")
    rt.undo(first, skip=["x"] * (when == "after"))
    second = rt.run(doing(write("y", "y")), "Y", thread=first.thread)
    rt.undo(first)
    rt.undo(second)
    rt.rewind(second)
    told = [text for text in heard(rt, first.thread) if "undid" in text]
    assert len(told) == 1 and "yours: x " in told[0]


def test_a_run_cannot_be_resumed_while_it_is_being_rewound(rt):
    entered, release = threading.Event(), threading.Event()
    act = tool(name="act", description="Act.")(lambda: None)
    act.undo(lambda: entered.set() or release.wait(120))
    run = rt.run(doing(call(act), tools=[act]), "Go", budget=Budget(steps=1))
    with ThreadPoolExecutor() as pool:
        rewinding = pool.submit(rt.rewind, run)
        assert run.status == "stopped" and entered.wait(30)
        resuming = pool.submit(rt.resume, run, budget=Budget(steps=5))
        try:
            assert isinstance(resuming.exception(60), ThreadBusy)
        finally:
            release.set()
        rewinding.result()
    with pytest.raises(RunAlreadyEnded):
        rt.resume(run)


def test_pinned_facts_are_those_of_the_time_that_is_returned_to(rt):
    @tool(effect="read")
    def note(ctx: ToolContext, fact: str):
        """Note."""
        ctx.pin(fact, fact)

    def pins(thread):
        store = rt._async._opener._engine.store
        state = rt._background.call(lambda: store.read(lambda db: load(db, find_thread(db, thread, None))))
        return list(state.notes.values())

    _, second = (rt.run(doing(call(note, fact=fact), tools=[note]), "Go", thread="t") for fact in ("old", "new"))
    assert pins("t") == ["old", "new"] and pins(rt.fork(second)) == ["old"]
    rt.rewind(second)
    assert pins("t") == ["old"]


@pytest.mark.parametrize("back_to", [1, 3])
def test_going_back_across_a_compaction_gives_the_prompt_that_the_run_began_with(rt, back_to):
    talker = Agent("talker", model=ScriptedModel(lambda request: "Gist." if request.errand else "Words. " * 200))
    runs = []
    for number in range(5):
        if number in (2, 4):
            rt.compact("t")
        runs.append(rt.run(talker, f"Say {number}", thread="t"))
    then = rt.prompt(runs[back_to]).messages
    assert ("Gist." in then[0].text) == (back_to == 3)
    fork = rt.fork(runs[back_to])
    rt.rewind(runs[back_to])
    for thread in ("t", fork):
        assert rt.prompt(rt.run(talker, f"Say {back_to}", thread=thread)).messages == then
        assert len(rt.messages(thread)) == 2 * back_to + 2


def test_a_caller_cannot_rewind_past_anothers_run(rt):
    thread = rt.create_thread()
    first, _ = (rt.run(parrot(), "Hi", thread=thread, caller=who) for who in ("ann", "bob"))
    with pytest.raises(NotAllowed, match="Others have used"):
        rt.as_caller("ann").rewind(first)


def test_a_fork_has_the_conversation_before_the_run_and_no_actions_and_copies_nothing(rt, root, store):
    x, y, _ = three(rt)
    fork = rt.fork(y)
    with closing(sqlite3.connect(store)) as db:
        query = "SELECT count(*), sum(length(body)) FROM entries JOIN threads ON thread = key WHERE id = ?"
        entries, size = db.execute(query, [fork]).fetchone()
    assert entries == 1 and size < 100
    assert rt.messages(fork) == rt.messages("t")[:4] and rt.messages(rt.fork(x)) == []
    own = rt.run(doing(write("f", "f")), "F", thread=fork)
    assert targets(rt.rewind(own).reverted) == ["f"] and len(texts(root)) == 4
    assert heard(rt, fork) == ["X", "Next"] and heard(rt, "t") == ["X", "Y", "Z", "Next"]
    with pytest.raises(InvalidInput, match="is taken"):
        rt.fork(y, thread="t")


@pytest.mark.parametrize("order", [("t", "child"), ("child", "t")])
def test_forks_of_forks_stay_whole_when_their_sources_are_rewound_and_deleted(rt, order):
    x, _, z = three(rt)
    rt.fork(z, thread="child")
    _, second = (rt.run(doing(write(name, name)), name.upper(), thread="child") for name in "pq")
    whole = rt.messages(rt.fork(second, thread="grandchild"))
    rt.rewind(x)
    for thread in order:
        assert rt.messages("grandchild") == whole
        rt.delete(thread)
    run = rt.run(doing(write("g", "g")), "G", thread="grandchild")
    assert heard(rt, "grandchild") == ["X", "Y", "P", "G", "Next"]
    calls = [message.call for message in rt.messages("grandchild") if message.role == "tool"]
    assert len(set(calls)) == 4 and targets(rt.undo(run).reverted) == ["g"]


def test_a_fork_inherits_no_grant(rt):
    careful = doing(write("x", "x"), approval="writes")
    first = rt.run(careful, "Go", thread="t")
    rt.approve(first.approvals[0], by="ops", grant=True)
    rt.wait(first)
    second = rt.run(careful, "Again", thread="t")
    assert (second.status, rt.run(careful, "Again", thread=rt.fork(second)).status) == ("completed", "waiting")


def test_a_run_that_was_queued_forks_from_where_it_really_began(rt):
    hold = Hold()
    rt.start(doing(call("hold"), tools=[hold.tool]), "First", thread="t")
    hold.entered()
    queued, dropped = (rt.start(parrot(), text, thread="t") for text in ("Second", "Third"))
    with pytest.raises(ThreadBusy):
        rt.fork(queued)
    rt.cancel(dropped)
    hold.release()
    assert heard(rt, rt.fork(rt.wait(queued))) == ["First", "Next"]
    assert heard(rt, rt.fork(dropped)) == ["First", "Second", "Next"]


def test_checkout_writes_the_files_as_a_run_found_them_and_lists_what_is_left_out(opened, root, tmp_path):
    rt = opened(undo=Undo(snapshots=True))
    (root / "node_modules").mkdir()
    _, second = (rt.run(doing(sh(f"echo {word} >a")), "Go", thread="t") for word in ("two", "three"))
    (left_out,) = rt.checkout(second, tmp_path / "then")
    assert "node_modules" in left_out and texts(tmp_path / "then") == {"a": "two\n"} and texts(root) == {"a": "three\n"}
    with pytest.raises(InvalidInput, match="in use"):
        rt.checkout(second, root)
    with pytest.raises(NotAllowed):
        rt.as_caller("ann").checkout(second, tmp_path / "other")
    with pytest.raises(NotFound, match="took no snapshot"):
        rt.checkout(opened().run(doing(sh("true")), "Go"), tmp_path / "other")
