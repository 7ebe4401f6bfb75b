"""Prices a reply by what it says was billed, at the user's own price or at the one that genai-prices lists."""

import ipaddress
import re
import time
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import urlsplit

import msgspec

from backstay.core.endpoint import Tokens
from backstay.core.model import Price
from backstay.models.billing import Bill
from backstay.models.wire import Target

Terms: TypeAlias = frozenset[tuple[str, str]]

MAX_MARKUP = 10  # Beyond this, a gateway's cost is taken to hold a fee, which says nothing about its rates.
_HALF_HOUR = 1800
_MAX_TERMS = 64
_TERM_OPTION = re.compile(r"service_?tier$|speed$|inference_geo$|search_type$", re.I)
# What the list does not model, as multiples of the standard rates.
_UNLISTED_TIERS = {"priority": 2.0, "fast": 2.0, "ultrafast": 6.0}
_VENDORS_TIERS = {("google", "priority"): 1.8, ("anthropic", "priority"): 1.0}
_REGIONAL = 1.1
_REGIONAL_GPT = r"gpt-(5\.[4-9]|[6-9])"
_LONG_WRITE = 2


class _Rates(NamedTuple):
    """Dollars per million tokens, and then for each request and each web search."""

    input: float
    output: float
    read: float
    write: float
    long_write: float
    request: float = 0
    search: float = 0


class SeenBills(msgspec.Struct):
    """The ways in which one model has been billed in this runtime. A reservation allows for the dearest."""

    terms: set[Terms] = msgspec.field(default_factory=set)
    has_long_writes: bool = False
    markup: float = 1  # The most that a gateway has billed, as a multiple of our own highest figure.


