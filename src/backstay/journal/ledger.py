"""The spend ledger: what each run used and holds, by quarter hour, which is fine enough for any time zone's midnight.

Money is counted in whole billionths of a dollar, so that sums are exact. An account is the running total of the rows
in one limit's scope and window. Every charge updates the accounts it falls in, even if its process lacks the limit.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from backstay.core.caller import Caller
from backstay.core.names import INNER
from backstay.journal import runs
from backstay.journal.store import Connection, matching, subtree

NANO = 10**9
SLOT = 900
FOREVER = 2**62
Measure: TypeAlias = Literal["steps", "tool_calls", "tokens", "usd"]


class Tally(NamedTuple):
    """Amounts that were spent, and amounts that are reserved (`held_`). `nano` is in billionths of a dollar.

    `unreported_` is the part of the spend that is a whole reservation, charged for want of a report.
    """

    steps: int = 0
    tool_calls: int = 0
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    nano: int = 0
    unpriced: int = 0
    held_tokens: int = 0
    held_nano: int = 0
    unreported_tokens: int = 0
    unreported_nano: int = 0

    def plus(self, other: "Tally") -> "Tally":
        """Return the sum of both tallies."""
        return Tally._make(map(operator.add, self, other))

    def spent(self, measure: Measure) -> int:
        """Return the amount that was spent, in one measure."""
        if measure == "tokens":
            return self.input + self.output
        if measure == "usd":
            return self.nano
        return self.steps if measure == "steps" else self.tool_calls

    def held(self, measure: Measure) -> int:
        """Return the amount that is reserved, in one measure."""
        return {"tokens": self.held_tokens, "usd": self.held_nano}.get(measure, 0)


class Payer(NamedTuple):
    """Who a charge counts for. `run` is the run's account, which is its id unless it was made inside another run."""

    run: str
    tenant: str
    caller: str
    agent: str
    root_agent: str
    label: str

    def scope(self, per: str) -> tuple[str, ...]:
        """Return the scope in which a limit with this `per` counts the payer's charges."""
        return (per, *(getattr(self, column) for column in _SCOPES[per]))


class Charge(NamedTuple):
    """An amount for one model or one tool, in the quarter hour that begins at `slot`."""

    slot: int
    model: str
    tool: str
    amount: Tally


class Cap(NamedTuple):
    """A ceiling on one measure. `scope` is ("run", id) for a run with its subagents, or else a `Payer.scope`."""

    scope: tuple[str, ...]
    measure: Measure
    ceiling: int
    since: int = 0
    until: int = FOREVER


class Balance(NamedTuple):
    """What has been spent against a cap, and what is reserved."""

    spent: int
    held: int


class AccountCharge(NamedTuple):
    """What a charge adds to the accounts of these scopes: tokens, money, and the reserves of each."""

    scopes: tuple[str, ...]
    slot: int
    amounts: tuple[int, int, int, int]


class CapCheck(NamedTuple):
    """A cap that a write must keep. `refusal` makes the error for a write that does not."""

    cap: Cap
    refusal: Callable[[Cap, Balance], Exception]


_SCOPES = {
    "all": (),
    "tenant": ("tenant",),
    "caller": ("tenant", "caller"),
    "agent": ("root_agent",),
    "group": ("tenant", "label"),
}
# What is spent and what is reserved in each measure, in the ledger and in an account.
_IN_LEDGER = {
    "steps": ("steps", "0"),
    "tool_calls": ("tool_calls", "0"),
    "tokens": ("input + output", "held_tokens"),
    "usd": ("nano", "held_nano"),
}
_IN_ACCOUNT = {"tokens": ("tokens", "held_tokens"), "usd": ("nano", "held_nano")}
_ACCOUNT = "accounts WHERE scope = ? AND until = ? AND since = ?"
_SUMS = ", ".join(f"coalesce(sum({name}), 0)" for name in Tally._fields)
_POST = f"""
    INSERT INTO ledger (slot, model, tool, {", ".join(Payer._fields + Tally._fields)}) VALUES ({", ".join("?" * 21)})
    ON CONFLICT (run, slot, model, tool)
    DO UPDATE SET {", ".join(f"{name} = ledger.{name} + excluded.{name}" for name in Tally._fields)}"""
_CHARGE = """
    UPDATE accounts SET tokens = tokens + ?, nano = nano + ?, held_tokens = held_tokens + ?, held_nano = held_nano + ?
    WHERE scope IN (?, ?, ?, ?, ?) AND until > ? AND since <= ?"""


def slot_of(at: float) -> int:
    """Return the start of the quarter hour that contains this time."""
    return int(at) // SLOT * SLOT


def post(db: Connection, payer: Payer, charge: Charge) -> None:
    """Add a charge to the ledger, and to every account that it falls in."""
    slot, model, tool, amount = charge
    db.execute(_POST, (slot, model, tool, *payer, *amount))
    moved = (amount.input + amount.output, amount.nano, amount.held_tokens, amount.held_nano)
    if any(moved) and not db.defer_to_commit(to_accounts := AccountCharge(_scopes(payer), slot, moved)):
        charge_accounts(db, to_accounts)


def charge_accounts(db: Connection, charge: AccountCharge) -> None:
    """Add a charge to those of its accounts that are open."""
    db.execute(_CHARGE, (*charge.amounts, *charge.scopes, charge.slot, charge.slot))


def name_of(scope: tuple[str, ...]) -> str:
    """Return the name under which a scope's accounts are stored and locked."""
    return "\n".join(scope)


@functools.lru_cache(1024)
def _scopes(payer: Payer) -> tuple[str, ...]:
    return tuple(name_of(payer.scope(per)) for per in _SCOPES)


