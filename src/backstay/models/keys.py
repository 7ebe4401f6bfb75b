"""Decides where a provider's key from the environment may be sent."""

from functools import lru_cache
from urllib.parse import unquote, urlsplit

from backstay.core.model import is_url
from backstay.models.providers import setting, with_scheme
from backstay.models.wire import Provider


def may_receive_key(provider: Provider, url: str) -> bool:
    """Return whether a URL is at the provider's own address, or at the one in its base-URL variable."""
    if _is_providers(url, provider.url, provider.other_hosts):
        return True
    named = (setting(variable) for variable in provider.url_variables)
    return any(_is_under(url, with_scheme(provider, address)) for address in named if address)


def origin(url: str) -> tuple[str, str, int]:
    """Return a URL's scheme, host and port."""
    parts = urlsplit(url.strip())
    return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


@lru_cache(maxsize=256)
def _is_providers(url: str, own: str, other_hosts: tuple[str, ...]) -> bool:
    scheme, host, port = origin(url)
    if own and (scheme, host, port) == origin(own):
        return True
    is_listed = any(host.endswith(each) if each.startswith(".") else host == each for each in other_hosts)
    return is_listed and (scheme, port) == ("https", 443)


@lru_cache(maxsize=256)
def _is_under(url: str, address: str) -> bool:
    """Return whether a URL is at or under an address. The path counts, since one gateway may serve many accounts."""
    if not is_url(address) or origin(url) != origin(address):
        return False
    steps = unquote(urlsplit(url).path).split("/")
    start = unquote(urlsplit(address).path).rstrip("/").split("/")
    return ".." not in steps and steps[: len(start)] == start
