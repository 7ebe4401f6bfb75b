"""Random streams and random text from a model. tests/models/test_garbage.py damages recorded replies."""

import json

from backstay.core.messages import Call, Reasoning, Text
from backstay.models import chat, text_protocol
from backstay.models.response_reader import ResponseReader, Unfinished
from backstay.models.wire import NoFinishReason, Reported
from tests.hardening.dice import rounds
from tests.models import server

LETTERS = [*'ab :"\\\n\r\0é😀\u2028\x85\ufeff', "data:", "[DONE]"]
MARKERS = ["THOUGHT:", "ACTION:", "**Answer:**", "**action**:", "OBSERVATION:", "<think>", "</think>", "```json", "İ"]
ACTIONS = ['{"tool": "look", "arguments": {"a": 1}}', 'look({"a": NaN})', '{"tool": 1}', '{"name": "x", "args": 0}']


def read(pieces, by_text=False):
    """The reply and its previews, or how it failed."""
    reading, shown = ResponseReader(chat.decoder(), by_text), {"text": "", "reasoning": ""}
    try:
        for piece in pieces:
            reading.feed(piece)
        reading.end()
        reply = reading.reply("origin")
    except (NoFinishReason, Reported, Unfinished, ValueError):
        return None, None
    for kind, text in reading.deltas():
        shown[kind] += text
    return reply, shown


def test_events_are_read_however_they_are_framed_and_cut():
    for dice in rounds(400):
        texts = ["x" + dice.soup(LETTERS, 6) for _ in range(dice.randint(1, 5))]
        lines = []
        for event in [*(server.chunk(content=text) for text in texts), server.chunk("stop")]:
            data = json.dumps(event, ensure_ascii=dice.random() < 0.5, indent=dice.choice([None, 1]))
            lines += dice.choices([": hello", "id: 7", "retry: 5", "event: message", "", "data"], k=dice.randrange(3))
            lines += [dice.choice(["data:", "data: "]) + line for line in data.split("\n")] + [""]
        stream = dice.choice(["", "\ufeff"]) + dice.choice(["\n", "\r", "\r\n"]).join(lines)
        reply, shown = read(dice.cut(stream.encode()))
        assert reply.message.text == shown["text"] == "".join(texts), stream


def test_where_a_broken_stream_is_cut_makes_no_difference():
    whole = server.sse(server.chunk(content="a")), server.sse(server.chunk("stop")), server.sse("[DONE]")
    pieces, outcomes = [*whole * 4, *"\n\r\n :{}[\ufeff", "data:", "event: error", "event: ping", "error:"], set()
    for dice in rounds(1500):
        stream = dice.soup(pieces, 8).encode()
        outcome = read([stream])
        assert read(dice.cut(stream)) == outcome, stream
        outcomes.add(outcome[0] is None)
    assert outcomes == {True, False}


def test_any_text_gives_the_same_calls_and_previews_wherever_it_is_cut():
    outcomes = set()
    for dice in rounds(300):
        text = dice.soup([*MARKERS, *ACTIONS, *"\n" * 8, *" x*{", "\nACTION: "], 10)
        reply, shown = read([server.chat(*dice.cut(text)).encode()], by_text=True)
        assert (reply, shown) == read([server.chat(text).encode()], by_text=True), text
        # Reasoning with no opening mark has been shown as text by the time that its closing mark comes.
        closes_unopened = text.count("</think>") > int(text.lstrip().startswith("<think>"))
        assert closes_unopened or shown["text"] == reply.message.text, text
        assert not reply.message.calls or "action" in text.lower()
        outcomes.add((reply.stop, bool(reply.message.calls)))
    assert outcomes == {("end", True), ("end", False), ("malformed", False)}


def test_a_turn_that_the_text_protocol_wrote_reads_back():
    for dice in rounds(100):
        values = [{"text": dice.soup([*LETTERS, *MARKERS, *ACTIONS], 8)} for _ in range(dice.randint(1, 3))]
        parts = [Text("First"), Reasoning("Why", {"thought": True}), *(Call("look", json.dumps(v)) for v in values)]
        reply, _ = read([server.chat(*dice.cut(text_protocol.written(parts).text)).encode()], by_text=True)
        assert [json.loads(call.arguments) for call in reply.message.calls] == values
