"""Budgets and spend limits: what an attempt or a call may cost, and what to do when that does not fit.

The meter only proposes. The commit that carries a hold checks each cap against the ledger, atomically, and a refusal
teaches the meter what others have spent. Its figure is therefore never too high: when it says stop, that is right,
and when it says go, the store has the last word.
"""

import asyncio
import functools
import math
import weakref
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TypeAlias

from backstay.core.budget import Budget, SpendLimit, zone
from backstay.core.endpoint import Ceiling, Endpoint, Request, Tokens
from backstay.core.errors import DefinitionError
from backstay.core.names import INNER
from backstay.guard.estimate import bound, bound_preamble
from backstay.journal import clock, ledger
from backstay.journal import entries as e
from backstay.journal.ledger import FOREVER, NANO, Balance, Cap, Measure, Payer
from backstay.journal.store import Connection, Store
from backstay.loop.draft import CapExceeded
from backstay.loop.protocols import Permit, StepPlan
from backstay.loop.state import RunState, State

# The runs of one process that wait for room under a cap take turns, so only one of them polls the ledger.
Turns: TypeAlias = weakref.WeakValueDictionary[Cap, asyncio.Lock]
_FREE = Permit(())
_POLL_SECONDS = 0.02
_NANO_PER_TOKEN = NANO / 10**6
_MEASURES: tuple[Measure, ...] = ("steps", "tool_calls", "tokens", "usd")


