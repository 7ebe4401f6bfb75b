import io
import json

import pydantic
import pytest

from backstay import InvalidInput, NotFound, ThreadBusy
from backstay.engine import transitions
from backstay.testing import call
from tests.engine.stage import PICTURE, parrot, results, scripted

AGENT = parrot()
MISTAKES = {
    "empty prompt": lambda rt: rt.run(AGENT, " \n"),
    "prompt of another type": lambda rt: rt.run(AGENT, [{"role": "user"}]),
    "long prompt": lambda rt: rt.run(AGENT, "x" * 4_000_001),
    "path as attachment": lambda rt: rt.run(AGENT, "Go", attachments=["a.png"]),
    "number as attachments": lambda rt: rt.run(AGENT, "Go", attachments=5),
    "many attachments": lambda rt: rt.run(AGENT, "Go", attachments=[PICTURE] * 51),
    "object as context": lambda rt: rt.run(AGENT, "Go", context=object()),
    "nan in context": lambda rt: rt.run(AGENT, "Go", context=[float("nan")]),
    "large context": lambda rt: rt.run(AGENT, "Go", context="x" * 1_000_000),
    "context of another type": lambda rt: rt.run(parrot(context=int), "Go", context="seven"),
    "empty run id": lambda rt: rt.run(AGENT, "Go", run_id=""),
    "long run id": lambda rt: rt.run(AGENT, "Go", run_id="x" * 201),
    "number as run id": lambda rt: rt.run(AGENT, "Go", run_id=7),
    "reserved character": lambda rt: rt.run(AGENT, "Go", run_id="acme~7"),
    "unprintable thread id": lambda rt: rt.run(AGENT, "Go", thread="a\0\ud800"),
    "empty caller": lambda rt: rt.run(AGENT, "Go", caller=""),
    "number as budget": lambda rt: rt.run(AGENT, "Go", budget=0.5),
    "unknown if_busy": lambda rt: rt.run(AGENT, "Go", if_busy="later"),
    "text as batch": lambda rt: rt.map(AGENT, "abc"),
    "nothing as batch": lambda rt: rt.map(AGENT, None),
    "one bad prompt in a batch": lambda rt: rt.map(AGENT, ["Go", ""]),
    "no concurrency": lambda rt: rt.map(AGENT, ["Go"], concurrency=0),
    "negative timeout": lambda rt: rt.wait("r", timeout=-1),
    "negative position": lambda rt: next(rt.events("r", after=-1)),
    "large page": lambda rt: rt.runs(limit=10_001),
    "unknown status": lambda rt: rt.runs(status="done"),
    "list as agent name": lambda rt: rt.usage(agent=["a"]),
    "number as history": lambda rt: rt.create_thread(history=5),
    "long history": lambda rt: rt.create_thread(history=({"role": "system"} for _ in range(10**12))),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_bad_input_is_refused_and_nothing_is_stored(rt, mistake):
    with pytest.raises(InvalidInput):
        MISTAKES[mistake](rt)
    assert rt.threads() == []


def test_export_needs_a_path_that_can_be_written(rt, tmp_path):
    thread = rt.create_thread()
    for target in (tmp_path / "no" / "folder", io.StringIO(), "a\0"):
        with pytest.raises(InvalidInput):
            rt.export(thread, target)


def test_input_at_its_limits_is_taken(rt):
    run = rt.run(scripted("Done"), "x" * 4_000_000, run_id="r" * 200, attachments=[PICTURE] * 50, context="x" * 999_998)
    assert (run.output, len(run.title)) == ("Done", 200)


def test_a_secret_in_the_context_is_refused_rather_than_garbled(rt):
    login = pydantic.create_model("Login", token=pydantic.SecretStr)
    with pytest.raises(InvalidInput):
        rt.run(parrot(context=login), "Go", context=login(token="abc"))


@pytest.mark.parametrize("method", ["get", "wait", "cancel", "resume", "messages", "export", "delete"])
def test_an_unknown_id_is_not_found(rt, method):
    with pytest.raises(NotFound):
        getattr(rt, method)("'; DROP TABLE runs; --\0\ud800")


@pytest.mark.parametrize("times", [1, 1000], ids=["inline", "blob"])
def test_odd_text_is_kept_and_only_lone_surrogates_are_replaced(runtime, times):
    odd, kept = "a\0\x1b[2J\ufeff😀\r\n\udc80" * times, "a\0\x1b[2J\ufeff😀\r\n\ufffd" * times

    def repeat(text: str):
        """Repeat."""
        return text + odd

    agent = scripted(call(repeat, text=kept), odd, tools=[repeat], instructions=odd)
    run, reader = runtime().run(agent, odd, context=kept), runtime()
    assert (
        reader.get(run.id).output == reader.messages(run.thread)[0].text == agent.model.requests[0].instructions == kept
    )
    assert results(reader, run)[0].text == kept * 2
    assert (
        json.loads(reader.export(run.thread).splitlines()[-1])["output"] == list(reader.events(run))[-1].output == kept
    )


def test_a_threads_queue_and_a_runs_unread_messages_are_bounded(runtime, monkeypatch):
    assert transitions.MAX_QUEUED == 1000
    monkeypatch.setattr(transitions, "MAX_QUEUED", 3)
    rt = runtime(drive="none")
    run = rt.start(AGENT, "Go")
    for more in (lambda: rt.start(AGENT, "Go", thread=run.thread), lambda: rt.send(run, "Go")):
        more()
        more()
        with pytest.raises(ThreadBusy, match="the limit"):
            more()
