"""Request hooks where a text is cut before they see it, and where workflows meet them."""

import re

import pytest

from backstay import Agent, Flow, Hook, Replace, Runtime, Scope, Search, tool, workflow
from backstay.core.cuts import start_of, with_margins, without_cut_edges
from backstay.core.redact import clip
from backstay.memory import Memory
from backstay.sandbox import Sandbox, file_tools, local
from backstay.sandbox.output import shortened
from backstay.testing import ScriptedModel, call

NAME = "Zq Zqann Zqsmith"
NAMES = f"{NAME}, " * 200
MASKS = [
    Hook("request", lambda text: Replace(text.replace(NAME, "<name>"))),
    Hook("arguments", lambda given: Replace({key: value.replace("<name>", NAME) for key, value in given.items()})),
]
CUTS = {
    "the middle": lambda size: clip(NAMES, size),
    "the end": lambda size: start_of(NAMES, size),
    "a command's output": lambda size: shortened(NAMES.encode()[:size], NAMES.encode()[-size:], len(NAMES)),
}


@pytest.fixture
def rt(tmp_path):
    with Runtime(tmp_path / "s.db") as rt:
        yield rt


def sent_to(model):
    parts = [part for request in model.requests for message in request.messages for part in message.parts]
    text = " ".join(getattr(part, "text", None) or getattr(part, "arguments", "") for part in parts)
    assert "<name>" in text and not re.search(r"Z|qann|smith", text)
    return text


@pytest.mark.parametrize("cut", CUTS)
def test_no_part_of_a_value_is_sent_wherever_a_result_was_cut(rt, cut):
    @tool(effect="read")
    def customers() -> list[str]:
        """List the customers."""
        return [CUTS[cut](size) for size in range(600, 600 + len(NAME))]

    model = ScriptedModel([call(customers), "Done."])
    assert rt.run(Agent("a", model=model, tools=[customers], hooks=MASKS), "Go").output == "Done."
    assert "left out" in sent_to(model)


def test_the_passages_of_a_long_message_are_recalled_without_part_of_a_value(rt):
    model = ScriptedModel(["Noted."])
    agent = Agent("a", model=model, memory=Memory(), hooks=MASKS)
    rt.run(agent, f"guests {NAME} {NAME} {NAME} " * 50, caller="ann")
    model.requests.clear()
    rt.run(agent, "Who are the guests?", caller="ann")
    sent_to(model)


def test_a_piece_outlives_the_dropping_of_its_margins():
    pieces = [letter * 300 for letter in "abc"]
    for piece, extended in zip(pieces, with_margins(pieces), strict=True):
        kept = without_cut_edges(extended)
        assert piece in kept and len(kept) < 380 and without_cut_edges(kept) == kept


@tool(approval=True)
def invite(guests: str) -> str:
    """Invite guests."""
    return f"Invited {guests}."


def test_hooks_bind_a_workflow_below_their_agent_and_the_agents_that_it_runs(rt):
    inner, outer = ScriptedModel(["For <name>."]), ScriptedModel([call("party", task="<name>"), "Done."])
    writer = Agent("writer", model=inner)

    @workflow
    async def party(flow: Flow, guests: str) -> str:
        """Plan a party."""
        invited = await flow.call(invite, guests=guests)
        return invited + await flow.run(writer, invited)

    run = rt.run(Agent("host", model=outer, tools=[party], hooks=MASKS), f"Invite {NAME}")
    assert run.approvals[0].arguments == {"guests": NAME}
    rt.approve(run.approvals[0], by="ops")
    assert rt.wait(run).output == "Done."
    assert "Invited <name>" in sent_to(inner) and "Invited <name>" in sent_to(outer)


def test_an_agent_that_overtakes_a_workflow_is_sent_no_part_of_its_pending_arguments(rt):
    @workflow
    async def party(flow: Flow, guests: str) -> str:
        return await flow.call(invite, guests=guests)

    model = ScriptedModel(lambda _: "Not yet.")
    assert rt.run(party, NAMES, thread="t").status == "waiting"
    assert rt.run(Agent("a", model=model, hooks=MASKS), "Any news?", thread="t", if_busy="overtake").output
    assert "invite(" in sent_to(model)


def test_no_part_of_a_value_is_sent_from_a_line_that_a_file_tool_cuts(tmp_path):
    (tmp_path / "root").mkdir()
    lines = [f"{'-' * n}{NAMES}{'-' * n}needle {NAMES}" for n in range(len(NAME))]
    (tmp_path / "root/a.txt").write_text("\n".join([f"{'.' * 3000}needle{'.' * 3000}", *lines]))
    edit = call("edit_file", path="a.txt", old="----\n" * 15 + "<name>, <name>", new="x")
    model = ScriptedModel([call("read_file", path="a.txt"), call("grep", pattern="needle"), edit, "Done."])
    with Runtime(tmp_path / "s.db", resources={Sandbox: lambda run: local(tmp_path / "root")}) as rt:
        assert rt.run(Agent("a", model=model, tools=file_tools, hooks=MASKS), "Go").output == "Done."
    assert ".needle." in sent_to(model) and "nearest match" in sent_to(model)


def test_no_part_of_a_value_is_in_the_query_by_which_an_agent_recalls_after_a_handoff(tmp_path):
    queries = []

    def rerank(query, texts):
        queries.append(query)
        return [0] * len(texts)

    billing = Agent("billing", model=ScriptedModel(lambda _: "Done."), memory=Memory())
    triage = Agent("triage", model=ScriptedModel([call("transfer_to_billing")]), handoffs=[billing], hooks=MASKS)
    with Runtime(tmp_path / "s.db", search=Search(rerank=rerank)) as rt:
        for text in ("An invoice", "Another invoice"):
            rt.memory.add(text, scope=Scope(caller="ann", agent="billing"))
        assert rt.run(triage, f"My invoice: {NAMES}", caller="ann").output == "Done."
    assert queries == [f"My invoice: {NAMES.replace(NAME, '<name>')}"]
