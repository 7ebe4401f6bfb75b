"""What is not used is not loaded."""

import subprocess
import sys

HEAVY = {
    "mcp",
    "mcp_types",
    "jsonschema",
    "opentelemetry",
    "pydantic_ai",
    "ag_ui",
    "fastapi",
    "pgqueuer",
    "psycopg",
    "yaml",
}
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


def test_a_run_loads_no_package_of_an_integration(tmp_path):
    modules = loaded(RUN, tmp_path)
    assert "backstay.runtime" in modules and not modules & HEAVY


def test_the_commands_load_no_protocol_and_the_api_of_opentelemetry_alone_turns_no_tracing_on(tmp_path):
    commands = "import backstay.cli.program, backstay.cli.terminal_agent.builtin"
    code = f"{commands}\nfrom opentelemetry import metrics, trace\n{RUN}"
    assert not loaded(code, tmp_path) & {"backstay.tracing.spans", "mcp", "jsonschema", "ag_ui"}
