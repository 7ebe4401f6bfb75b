import pytest

from backstay import Agent, Runtime
from backstay.testing import ScriptedModel, Turn


@pytest.mark.parametrize("make", [lambda: "Hi.", lambda: Turn("Hi."), lambda: ("Hi.",), lambda: iter(["Hi."])])
def test_a_script_may_be_one_line_or_any_series_of_lines(make, tmp_path):
    agent = Agent("a", model=ScriptedModel(make()))
    with Runtime(tmp_path / "agents.db") as rt:
        assert [rt.run(agent, "Go").output for _ in range(2)] == ["Hi.", "Hi."]
