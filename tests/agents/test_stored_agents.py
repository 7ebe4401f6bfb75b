import gc
import weakref

import pytest

from backstay import (
    Agent,
    Budget,
    Caller,
    Catalog,
    InvalidInput,
    NotAllowed,
    NotFound,
    SpendLimit,
    ToolContext,
    ask_user,
    tool,
)
from backstay.skills import Skills
from backstay.testing import ScriptedModel, call

PATIENCE = 120
ADMIN, MEMBER = (Caller(role, [role], tenant="acme") for role in ("admin", "member"))


@pytest.fixture
def paid():
    return []


@pytest.fixture
def catalog(paid, tmp_path):
    """A new one each time, as another process would have."""

    @tool
    def pay(ctx: ToolContext) -> str:
        """Pay."""
        ctx.record(target="account")
        paid.append("paid")
        return "Paid."

    pay.undo(lambda: paid.append("undone"))
    for name in ("one", "two"):
        (tmp_path / "skills" / name).mkdir(parents=True)
        (tmp_path / "skills" / name / "SKILL.md").write_text(f"# About {name}")
    models = {"paying": ScriptedModel([call(pay), lambda request: request.instructions])}
    return lambda tools=(pay,): Catalog(models=models, tools=tools, skills=Skills(tmp_path / "skills"))


def test_a_run_keeps_its_version_through_an_edit_a_removal_and_a_restart(runtime, catalog, paid):
    rt = runtime(catalog=catalog())
    assert rt.agents.save("clerk", instructions="First.", tools=["pay"], approval="writes").version == 1
    run = rt.run(rt.agents.load("clerk"), "Pay")
    assert rt.agents.save("clerk", instructions="Second.").version == 2
    assert rt.agents.save("clerk", instructions="Second.").version == 2
    assert rt.run(rt.agents.load("clerk"), "Pay").output == "Second."
    rt.agents.remove("clerk")
    rt.close()
    runtime(drive="none").approve(run.approvals[0], by="ops")
    worker = runtime(catalog=catalog())
    assert (worker.wait(run.id, timeout=PATIENCE).output, paid) == ("First.", ["paid"])
    worker.close()
    runtime(catalog=catalog(), drive="own").undo(run.id)
    assert paid == ["paid", "undone"]


def test_a_runtime_whose_catalog_lacks_a_tool_leaves_the_run_alone(runtime, catalog, paid):
    rt = runtime(catalog=catalog(), drive="none")
    rt.agents.save("clerk", instructions="Pay.", tools=["pay"])
    run = rt.start(rt.agents.load("clerk"), "Pay")
    assert runtime(catalog=catalog(tools=())).get(run.id).reason == "agent_missing"
    assert (runtime(catalog=catalog()).wait(run.id, timeout=PATIENCE).status, paid) == ("completed", ["paid"])


def test_it_has_only_the_skills_and_the_budget_that_were_chosen(runtime, catalog):
    rt = runtime(catalog=catalog())
    rt.agents.save("reader", skills=["two"])
    told = rt.run(rt.agents.load("reader"), "Go").output
    assert "About two" in told and "About one" not in told
    rt.agents.save("reader", budget=Budget(steps=1))
    assert rt.run(rt.agents.load("reader"), "Go").status == "stopped"
    choices = rt.agents.choices()
    assert (choices.models, [each.name for each in choices.tools + choices.skills]) == (
        ("paying",),
        ["pay", "one", "two"],
    )


def test_two_tenants_agents_of_one_name_do_not_share_a_limit(runtime):
    catalog = Catalog(models={"wordy": ScriptedModel(["word " * 1000], max_output_tokens=700)})
    rt = runtime(catalog=catalog, limits=[SpendLimit(tokens=2000, per="agent", window="total")])
    ours, theirs = (rt.as_caller(Caller("admin", ["admin"], tenant)) for tenant in ("acme", "other"))
    for view in (ours, theirs):
        view.agents.save("clerk")
    assert [ours.run(ours.agents.load("clerk"), "Go").reason for _ in range(5)][-1] == "spend_limit"
    assert theirs.run(theirs.agents.load("clerk"), "Go").status == "completed"


