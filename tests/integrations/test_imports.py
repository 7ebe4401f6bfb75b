"""What is not used is not loaded."""

import subprocess
import sys

import pytest

HEAVY = {"mcp", "opentelemetry", "pydantic_ai", "ag_ui", "fastapi", "dbos", "psycopg", "yaml"}
RUN = '''
from backstay import Agent, Runtime
from backstay.testing import ScriptedModel, call

def lookup() -> str:
    """Look something up."""
    return "Paris"

agent = Agent("a", model=ScriptedModel([call(lookup), "Done"]), tools=[lookup])
with Runtime("agents.db") as rt:
    assert rt.run(agent, "Go").output == "Done"
'''


def loaded(code, folder):
    command = [sys.executable, "-c", f"{code}\nimport sys\nprint(*sys.modules)"]
    return set(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout.split())


@pytest.mark.parametrize("code", ["import backstay", RUN], ids=["import", "run"])
def test_no_package_of_an_integration_is_loaded(code, tmp_path):
    modules = loaded(code, tmp_path)
    assert "backstay.runtime" in modules and not modules & HEAVY


def test_the_api_of_opentelemetry_alone_turns_no_tracing_on(tmp_path):
    assert "backstay.runtime.tracing.spans" not in loaded(f"from opentelemetry import metrics, trace\n{RUN}", tmp_path)
