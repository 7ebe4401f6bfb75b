"""Reads what a reply says about its own bill, beyond the counts of tokens. It does no I/O."""

from typing import Any

import msgspec

_TICKS_PER_DOLLAR = 1e10
_MAX_AMOUNT = 1e15
_MAX_TERM = 32


class Bill(msgspec.Struct):
    """What one reply says was billed. Each field keeps its default unless the reply says otherwise.

    `terms` choose among a model's prices, in the words of genai-prices: the service tier, the speed and the region.
    `long_writes` counts the tokens that were cached for hours instead of minutes. `usd` is a gateway's own figure, and
    `is_fee` means that the model's provider bills for the tokens besides.
    """

    terms: dict[str, str] = msgspec.field(default_factory=dict)
    long_writes: int | None = None
    searches: int = 0
    usd: float | None = None
    is_fee: bool = False

    def note_terms(self, **terms: object) -> None:
        for name, value in terms.items():
            if isinstance(value, str) and value.lower() not in ("", "auto", "unspecified"):
                self.terms[name] = value[:_MAX_TERM].lower()

    def note_writes(self, by_lifetime: object) -> None:
        """Note the cache writes, given under names such as `ephemeral_1h_input_tokens` or `ttl_30m_tokens`."""
        if isinstance(by_lifetime, dict) and by_lifetime:
            self.long_writes = int(sum(amount(count) or 0 for name, count in by_lifetime.items() if "h_" in name))

    def note_cost(self, cost: Any, details: Any = None, is_byok: object = None, ticks: object = None) -> None:
        """Note a gateway's own cost. Zero counts only if the gateway says that no other account is billed."""
        usd = amount(cost.get("total_cost") if isinstance(cost, dict) else cost)
        if usd is None and (counted := amount(ticks)):
            usd = counted / _TICKS_PER_DOLLAR
        if is_byok is True:
            upstream = amount(details.get("upstream_inference_cost")) if isinstance(details, dict) else None
            self.usd, self.is_fee = (usd or 0) + (upstream or 0), not upstream
        elif usd or (usd == 0 and is_byok is False):
            self.usd = usd


def amount(value: object) -> float | None:
    """Return a number that a server sent, perhaps as text, or None if it is no amount."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if 0 <= number < _MAX_AMOUNT else None
