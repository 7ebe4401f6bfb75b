"""The key, headers and passwords with which a model is called, and which no error may reveal."""

from base64 import b64encode
from urllib.parse import parse_qsl, unquote, urlsplit

from backstay.core.errors import BadKey
from backstay.models.error_formatter import ErrorFormatter
from backstay.models.keys import may_receive_key
from backstay.models.providers import setting
from backstay.models.wire import Target


class Credentials:
    """The credentials of one model. A key in the environment is read anew for each request."""

    def __init__(self, target: Target, name: str) -> None:
        self._target = target
        self._name = name
        self._model = target.model
        self._provider = target.provider

    def account(self) -> int:
        """Return a hash that tells one account at the provider from another."""
        key = getattr(getattr(self._model.via, "client", None), "api_key", self._model.api_key)
        in_headers = [value for name, value in self._model.headers.items() if _is_key_header(name)]
        return hash((str(key), *in_headers))

    def key(self) -> str:
        """Return the key to send, which may be empty. Raise BadKey if it is malformed, or is needed and missing."""
        given, provider = self._model.api_key, self._provider
        key = setting(*provider.keys) if given is None else given.strip()
        if key and given is None and not may_receive_key(provider, self._target.url):
            return ""
        if not (key.isascii() and key.isprintable()):
            raise BadKey(
                f"The key for {self._name} has a character that no key has. Check {self._key_source}.", refused=True
            )
        if key or given is not None or provider.local or self._model.base_url or not self._target.official:
            return key
        if not any(map(_is_key_header, self._model.headers)):
            variables = " or ".join(provider.keys)
            raise BadKey(f"{self._name} needs a key. Set {variables}, or pass Model(..., api_key=).", refused=True)
        return key

    @property
    def _key_source(self) -> str:
        return f"the key in {' or '.join(self._provider.keys) if self._model.api_key is None else 'api_key='}"

    def _withheld_key(self) -> str:
        """Return a sentence on how to give this server a key, if the provider's variable is not used for it."""
        provider = self._provider
        if self._model.api_key is not None or not provider.keys or may_receive_key(provider, self._target.url):
            return ""
        return (
            f"No key was sent, because {provider.keys[0]} goes only to its provider or to the address in "
            f"{provider.url_variables[0]}. Set that variable, pass Model(..., api_key=), or give a profile api_key_env."
        )

    def headers(self, key: str) -> dict[str, str]:
        """Return the headers of a request. The model's own override the rest."""
        name = self._provider.key_header
        headers = {name: key} if name and key else self._provider.wire.headers(key)
        if urlsplit(self._target.url).username is not None:
            headers["authorization"] = f"Basic {_basic_credentials(self._target.url)}"
        return {"content-type": "application/json", **headers, **{k.lower(): v for k, v in self._model.headers.items()}}

    def formatter(self, key: str, place: str, proxy: str | None) -> ErrorFormatter:
        """Return a formatter that hides every secret of a request."""
        query = urlsplit(self._target.url).query
        secrets = [key, query, *self._model.headers.values(), *(value for _, value in parse_qsl(query))]
        secrets += [value.partition(" ")[2] for value in self._model.headers.values()]  # After "Bearer".
        for url in filter(None, (self._target.url, proxy)):
            if (parts := urlsplit(url)).username is not None:
                secret = parts.password or parts.username
                secrets += [secret, unquote(secret), _basic_credentials(url)]
        return ErrorFormatter(self._name, place, self._key_source, secrets, self._withheld_key())


def _is_key_header(name: str) -> bool:
    return name.lower().endswith(("authorization", "api-key"))


def _basic_credentials(url: str) -> str:
    parts = urlsplit(url)
    return b64encode(f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode()).decode()
