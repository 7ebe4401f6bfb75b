"""Compaction beside the rest: rebuilt prompts, forks, rewinds, checkpoints, crashes and real conversations."""

import itertools
import json
import sqlite3
from contextlib import closing

import pytest

from backstay import Budget, NotFound, Tool, ToolContext, tool
from backstay.journal import threads
from backstay.journal.sqlite import SqliteConnection
from backstay.loop import checkpoints
from backstay.loop.draft import load
from backstay.loop.state import State
from backstay.testing import Turn, call, crash_test
from tests.context.windows import (
    asked,
    assert_paired,
    fetch,
    fetching,
    notes,
    prose,
    summarised,
    text_of,
    tokens_of,
    trajectories,
    worker,
)


def note(ctx: ToolContext, text: str) -> None:
    """Pin a fact."""
    ctx.pin(text, f"Pinned {text}.")
    ctx.record(target=f"{text}.txt")


note = tool(note)
note.undo(lambda: None)


def stretch(name, turns=12):
    talk = (Turn(f"{name}-{n}. {prose(400, n)}", [each], reasoning="Hm.") for n, each in enumerate(fetching(turns)))
    return [call(note, text=name), *talk, call(fetch, n=99, size=20_000), f"Done {name}"]


@pytest.fixture
def twice(rt):
    """Two runs on one thread, each with several compactions."""
    agent = worker([*stretch("one"), *stretch("two")], 2500, tools=[fetch, note], instructions="Work.")
    first = rt.run(agent, "First")
    return agent, first, rt.run(agent, "Second", thread=first.thread)


def test_the_prompt_of_every_step_is_rebuilt_exactly_without_the_agent(twice, runtime):
    agent, *runs = twice
    other = runtime(drive="none")
    prompts = [other.prompt(run.id, step) for run in runs for step in range(1, other.prompt(run.id).steps + 1)]
    for prompt, request in zip(prompts, asked(agent.model), strict=True):
        assert (prompt.instructions, prompt.tools, prompt.messages) == ("Work.", request.tools, tuple(request.messages))
        assert prompt.input_tokens == tokens_of(request) + 1 <= sum(prompt.estimate.values())
    assert set(prompts[-1].estimate) == {"instructions", "tools", "summary", "kept", "user", "assistant", "results"}
    assert other.prompt(runs[1].id) == prompts[-1]
    for step in (0, 99, "1"):
        with pytest.raises(NotFound, match="from 1 to 15"):
            other.prompt(runs[0].id, step)


@pytest.mark.parametrize("how", ["rewind", "fork", "fork and delete"])
def test_going_back_across_compactions_gives_the_prompts_of_that_time(rt, twice, how):
    agent, first, second = twice
    originals, then = rt.messages(first.thread), rt.prompt(first.id).messages
    thread = rt.rewind(second.id) and first.thread if how == "rewind" else rt.fork(second.id)
    if how == "fork and delete":
        rt.delete(first.thread)
    peek = rt.run(worker(lambda request: "Seen", None), "Look", thread=thread)
    assert rt.prompt(peek.id).messages[:-2] == then
    rt.rewind(peek.id)
    again = rt.run(agent, "Second", thread=thread)
    assert again.output == "Done two" and [m.text for m in rt.messages(thread)] == [m.text for m in originals]
    assert all(each in text_of(agent.model.requests[-1]) for each in ("Pinned one.", "one.txt", "Pinned two."))
    assert rt.prompt(again.id).messages == tuple(agent.model.requests[-1].messages)


def test_a_rewound_run_leaves_no_pin_summary_or_original(rt, twice):
    _, first, second = twice
    rt.rewind(second.id)
    rt.compact(first.thread)
    agent = worker([*stretch("one"), call("recall", query="two"), "Done"], 2500)
    assert rt.run(agent, "Third", thread=first.thread).output == "Done"
    seen = text_of(agent.model.requests[-1])
    assert "Pinned one." in seen and "two" not in seen + "".join(summarised(agent.model)) and "Nothing matches" in seen


def test_a_checkpoint_folds_to_the_same_state_as_the_whole_journal_and_goes_with_its_thread(rt, twice, store):
    with closing(sqlite3.connect(store, factory=SqliteConnection)) as db:
        thread = threads.find(db, twice[1].thread)
        assert checkpoints.find(db, thread).offset > 0
        assert load(db, thread) == load(db, thread, State(thread.id, thread.key))
        rt.delete(thread.id)
        assert db.execute("SELECT (SELECT count(*) FROM checkpoints) + (SELECT count(*) FROM blobs)").fetchone() == (0,)


@pytest.mark.long
def test_the_guarantees_hold_when_a_crash_cuts_a_compaction():
    agent = worker([Turn(prose(7000), fetching(1)), call(fetch, n=1, size=9000), "Done"])
    runs = crash_test(agent, "Go", budget=Budget(tokens=1_000_000))
    assert {run.output for run in runs.values()} == {"Done"} and len(summarised(agent.model)) >= 2 * len(runs)
    assert max(map(tokens_of, agent.model.requests)) < 2000


class Replay:
    """Plays recorded runs through one agent: their replies as its model, and their results as its tools."""

    def __init__(self):
        self.replies, self.results = [], []

    def answer(self, request):
        assert_paired(request.messages)
        reply = self.replies.pop(0) if self.replies else {"content": "Goodbye."}
        calls = (each["function"] for each in reply.get("tool_calls") or ())
        return Turn(reply["content"] or "", [call("act", **each) for each in calls])

    async def act(self, name: str, arguments: str) -> str:
        """Do what was recorded."""
        return self.results.pop(0)

    def prompts(self, messages):
        cuts = [n for n, each in enumerate(messages) if each["role"] == "user"]
        for first, end in itertools.pairwise([*cuts, len(messages)]):
            self.replies = [each for each in messages[first:end] if each["role"] == "assistant"]
            self.results = [each["content"] for each in messages[first:end] if each["role"] == "tool"]
            yield messages[first]["content"]


@pytest.mark.long
def test_real_runs_joined_into_one_thread_always_fit_and_can_all_be_recalled(rt):
    replay, thread, recorded = Replay(), rt.create_thread(), list(trajectories())
    act = Tool(replay.act, effect="read")  # One recorded model polls 64 times, which a write would be stopped for.
    agent = worker(replay.answer, 8000, tools=[act], instructions=recorded[0][0]["content"], summary=prose(2000))
    for messages in recorded:
        for prompt in replay.prompts(messages):
            run = rt.run(agent, prompt, thread=thread)
            assert run.status == "completed", run.message
    originals = rt.messages(thread)
    assert len(originals) > 5000 and len(summarised(agent.model)) > 50
    for request in agent.model.requests:
        schemas = len(json.dumps([each.schema for each in request.tools])) // 3
        assert tokens_of(request) + schemas + (request.max_output_tokens or 500) <= 8000

    # A reader with a large window asks for each of them by number.
    numbers = range(len(originals))
    turns = iter([*([call("recall", message=n) for n in numbers[at : at + 60]] for at in numbers[::60]), "Done"])
    reader = worker(lambda request: next(turns), 10_000_000)
    rt.compact(thread)
    run = rt.run(reader, "Read it all back.", thread=thread)
    assert run.output == "Done" and not notes(rt, run, "compaction_failed")
    recalled = [each.text for each in rt.messages(thread)[len(originals) :] if each.role == "tool"]
    for original, text in zip(originals, recalled, strict=True):
        assert original.text in text and all(each.arguments in text for each in getattr(original, "calls", ()))