class BudgetMeter:
    """The loop's `Meter` for one run. `budgets` pairs its account, and that of each run above, with a budget."""

    def __init__(
        self,
        payer: Payer,
        budgets: Sequence[tuple[str, Budget]],
        limits: Sequence[SpendLimit],
        store: Store,
        turns: Turns,
    ) -> None:
        self._payer = payer
        self._store = store
        self._turns = turns
        self._limits = [limit for limit in limits if limit.per != "group" or payer.label]
        self._own = [cap for run, budget in budgets for cap in _caps(("run", run), budget)]
        self._counts_calls = any(cap.measure == "tool_calls" for cap in self._own)
        # All the caps that apply, as of this slot of the ledger.
        self._current = self._own
        self._slot = -1
        # What others are known to have spent under each cap.
        self._others: dict[Cap, int] = {}
        self._blocked: Cap | None = None
        # The model and tools of the latest requests, and how long the conversation was at the first of them.
        self._preamble: tuple[str, object, int] = ("", (), 0)

    async def attempt(
        self, state: State | None, run: RunState, endpoint: Endpoint, request: Request
    ) -> Permit | StepPlan:
        """Permit a request, with its output lowered to fit if need be, or return the plan that stops the run."""
        caps = self._caps_on("steps", "tokens", "usd")
        priced = [cap for cap in caps if cap.measure != "steps"]
        for cap in caps:
            if cap.measure == "steps" and self._left(cap, run) < 1:
                return _stop(cap, self._payer)
        if not priced:
            return Permit(self._caps_for_store(caps, run))
        tokens = self._input_bound(state, run, endpoint, request)
        ceiling = endpoint.ceiling(tokens)
        tokens += ceiling.overhead_tokens
        if ceiling.input_rate is None and any(cap.measure == "usd" for cap in priced):
            return StepPlan([e.Halted("failed", "no_price", str(no_price(endpoint)))])
        output = request.max_output_tokens or ceiling.max_output_tokens
        clamp = ""
        wanted: dict[Measure, int] = {"tokens": tokens + output, "usd": _nano(tokens, output, ceiling)}
        for cap in priced:
            if (left := self._left(cap, run)) >= wanted[cap.measure]:
                continue
            room = _room(cap.measure, left, tokens, ceiling)
            if room < min(ceiling.min_output_tokens, output):
                return _stop(cap, self._payer)
            if room < output:
                output = room
                clamp = _reason(cap)
                wanted = {"tokens": tokens + output, "usd": _nano(tokens, output, ceiling)}
        if self._blocked and await self._wait_for_holds(run, wanted):
            return StepPlan()
        usd = None if ceiling.input_rate is None else wanted["usd"] / NANO
        return Permit(self._caps_for_store(caps, run), Tokens(tokens, output, usd=usd), clamp)

    async def call(self, run: RunState, *, count: int, usd: float) -> Permit | StepPlan:
        """Permit `count` more tool calls, which cost `usd`, or return the plan that stops the run."""
        if not (usd or (count and self._counts_calls)):
            return _FREE
        wanted: dict[Measure, int] = {"tool_calls": count, "usd": round(usd * NANO)}
        caps = self._caps_on(*(measure for measure, amount in wanted.items() if amount))
        for cap in caps:
            if self._left(cap, run) < wanted[cap.measure]:
                return _stop(cap, self._payer)
        if usd and await self._wait_for_holds(run, wanted):
            return StepPlan()
        return Permit(self._caps_for_store(caps, run))

    @property
    def is_blocked(self) -> bool:
        """Whether the next permit must wait for other runs' holds."""
        return self._blocked is not None

    def refused(self, run: RunState, refusal: CapExceeded) -> None:
        """Learn from a refused commit what others have spent, and whether their holds were in the way."""
        cap = refusal.cap
        self._others[cap] = refusal.standing.spent - run.spent.spent(cap.measure)
        self._blocked = cap if refusal.standing.held > run.spent.held(cap.measure) else None

    def audit(self, permit: Permit, tokens: Tokens | None) -> list[e.EntryBody]:
        """Return the entry that stops the run if the provider billed more than was reserved under a limit."""
        hold = permit.hold
        if hold is None or tokens is None:
            return []
        if tokens.input <= hold.input and tokens.output <= hold.output and (tokens.usd or 0) <= (hold.usd or 0):
            return []
        measures = {cap.measure for cap in self._current}
        if "usd" in measures and round((tokens.usd or 0) * NANO) > round((hold.usd or 0) * NANO):
            billed = f"${tokens.usd:.6f}, where at most ${hold.usd:.6f} was reserved"
        elif "tokens" in measures and tokens.input + tokens.output > hold.input + hold.output:
            billed = (
                f"{tokens.input + tokens.output:,} tokens, where at most {hold.input + hold.output:,} were reserved"
            )
        else:
            return []
        message = f"The provider billed {billed}. That is recorded. Check the model's price and limits, then resume."
        return [e.Halted("stopped", "overbilled", message, limit_of="")]

    def _caps_on(self, *measures: Measure) -> list[Cap]:
        if self._limits and (slot := ledger.slot_of(clock.now())) != self._slot:
            self._slot = slot
            self._current = list(self._own)
            for limit in self._limits:
                since, until = window(limit, slot)
                self._current += _caps(self._payer.scope(limit.per), limit, since, until)
        return [cap for cap in self._current if cap.measure in measures]

    def _caps_for_store(self, caps: list[Cap], run: RunState) -> list[Cap]:
        """Return the caps that the store must check.

        A run with no subagent or inner run spends alone under its own budget, so the store need not check that.
        """
        return caps if run.delegated else [cap for cap in caps if cap.scope != ("run", self._payer.run)]

    def _left(self, cap: Cap, run: RunState) -> int:
        own = run.spent.spent(cap.measure)
        # What this run spent before it first met a window may lie outside that window.
        return cap.ceiling - own - self._others.setdefault(cap, 0 if cap.scope[0] == "run" else -own)

    async def _wait_for_holds(self, run: RunState, wanted: dict[Measure, int]) -> bool:
        """If others' holds were in the way, wait until there is room or they are settled. Return whether it waited."""
        cap, self._blocked = self._blocked, None
        if cap is None or cap.measure not in wanted:
            return False
        async with self._turns.setdefault(cap, asyncio.Lock()):
            while True:
                spent, held = await self._store.read(functools.partial(self._standing, cap))
                if held == 0 or spent + held + wanted[cap.measure] <= cap.ceiling or spent >= cap.ceiling:
                    self._others[cap] = spent - run.spent.spent(cap.measure)
                    return True
                await asyncio.sleep(_POLL_SECONDS)

    def _standing(self, cap: Cap, db: Connection) -> Balance:
        spent, held = ledger.balance_of(db, cap)
        lost = ledger.abandoned(db, cap, self._store.is_alive) if held else 0
        return Balance(spent + lost, held - lost)

    def _input_bound(self, state: State | None, run: RunState, endpoint: Endpoint, request: Request) -> int:
        """Return the most input tokens of the request: the model's last count, plus a bound on what is new."""
        count = 0
        new = request.messages
        same_preamble = False
        if state and (endpoint.name, request.tools) != self._preamble[:2]:
            self._preamble = (endpoint.name, request.tools, state.length)
        if state and state.counted[0] == endpoint.name:
            _, count, covered = state.counted
            uncounted = state.length + len(state.unsent(run)) - covered
            new = new[max(0, len(new) - uncounted) :]
            same_preamble = covered >= self._preamble[2]
        if not same_preamble:
            count += bound_preamble(request.instructions, request.tools, request.output_schema)
        return count + sum(bound(message, endpoint.name) for message in new)