class Prices:
    """The prices of one model. Costs are computed here, since genai-prices takes 0.3 ms, as long as a whole step."""

    def __init__(self, target: Target, seen: SeenBills | None = None) -> None:
        self._target = target
        self._seen = seen or SeenBills()
        options = {**target.model.via_settings, **target.model.options}
        self._asked = {
            re.sub(r"_?tier", "_tier", term[0].lower()): value.lower()
            for name, value in options.items()
            if isinstance(value, str) and (term := _TERM_OPTION.search(name))
        }
        self._asked_terms: Terms = frozenset(self._asked.items())
        self._given_by_terms: dict[Terms, _Rates] = {}
        caching = str([value for name, value in options.items() if "cache" in name])
        self._asks_long_writes = "'1h'" in caching or "'12h'" in caching
        host = urlsplit(target.url).hostname or ""
        self._is_regional = host.endswith(".api.openai.com") and bool(re.match(_REGIONAL_GPT, target.name))
        self._upcoming: tuple[object, list[tuple[Any, float]]] = (None, [])

    def usd(self, tokens: Tokens, bill: Bill | None = None) -> float | None:
        """Return what a reply cost in dollars, or None if that is unknown. Later reservations allow for its bill."""
        bill = bill or Bill()
        terms = frozenset((self._asked | bill.terms).items())
        if bill.terms and len(self._seen.terms) < _MAX_TERMS:
            self._seen.terms.add(terms)
        self._seen.has_long_writes |= bool(bill.long_writes)
        computed = self._computed(tokens, bill, terms)
        if bill.usd is None or (bill.is_fee and computed is None):
            return computed
        if bill.is_fee:
            usd = bill.usd + (computed or 0)
        else:
            usd = max(bill.usd, computed or 0) if self._target.model.price else bill.usd
        input_rate, output_rate = self._highest_rates(tokens.input)
        if ours := (tokens.input * (input_rate or 0) + tokens.output * (output_rate or 0)) / 1e6:
            self._seen.markup = max(self._seen.markup, min(round(usd / ours, 6), MAX_MARKUP))
        return usd

    def highest_rates(self, input_tokens: int) -> tuple[float, float] | tuple[None, None]:
        """Return the highest input and output rates that can apply within a day to a request of up to this size."""
        input_rate, output_rate = self._highest_rates(input_tokens)
        if input_rate is None or output_rate is None:
            return None, None
        return input_rate * self._seen.markup, output_rate * self._seen.markup

    def _computed(self, tokens: Tokens, bill: Bill, terms: Terms) -> float | None:
        rates = None
        if given := self._target.model.price:
            rates = self._given_rates(given, terms)
        elif self._listing:
            rates = _listed_rates(*self._listed_at(time.time(), terms), tokens.input)
        if rates is None:
            return None
        long_writes = bill.long_writes
        if long_writes is None:
            long_writes = tokens.cache_write if self._asks_long_writes else 0
        long_writes = min(long_writes, tokens.cache_write)
        fresh = max(0, tokens.input - tokens.cache_read - tokens.cache_write)
        total = fresh * rates.input + tokens.cache_read * rates.read + tokens.output * rates.output
        total += (tokens.cache_write - long_writes) * rates.write + long_writes * rates.long_write
        return total / 1e6 + rates.request + bill.searches * rates.search

    def _highest_rates(self, input_tokens: int) -> tuple[float, float] | tuple[None, None]:
        known: list[_Rates] = []
        if given := self._target.model.price:
            known = [self._given_rates(given, terms) for terms in {self._asked_terms, *self._seen.terms}]
        elif self._listing:
            listed = (_listed_rates(*each, size) for each in self._within_a_day() for size in (0, input_tokens))
            known = [rates for rates in listed if rates]
        if not known:
            return None, None
        is_long = self._asks_long_writes or self._seen.has_long_writes
        input_rate = max(max(r.input, r.read, r.write, r.long_write if is_long else 0) for r in known)
        return input_rate, max(rates.output for rates in known)

    def _given_rates(self, price: Price, terms: Terms) -> _Rates:
        """Return the user's price, which is for the terms that the options ask for. Only dearer terms change it."""
        if rates := self._given_by_terms.get(terms):
            return rates
        factor = 1.0
        if terms != self._asked_terms:  # Only then is the price list loaded.
            factor = max(1, self._price_level(terms) / self._price_level(self._asked_terms))
        read, write = (price.input if rate is None else rate for rate in (price.cache_read, price.cache_write))
        long_write = write if self._asks_long_writes else max(write, price.input * _LONG_WRITE)
        rates = _Rates(*(rate * factor for rate in (price.input, price.output, read, write, long_write)))
        if len(self._given_by_terms) <= _MAX_TERMS:
            self._given_by_terms[terms] = rates
        return rates

    def _price_level(self, terms: Terms) -> float:
        """Return how dear these terms are, as a multiple of the standard ones."""
        if self._listing:
            these, standard = (_listed_rates(*self._listed_at(time.time(), each), 0) for each in (terms, frozenset()))
            if these and standard and these.output and standard.output:
                return these.output / standard.output
        return self._unlisted_factor(dict(terms))

    @cached_property
    def window(self) -> int | None:
        """The model's context window, if known. The listed one is not used for a local server, which may set any."""
        if (given := self._target.model.context_tokens) or _is_local(urlsplit(self._target.url).hostname or ""):
            return given
        return getattr(self._listing, "context_window", None)

    def _within_a_day(self) -> list[tuple[Any, float]]:
        now = int(time.time() // _HALF_HOUR)
        if self._upcoming[0] != (key := (now, len(self._seen.terms))):
            listed = (
                self._listed_at((now + step) * _HALF_HOUR, terms)
                for terms in {self._asked_terms, *self._seen.terms}
                for step in range(50)
            )
            self._upcoming = key, list({(repr(vars(each[0])), each[1]): each for each in listed}.values())
        return self._upcoming[1]

    def _listed_at(self, timestamp: float, terms: Terms) -> tuple[Any, float]:
        """Return the listed prices on these terms, and the factor for those of the terms that the list leaves out."""
        context = dict(terms)
        return self._listing.get_prices(datetime.fromtimestamp(timestamp, UTC), context), self._unlisted_factor(context)

    def _unlisted_factor(self, context: dict[str, str]) -> float:
        variants = getattr(self._listing, "price_variants", None) or ()
        is_regional = self._is_regional or context.get("inference_geo", "global") not in ("global", "not_available")
        factor = _REGIONAL if is_regional else 1.0
        for name in ("service_tier", "speed"):
            tier = context.get(name, "")
            if tier in _UNLISTED_TIERS and not any(variant.when.get(name) == tier for variant in variants):
                factor *= _VENDORS_TIERS.get((self._target.provider.prices, tier), _UNLISTED_TIERS[tier])
        return factor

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


def _listed_rates(listed: Any, factor: float, size: int) -> _Rates | None:
    names = "input", "output", "cache_read", "cache_write", "cache_write_1h"
    fresh, output, read, write, long_write = (_rate(listed, f"{name}_mtok", size) for name in names)
    if fresh is None and any(vars(listed).values()):  # Priced in other units. A free model lists nothing.
        return None
    fresh = fresh or 0
    return _Rates(
        input=fresh * factor,
        output=(output or 0) * factor,
        read=(fresh if read is None else read) * factor,
        write=(fresh if write is None else write) * factor,
        long_write=(long_write or fresh * _LONG_WRITE) * factor,
        request=(_rate(listed, "requests_kcount", 0) or 0) / 1000,
        search=(_rate(listed, "web_searches_kcount", 0) or 0) / 1000,
    )


def _is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal"))
