"""Made-up usage, for testing spend limits and reports."""

from datetime import datetime

from backstay.journal import ledger
from backstay.runtime.asynchronous import AsyncRuntime


async def record_usage(
    rt: AsyncRuntime,
    *,
    at: datetime,
    agent: str,
    model: str,
    caller: str = "",
    steps: int = 0,
    tool_calls: int = 0,
    input_tokens: int = 0,
    output_tokens: int = 0,
    usd: float = 0,
) -> None:
    """Add usage to the ledger as if it had been spent at the time `at`, with no run behind it.

    Spend limits and usage reports count it. `caller` is the id of a caller who has no tenant.
    """
    payer = ledger.Payer(run="made-up", tenant="", caller=caller, agent=agent, root_agent=agent, label="")
    amount = ledger.Tally(
        steps=steps, tool_calls=tool_calls, input=input_tokens, output=output_tokens, nano=round(usd * 10**9)
    )
    charge = ledger.Charge(slot=ledger.slot_of(at.timestamp()), model=model, tool="", amount=amount)
    engine = await rt._opening.engine()
    await engine.store.write(lambda db: ledger.post(db, payer, charge))
