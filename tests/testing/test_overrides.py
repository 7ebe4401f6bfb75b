"""Testing an agent as it is defined for production."""

import pytest

from backstay import Agent, AsyncRuntime, Budget, Compaction, DefinitionError, Model, NotFound, Runtime
from backstay.testing import ScriptedModel, Turn, call, crash_test, override
from tests.models.server import Server, chat, chunk, sse

noted = []


def note(text: str) -> str:
    """Write a note."""
    noted.append(text)
    return "Noted."


def production(url="http://127.0.0.1:9"):
    model = Model("openai-chat:unpriced", base_url=url, api_key="", retries=0)
    clerk = Agent("clerk", model=model, tools=[note])
    return Agent("desk", model=model, tools=[clerk], compaction=Compaction(model=model))


def scripts(**options):
    desk = [call("clerk", task="Note it"), "Done.", "Again."]
    return ScriptedModel.for_agents({"desk": desk, "clerk": [call(note, text="a"), "Noted it."]}, **options)


async def test_an_override_takes_every_request_until_its_block_ends(tmp_path):
    async with Server(chat("Real.")) as server, AsyncRuntime(tmp_path / "s.db") as rt:
        desk, model = production(server.url), scripts(summary="Notes.")
        with override(model=model):
            assert (await rt.run(desk, "Go", thread="t", budget=Budget(usd=1))).output == "Done."
            await rt.compact("t")
            assert (await rt.run(desk, "More", thread="t")).output == "Again."
            with override(model=ScriptedModel("Inner.")):
                assert (await rt.run(desk, "Go")).output == "Inner."
        assert [each.errand or each.agent for each in model.requests] == [
            "desk",
            "clerk",
            "clerk",
            "desk",
            "summary",
            "desk",
        ]
        assert not server.requests
        assert (await rt.run(desk, "Go")).output == "Real."
    with pytest.raises(DefinitionError, match="model= takes"), override(model=3):
        pass


@pytest.mark.long
def test_a_crash_test_takes_a_model_for_the_whole_tree():
    runs = crash_test(production(), "Go", model=scripts(), reset=noted.clear, check=lambda run: len(noted) <= 1)
    assert {run.output for run in runs.values()} == {"Done."}
    assert any("in note" in cut for cut in runs)


def test_agents_that_share_a_thread_keep_their_places_in_a_new_model(rt):
    def answer(name):
        model = ScriptedModel.for_agents({"a": ["a1", "a2", "a3"], "b": ["b1", "b2"]})
        return rt.run(Agent(name, model=model), "Go", thread="t")

    assert [answer(name).output for name in "abaab"] == ["a1", "b1", "a2", "a3", "b2"]
    assert "script of 'b' has 2 replies" in answer("b").message
    assert "no script for agent 'c'" in answer("c").message


def test_a_run_is_played_again_with_its_subagents_and_the_runs_of_its_tools(tmp_path):
    def consult() -> str:
        """Ask the lawyer."""
        return rt.run(Agent("lawyer", model=real), "Is it legal?").output

    def clerk(request):
        task = request.messages[0].text
        return f"Did {task}." if len(request.messages) > 1 else call(note, text=task)

    turn = [call("clerk", task="one"), call("clerk", task="two"), call(consult)]
    lines = [call("clerk", task="earlier"), "Before.", Turn("On it.", turn, reasoning="Hm."), "Done."]
    real = ScriptedModel.for_agents({"desk": lines, "clerk": clerk, "lawyer": ["It is."]})
    desk = Agent("desk", model=real, tools=[Agent("clerk", model=real, tools=[note]), consult])
    with Runtime(tmp_path / "real.db") as rt:
        rt.run(desk, "First", thread="t")
        recorded = ScriptedModel.from_run(rt, rt.run(desk, "Second", thread="t").id)
        with pytest.raises(NotFound):
            ScriptedModel.from_run(rt, "unknown")
    noted.clear()
    real.requests.clear()
    with Runtime(tmp_path / "test.db") as rt, override(model=recorded):
        said = [each.text for each in rt.messages(rt.run(desk, "Second").thread)]
    assert said == ["Second", "On it.", "Did one.", "Did two.", "It is.", "Done."]
    assert (noted, real.requests) == (["one", "two"], [])


async def test_a_providers_structured_answer_is_played_again_without_it(tmp_path):
    function = {"name": "submit_answer", "arguments": '{"value": [1, 2]}'}
    reply = sse(chunk(tool_calls=[{"index": 0, "id": "x", "function": function}]), chunk("tool_calls"), "[DONE]")
    async with Server(reply) as server, AsyncRuntime(tmp_path / "s.db") as rt:
        agent = production(server.url).replace(output=list[int])
        recorded = await ScriptedModel.from_run(rt, await rt.run(agent, "Count"))
        assert (await rt.run(agent, "Other words", model=recorded)).output == [1, 2]
    assert len(server.requests) == 1


@pytest.mark.long
def test_a_handoff_is_scripted_recorded_and_crash_tested(rt):
    model = production().model
    triage = Agent("triage", model=model, handoffs=[Agent("billing", model=lambda run: model, tools=[note])])
    lines = {"triage": [call("transfer_to_billing")], "billing": [call(note, text="a"), "Billed."]}
    with override(model=ScriptedModel.for_agents(lines)):
        run = rt.run(triage, "Bill me")
    assert (run.output, run.last_agent) == ("Billed.", "billing")
    runs = crash_test(triage, "Bill me", model=ScriptedModel.from_run(rt, run), reset=noted.clear)
    assert {each.output for each in runs.values()} == {"Billed."}
    assert any("in note" in cut for cut in runs)
