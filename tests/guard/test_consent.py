"""An approval covers the values and the preview that its approver saw."""

import dataclasses
import itertools
import uuid
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from backstay import Agent, BoundPreview, ToolContext, tool
from backstay.testing import ScriptedModel, call
from tests.guard.shop import approved


def agent_with(purge, *calls, **arguments):
    return Agent("a", model=ScriptedModel([*(calls or [call("purge", **arguments)]), "Done"]), tools=[purge])


def deployed(runtime, before, after, **arguments):
    """Return a runtime that has the later tool, and a run that asked under the earlier one."""
    first = runtime()
    run = first.run(agent_with(before, **arguments), "Go")
    first.close()
    return runtime(agent_with(after, **arguments)), run


def purge_with_default(default, ran):
    @dataclasses.dataclass
    class Scope:
        cascade: bool = default

    class Step(BaseModel):
        name: str
        scope: Scope
        keep: bool = Field(default, alias="keepRows")

    @tool(approval=True)
    def purge(steps: list[Step], dry_run: bool = default) -> None:
        """Purge."""
        ran.append((dry_run, steps[0].keep, steps[0].scope.cascade, steps[0].model_fields_set))

    return purge


@pytest.mark.parametrize("edit", [None, {"steps": [{"name": "y", "scope": {}}]}])
def test_defaults_that_a_deployment_changes_run_as_they_were_shown(runtime, edit):
    ran = []
    steps = [{"name": "x", "scope": {}}]
    rt, run = deployed(runtime, purge_with_default(True, ran), purge_with_default(False, ran), steps=steps)
    shown = {"steps": [{"name": "x", "scope": {"cascade": True}, "keepRows": True}], "dry_run": True}
    assert run.approvals[0].arguments == shown
    assert approved(rt, run, args=edit).output == "Done"
    assert ran == [(True, True, True, {"name", "scope"})]
    assert rt.approvals(run)[0].arguments["dry_run"] is True


def test_every_function_of_a_tool_sees_the_value_that_a_factory_made(runtime):
    seen = {}

    def policy(request):
        if request.tool == "purge":
            seen["policy"] = uuid.UUID(request.arguments["key"])
        return "allow"

    @tool(approval=lambda key: seen.update(approval=key) or True, cost=lambda key: seen.update(cost=key) or 0)
    def purge(ctx: ToolContext, key: Annotated[uuid.UUID, Field(default_factory=uuid.uuid4)]) -> None:
        """Purge."""
        ctx.record(target="table")
        seen["tool"] = key

    purge.preview(lambda key: seen.update(preview=key))
    purge.undo(lambda key: seen.update(undo=key))
    rt = runtime(policy=policy)
    run = rt.run(agent_with(purge), "Go")
    shown = uuid.UUID(run.approvals[0].arguments["key"])
    assert approved(rt, run).output == "Done"
    rt.undo(run)
    assert seen == dict.fromkeys(["policy", "approval", "cost", "preview", "tool", "undo"], shown)


def test_reconcile_and_an_identical_repeat_get_the_first_attempts_factory_value(rt):
    keys = []

    @tool
    def purge(table: str, key: Annotated[uuid.UUID, Field(default_factory=uuid.uuid4)]) -> None:
        """Purge."""
        keys.append(key)
        if len(keys) == 1:
            raise TimeoutError

    purge.reconcile(lambda key: keys.append(key))
    run = rt.run(agent_with(purge, call("purge", table="t"), call("purge", table="t")), "Go")
    assert run.approvals[0].kind == "repeat"
    assert approved(rt, run).output == "Done"
    assert len(keys) == 3
    assert len(set(keys)) == 1


def test_a_factory_value_survives_a_validator_and_spares_a_secret_beside_it(rt):
    numbers, ran = itertools.count(1), []

    class Options(BaseModel):
        token: SecretStr = SecretStr("hunter2")
        batch: uuid.UUID = Field(default_factory=uuid.uuid4)

    @tool(approval=True)
    def purge(
        options: Annotated[Options, Field(default_factory=Options)],
        number: Annotated[int, AfterValidator(lambda n: n * 100), Field(default_factory=lambda: next(numbers))],
    ) -> None:
        """Purge."""
        ran.append((options.token.get_secret_value(), str(options.batch), number))

    run = rt.run(agent_with(purge), "Go")
    shown = run.approvals[0].arguments
    assert "hunter2" not in repr(shown)
    assert approved(rt, run).output == "Done"
    assert ran == [("hunter2", shown["options"]["batch"], shown["number"])]


@pytest.mark.parametrize("change", ["added", "removed", "retyped"])
def test_a_deployment_that_changes_the_values_asks_again(runtime, change):
    ran = []

    def before(table: str, dry_run: bool = True) -> None:
        """Purge."""

    def added(table: str, dry_run: bool = True, cascade: bool = True) -> None:
        """Purge."""
        ran.append(table)

    def removed(table: str) -> None:
        """Purge."""
        ran.append(table)

    def retyped(table: int, dry_run: bool = True) -> None:
        """Purge."""
        ran.append(table)

    gated = tool(name="purge", approval=True)
    after = {"added": added, "removed": removed, "retyped": retyped}[change]
    rt, run = deployed(runtime, gated(before), gated(after), table="007")
    again = approved(rt, run)
    assert ran == []
    assert "other values" in again.approvals[0].preview
    assert approved(rt, again).output == "Done"
    assert len(ran) == 1


@pytest.fixture
def bound():
    rows, ran = {"draft": [1], "paid": [2]}, []

    @tool(approval=True)
    def purge(ctx: ToolContext, status: str) -> None:
        """Purge."""
        ran.append(ctx.approved_digest)

    purge.preview(lambda status: BoundPreview(f"Rows {rows[status]}", digest=str(rows[status])))
    return agent_with(purge, status="draft"), rows, ran


def test_the_tool_reads_the_digest_that_was_approved(rt, bound):
    agent, _, ran = bound
    assert approved(rt, rt.run(agent, "Go")).output == "Done"
    assert ran == ["[1]"]


@pytest.mark.parametrize("edit", [None, {"status": "paid"}])
def test_a_preview_that_covers_something_else_asks_again(rt, bound, edit):
    agent, rows, ran = bound
    run = rt.run(agent, "Go")
    rows["draft"] = [2]
    again = approved(rt, run, args=edit)
    assert ran == []
    assert again.approvals[0].preview.startswith("Asked again")
    assert again.approvals[0].preview.endswith("Rows [2]")
    assert approved(rt, again).output == "Done"
    assert ran == ["[2]"]


def test_a_preview_that_had_failed_asks_again_once_it_works(rt, bound):
    agent, rows, ran = bound
    del rows["draft"]
    run = rt.run(agent, "Go")
    assert run.approvals[0].preview.startswith("(No preview")
    rows["draft"] = [3]
    assert approved(rt, run).approvals[0].preview.endswith("Rows [3]")
    assert ran == []
