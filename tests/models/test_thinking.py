"""Thinking that the provider does not show is no dead connection. The tests move the event loop's clock."""

import asyncio

import pytest

from backstay.models.response_reader import ResponseReader
from tests.models.server import HANG, Answer, chat, says, sse
from tests.models.test_requests import body
from tests.models.test_transport import failure

PING = 'event: ping\ndata: {"type": "ping"}\n\n: keep-alive\n\n'
THINKING = {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}}
CLAUDES_END = sse(
    {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": "Hello"}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    {"type": "message_stop"},
)
STREAMS = {
    "anthropic:m": (sse(THINKING), CLAUDES_END),
    "openai:m": (
        sse({"type": "response.output_item.added", "item": {"type": "reasoning"}}),
        sse(f'{{"type": "response.completed", "response": {says("openai")}}}'),
    ),
    "openrouter:anthropic/claude-sonnet-5.5": (PING, chat("Hello")),
}


@pytest.fixture
async def slowly(monkeypatch):
    """Make an answer whose pieces come 200 s apart, each once the client has read the one before."""
    loop, gates, skipped = asyncio.get_running_loop(), [], [0]
    feed = ResponseReader.feed

    def read(reader, data):
        if gates:
            loop.call_soon(skipped.append, skipped[-1] + 200)
            gates.pop(0).set()
        return feed(reader, data)

    def answer(*pieces):
        gates.extend(asyncio.Event() for _ in pieces[:-1])
        return Answer([*(each for pair in zip(pieces, gates, strict=False) for each in pair), pieces[-1]])

    monkeypatch.setattr(loop, "time", lambda real=loop.time: real() + skipped[-1])
    monkeypatch.setattr(ResponseReader, "feed", read)
    return answer


@pytest.mark.parametrize("name", STREAMS)
async def test_pings_keep_a_thinking_model_alive(rig, slowly, name):
    start, end = STREAMS[name]
    assert (await rig.ask(slowly(start, *[PING] * 5, end), name=name, timeout=390)).message.text == "Hello"


async def test_thinking_has_an_end_and_is_not_paid_for_again(rig, slowly):
    caught = await failure(rig.ask(slowly(sse(THINKING), *[PING] * 30, CLAUDES_END), name="anthropic:m", timeout=390))
    assert "still thinking after 4680 s" in str(caught) and not caught.retryable


async def test_pings_do_not_count_once_the_thinking_is_over(rig, slowly):
    start = sse(THINKING, {"type": "content_block_stop", "index": 0})
    caught = await failure(rig.ask(slowly(start, *[PING] * 5, CLAUDES_END), name="anthropic:m", timeout=390))
    assert "sent nothing" in str(caught)


async def test_silence_while_thinking_is_a_dead_connection(rig):
    caught = await failure(rig.ask(Answer([sse(THINKING), HANG]), name="anthropic:m", timeout=0.1))
    assert "sent nothing" in str(caught) and caught.retryable


def test_gemini_is_asked_to_show_its_thinking_since_it_sends_no_pings():
    assert body("google:gemini-3.8-flash")["generationConfig"] == {"thinkingConfig": {"includeThoughts": True}}
    assert body("google:gemma-3-27b-it")["generationConfig"] == {}
