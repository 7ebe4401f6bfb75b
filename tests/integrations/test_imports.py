"""What is not used is not loaded."""

import subprocess
import sys

import pytest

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


@pytest.mark.parametrize("words", [["login"], ["logout", "wiki"], ["mcp"]], ids=" ".join)
def test_a_command_that_lacks_its_extra_says_what_to_install(tmp_path, words):
    code = "import sys; sys.modules['mcp'] = None; from backstay.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, *words], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "Error: MCP needs more packages: pip install 'backstay[mcp]'.\n")
