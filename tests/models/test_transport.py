"""Attempts over real loopback HTTP. The answers are made up."""

import asyncio
import itertools
import socket
import traceback

import pytest

from backstay.core.endpoint import Request
from backstay.core.errors import BadKey, ModelError
from backstay.core.messages import Text, UserMessage
from backstay.models.providers import PROVIDERS
from backstay.models.transport import Transport
from tests.models.server import DROP, HANG, Answer, Server, chat, chunk, error, says, sse

KEY = "sk-made-up-0123456789abcdef"
BLOCK = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
HALF_CALLS = {
    "openai-chat": chunk(tool_calls=[{"index": 0, "id": "1", "function": {"name": "f", "arguments": '{"a'}}]),
    "anthropic": {"type": "content_block_start", "index": 0, "content_block": BLOCK},
    "openai": {"type": "response.function_call_arguments.delta", "delta": '{"a'},
    "google": {"candidates": [{"content": {"parts": [{"functionCall": {"name": "f"}}]}}]},
}
PINGS = [": ping\n\n", 'event: ping\ndata: {"type": "ping"}\n\n', sse({"type": "ping"}), sse(chunk(content="")), 0.01]


async def failure(attempt):
    with pytest.raises(ModelError) as caught:
        await attempt
    return caught.value


@pytest.mark.parametrize("name", HALF_CALLS)
@pytest.mark.parametrize(
    ("then", "words"),
    [("silence", "sent nothing"), ("pings", "sent nothing"), ("close", "before the reply"), ("drop", "broke")],
)
async def test_half_a_call_is_discarded_and_may_be_tried_again(rig, name, then, words):
    rest = {"silence": [HANG], "pings": itertools.cycle(PINGS), "close": [], "drop": [DROP]}[then]
    answer = Answer(itertools.chain([sse(HALF_CALLS[name])], rest))
    caught = await failure(rig.ask(answer, name=f"{name}:m", timeout=0.1 if "nothing" in words else 60))
    assert words in str(caught) and caught.retryable and not caught.refused


async def test_a_slow_reply_outlives_the_timeout_while_it_makes_progress(rig, monkeypatch):
    loop, gates = asyncio.get_running_loop(), [asyncio.Event() for _ in range(4)]
    rig.server.answers = [Answer([*(piece for gate in gates for piece in (sse(chunk(content="a")), gate)), chat()])]

    def on_delta(kind, text):
        gates.pop(0).set()

    monkeypatch.setattr(loop, "time", lambda real=loop.time: real() - 400 * len(gates))  # each piece takes 400 s
    reply = await rig.endpoint(timeout=600).ask(Request("", [UserMessage((Text("Hi"),))]), on_delta)
    assert reply.message.text == "aaaa"


async def test_text_is_previewed_before_the_reply_ends(rig):
    go_on = asyncio.Event()
    asking = asyncio.create_task(rig.ask(Answer([sse(chunk(content="early")), go_on, chat(" late")])))
    while not rig.deltas:
        await asyncio.sleep(0.005)
    assert rig.deltas == [("text", "early")]
    go_on.set()
    assert (await asking).message.text == "early late"


async def test_a_final_event_ends_the_attempt_even_if_the_server_stays(rig):
    assert (await rig.ask(Answer([chat("Hello"), HANG]))).message.text == "Hello"


async def test_the_connection_is_used_again(rig, monkeypatch):
    monkeypatch.setattr("backstay.models.remote._DRAIN_SECONDS", 30)
    for _ in range(3):
        await rig.ask(Answer([chat("Hello"), 0.01, ": bye\n\n"]))
    assert len({seen.port for seen in rig.server.requests}) == 1


async def test_a_connection_to_llama_cpp_is_not_used_again(rig):
    for temperature in range(3):
        await rig.ask(Answer([chat("Hello")], headers={"server": "llama.cpp"}), temperature=temperature)
    assert len({seen.port for seen in rig.server.requests}) == 3


