"""A real Ollama with the 135M-parameter model. Each test holds whatever that model says.

`eval "$(.ci/llama)" && eval "$(.ci/ollama)"` installs both.
"""

import os
import re
import subprocess
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from backstay import Agent, Budget, Compaction, Model, Runtime
from tests.models.llama.server import address, installed

WINDOW = 256
SETTINGS = f'''
TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""
PARAMETER num_thread 1
PARAMETER num_ctx {WINDOW}
'''


@pytest.fixture(scope="module")
def ollama_url(tmp_path_factory):
    program, weights = installed("BACKSTAY_TEST_OLLAMA", ".ci/ollama"), installed("BACKSTAY_TEST_LLAMA_MODEL")
    home = tmp_path_factory.mktemp("ollama")
    (home / "Modelfile").write_text(f"FROM {weights}{SETTINGS}")
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": "127.0.0.1:0", "OLLAMA_NO_CLOUD": "1"}
    log = home / "server.log"
    with log.open("wb") as sink, subprocess.Popen([program, "serve"], env=env, stdout=sink, stderr=sink) as server:
        try:
            host = address(server, log, re.compile(r"Listening on (127\.0\.0\.1:[1-9]\d*) "))
            made = subprocess.run(
                [program, "create", "smol"], cwd=home, env=env | {"OLLAMA_HOST": host}, capture_output=True, text=True
            )
            assert made.returncode == 0, made.stderr
            yield f"http://{host}"
        finally:
            server.terminate()  # It stops its runner, which a kill would leave behind.


class Verdict(BaseModel):
    answer: Literal["yes", "no"]


def smol(url, provider="ollama", tokens=1):
    return Model(f"{provider}:smol", base_url=f"{url}/v1", temperature=0, max_output_tokens=tokens, retries=0)


@pytest.mark.long
@pytest.mark.parametrize("provider", ["ollama", "openai-chat"])
def test_the_grammar_makes_any_answer_valid(ollama_url, tmp_path, provider):
    # The grammar bounds the white space too, so the answer ends within these tokens.
    agent = Agent("judge", model=smol(ollama_url, provider, tokens=100), output=Verdict)
    with Runtime(tmp_path / "s.db") as rt:
        run = rt.run(agent, "Is snow white?", budget=Budget(steps=1))
    assert run.status == "completed" and isinstance(run.output, Verdict), run.message


def test_a_length_that_would_crash_the_grammar_is_left_out_of_it(ollama_url, tmp_path):
    class Note(BaseModel):
        text: str = Field(max_length=4000)

    with Runtime(tmp_path / "s.db") as rt:
        run = rt.run(Agent("writer", model=smol(ollama_url), output=Note), "Write a note.")
        assert run.reason == "truncated" and rt.messages(run.thread)[1].text.startswith("{"), run.message


@pytest.mark.parametrize("earlier", [0, 300], ids=["a cut message", "a dropped message"])
def test_a_prompt_that_ollama_cuts_is_an_overflow(ollama_url, tmp_path, earlier):
    agent = Agent("counter", model=smol(ollama_url), compaction=Compaction(auto=False))
    history = [{"role": "user", "content": "fox " * earlier + "Hello."}, {"role": "assistant", "content": "Hello."}]
    with Runtime(tmp_path / "s.db") as rt:
        run = rt.run(agent, "fox " * (300 - earlier) + "How many?", thread=rt.create_thread(history=history))
        assert (run.status, run.reason) == ("failed", "context_overflow")
        assert f"context length of {WINDOW} tokens" in run.message
