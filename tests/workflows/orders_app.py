"""An app for the command line and the servers."""

from pydantic import BaseModel

from backstay import Agent, Flow, tool, workflow
from backstay.testing import ScriptedModel


class Order(BaseModel):
    item: str
    count: int


@tool(approval=True)
def ship(item: str, count: int) -> int:
    """Ship."""
    return count


@tool(effect="read")
def price(item: str) -> int:
    """Price."""
    return len(item)


writer = Agent("writer", model=ScriptedModel(lambda request: f"Thanks for {request.messages[0].text}."))


@workflow
async def fulfil(flow: Flow, order: Order) -> dict[str, int | str]:
    """Fulfil an order."""
    each = await flow.call(price, item=order.item)
    shipped = await flow.call(ship, item=order.item, count=order.count) if order.count else 0
    return {"total": each * shipped, "note": await flow.run(writer, order.item)}
