"""Recorded responses, damaged at seeded places."""

import contextlib
import json
import random

import msgspec
import pytest

from backstay.core.endpoint import Reply, Request
from backstay.core.errors import ModelError
from backstay.core.messages import Text, UserMessage
from backstay.core.model import Price
from tests.hardening.dice import TIMES, swap_a_value
from tests.models.server import Answer, says
from tests.models.test_recordings import EXCHANGES, PREFIXES, TOOLS, prefix


def damaged(body, rng):
    lines = body.split("\n") if "data:" in body[:200] else [body]
    for _ in range(rng.randint(1, 4)):
        at = rng.choice([i for i, line in enumerate(lines) if "{" in line] or [0])
        start = "data: " if lines[at].startswith("data:") else ""
        with contextlib.suppress(ValueError):
            lines[at] = start + json.dumps(swap_a_value(json.loads(lines[at].removeprefix(start)), rng))
    data = "\n".join(lines).encode()
    at = rng.randrange(len(data) + 1)
    return rng.choice([data] * 6 + [data[:at], data[at:], data[:at] + rng.randbytes(9) + data[at:], b"[" * 10**5])


@pytest.mark.parametrize("provider", PREFIXES.values())
async def test_only_a_model_error_escapes_and_every_reply_can_be_stored_and_sent_back(rig, provider):
    rng, outcomes = random.Random(f"{provider} {TIMES}"), set()
    bodies = [
        each["body"] for name, each in EXCHANGES.items() if prefix(name) == provider and len(each["body"]) < 15_000
    ]
    for attempt in range(200 * TIMES):
        status = rng.choice([200] * 8 + [400, 500])
        answer = Answer(
            [damaged(rng.choice(bodies), rng)], status, {"retry-after": rng.choice(["0", "x", "nan", "-1"])}
        )
        # A new name each time, so that no rate limit is waited for.
        settings = {"name": f"{provider}:m{attempt}", "tools": rng.choice(["native", "text"])}
        history = [UserMessage((Text("Hi"),))]
        try:
            reply = await rig.ask(
                answer, request=Request("", history, TOOLS), price=Price(input=1, output=2), **settings
            )
        except ModelError as error:
            assert len(str(error).encode()) < 4000
            outcomes.add("error")
        else:
            assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply
            await rig.ask(says(provider), request=Request("", [*history, reply.message], TOOLS), **settings)
            outcomes.add("reply")
    assert outcomes == {"error", "reply"}
