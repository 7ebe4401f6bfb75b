"""What binds a run in every process: the terms that it was accepted under, and the run that encloses it.

These values are stored format. Add fields with defaults, and change none.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Literal
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from backstay.core.agent import Mode
from backstay.core.budget import Budget, Per, SpendLimit, Window
from backstay.core.messages import Value


class Limit(Value, frozen=True):
    """One measure of a `SpendLimit`. `tz` is the name of a zone, or else its offset from UTC in seconds."""

    measure: Literal["usd", "tokens"]
    amount: int | float
    per: Per
    window: Window
    tz: str | int

    def as_spend_limit(self) -> SpendLimit:
        """Return the `SpendLimit` that this was made from, with this measure alone."""
        tz = self.tz if isinstance(self.tz, str) else timezone(timedelta(seconds=self.tz))
        if self.measure == "usd":
            return SpendLimit(usd=self.amount, per=self.per, window=self.window, tz=tz)
        return SpendLimit(tokens=int(self.amount), per=self.per, window=self.window, tz=tz)


class OuterBudget(Value, frozen=True):
    """The budget of an enclosing run, which had used `elapsed` of its seconds when the inner run was made."""

    account: str
    budget: Budget
    elapsed: float = 0


class Terms(Value, frozen=True):
    """The terms that a run was accepted under.

    `policy` says that only a runtime with a policy may drive the run. The rest binds whichever runtime does.
    """

    policy: bool = False
    limits: tuple[Limit, ...] = ()
    budgets: tuple[OuterBudget, ...] = ()

    def tightened(self, other: "Terms") -> "Terms":
        """Return these terms with the other's policy and limits added. Of two like limits, the lower one stays."""
        lowest: dict[Limit, Limit] = {}
        for limit in (*self.limits, *other.limits):
            kind = replace(limit, amount=0)
            if kind not in lowest or limit.amount < lowest[kind].amount:
                lowest[kind] = limit
        return replace(self, policy=self.policy or other.policy, limits=tuple(lowest.values()))

    def renewed(self, other: "Terms") -> "Terms":
        """Return these terms tightened by the other, but with its figure for each limit that both have."""
        given = {(limit.measure, limit.per, limit.window) for limit in other.limits}
        kept = tuple(limit for limit in self.limits if (limit.measure, limit.per, limit.window) not in given)
        return replace(self, limits=kept).tightened(other)


NO_TERMS = Terms()


class OuterAgent(Value, frozen=True):
    """An agent above an inner run, as far as permission and approval depend on it.

    `passes_hooks` says that it has request hooks or arguments hooks, without which the inner run may not go on.
    If a handoff gave it its run, `acts_for` is that run's entry agent, provided that one has such hooks too.
    """

    name: str
    approval: Mode = "declared"
    approval_timeout: float | None = None
    passes_hooks: bool = False
    acts_for: str = ""


class Enclosure(Value, frozen=True):
    """The place of a run that was made inside another, or of one of its subagents.

    `account` is its name in the ledger, which lies under that of the enclosing `run`. Its spend counts for `group`.
    """

    run: str
    account: str
    group: str | None = None
    agents: tuple[OuterAgent, ...] = ()


def terms_of(limits: Iterable[SpendLimit], policy: object) -> Terms:
    """Return the terms of a runtime that has these limits, and this policy or None."""
    stored = []
    for limit in limits:
        tz = _stored_zone(limit.tz)
        if limit.usd is not None:
            stored.append(Limit("usd", limit.usd, limit.per, limit.window, tz))
        if limit.tokens is not None:
            stored.append(Limit("tokens", limit.tokens, limit.per, limit.window, tz))
    if policy is None and not stored:
        return NO_TERMS
    return NO_TERMS.tightened(Terms(policy=policy is not None, limits=tuple(stored)))


def _stored_zone(tz: str | tzinfo) -> str | int:
    if isinstance(tz, str):
        return tz
    if isinstance(tz, ZoneInfo) and tz.key:
        return tz.key
    return int((datetime.now(tz).utcoffset() or timedelta()).total_seconds())
