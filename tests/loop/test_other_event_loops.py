"""An event loop that sends from C code, such as uvloop, hides the requests that came before a refused connection."""

import asyncio
import socket

import pytest

from backstay.testing import call
from tests.engine.stage import outcomes, scripted


@pytest.mark.parametrize(("is_standard", "outcome"), [(True, "failed"), (False, "interrupted")])
def test_a_refused_connection_proves_nothing_on_another_kind_of_loop(rt, monkeypatch, is_standard, outcome):
    if not is_standard:
        monkeypatch.setattr(asyncio, "SelectorEventLoop", type("OtherLoop", (), {}))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]

        async def pay():
            """Pay."""
            await asyncio.open_connection("127.0.0.1", port)

        run = rt.run(scripted(call(pay), "Done", tools=[pay]), "Go")
    assert outcomes(rt, run) == [outcome]
