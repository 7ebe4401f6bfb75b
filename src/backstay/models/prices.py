"""What tokens cost: the user's own price, or the one that genai-prices lists."""

import ipaddress
import re
import time
from datetime import UTC, datetime
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from backstay.core.endpoint import Tokens
from backstay.core.model import Price
from backstay.models.wire import Target

_HALF_HOUR = 1800


class Prices:
    """The sums are done here, in floats: genai-prices takes 0.3 ms for one, which is as long as a whole step."""

    def __init__(self, target: Target) -> None:
        self._target = target
        options = {**target.model.via_settings, **target.model.options}
        self._context = {name: value for name, value in options.items() if isinstance(value, str)}
        self._keeps_for_an_hour = "'1h'" in str([value for name, value in options.items() if "cache" in name])
        self._coming: tuple[int, list[Any]] = (0, [])

    def usd(self, tokens: Tokens) -> float | None:
        price, fee = self._target.model.price, 0.0
        if price is None and self._listing:
            listed = self._listed_at(time.time())
            price, fee = self._price(listed, tokens.input), (_rate(listed, "requests_kcount", 0) or 0) / 1000
        if price is None:
            return None
        read, write = _cache_rates(price)
        fresh = max(0, tokens.input - tokens.cache_read - tokens.cache_write)
        total = fresh * price.input + tokens.cache_read * read + tokens.cache_write * write
        return (total + tokens.output * price.output) / 1e6 + fee

    def dearest(self, input_tokens: int) -> tuple[float, float] | tuple[None, None]:
        """The highest input and output rates that a request of up to this size can meet within a day."""
        if given := self._target.model.price:
            return max(given.input, *_cache_rates(given)), given.output
        if not self._listing:
            return None, None
        prices = [self._price(listed, size) for listed in self._within_a_day() for size in (0, input_tokens)]
        if not (known := [price for price in prices if price]):
            return None, None
        return max(max(p.input, *_cache_rates(p)) for p in known), max(p.output for p in known)

    @cached_property
    def window(self) -> int | None:
        """A server nearby may run a listed model with any window."""
        if (given := self._target.model.context_tokens) or _is_nearby(urlsplit(self._target.url).hostname or ""):
            return given
        return getattr(self._listing, "context_window", None)

    def _within_a_day(self) -> list[Any]:
        now = int(time.time() // _HALF_HOUR)
        if self._coming[0] != now:
            listed = (self._listed_at((now + step) * _HALF_HOUR) for step in range(50))
            self._coming = now, list({repr(prices): prices for prices in listed}.values())
        return self._coming[1]

    def _listed_at(self, timestamp: float) -> Any:
        return self._listing.get_prices(datetime.fromtimestamp(timestamp, UTC), self._context)

    def _price(self, listed: Any, size: int) -> Price | None:
        names = "input", "output", "cache_read", "cache_write", "cache_write_1h"
        fresh, output, read, write, long_write = (_rate(listed, f"{name}_mtok", size) for name in names)
        if fresh is None and any(vars(listed).values()):  # Priced in other units. A free model lists nothing.
            return None
        write = long_write or write if self._keeps_for_an_hour else write
        return Price(input=fresh or 0, output=output or 0, cache_read=read, cache_write=write)

    @cached_property
    def _listing(self) -> Any:
        """The model's entry. Loading the list takes 0.1 s and 9 MB, so it is left alone where it cannot help."""
        target, provider, name = self._target, self._target.provider, self._target.name.removeprefix("models/")
        places: list[tuple[str | None, str | None]] = []
        if not target.official and not _is_nearby(urlsplit(target.url).hostname or ""):
            places.append((None, target.url))
        if provider.prices and (target.official or re.match(provider.family, target.name)):
            places.append((provider.prices, None))
        for provider_id, url in [] if provider.local else places:
            from genai_prices.data_snapshot import get_snapshot

            try:
                return get_snapshot().find_provider_model(name, None, provider_id, url)[1]
            except LookupError:
                continue
        return None


def _rate(listed: Any, name: str, input_tokens: int) -> float | None:
    rate = vars(listed).get(name)
    if rate is not None and hasattr(rate, "tiers"):  # Past a threshold, its rate applies to every token.
        rate = next((tier.price for tier in reversed(rate.tiers) if input_tokens > tier.start), rate.base)
    return None if rate is None else float(rate)


def _cache_rates(price: Price) -> tuple[float, float]:
    read, write = price.cache_read, price.cache_write
    return price.input if read is None else read, price.input if write is None else write


def _is_nearby(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal"))