def enforce(db: Connection, cap: Cap, refusal: Callable[[Cap, Balance], Exception]) -> None:
    """Fail the write with `refusal` if what is spent and reserved is over the cap. That may happen only as it commits.

    It reads one column and not the whole balance, since each column costs a handover of the interpreter's lock on every
    step.
    """
    if db.defer_to_commit(CapCheck(cap, refusal)):
        return
    balance, values = balance_query(cap)
    if (row := db.execute(f"SELECT spent + held FROM ({balance}) AS balance", values).fetchone()) is None:
        open_account(db, cap)
    if sum(row or balance_of(db, cap)) > cap.ceiling:
        raise refusal(cap, balance_of(db, cap))


def balance_query(cap: Cap) -> tuple[str, Sequence[object]]:
    """Return a query for `spent` and `held`, and its values. It gives no row for a limit whose account is not open."""
    if cap.scope[0] == "run":
        return _ledger_query(cap)
    spent, held = _IN_ACCOUNT[cap.measure]
    return f"SELECT {spent} AS spent, {held} AS held FROM {_ACCOUNT}", _account(cap)


def balance_of(db: Connection, cap: Cap) -> Balance:
    """Return the balance against a cap."""
    return Balance(*(db.execute(*balance_query(cap)).fetchone() or db.execute(*_ledger_query(cap)).fetchone()))


def open_account(db: Connection, cap: Cap) -> None:
    """Sum the ledger into a limit's account unless that is open, and delete the accounts of its earlier windows."""
    if cap.scope[0] == "run":
        return
    key = _account(cap)
    where, values = _within(cap)
    sums = ", ".join(f"coalesce(sum({each}), 0)" for each in ("input + output", "nano", "held_tokens", "held_nano"))
    db.execute("DELETE FROM accounts WHERE scope = ? AND until <= ?", (key[0], cap.since))
    db.execute(
        f"""INSERT INTO accounts SELECT ?, ?, ?, total.* FROM (SELECT {sums} FROM ledger WHERE {where}) AS total
            WHERE NOT EXISTS (SELECT 1 FROM {_ACCOUNT})""",
        (*key, *values, *key),
    )


def abandoned(db: Connection, cap: Cap, is_alive: Callable[[str], bool]) -> int:
    """Return how much dead owners have reserved. That will be charged in full, so nobody should wait for it."""
    driven = "threads.ready_at IS NOT NULL AND threads.owner"
    owners = [owner for (owner,) in db.execute(f"SELECT DISTINCT owner FROM threads WHERE {driven} IS NOT NULL")]
    where, values = _within(cap)
    held = "held_nano" if cap.measure == "usd" else "held_tokens"
    lost = 0
    for owner in owners:
        if is_alive(owner):
            continue
        theirs = f"SELECT record FROM threads JOIN runs ON runs.id = threads.run WHERE {driven} = ?"
        for (record,) in list(db.execute(theirs, (owner,))):
            account = runs.decode(record).account
            tree, ids = subtree("run", account)
            holding = db.execute(f"SELECT run, {held} FROM ledger WHERE {tree} AND {where}", (*ids, *values))
            # A run that was made inside this one has an owner of its own.
            lost += sum(amount for run, amount in holding if INNER not in run.removeprefix(account))
    return lost


def of_run(db: Connection, run: str) -> list[tuple[str, str, Tally]]:
    """Return the totals of a run's account, with its subagents and inner runs, by model and tool.

    In each row either the model or the tool is empty.
    """
    tree, ids = subtree("run", run)
    rows = db.execute(f"SELECT model, tool, {_SUMS} FROM ledger WHERE {tree} GROUP BY 1, 2", ids)
    return [(model, tool, Tally(*sums)) for model, tool, *sums in rows]


def rows(
    db: Connection,
    since: float | None,
    until: float | None,
    caller: Caller | None,
    agent: str | None,
    group: str | None,
    everyone: bool = False,
) -> Iterator[tuple[Payer, Charge]]:
    """Yield the totals that match the filters, by payer, quarter hour, model and tool, and not by run."""
    where, values = matching(
        {
            "slot >= ?": since and slot_of(since),
            "slot < ?": until,
            "tenant = ?": caller and (caller.tenant or ""),
            "caller = ?": None if everyone else caller and caller.id,
            "? IN (agent, root_agent)": agent,
            "label = ?": group,
        }
    )
    keys = f"{', '.join(Payer._fields[1:])}, slot, model, tool"
    for row in db.execute(f"SELECT {keys}, {_SUMS} FROM ledger WHERE {where} GROUP BY {keys}", values):
        yield Payer("", *row[:5]), Charge(row[5], row[6], row[7], Tally(*row[8:]))


def callers(db: Connection, tenant: str, since: int) -> list[str]:
    """Return the ids of a tenant's callers who have been charged since that time."""
    query = "SELECT DISTINCT caller FROM ledger WHERE tenant = ? AND slot >= ?"
    return [caller for (caller,) in db.execute(query, (tenant, since))]


def _account(cap: Cap) -> tuple[str, int, int]:
    return name_of(cap.scope), cap.until, cap.since


def _ledger_query(cap: Cap) -> tuple[str, Sequence[object]]:
    where, values = _within(cap)
    spent, held = _IN_LEDGER[cap.measure]
    sums = f"coalesce(sum({spent}), 0) AS spent, coalesce(sum({held}), 0) AS held"
    return f"SELECT {sums} FROM ledger WHERE {where}", values


def _within(cap: Cap) -> tuple[str, Sequence[object]]:
    per, *subject = cap.scope
    if per == "run":
        return subtree("run", subject[0])
    same = {f"{column} = ?": value for column, value in zip(_SCOPES[per], subject, strict=True)}
    return matching({"slot >= ?": cap.since, "slot < ?": cap.until, **same})
