"""The HTTP connections of a runtime, and the pace at which each model is asked."""

import asyncio
import ipaddress
import random
import time
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from backstay.core.errors import ModelError

if TYPE_CHECKING:
    import aiohttp

_CONNECT_SECONDS = 30
_MAX_KEPT = 256


class Transport:
    def __init__(self) -> None:
        self._sessions: dict[bool, aiohttp.ClientSession] = {}
        self._hang_up: set[str] = set()  # Hosts whose connections are not used twice.
        self._proxies: dict[str, str] | None = None
        self._kept: dict[int, AbstractAsyncContextManager[object]] = {}
        self._closed = False

    def session(self, host: str) -> "aiohttp.ClientSession":
        if self._closed:
            raise ModelError("The runtime is closed. Open another to go on.", refused=True)
        hangs_up = host in self._hang_up
        if hangs_up not in self._sessions:
            import aiohttp

            self._sessions[hangs_up] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, force_close=hangs_up),
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"user-agent": "backstay"},
            )
        return self._sessions[hangs_up]

    async def keep(self, client: AbstractAsyncContextManager[object]) -> None:
        """Hold someone else's client open, and let go at the end: its connections work only on this event loop."""
        if id(client) not in self._kept and not self._closed:
            self._kept[id(client)] = client
            await client.__aenter__()
            if len(self._kept) > _MAX_KEPT:
                await self._kept.pop(next(iter(self._kept))).__aexit__(None, None, None)

    def met(self, host: str, server: str) -> None:
        """llama.cpp hangs up just after a stream without saying so, which would fail the next request on the line."""
        if server == "llama.cpp":
            self._hang_up.add(host)

    def proxy(self, url: str) -> str | None:
        """The proxy for a URL. The variables are read once: aiohttp's `trust_env` would read them for each request."""
        from urllib import request  # aiohttp imports it too.

        if self._proxies is None:
            self._proxies = request.getproxies_environment()
        parts = urlsplit(url)
        proxy = self._proxies.get(parts.scheme) or self._proxies.get("all")
        host = (parts.hostname or "").lower()
        port = parts.port or (443 if parts.scheme == "https" else 80)
        if not proxy or any(
            _covers(rule.strip().lower(), host, port) for rule in self._proxies.get("no", "").split(",")
        ):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    async def close(self) -> None:
        self._closed = True
        for session in self._sessions.values():
            await session.close()
        while self._kept:
            await self._kept.popitem()[1].__aexit__(None, None, None)


def _covers(rule: str, host: str, port: int) -> bool:
    """Whether an entry of NO_PROXY names this host: `*`, a domain, an address or a network, perhaps with a port."""
    rule = (rule.removesuffix(f":{port}") or rule).strip("[]")
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule, strict=False)
    except ValueError:
        return rule == "*" or f".{host}".endswith("." + rule.lstrip("*."))


class RateLimitPause:
    """Holds back every request to one model until the provider's delay has passed."""

    def __init__(self) -> None:
        self._opens = 0.0
        self._slots: dict[int, asyncio.Semaphore] = {}

    def slots(self, limit: int) -> asyncio.Semaphore:
        return self._slots.setdefault(limit, asyncio.Semaphore(limit))

    def hold(self, seconds: float) -> None:
        self._opens = max(self._opens, time.monotonic() + seconds)

    async def wait(self) -> None:
        while (left := self._opens - time.monotonic()) > 0:
            await asyncio.sleep(left + random.uniform(0, min(left / 10, 1)))  # So that not all come back at once.
