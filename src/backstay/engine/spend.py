"""The state of the spend limits, and spend that no run stands behind."""

import hashlib
import itertools
from dataclasses import dataclass
from datetime import datetime

from backstay.core.budget import Per, SpendLimit, Window, check_amount
from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput
from backstay.core.names import check_label
from backstay.engine.inputs import whole_number
from backstay.engine.settings import Settings
from backstay.engine.usage import Usage
from backstay.engine.views import moment
from backstay.guard.meter import window
from backstay.journal import clock, ledger
from backstay.journal.store import Connection

# Starts the ledger's accounts for spend outside runs. No run can have such an id, which is not printable.
_OUTSIDE_RUNS = "\x1fadded"
_DAY = 86400
_MAX_COUNT = 10**12
_MAX_USD = 10**6


@dataclass(frozen=True)
class LimitStatus:
    """One spend limit as it applies to the caller. What was spent is None if other tenants' runs count towards it."""

    per: Per
    window: Window
    subject: str
    usd: float | None
    tokens: int | None
    spent_usd: float | None
    spent_tokens: int | None
    since: datetime | None
    until: datetime | None


def limit_statuses(db: Connection, settings: Settings, viewer: Caller | None, everyone: bool) -> list[LimitStatus]:
    """Return each limit that binds the viewer, except those per group.

    With `everyone`, a limit per caller is also returned for each of the tenant's callers who has spent under it.
    """
    tenant = (viewer.tenant or "") if viewer else ""
    caller = viewer.id if viewer else ""
    found = []
    for limit in settings.limits:
        if limit.per == "group":
            continue
        agents = list(settings.agents) if limit.per == "agent" and not tenant else [""]
        callers = {caller}
        if everyone and limit.per == "caller":
            callers.update(ledger.callers(db, tenant, since=window(limit, clock.now())[0]))
        for agent, name in itertools.product(agents, sorted(callers)):
            found.append(_status(db, limit, ledger.Payer("", tenant, name, agent, agent, "")))
    return found


def _status(db: Connection, limit: SpendLimit, payer: ledger.Payer) -> LimitStatus:
    since, until = window(limit, clock.now())
    scope = payer.scope(limit.per)
    spent_usd = spent_tokens = None
    if not payer.tenant or limit.per in ("tenant", "caller"):
        spent_usd = ledger.balance_of(db, ledger.Cap(scope, "usd", 0, since, until)).spent / ledger.NANO
        spent_tokens = ledger.balance_of(db, ledger.Cap(scope, "tokens", 0, since, until)).spent
    has_window = limit.window != "total"
    return LimitStatus(
        per=limit.per,
        window=limit.window,
        subject=scope[-1] if len(scope) > 1 else "",
        usd=limit.usd,
        tokens=limit.tokens,
        spent_usd=spent_usd,
        spent_tokens=spent_tokens,
        since=moment(since) if has_window else None,
        until=moment(until) if has_window else None,
    )


def add_usage(db: Connection, used: Usage, *, agent: str, model: str, caller: Caller, at: float | None) -> None:
    """Check some spend, and post it to the ledger at that time, or else now."""
    check_amount("usd", used.usd, error=InvalidInput)
    if used.usd is None or used.usd > _MAX_USD:
        raise InvalidInput(f"usd must be a number from 0 to {_MAX_USD:,}. Add a larger amount in parts.")
    amount = ledger.Tally(
        steps=whole_number("steps", used.steps, 0, _MAX_COUNT),
        tool_calls=whole_number("tool_calls", used.tool_calls, 0, _MAX_COUNT),
        input=whole_number("input_tokens", used.input_tokens, 0, _MAX_COUNT),
        output=whole_number("output_tokens", used.output_tokens, 0, _MAX_COUNT),
        nano=round(used.usd * ledger.NANO),
    )
    if at is not None and not 0 <= at <= clock.now() + _DAY:
        raise InvalidInput("at must lie between 1970 and today. Give the time when the spend happened.")
    agent = check_label("An agent's name", agent)
    # The ledger adds up the charges of one account, so each payer needs their own.
    account = _OUTSIDE_RUNS + hashlib.sha256(repr((caller.tenant, caller.id, agent)).encode()).hexdigest()[:32]
    payer = ledger.Payer(account, caller.tenant or "", caller.id, agent, agent, "")
    slot = ledger.slot_of(clock.now() if at is None else at)
    ledger.post(db, payer, ledger.Charge(slot, check_label("A model's name", model), "", amount))