def test_agents_stay_in_their_tenant_and_only_an_admin_edits_them(runtime, catalog):
    rt = runtime(catalog=catalog(), agents=[Agent("host", model=ScriptedModel([]), instructions="Private.")])
    rt.as_caller(ADMIN).agents.save("clerk", instructions="Ours.")
    member, other = rt.as_caller(MEMBER), rt.as_caller(Caller("admin", ["admin"], tenant="other"))
    assert [(each.name, each.instructions) for each in member.agents.list()] == [("host", ""), ("clerk", "Ours.")]
    for refused in (
        lambda: member.agents.save("x"),
        lambda: member.agents.remove("clerk"),
        lambda: other.agents.get("clerk", tenant="acme"),
    ):
        with pytest.raises(NotAllowed):
            refused()
    for missing in (other.agents.load, other.agents.remove, rt.agents.get):
        with pytest.raises(NotFound):
            missing("clerk")


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("a b", {}, "cannot name an agent"),
        ("host", {}, "of the host"),
        ("a", {"tools": ["pai"]}, "Did you mean 'pay'"),
        ("a", {"model": "openai:gpt-5"}, "no model profile"),
        ("a", {"skills": ["three"]}, "no skill"),
        ("a", {"approval": "never"}, "approval"),
        ("a", {"instructions": "x" * 100_001}, "100,000"),
    ],
    ids=range(7),
)
def test_a_bad_definition_is_refused_and_nothing_is_saved(runtime, catalog, name, given, message):
    rt = runtime(catalog=catalog(), agents=[Agent("host", model=ScriptedModel([]))])
    with pytest.raises(InvalidInput, match=message):
        rt.agents.save(name, **given)
    assert [each.name for each in rt.agents.list()] == ["host"]


def test_only_the_versions_last_used_stay_in_memory_and_the_others_are_built_again(runtime, catalog, monkeypatch):
    monkeypatch.setattr("backstay.agents.catalog.KEPT", 2)
    starter, made = runtime(catalog=catalog(), drive="none"), []
    for number in range(5):
        starter.agents.save("clerk", instructions=f"Number {number}.", tools=["pay"])
        made.append(weakref.ref(agent := starter.agents.load("clerk")))
        starter.start(agent, "Pay", run_id=f"run{number}")
    gc.collect()
    assert [each() is not None for each in made] == [False, False, False, True, True]
    worker = runtime(catalog=catalog())
    assert [worker.wait(f"run{n}", timeout=PATIENCE).output for n in range(5)] == [f"Number {n}." for n in range(5)]


@pytest.mark.parametrize("decision", ["approve", "deny"])
def test_a_runtime_that_drives_its_own_runs_builds_the_agent_of_one_that_it_decides(runtime, catalog, paid, decision):
    starter = runtime(catalog=catalog())
    starter.agents.save("clerk", instructions="Done.", tools=["pay"], approval="writes")
    run = starter.run(starter.agents.load("clerk"), "Pay")
    starter.close()
    decider = runtime(catalog=catalog(), drive="own")
    getattr(decider, decision)(run.approvals[0], by="ops")
    assert decider.wait(run.id, timeout=PATIENCE).output == "Done."
    assert paid == ["paid"] * (decision == "approve")


def test_a_runtime_that_drives_its_own_runs_builds_the_agent_whose_subagent_it_cancels(runtime):
    def made():
        child = Agent("child", model=ScriptedModel([call(ask_user, question="Which?")]), tools=[ask_user])
        return Catalog(models={"asking": ScriptedModel([call("child", task="Ask"), "Done."])}, tools=[child])

    starter = runtime(catalog=made())
    starter.agents.save("lead", tools=["child"])
    run = starter.run(starter.agents.load("lead"), "Go")
    starter.close()
    canceller = runtime(catalog=made(), drive="own")
    canceller.cancel(run.approvals[0].asked_by)
    assert canceller.wait(run.id, timeout=PATIENCE).output == "Done."
