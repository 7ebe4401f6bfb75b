"""Prices tokens at the user's own price, or at the one that genai-prices lists."""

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
    """The prices of one model. Costs are computed here, since genai-prices takes 0.3 ms, as long as a whole step."""

    def __init__(self, target: Target) -> None:
        self._target = target
        options = {**target.model.via_settings, **target.model.options}
        self._context = {name: value for name, value in options.items() if isinstance(value, str)}
        self._keeps_for_an_hour = "'1h'" in str([value for name, value in options.items() if "cache" in name])
        self._upcoming: tuple[int, list[Any]] = (0, [])

    def usd(self, tokens: Tokens) -> float | None:
        """Return the cost of these tokens in dollars, or None if the price is unknown."""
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

    def highest_rates(self, input_tokens: int) -> tuple[float, float] | tuple[None, None]:
        """Return the highest input and output rates that can apply within a day to a request of up to this size."""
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
        """The model's context window, if known. The listed one is not used for a local server, which may set any."""
        if (given := self._target.model.context_tokens) or _is_local(urlsplit(self._target.url).hostname or ""):
            return given
        return getattr(self._listing, "context_window", None)

    def _within_a_day(self) -> list[Any]:
        now = int(time.time() // _HALF_HOUR)
        if self._upcoming[0] != now:
            listed = (self._listed_at((now + step) * _HALF_HOUR) for step in range(50))
            self._upcoming = now, list({repr(prices): prices for prices in listed}.values())
        return self._upcoming[1]

    def _listed_at(self, timestamp: float) -> Any:
        return self._listing.get_prices(datetime.fromtimestamp(timestamp, UTC), self._context)

    def _price(self, listed: Any, size: int) -> Price | None:
        names = "input", "output", "cache_read", "cache_write", "cache_write_1h"
        fresh, output, read, write, long_write = (_rate(listed, f"{name}_mtok", size) for name in names)
        if fresh is None and any(vars(listed).values()):  # Priced in other units. A free model lists nothing.
            return None
        if self._keeps_for_an_hour and long_write:
            write = long_write
        return Price(input=fresh or 0, output=output or 0, cache_read=read, cache_write=write)

    @cached_property
    def _listing(self) -> Any:
        """The model's entry in genai-prices. Loading the list takes 0.1 s and 9 MB, so it is loaded only if it can
        help.
        """
        target = self._target
        provider = target.provider
        name = target.name.removeprefix("models/")
        places: list[tuple[str | None, str | None]] = []
        if not target.official and not _is_local(urlsplit(target.url).hostname or ""):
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


def _is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal"))
