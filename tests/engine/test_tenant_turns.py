"""One tenant's backlog does not keep another's run from a free slot."""

import threading

from backstay import Agent, Caller, ToolContext, tool
from backstay.testing import ScriptedModel, call
from tests.waiting import PATIENCE, until


def test_a_later_tenant_is_driven_beside_a_backlog(runtime):
    seen, go = [], threading.Event()

    @tool(effect="read")
    def work(ctx: ToolContext) -> str:
        """Work."""
        seen.append(ctx.caller.tenant)
        return str(go.wait(PATIENCE))

    agent, front = Agent("worker", model=ScriptedModel([call(work), "Done."]), tools=[work]), runtime(drive="none")
    for tenant in ["big"] * 10 + ["small"]:
        front.start(agent, "Go", caller=Caller("ann", tenant=tenant))
    runtime(agent, max_concurrent_runs=2)
    until(lambda: len(seen) == 2)
    first = sorted(seen)
    go.set()
    assert first == ["big", "small"]