async def test_an_endless_response_is_cut_off(rig):
    assert "64 MiB" in str(await failure(rig.ask(Answer(itertools.repeat(b"x" * 2**20)))))
    assert (await failure(rig.ask(Answer(itertools.repeat(b"x" * 2**20), 500)))).retryable


async def test_a_server_that_is_down_did_no_work(rig):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        caught = await failure(rig.ask(base_url=f"http://127.0.0.1:{bound.getsockname()[1]}"))
    assert caught.refused and caught.retryable and "server is running" in str(caught)


async def test_a_429_holds_back_every_request_to_that_model(rig):
    caught = await failure(rig.ask(error(429, "Slow", {"retry-after-ms": "400", "retry-after": "9"}), chat("Hello")))
    await rig.ask(temperature=0.5)
    first, second = rig.server.requests
    assert caught.retry_after == 0.4 <= second.at - first.at


async def test_a_429_holds_back_no_other_model_or_key_and_a_long_delay_is_not_waited_for(rig):
    await failure(rig.ask(error(429, "Slow", {"retry-after": "299"})))
    assert (await asyncio.wait_for(rig.ask(chat("Hello"), api_key=KEY), 60)).message.text == "Hello"
    await failure(rig.ask(error(429, "Slow", {"retry-after": "301"}), name="openai-chat:other"))
    assert (await asyncio.wait_for(rig.ask(chat("Hello"), name="openai-chat:other"), 60)).message.text == "Hello"


async def test_requests_in_flight_are_limited_and_a_cancelled_one_frees_its_place(rig):
    go_on = asyncio.Event()
    rig.server.answers = [Answer([go_on, chat("Hello")])]
    asking = [asyncio.create_task(rig.ask(max_concurrent_requests=2, temperature=n)) for n in range(5)]
    await rig.server.seen(2)
    # A request to another model starts last, so it would arrive after any that the limit had let through.
    asking.append(asyncio.create_task(rig.ask(name="openai-chat:other")))
    await rig.server.seen(3)
    assert [request.body["model"] for request in rig.server.requests] == ["m", "m", "other"]
    asking.pop(0).cancel()
    await rig.server.seen(4)
    go_on.set()
    assert len(await asyncio.gather(*asking)) == 5


async def test_the_pool_has_no_limit_of_its_own(rig):
    go_on = asyncio.Event()
    rig.server.answers = [Answer([go_on, chat("Hello")])]
    asking = asyncio.gather(*(rig.ask() for _ in range(120)))
    await rig.server.seen(120)
    go_on.set()
    assert {reply.message.text for reply in await asking} == {"Hello"}


