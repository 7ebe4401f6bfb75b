import json
import subprocess
import sys
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from backstay import Agent, Model, Runtime
from tests.models.llama.server import llama_url  # noqa: F401

APP = '''
from backstay import Agent, tool

@tool(effect="read")
def lookup(q: str) -> str:
    """Look something up."""
    print(q, file=open("asked", "a"))
    return "The capital of France is Paris."

agent = Agent("finder", model="openai-chat:replaced", tools=[lookup])
'''


@pytest.mark.long
@pytest.mark.parametrize(("provider", "path"), [("openai-chat", "/v1"), ("openai", "/v1"), ("anthropic", "")])
def test_a_real_server_drives_a_tool_call(llama_url, tmp_path, provider, path):  # noqa: F811
    (tmp_path / "finder.py").write_text(APP)
    command = [sys.executable, "-m", "backstay", "run", "Can you look that up?", "--app", "finder:agent", "--json"]
    command += ["--model", f"{provider}:smol", "--base-url", llama_url + path]
    command += ["--temperature", "0", "--max-output-tokens", "64"]
    done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)
    assert (tmp_path / "asked").read_text().count("\n") == run["usage"]["tool_calls"] == 1
    assert "Paris" in run["output"] and run["usage"]["by_model"][f"{provider}:smol"]["input_tokens"] > 0


def test_llama_cpp_is_recognised_and_compiles_the_grammar(llama_url, tmp_path):  # noqa: F811
    class Verdict(BaseModel):
        answer: Literal["yes", "no"]
        note: str = Field("", max_length=4000, pattern=r"\w*")
        price: Decimal = Decimal(0)

    model = Model("openai-chat:smol", base_url=f"{llama_url}/v1", max_output_tokens=3, retries=0)
    with Runtime(tmp_path / "s.db") as rt:
        run = rt.run(Agent("judge", model=model, output=Verdict), "Is snow white?")
        assert run.reason == "truncated" and not rt.prompt(run.id).tools, run.message
