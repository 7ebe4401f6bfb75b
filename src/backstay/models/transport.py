"""The HTTP connections of a runtime, and the pauses that rate limits impose on each model."""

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
    """The HTTP sessions that all the endpoints of one runtime share."""

    def __init__(self) -> None:
        self._sessions: dict[bool, aiohttp.ClientSession] = {}
        self._no_reuse: set[str] = set()  # Hosts whose connections are not used twice.
        self._proxies: dict[str, str] | None = None
        self._kept: dict[int, AbstractAsyncContextManager[object]] = {}
        self._closed = False

    def session(self, host: str) -> "aiohttp.ClientSession":
        if self._closed:
            raise ModelError("The runtime is closed. Open another to go on.", refused=True)
        force_close = host in self._no_reuse
        if force_close not in self._sessions:
            import aiohttp

            self._sessions[force_close] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, force_close=force_close),
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"user-agent": "backstay"},
            )
        return self._sessions[force_close]

    async def keep(self, client: AbstractAsyncContextManager[object]) -> None:
        """Keep another library's client open until the transport closes, as its connections belong to this
        event loop.
        """
        if id(client) not in self._kept and not self._closed:
            self._kept[id(client)] = client
            await client.__aenter__()
            if len(self._kept) > _MAX_KEPT:
                await self._kept.pop(next(iter(self._kept))).__aexit__(None, None, None)

    def note_server(self, host: str, server: str) -> None:
        """Stop reusing connections to llama.cpp, which silently closes one after a stream and so fails the next
        request.
        """
        if server == "llama.cpp":
            self._no_reuse.add(host)

    def proxy(self, url: str) -> str | None:
        """Return the proxy for a URL. The variables are read once, where aiohttp would read them for each request."""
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
    """Return whether a NO_PROXY entry names this host: `*`, a domain, an address or a network, perhaps with a port."""
    rule = (rule.removesuffix(f":{port}") or rule).strip("[]")
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule, strict=False)
    except ValueError:
        return rule == "*" or f".{host}".endswith("." + rule.lstrip("*."))


class RateLimitPause:
    """Holds back an account's requests to one model until the provider's delay has passed."""

    def __init__(self) -> None:
        self._resumes_at: dict[int, float] = {}  # By a hash of the account's credentials.
        self._slots: dict[int, asyncio.Semaphore] = {}

    def slots(self, limit: int) -> asyncio.Semaphore:
        return self._slots.setdefault(limit, asyncio.Semaphore(limit))

    def hold(self, account: int, seconds: float) -> None:
        now = time.monotonic()
        self._resumes_at = {each: at for each, at in self._resumes_at.items() if at > now}
        self._resumes_at[account] = max(self._resumes_at.get(account, 0), now + seconds)

    async def wait(self, account: int) -> None:
        while (left := self._resumes_at.get(account, 0) - time.monotonic()) > 0:
            await asyncio.sleep(left + random.uniform(0, min(left / 10, 1)))  # The jitter spreads the requests out.
