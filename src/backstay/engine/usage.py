"""What was spent, as a view of the ledger."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from typing import Any

from backstay.core.names import SEPARATOR
from backstay.journal.ledger import NANO, Charge, Payer, Tally


@dataclass(frozen=True)
class Usage:
    """The steps, tool calls, tokens and dollars that were used, in total and broken down by model, tool and so on.

    A run's usage has only `by_model` and `by_tool`. `unpriced` counts the replies of models with no known price. `usd`
    leaves those out, and is None if nothing else had a cost. `unreported_tokens` and `unreported_usd` are the part of
    the totals that may not have been used: the reservations of attempts that were stopped, or reported no usage.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = 0
    steps: int = 0
    tool_calls: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    unpriced: int = 0
    by_model: Mapping[str, "Usage"] = field(default_factory=dict, repr=False, hash=False)
    by_tool: Mapping[str, "Usage"] = field(default_factory=dict, repr=False, hash=False)
    by_agent: Mapping[str, "Usage"] = field(default_factory=dict, repr=False, hash=False)
    by_caller: Mapping[str, "Usage"] = field(default_factory=dict, repr=False, hash=False)
    by_group: Mapping[str, "Usage"] = field(default_factory=dict, repr=False, hash=False)
    by_day: Mapping[str, "Usage"] = field(default_factory=dict, repr=False, hash=False)
    unreported_tokens: int = field(default=0, repr=False)
    unreported_usd: float = field(default=0, repr=False)


def of_run(rows: Iterable[tuple[str, str, Tally]]) -> Usage:
    """Return the usage for the rows of `ledger.of_run`."""
    return _summed(({"by_model": model, "by_tool": tool}, amount) for model, tool, amount in rows)


def report(rows: Iterable[tuple[Payer, Charge]], tz: tzinfo) -> Usage:
    """Return the usage for the rows of `ledger.rows`, with days as in this time zone."""

    def keys(payer: Payer, charge: Charge) -> dict[str, str]:
        prefix = payer.tenant + SEPARATOR if payer.tenant else ""
        return {
            "by_model": charge.model,
            "by_tool": charge.tool,
            "by_agent": payer.agent,
            "by_caller": prefix + payer.caller,
            "by_group": prefix + payer.label if payer.label else "",
            "by_day": datetime.fromtimestamp(charge.slot, tz).date().isoformat(),
        }

    return _summed((keys(payer, charge), charge.amount) for payer, charge in rows)


def _summed(rows: Iterable[tuple[dict[str, str], Tally]]) -> Usage:
    total = Tally()
    parts: dict[str, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
    for keys, amount in rows:
        total = total.plus(amount)
        for breakdown, key in keys.items():
            if key:
                parts[breakdown][key] = parts[breakdown][key].plus(amount)
    return _usage(total, {name: {key: _usage(part[key], {}) for key in sorted(part)} for name, part in parts.items()})


def _usage(tally: Tally, breakdowns: dict[str, Any]) -> Usage:
    usd = None if tally.unpriced and not tally.nano else tally.nano / NANO
    return Usage(
        input_tokens=tally.input,
        output_tokens=tally.output,
        usd=usd,
        steps=tally.steps,
        tool_calls=tally.tool_calls,
        cache_read_tokens=tally.cache_read,
        cache_write_tokens=tally.cache_write,
        unpriced=tally.unpriced,
        unreported_tokens=tally.unreported_tokens,
        unreported_usd=tally.unreported_nano / NANO,
        **breakdowns,
    )
