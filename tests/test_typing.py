"""What a user's type checker sees. Under `--strict` an unused `type: ignore` is an error, so each marks a refusal."""

import re
import subprocess
import sys

import pytest

from tests.components import ROOT

PRELUDE = """
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, assert_type

from backstay import Agent, AsyncRuntime, Budget, Happened, Run, RunInfo, Runtime, Status, ToolContext, Use, tool
from backstay.events import Event, TextDelta
from backstay.testing import ScriptedModel, Turn, call

@dataclass
class Order:
    id: str

class Shop:
    def __init__(self, tenant: str | None) -> None: ...
    async def refund(self, order_id: str, cents: int, *, idempotency_key: str) -> str:
        return "done"

plain = Agent("plain", model="openai:m")
typed = Agent("typed", model="openai:m", output=Order)
"""

PROGRAMS = {
    "first_example": '''
@tool(effect="read")
def get_order(order_id: str, shop: Use[Shop]) -> Order:
    """Look up an order."""
    return Order(order_id)

@tool(approval=True, same_call=["order_id"])
async def refund(ctx: ToolContext, order_id: str, cents: int, shop: Use[Shop]) -> str:
    """Refund an order."""
    return await shop.refund(order_id, cents, idempotency_key=ctx.idempotency_key)

support = Agent("support", model="anthropic:claude-sonnet-4-5", instructions="...",
                tools=[get_order, refund], budget=Budget(usd=0.50))

with Runtime("agents.db", agents=[support], resources={Shop: lambda run: Shop(run.caller.tenant)}) as rt:
    run = rt.run(support, "Refund order 7", run_id="ticket-42", caller="customer-17")
    for approval in run.approvals:
        rt.approve(approval.id, by="ops")
    print(rt.wait(run.id).output)
''',
    "outputs": """
assert_type(plain, Agent[str])
assert_type(typed, Agent[Order])
assert_type(Agent("a", model="openai:m", output=list[Order]), Agent[list[Order]])
assert_type(Agent("a", model="openai:m", output=int), Agent[int])
either: Agent[Order | None] = Agent("a", model="openai:m", output=Order | None)
verdict: Agent[Literal["yes", "no"]] = Agent("a", model="openai:m", output=Literal["yes", "no"])
Runtime(agents=[plain, typed, either])
""",
    "blocking_runtime": """
rt = Runtime("agents.db", drive="own")
run = rt.run(typed, "Go")
assert_type(run, Run[Order])
assert_type(run.status, Status)
assert_type(rt.run(plain, "Go").output, str)
assert_type(rt.wait(rt.start(typed, "Go"), timeout=1).output, Order)
assert_type(rt.get(run), Run[Order])
assert_type(rt.get("id"), Run[Any])
assert_type(rt.cancel(run), Run[Order])
assert_type(rt.resume(run, budget=Budget(steps=9)), Run[Order])
assert_type(rt.map(typed, ["a"]), list[Run[Order]])
assert_type(rt.events(run), Iterator[Event])
assert_type(rt.as_caller("ann"), Runtime)
print([event.text for event in rt.events(run.id) if isinstance(event, TextDelta)], run.status == "completed")
rt.run(typed, "Go", if_busy="later")  # type: ignore[arg-type]
rt.run(typed, "Go", runid="x")  # type: ignore[call-arg]
Runtime(drive="some")  # type: ignore[arg-type]
""",
    "async_runtime": """
async def main() -> None:
    async with AsyncRuntime() as rt:
        run = await rt.start(typed, "Go")
        assert_type((await rt.wait(run)).output, Order)
        assert_type(await rt.map(plain, ["a"]), list[Run[str]])
        assert_type(rt.events(run), AsyncIterator[Event])
""",
    "tools": '''
@tool
def ship(ctx: ToolContext[Order], shop: Use[Shop], spare: Use[Annotated[Shop, "spare"]], count: int) -> int:
    """Ship it."""
    assert_type(ctx.context, Order)
    assert_type(shop, Shop)
    assert_type(spare, Shop)
    return count

@ship.reconcile
def shipped(count: int) -> Happened | None:
    return Happened(count)

def look() -> str:
    """Look."""
    return ""

def provide(run: RunInfo[Order]) -> Iterator[Shop]:
    yield Shop(run.context.id)

def direct(ctx: ToolContext[Order], shop: Shop) -> None:
    assert_type(ship(ctx, shop, shop, 1), int)
    ship(ctx, shop, shop, "one")  # type: ignore[arg-type]

model = ScriptedModel([call(ship, count=1), [call(look)], Turn("Hm", stop="length"), {"id": "7"}, lambda request: "Hi"])
Agent("a", model=model, tools=[ship, look, plain, [typed.as_tool()]])
Agent("a", model=[model, "openai:m"])
Runtime(resources={Shop: provide, Annotated[Shop, "spare"]: lambda run: Shop(run.id)})
''',
}


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typing")
    for name, program in PROGRAMS.items():
        (folder / f"{name}.py").write_text(PRELUDE + program)
    cache = ROOT / ".mypy_cache" / "users"
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", f"--cache-dir={cache}", "."]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert re.search(rf"\b{len(PROGRAMS)} source files", done.stdout), done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.long
@pytest.mark.xdist_group("mypy")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_users_program_passes_strict_mypy(name, complaints):
    assert [line for line in complaints if line.startswith(f"{name}.py")] == []