async def test_requests_go_through_the_proxy(rig, monkeypatch):
    async with Server(chat("Proxied")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:secret@"))
        assert (await rig.ask(chat("Direct"))).message.text == "Proxied"
    assert proxy.requests[0].url == f"{rig.server.url}/chat/completions"
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6c2VjcmV0"


@pytest.mark.parametrize(
    ("rule", "direct"),
    [
        ("*", True),
        ("x, .EXAMPLE.com", True),
        ("example.com:443", True),
        ("example.com:80", False),
        ("ample.com", False),
        ("", False),
    ],
)
def test_no_proxy_names_hosts(monkeypatch, rule, direct):
    monkeypatch.setenv("https_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", rule)
    assert Transport().proxy("https://api.example.com/v1") == (None if direct else "http://proxy.invalid:3128")


async def test_no_proxy_names_networks(rig, monkeypatch):
    async with Server(chat("Proxied")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "[::1],127.0.0.0/8")
        assert (await rig.ask(chat("Direct"))).message.text == "Direct"


async def test_a_proxy_that_cannot_be_used_is_named_without_its_password(rig, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://me:secret@127.0.0.1:1")
    caught = await failure(rig.ask(chat("Direct")))
    assert caught.refused and "NO_PROXY" in str(caught) and "secret" not in str(caught)


async def test_a_redirect_does_not_carry_the_key_elsewhere(rig):
    async with Server(chat("Hello")) as elsewhere:
        caught = await failure(rig.ask(Answer([], 307, {"location": elsewhere.url}), api_key=KEY))
    assert "redirects are not followed" in str(caught) and not elsewhere.requests


@pytest.mark.parametrize(
    ("name", "variable", "url", "header", "value"),
    [
        ("openai", "OPENAI_API_KEY", "/responses", "authorization", f"Bearer {KEY}"),
        ("anthropic", "ANTHROPIC_API_KEY", "/v1/messages", "x-api-key", KEY),
        ("google", "GEMINI_API_KEY", "/v1beta/models/m:streamGenerateContent?alt=sse", "x-goog-api-key", KEY),
        ("azure", "AZURE_OPENAI_API_KEY", "/openai/v1/responses", "api-key", KEY),
        ("ollama", "OLLAMA_API_KEY", "/v1/chat/completions", "authorization", f"Bearer {KEY}"),
    ],
)
async def test_the_key_is_read_for_each_request(rig, monkeypatch, name, variable, url, header, value):
    monkeypatch.setenv(PROVIDERS[name].url_variables[0], rig.server.url)
    await rig.ask(says(name), name=f"{name}:m")
    monkeypatch.setenv(variable, f'"{KEY}"\r\n')
    await rig.ask(name=f"{name}:m")
    await rig.ask(name=f"{name}:m", api_key="")
    assert [(seen.url, seen.headers.get(header)) for seen in rig.server.requests] == [
        (url, None),
        (url, value),
        (url, None),
    ]


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("openai", "OPENAI_BASE_URL"),
        ("anthropic", "ANTHROPIC_BASE_URL"),
        ("google", "GOOGLE_GEMINI_BASE_URL"),
        ("ollama", "OLLAMA_HOST"),
    ],
)
async def test_the_vendors_variable_moves_the_api(rig, monkeypatch, name, variable):
    monkeypatch.setenv(variable, rig.server.url.removeprefix("http://") if name == "ollama" else f"{rig.server.url}/")
    assert rig.endpoint(f"{name}:m", base_url=None)._display_url.startswith(rig.server.url)  # Never ask the real one.
    assert (await rig.ask(says(name), name=f"{name}:m", base_url=None)).message.text == "Hello"


async def test_a_missing_or_broken_key_is_named_before_anything_is_sent(rig, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", rig.server.url)
    missing = await failure(rig.ask(name="azure:m", base_url=None))
    broken = await failure(rig.ask(api_key="sk-a\nb"))
    assert isinstance(missing, BadKey) and missing.refused and "AZURE_OPENAI_API_KEY" in str(missing)
    assert isinstance(broken, BadKey) and "sk-a" not in str(broken) and not rig.server.requests


async def test_no_secret_reaches_an_error(rig):
    secrets = [KEY, KEY[:12], KEY[-9:], "tok9", "pass/word", "query-secret", "bWU6cGFzcy93b3Jk"]
    echo = " ".join(secrets)
    settings = {"api_key": KEY, "headers": {"X-Token": "Bearer tok9"}}
    settings["base_url"] = rig.server.url.replace("//", "//me:pass%2Fword@") + "/v1?key=query-secret"
    answers = [error(401, echo), error(404, "x " * 295 + echo), sse({"error": echo}), echo, Answer([DROP])]
    answers.append(Answer([echo], headers={"content-encoding": "gzip"}))
    for answer in answers:
        caught = await failure(rig.ask(answer, **settings))
        assert caught.__cause__ is None and caught.__context__ is None
        told = "".join(traceback.format_exception_only(caught)) + repr(rig.endpoint(**settings))
        assert not [secret for secret in [*secrets, "pass%2F"] if secret in told]
    seen = rig.server.requests[0]
    assert (seen.url, seen.headers["x-token"]) == ("/v1/chat/completions?key=query-secret", "Bearer tok9")


async def test_a_closed_runtime_opens_no_new_session(rig):
    await rig.endpoints.close()
    assert (await failure(rig.ask(chat("Hello")))).refused
