"""A real llama.cpp server with a 135M-parameter model: enough to prove a wire format, too small to judge an agent.

`eval "$(.ci/llama)"` installs both. Import the `llama_url` fixture into the test module that needs it.
"""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from tests.components import missing

# The model's own template drops tools. This one lists them, and shows three calls of `lookup(q)` to imitate.
TEMPLATE = Path(__file__).with_name("tools.jinja")
LISTENING = re.compile(r"listening on (http://127\.0\.0\.1:\d+)")
START_SECONDS = 90


def installed(variable, script=".ci/llama"):
    path = os.environ.get(variable, "")
    if not Path(path).is_file():
        missing(f'{variable} names no file; run: eval "$({script})"')
    return path


@pytest.fixture(scope="session")
def llama_url(tmp_path_factory):
    """`http://127.0.0.1:PORT`, serving /v1/chat/completions, /v1/messages and /v1/responses with 2,048 tokens."""
    command = [installed("BACKSTAY_TEST_LLAMA_SERVER"), "--model", installed("BACKSTAY_TEST_LLAMA_MODEL")]
    command += ["--host", "127.0.0.1", "--port", "0", "--ctx-size", "2048", "--parallel", "1", "--threads", "1"]
    command += ["--jinja", "--chat-template-file", TEMPLATE]
    # The same request gets the same answer, whatever came before it and even if it sets no temperature.
    command += ["--temp", "0", "--seed", "0", "--no-cache-prompt"]
    log = tmp_path_factory.mktemp("llama") / "server.log"
    with log.open("wb") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as server:
        try:
            yield address(server, log)
        finally:
            server.kill()


def address(server, log, pattern=LISTENING):
    """The server logs its address once the model is loaded."""
    deadline = time.monotonic() + START_SECONDS
    while not (found := pattern.search(text := log.read_text(errors="replace"))):
        if server.poll() is not None or time.monotonic() > deadline:
            pytest.fail(f"{server.args[0]} did not start:\n{text[-2000:]}", pytrace=False)
        time.sleep(0.05)
    return found[1]
