"""OAuth for a remote server. The library runs the flow and refreshes the tokens, and the vault keeps them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mcp.client.oauth import OAuthApp, RegisteredClient, ServerSettings, StoreKey, UserAuth

from backstay.core.caller import Caller
from backstay.core.errors import DefinitionError
from backstay.credentials.vault import Vault


@dataclass(frozen=True, kw_only=True)
class OAuth:
    """How to sign in to a server, where `oauth=True` is not enough.

    Args:
        scopes: The scopes to ask for, in place of those that the server suggests.
        issuer: The address of the authorization server, in place of the one that the server names.
        client_id: A client that you have registered with `issuer`. Without one, Backstay registers itself.
        client_secret: That client's secret. It is never stored, and is sent only to `issuer`.
        redirect_uri: Where the browser returns to. The default is a free port on this machine. `{issuer_hash}` in its
            path stands for the authorization server, and may be left out only if `issuer` is given.
    """

    scopes: Sequence[str] | None = None
    issuer: str | None = None
    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    redirect_uri: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scopes, str):
            object.__setattr__(self, "scopes", self.scopes.split())
        if (self.client_id and not self.issuer) or (self.client_secret and not self.client_id):
            raise DefinitionError(
                "An OAuth client of your own needs its id, and the issuer that it is registered with."
            )
        try:
            _settings(self)
        except (ValueError, TypeError) as error:
            raise DefinitionError(f"These OAuth settings cannot be used: {error}") from None


def _settings(oauth: OAuth) -> ServerSettings:
    client = None
    if oauth.client_id and oauth.issuer:
        client = RegisteredClient(issuer=oauth.issuer, client_id=oauth.client_id, client_secret=oauth.client_secret)
    return ServerSettings(
        client=client,
        issuer=None if client else oauth.issuer,
        scopes=oauth.scopes,
        redirect_uri=oauth.redirect_uri,
        allow_fixed_redirect_uri=bool(oauth.issuer),  # With one possible issuer, a code cannot be taken for another's.
    )


@dataclass(frozen=True)
class _CallersTokens:
    """The library's store, as one caller's part of the vault."""

    vault: Vault
    caller: Caller

    async def get(self, key: StoreKey, /) -> str | None:
        return await self.vault.get(self.caller, f"mcp/{key}")

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        return await self.vault.swap(self.caller, f"mcp/{key}", expected=expected, value=value, seconds=ttl)


def auth_for(url: str, oauth: OAuth, vault: Vault, caller: Caller) -> UserAuth:
    """Return what signs one caller's requests to one server. It never opens a browser by itself."""
    app = OAuthApp("Backstay", store=_CallersTokens(vault, caller), server_settings={url: _settings(oauth)})
    return app.auth(url, user_id=f"{caller.tenant or ''}/{caller.id}")
