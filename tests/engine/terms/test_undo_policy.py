"""Undoing a run that was accepted under a policy takes a runtime that has one."""

import subprocess
import sys

import pytest

from backstay import Agent, NotAllowed, Rule, Rules
from backstay.sandbox import Sandbox, file_tools, local
from backstay.testing import ScriptedModel, call


@pytest.fixture
def written(runtime, tmp_path):
    """Return a run under a policy that forbids undo, and the file that it wrote."""
    (folder := tmp_path / "files").mkdir()
    model = ScriptedModel([call("write_file", path="a.txt", content="A"), "Done."])
    with runtime(policy=Rules(Rule("deny", tool="undo")), resources={Sandbox: lambda run: local(folder)}) as rt:
        return rt.run(Agent("writer", model=model, tools=file_tools), "Go"), folder / "a.txt"


@pytest.mark.parametrize("verb", ["undo", "rewind"])
def test_a_runtime_with_no_policy_is_refused(runtime, written, verb):
    run, file = written
    with pytest.raises(NotAllowed, match="accepted under a policy"):
        getattr(runtime(), verb)(run)
    assert file.exists()
    getattr(runtime(policy=Rules()), verb)(run)
    assert not file.exists()


@pytest.mark.long
def test_the_command_undoes_files_with_no_app(store, written):
    subprocess.run([sys.executable, "-m", "backstay", "undo", "--yes", "--store", str(store)], check=True)
    assert not written[1].exists()
