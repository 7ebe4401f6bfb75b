"""What a person does with a server outside a run: sign in and out, and look at its resources and prompts."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping

from mcp.client.oauth import OAuthError, PreRegistrationRequiredError, UserAuth, authorize_in_browser

from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput, NotAllowed
from backstay.core.redact import excerpt
from backstay.credentials.vault import Vault
from backstay.engine.service import Service, access, acting
from backstay.integrations.mcp import library
from backstay.integrations.mcp.connection import McpConnection
from backstay.integrations.mcp.library import FilledPrompt, McpPrompt, McpResource
from backstay.integrations.mcp.toolset import McpServer

SIGN_IN_SECONDS = 300


class McpService(Service):
    """Get it with `rt.service(McpService)`. Each method acts for `caller`, or for the caller of an `as_caller` view."""

    @access("host", "open a browser on this machine")
    async def sign_in(
        self,
        server: McpServer,
        *,
        caller: Caller | str | None = None,
        open_url: Callable[[str], Awaitable[object]] | None = None,
    ) -> None:
        """Sign in with this machine's browser, or with the async function `open_url`. It waits for five minutes."""
        with _explained(server):
            await authorize_in_browser(await self._auth(server, caller), open_url=open_url, timeout=SIGN_IN_SECONDS)
        await self._disconnect(server, caller)

    @access("member", "sign in to MCP servers")
    async def start_sign_in(self, server: McpServer, *, session: str, caller: Caller | str | None = None) -> str:
        """Return the address to send a person's browser to. It comes back to the server's `OAuth(redirect_uri=)`.

        `session` is the id of that browser's session with your app. Only the same one can finish.
        """
        with _explained(server):
            return (await (await self._auth(server, caller)).start_authorization(session_id=session)).url

    @access("member", "sign in to MCP servers")
    async def finish_sign_in(
        self, server: McpServer, url: str, *, session: str, caller: Caller | str | None = None
    ) -> None:
        """Finish signing in, in any process. `url` is the whole address that the browser came back to."""
        with _explained(server):
            await (await self._auth(server, caller)).finish_authorization(url, session_id=session)
        await self._disconnect(server, caller)

    @access("viewer")
    async def sign_out(self, server: McpServer, *, caller: Caller | str | None = None) -> bool:
        """Delete the caller's tokens, and return whether the authorization server has revoked them too."""
        with _explained(server):
            is_revoked = await (await self._auth(server, caller)).delete_tokens()
        await self._disconnect(server, caller)
        return is_revoked

    @access("viewer")
    async def is_signed_in(self, server: McpServer, *, caller: Caller | str | None = None) -> bool:
        """Return whether the caller has tokens that are valid or can be refreshed. It asks no server."""
        with _explained(server):
            return (await (await self._auth(server, caller)).status()).state == "authorized"

    @access("member", "list MCP resources")
    async def resources(self, server: McpServer, *, caller: Caller | str | None = None) -> list[McpResource]:
        """Return the server's resources, and then its templates."""
        connection = await self._connection(server, caller)
        return await connection.read(lambda client: library.list_resources(client, server.name))

    @access("member", "use MCP prompts")
    async def prompts(self, server: McpServer, *, caller: Caller | str | None = None) -> list[McpPrompt]:
        """Return the server's prompts."""
        return await (await self._connection(server, caller)).read(library.list_prompts)

    @access("member", "use MCP prompts")
    async def prompt(
        self,
        server: McpServer,
        name: str,
        arguments: Mapping[str, str] | None = None,
        *,
        caller: Caller | str | None = None,
    ) -> FilledPrompt:
        """Have the server fill in one of its prompts."""
        connection = await self._connection(server, caller)
        given = dict(arguments or {})
        library.check_arguments(await connection.read(library.list_prompts), name, given)
        result = await connection.read(lambda client: client.session.get_prompt(name, given))
        return await asyncio.to_thread(library.filled, result.messages)

    async def _auth(self, server: McpServer, caller: Caller | str | None) -> UserAuth:
        engine = await self._engine()
        if (auth := _checked(server).auth(Vault(engine.store), acting(self._viewer, caller))) is None:
            raise InvalidInput(f"MCP server {server.name!r} has no sign-in. That takes a url, and oauth.")
        return auth

    async def _connection(self, server: McpServer, caller: Caller | str | None) -> McpConnection:
        engine = await self._engine()
        who = acting(self._viewer, caller)
        return await _checked(server).connection(engine.extensions.keep, Vault(engine.store), who, thread="")

    async def _disconnect(self, server: McpServer, caller: Caller | str | None) -> None:
        """End the caller's idle sessions, which belong to the account that they were opened with."""
        engine = await self._engine()
        server.disconnect(engine.extensions.keep, acting(self._viewer, caller))


def _checked(server: object) -> McpServer:
    if not isinstance(server, McpServer):
        raise InvalidInput(f"Give the McpServer itself, not {server!r:.80}.")
    return server


@contextlib.contextmanager
def _explained(server: McpServer) -> Iterator[None]:
    try:
        yield
    except PreRegistrationRequiredError as error:
        raise NotAllowed(
            f"MCP server {server.name!r} takes only registered clients. Register one with {error.issuer}, and put its "
            "id, that issuer and its redirect address in the server's oauth settings."
        ) from None
    except OAuthError as error:
        raise NotAllowed(f"Signing in to MCP server {server.name!r} failed: {excerpt(str(error))}") from None
    except ValueError as error:
        raise InvalidInput(excerpt(str(error))) from None
