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
    """Amounts that were spent, and amounts that are reserved (`held_`). `nano` is in billionths of a dollar."""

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


_SCOPES = {
    "all": (),
    "tenant": ("tenant",),
    "caller": ("tenant", "caller"),
    "agent": ("root_agent",),
    "group": ("tenant", "label"),
}
_TAKEN = {
    "steps": "steps",
    "tool_calls": "tool_calls",
    "tokens": "input + output + held_tokens",
    "usd": "nano + held_nano",
}
_SUMS = ", ".join(f"coalesce(sum({name}), 0)" for name in Tally._fields)
_POST = f"""
    INSERT INTO ledger (slot, model, tool, {", ".join(Payer._fields + Tally._fields)}) VALUES ({", ".join("?" * 19)})
    ON CONFLICT (run, slot, model, tool)
    DO UPDATE SET {", ".join(f"{name} = ledger.{name} + excluded.{name}" for name in Tally._fields)}"""
_CHARGED_ACCOUNTS = "scope IN (?, ?, ?, ?, ?) AND until > ? AND since <= ?"
_CHARGE = f"""
    UPDATE accounts SET tokens = tokens + ?, nano = nano + ?, held_tokens = held_tokens + ?, held_nano = held_nano + ?
    WHERE {_CHARGED_ACCOUNTS}"""


def slot_of(at: float) -> int:
    """Return the start of the quarter hour that contains this time."""
    return int(at) // SLOT * SLOT


def post(db: Connection, payer: Payer, charge: Charge) -> None:
    """Add a charge to the ledger, and to every account that it falls in."""
    slot, model, tool, amount = charge
    db.execute(_POST, (slot, model, tool, *payer, *amount))
    moved = (amount.input + amount.output, amount.nano, amount.held_tokens, amount.held_nano)
    if any(moved):
        accounts = (*_scopes(payer), slot, slot)
        # Two overlapping writes could update accounts in opposite orders, and deadlock.
        db.lock_table("accounts", if_any=_CHARGED_ACCOUNTS, parameters=accounts)
        db.execute(_CHARGE, (*moved, *accounts))


@functools.lru_cache(1024)
def _scopes(payer: Payer) -> tuple[str, ...]:
    return tuple("\n".join(payer.scope(per)) for per in _SCOPES)


def exceeds(db: Connection, cap: Cap) -> bool:
    """Return whether what is spent and reserved is over the cap.

    It reads one column and not the whole balance, since each column costs a handover of the interpreter's lock on every
    step.
    """
    if cap.scope[0] == "run":
        where, values = _within(cap)
        query = f"SELECT coalesce(sum({_TAKEN[cap.measure]}), 0) FROM ledger WHERE {where}"
    else:
        taken = "nano + held_nano" if cap.measure == "usd" else "tokens + held_tokens"
        values = _account(cap)
        query = f"SELECT {taken} FROM accounts WHERE scope = ? AND until = ? AND since = ?"
    return bool(sum(db.execute(query, values).fetchone() or balance_of(db, cap)) > cap.ceiling)


def balance_of(db: Connection, cap: Cap) -> Balance:
    """Return the balance against a cap. Call it in a write, since the first use of a limit opens its account."""
    if cap.scope[0] == "run":
        total = _total(db, cap)
    else:
        key = _account(cap)
        query = "SELECT tokens, nano, held_tokens, held_nano FROM accounts WHERE scope = ? AND until = ? AND since = ?"
        if not (row := db.execute(query, key).fetchone()):
            total = _total(db, cap)
            row = (total.spent("tokens"), total.nano, total.held_tokens, total.held_nano)
            db.execute("DELETE FROM accounts WHERE scope = ? AND until <= ?", (key[0], cap.since))
            db.execute("INSERT INTO accounts VALUES (?, ?, ?, ?, ?, ?, ?)", (*key, *row))
        total = Tally(input=row[0], nano=row[1], held_tokens=row[2], held_nano=row[3])
    return Balance(total.spent(cap.measure), total.held(cap.measure))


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


def _account(cap: Cap) -> tuple[str, int, int]:
    return "\n".join(cap.scope), cap.until, cap.since


def _total(db: Connection, cap: Cap) -> Tally:
    where, values = _within(cap)
    return Tally(*db.execute(f"SELECT {_SUMS} FROM ledger WHERE {where}", values).fetchone())


def _within(cap: Cap) -> tuple[str, Sequence[object]]:
    per, *subject = cap.scope
    if per == "run":
        return subtree("run", subject[0])
    same = {f"{column} = ?": value for column, value in zip(_SCOPES[per], subject, strict=True)}
    return matching({"slot >= ?": cap.since, "slot < ?": cap.until, **same})
