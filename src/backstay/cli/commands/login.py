"""The commands that sign in to an MCP server, and out of it."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from backstay import Caller, InvalidInput, NotFound, RuntimeOptions
from backstay.cli import apps
from backstay.cli.config import mcp_servers
from backstay.cli.console import note
from backstay.cli.options import Common, argument, flag, option
from backstay.text import nearest

if TYPE_CHECKING:
    from backstay.integrations.mcp import McpServer


@dataclass(frozen=True)
class Account:
    """The options that say whose sign-in is meant."""

    caller: Annotated[str | None, option("ID", "The caller whose runs use it.")] = None
    tenant: Annotated[str | None, option("NAME", "That caller's tenant.")] = None

    def owner(self) -> Caller | None:
        """Return the caller, or None for runs that have none."""
        if self.tenant is not None and self.caller is None:
            raise InvalidInput("--tenant goes with --caller.")
        return None if self.caller is None else Caller(self.caller, tenant=self.tenant)


def login(
    common: Common,
    account: Account,
    server: Annotated[str | None, argument("The server's name. With none, list where you are signed in.")] = None,
    no_browser: Annotated[bool, flag("--no-browser", "Only print the address to open.")] = False,
) -> None:
    """Sign in to an MCP server, with a browser."""
    mcp_servers.require_extra()
    from backstay.integrations.mcp import McpService

    async def show(url: str) -> None:
        print(f"To sign in, open {url}", file=sys.stderr, flush=True)

    settings = apps.load(common)
    servers = _servers(common, settings)
    chosen = None if server is None else _named(servers, server)
    with apps.open_runtime(settings, drive="none", callbacks={}, agents={}) as rt:
        service = rt.service(McpService)
        if chosen:
            service.sign_in(chosen, caller=account.owner(), open_url=show if no_browser else None)
            common.print_result({chosen.name: True}, f"You are signed in to {chosen.name}.")
            return
        states = {name: service.is_signed_in(each, caller=account.owner()) for name, each in servers.items()}
    lines = [f"{name}: {'signed in' if is_in else 'not signed in'}" for name, is_in in states.items()]
    common.print_result(states, "\n".join(lines) or "No MCP server here has a sign-in.")


def logout(common: Common, account: Account, server: Annotated[str, argument("The server's name.")]) -> None:
    """Sign out of an MCP server, and revoke its tokens."""
    mcp_servers.require_extra()
    from backstay.integrations.mcp import McpService

    settings = apps.load(common)
    chosen = _named(_servers(common, settings), server)
    with apps.open_runtime(settings, drive="none", callbacks={}, agents={}) as rt:
        service = rt.service(McpService)
        was_signed_in = service.is_signed_in(chosen, caller=account.owner())
        is_revoked = service.sign_out(chosen, caller=account.owner())
    common.print_result({chosen.name: False, "revoked": is_revoked}, f"You are signed out of {chosen.name}.")
    if was_signed_in and not is_revoked:
        note("The tokens are deleted here, but the server did not revoke them. Do that in your account.", "yellow")


def _servers(common: Common, settings: RuntimeOptions) -> "dict[str, McpServer]":
    """Return the servers that have a sign-in: those of the app's agents, or else of the built-in agent."""
    from backstay.integrations.mcp import McpServer

    if common.app is None:
        found: list[object] = [*mcp_servers.toolsets(Path.cwd())]
    else:
        agents = [each for top in settings.agents.values() for each in top.with_subagents(settings.agents)]
        found = [toolset for agent in agents for toolset in agent.toolsets]
    return {each.name: each for each in found if isinstance(each, McpServer) and each.has_sign_in}


def _named(servers: "dict[str, McpServer]", name: str) -> "McpServer":
    if found := servers.get(name) or servers.get(mcp_servers.portable_name(name)):
        return found
    known = (
        f"These have one: {', '.join(servers)}." if servers else "That takes an https url, and no Authorization header."
    )
    raise NotFound(f"There is no MCP server {name!r:.80} with a sign-in.{nearest(name, servers)} {known}")