def window(limit: SpendLimit, at: float) -> tuple[int, int]:
    """Return the start and the end of the limit's window that contains this time."""
    if limit.window == "total":
        return 0, FOREVER
    start = datetime.fromtimestamp(at, zone(limit.tz)).replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    if limit.window == "day":
        return int(start.timestamp()), int((start + timedelta(days=1)).timestamp())
    start = start.replace(day=1)
    return int(start.timestamp()), int((start + timedelta(days=32)).replace(day=1).timestamp())


def no_price(endpoint: Endpoint) -> DefinitionError:
    """Return the error for a money limit on a model whose price is not known."""
    return DefinitionError(
        f"A money limit applies, but the price of {endpoint.name} is not known. If the model is new, run "
        "`pip install -U genai-prices`. Otherwise give its price, in dollars per million tokens, as in "
        f"Model({endpoint.name!r}, price=Price(input=1, output=5)), or limit tokens instead."
    )


def _caps(scope: tuple[str, ...], limit: Budget | SpendLimit, since: int = 0, until: int = FOREVER) -> list[Cap]:
    given = ((measure, getattr(limit, measure, None)) for measure in _MEASURES)
    return [
        Cap(scope, measure, round(value * NANO) if measure == "usd" else value, since, until)
        for measure, value in given
        if value is not None
    ]


def _nano(tokens: int, output: int, ceiling: Ceiling) -> int:
    """Return the cost of so many input and output tokens, in billionths of a dollar."""
    read, written = tokens * (ceiling.input_rate or 0), output * (ceiling.output_rate or 0)
    return math.ceil(read * _NANO_PER_TOKEN) + math.ceil(written * _NANO_PER_TOKEN)


def _room(measure: Measure, left: int, tokens: int, ceiling: Ceiling) -> int:
    """Return how many output tokens fit after the input."""
    if measure == "tokens":
        return left - tokens
    spare = left - _nano(tokens, 0, ceiling)
    if not ceiling.output_rate:
        return ceiling.max_output_tokens if spare >= 0 else -1
    room = math.floor(spare / (ceiling.output_rate * _NANO_PER_TOKEN))
    return room if _nano(tokens, room, ceiling) <= left else room - 1


def _reason(cap: Cap) -> str:
    return cap.measure if cap.scope[0] == "run" else "spend_limit"


def _stop(cap: Cap, payer: Payer) -> StepPlan:
    amount = f"${cap.ceiling / NANO:g}" if cap.measure == "usd" else f"{cap.ceiling:,} {cap.measure.replace('_', ' ')}"
    if cap.scope[0] == "run" and INNER in payer.run.removeprefix(cap.scope[1]):
        message = (
            f"The next step does not fit the budget of {amount} of a run that this one was made inside. "
            "Give that run a larger budget."
        )
    elif cap.scope[0] == "run":
        message = f"The next step does not fit the budget of {amount}. To go on, resume the run with a larger one."
    else:
        message = (
            f"The next step does not fit the spend limit of {amount} (per {cap.scope[0]}). "
            "Resume the run in the next window, or from a runtime that has a higher limit."
        )
    return StepPlan(
        [e.Halted("stopped", _reason(cap), message, drain=True, limit_of=cap.scope[1] if cap.scope[0] == "run" else "")]
    )
