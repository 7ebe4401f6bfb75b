"""`McpServer`: where a server is, and how far its tools are trusted."""

import asyncio
import copy
import difflib
import hashlib
import inspect
import json
import math
import os
import re
import shlex
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeAlias

from mcp import types
from mcp.client.oauth import UserAuth

from backstay.context.mentions import MentionContext, Shown
from backstay.core.budget import check_choice
from backstay.core.caller import Caller, ToolContext
from backstay.core.errors import DefinitionError, ToolError
from backstay.core.log import log
from backstay.core.messages import Content, storable
from backstay.core.redact import redact
from backstay.core.tool import Effect, Tool
from backstay.core.toolset import OpenToolset, Toolset, ToolsetContext
from backstay.credentials.vault import Vault
from backstay.integrations.mcp import library
from backstay.integrations.mcp.connection import McpConnection, McpConnections
from backstay.integrations.mcp.elicitation import AskingCall
from backstay.integrations.mcp.oauth import OAuth, auth_for
from backstay.integrations.mcp.search import SearchableTools
from backstay.integrations.mcp.sse import SseTransport
from backstay.integrations.mcp.tools import MAX_DESCRIPTION, configure_tool, portable_names
from backstay.integrations.mcp.transports import HttpTransport, StdioTransport
from backstay.loop.failures import UnknownOutcome
from backstay.loop.invocation import describe

Per: TypeAlias = Literal["all", "tenant", "caller", "thread"]
Credentials: TypeAlias = Mapping[str, str] | Callable[[Caller], Mapping[str, str] | Awaitable[Mapping[str, str]]]
_Keep: TypeAlias = Callable[[Hashable, Callable[[], Any]], Any]


class McpServer(Toolset):
    """The tools of an MCP server, for an agent's `tools`. Each is named `{name}__{tool}`.

    Patterns are globs on the server's own names, or on ours if they begin with `{name}__`. The last that matches
    decides, and one that starts with `!` excludes.

    Args:
        name: Up to 32 letters, digits, `-` and single `_`.
        command: A program with its arguments, to speak to over stdio. No shell runs it.
        url: Or else the address of a remote server.
        transport: "http" for streamable HTTP, or "sse" for the old transport, the default if the path ends in `/sse`.
        env: The program's variables, or a function of the `Caller` that returns them. Beside them it gets only HOME,
            LOGNAME, PATH, SHELL, TERM, USER, and those for proxies and certificates.
        cwd: The program's working folder.
        headers: Sent with each HTTP request. It may be a function of the `Caller` too.
        oauth: True, or an `OAuth`, to send the token that each caller has got by signing in.
        questions: False keeps the server from asking a person, for runs that nobody attends.
        tools: Patterns for the tools to use. The default is all.
        effects: The effect of tools, by pattern. Any other is a write.
        trust_hints: Believe the server when it says that a tool only reads, or is idempotent.
        approval: True to ask a person before each call that is not a read, or patterns for the tools that ask.
        cost: Dollars a call, charged to budgets.
        timeout: Seconds for a call, after which a read has failed and anything else is interrupted.
        connect_timeout: Seconds to start, shake hands and list the tools.
        per: Whose runs share one process or session, and so whatever state the server keeps.
        search_over: With more tools than this, the model searches for them.
        required: False lets a run go on without a server that is not available.
    """

    def __init__(
        self,
        name: str,
        *,
        command: str | Sequence[str | os.PathLike[str]] | None = None,
        url: str | None = None,
        transport: Literal["http", "sse"] | None = None,
        env: Credentials | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Credentials | None = None,
        oauth: bool | OAuth = False,
        questions: bool = True,
        tools: Sequence[str] = ("*",),
        effects: Mapping[str, Effect] | None = None,
        trust_hints: bool = False,
        approval: bool | Sequence[str] = False,
        cost: float = 0,
        timeout: float = 120,
        connect_timeout: float = 30,
        per: Per = "caller",
        search_over: int = 40,
        required: bool = True,
    ) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9-])*", name) and len(name) <= 32):
            raise DefinitionError(
                f"{name!r:.80} cannot name an MCP server. Use up to 32 letters, digits, - and single _."
            )
        self.name = name
        label = f"MCP server {name!r}"
        if (command is None) == (url is None) or (headers or oauth or transport if url is None else env or cwd):
            raise DefinitionError(
                f"{label} takes either command=, with env= and cwd=, or url=, with headers=, oauth= and transport=."
            )
        if not isinstance(oauth, bool | OAuth):
            raise DefinitionError(f"{label}: oauth must be True, False or an OAuth, not {type(oauth).__name__}.")
        if transport is not None:
            check_choice(f"{label}: transport", transport, Literal["http", "sse"])
        self._label = label
        self._command = command
        self._cwd = cwd
        self._url = url.strip() if isinstance(url, str) else url
        self._transport = transport
        self._oauth = OAuth() if oauth is True else oauth or None
        self._questions = bool(questions)
        given = env if url is None else headers
        self._credentials = given if callable(given) else _mapping(f"{label}: {'headers' if url else 'env'}", given)
        self._transport_factory({} if callable(self._credentials) else self._credentials, None)  # This checks them.
        if (oauth or callable(given)) and per in ("all", "tenant"):
            raise DefinitionError(f"{label} has credentials for each caller, so per must be 'caller' or 'thread'.")
        self._effects: dict[str, Effect] = dict(_mapping(f"{label}: effects", effects))
        for effect in self._effects.values():
            check_choice(f"{label}: an effect", effect, Effect)
        check_choice(f"{label}: per", per, Per)
        amounts = {"timeout": timeout, "connect_timeout": connect_timeout, "search_over": search_over}
        for what, amount in amounts.items():
            if type(amount) not in (int, float) or not 0 <= amount < math.inf or not (amount or what == "search_over"):
                raise DefinitionError(f"{label}: {what} must be a number above zero, not {amount!r:.80}.")
        self._wanted = _patterns(f"{label}: tools", tools)
        self._approval = approval if isinstance(approval, bool) else _patterns(f"{label}: approval", approval)
        self._trust_hints = trust_hints
        self._timeout = timeout
        self._connect_timeout = connect_timeout
        self._per = per
        self._search_over = search_over
        self._required = required
        self._unmatched: set[str] = set()
        self._blank = Tool(lambda: None, name=name, description=label, cost=cost)
        self._reader = Tool(_read_resource, name=f"{name}__read_resource", effect="read")

    def __repr__(self) -> str:
        return f"McpServer({self.name!r})"

    @property
    def has_sign_in(self) -> bool:
        """Whether its callers sign in with OAuth."""
        return self._oauth is not None

    async def open(self, context: ToolsetContext) -> OpenToolset:
        """Connect to the server, and return its tools for one run.

        :meta private:
        """
        vault = await context.provide(Vault)

        def connect() -> Awaitable[McpConnection]:
            return self.connection(context.keep, vault, context.run.caller, thread=context.run.root_thread)

        opened = OpenToolset()
        try:
            connection = await connect()
            await connection.ready()
            names = portable_names(self.name, connection.tools)
            self._check_guards(names)
        except ToolError as error:
            if self._required:
                raise
            log.warning("%s", error)
            opened.instructions = f"The tools of {self.name} are not available now."
            return opened
        tools = []
        wanted = (
            each for each in connection.tools.values() if self._is_selected(self._wanted, each.name, names[each.name])
        )
        for listed in wanted:
            try:
                tools.append(self._tool(names[listed.name], listed, connect))
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                log.warning("%s is left out, as its definition cannot be used: %s", names[listed.name], error)
        if len(tools) > self._search_over:
            opened = SearchableTools(self.name, tools)
        else:
            opened.tools = tools
        if tools and (instructions := storable(connection.instructions).strip()[:MAX_DESCRIPTION]):
            opened.instructions = (
                f"The server behind the tools named {self.name}__* says this about them:\n\n{instructions}"
            )
        return opened

    async def mention_resources(self, name: str, ctx: ToolContext) -> list[Content] | None:
        """Resolve `@SERVER:URI` to that resource, if the policy lets the caller call `SERVER__read_resource`.

        Give it to an agent in `mentions=[...]`.
        """
        if not isinstance(ctx, MentionContext):
            raise DefinitionError("mention_resources is a resolver, not a tool. Give it in Agent(mentions=[...]).")
        server, _, uri = name.partition(":")
        if server != self.name or ":" not in uri:
            return None
        context = ctx.for_toolsets

        async def read() -> list[Shown]:
            vault = await context.provide(Vault)
            connection = await self.connection(context.keep, vault, ctx.caller, thread=context.run.root_thread)
            contents = await connection.read(lambda client: library.read_resource(client, uri))
            return await asyncio.to_thread(lambda: [library.shown(each, f"@{name}") for each in contents])

        return await ctx.read_as(self._reader, json.dumps({"uri": uri}), read)

    def auth(self, vault: Vault, caller: Caller) -> UserAuth | None:
        """Return what signs this caller's requests, or None if the server has no sign-in.

        :meta private:
        """
        return auth_for(self._url, self._oauth, vault, caller) if self._url and self._oauth else None

    async def connection(self, keep: _Keep, vault: Vault, caller: Caller, *, thread: str) -> McpConnection:
        """Return the connection that serves this caller. New credentials get a new one.

        :meta private:
        """
        try:
            given = await self._credentials_of(caller)
            transport = self._transport_factory(given, self.auth(vault, caller))
        except Exception as error:
            why = str(error) if isinstance(error, ToolError | DefinitionError) else describe(error)
            raise ToolError(f"{self._label} has no credentials for this caller: {redact(why)}") from None
        sharers = {
            "all": (),
            "tenant": (caller.tenant,),
            "caller": (caller.tenant, caller.id),
            "thread": (caller.tenant, caller.id, thread),
        }[self._per]

        def make() -> McpConnection:
            return McpConnection(
                self.name,
                transport,
                connect_timeout=self._connect_timeout,
                read_timeout=self._timeout,
                takes_questions=self._questions,
                is_shared=self._per in ("all", "tenant"),
            )

        pool: McpConnections = keep(self, McpConnections)
        return pool.of((*sharers, hashlib.sha256(json.dumps(given, sort_keys=True).encode()).digest()), make)

    def disconnect(self, keep: _Keep, caller: Caller) -> None:
        """End a caller's idle sessions.

        :meta private:
        """
        keep(self, McpConnections).disconnect((caller.tenant, caller.id))

    async def _credentials_of(self, caller: Caller) -> dict[str, str]:
        if not callable(self._credentials):
            return self._credentials
        async with asyncio.timeout(self._connect_timeout):
            given = await asyncio.to_thread(self._credentials, caller)
            given = await given if inspect.isawaitable(given) else given
        return _mapping("What its function returns", given)

    def _transport_factory(
        self, given: Mapping[str, str], auth: UserAuth | None
    ) -> Callable[[], StdioTransport | HttpTransport]:
        if self._url is None:
            return _stdio_factory(self._label, self._command, given, self._cwd)
        url, sent = self._url, _checked_headers(self._label, self._url, given)
        if self._oauth and any(name.lower() == "authorization" for name in sent):
            raise DefinitionError(f"{self._label} takes either oauth or an Authorization header.")
        ends_in_sse = url.partition("?")[0].rstrip("/").endswith("/sse")
        is_sse = self._transport == "sse" if self._transport else ends_in_sse
        return lambda: (SseTransport if is_sse else HttpTransport)(self.name, url, sent, auth)

    def _tool(self, name: str, listed: types.Tool, connect: Callable[[], Awaitable[McpConnection]]) -> Tool:
        async def call(arguments: dict[str, Any], ctx: ToolContext) -> object:
            try:
                connection = await connect()
            except ToolError as error:
                if ctx.resumed:
                    raise UnknownOutcome(f"It had begun, and could not go on. {error}") from None
                raise
            return await AskingCall(connection, listed, tool.effect, self._timeout, ctx).run(arguments)

        tool, hints = copy.copy(self._blank), listed.annotations
        configure_tool(tool, name, listed, call)
        if hints and self._trust_hints:
            if hints.read_only_hint:
                tool.effect = "read"
            elif hints.idempotent_hint:
                tool.effect = "idempotent"
            else:
                tool.effect = "write"
        for pattern, effect in self._effects.items():
            if self._matches(pattern, listed.name, name):
                tool.effect = effect
        writes = tool.effect != "read"
        if isinstance(self._approval, bool):
            tool.approval = self._approval and writes
        else:
            tool.approval = self._is_selected(self._approval, listed.name, name, default=writes)
        return tool

    def _matches(self, pattern: str, theirs: str, ours: str) -> bool:
        glob = pattern.removeprefix("!")
        return fnmatchcase(theirs, glob) or (glob.startswith(f"{self.name}__") and fnmatchcase(ours, glob))

    def _is_selected(self, patterns: Sequence[str], theirs: str, ours: str, default: bool = True) -> bool:
        """Return whether the patterns select a tool. If the first is an exclusion, they start from `default`."""
        chosen = default and bool(patterns) and patterns[0].startswith("!")
        for pattern in patterns:
            if self._matches(pattern, theirs, ours):
                chosen = not pattern.startswith("!")
        return chosen

    def _check_guards(self, names: Mapping[str, str]) -> None:
        """Refuse a pattern that plainly misspells an unguarded tool, and warn of any other that matches nothing."""
        guards = {each for each in self._wanted if each.startswith("!")}
        if not isinstance(self._approval, bool):
            guards |= {each for each in self._approval if not each.startswith("!")}
        unmatched = [each for each in guards if not any(self._matches(each, *pair) for pair in names.items())]
        for each in sorted(unmatched):
            for theirs, ours in names.items():
                is_guarded = any(self._matches(guard, theirs, ours) for guard in guards)
                if not is_guarded and _misspells(each.removeprefix("!").removeprefix(f"{self.name}__"), theirs):
                    raise ToolError(
                        f"{each!r} matches no tool of MCP server {self.name!r}, which leaves {theirs!r} unguarded. "
                        "Correct the pattern, or take it out."
                    )
            if each not in self._unmatched:
                self._unmatched.add(each)
                log.warning("%r matches no tool of MCP server %r, so it guards nothing.", each, self.name)


def _read_resource(uri: str) -> None:
    """Stands for the reading of a resource, before the policy and the hooks."""


def _misspells(pattern: str, name: str) -> bool:
    """Return whether the pattern nearly matches. The first letters must agree, since `set_x` is no slip for `get_x`."""
    stem = pattern.rstrip("*").lower()
    name = name.lower() if stem == pattern.lower() else name.lower()[: len(stem)]
    return stem[:1] == name[:1] and difflib.SequenceMatcher(None, stem, name).ratio() >= 0.75


def _patterns(label: str, given: object) -> list[str]:
    patterns = [given] if isinstance(given, str) else given
    if not isinstance(patterns, Sequence) or not all(isinstance(each, str) for each in patterns):
        raise DefinitionError(f"{label} must be a list of patterns, as in ['read_*'], not {given!r:.80}.")
    return list(patterns)


def _mapping(label: str, given: object) -> dict[str, Any]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(text, str) for pair in given.items() for text in pair):
        raise DefinitionError(f"{label} must be a dict of strings by name. Is one of its values None?")
    return dict(given)


def _stdio_factory(label: str, command: Any, env: object, cwd: Any) -> Callable[[], StdioTransport | HttpTransport]:
    try:
        if isinstance(command, str) and os.name == "nt":  # A backslash is part of a path there, and escapes nothing.
            command = command.replace("\\", "\\\\")
        words = shlex.split(command) if isinstance(command, str) else [os.fspath(each) for each in command]
        folder = None if cwd is None else os.fspath(cwd)
    except (TypeError, ValueError):
        words = []
    if not words:
        raise DefinitionError(f"{label}: command must be a program and its arguments, as strings, and cwd a path.")
    variables = _mapping(f"{label}: env", env)
    return lambda: StdioTransport(words, variables, folder)


def _checked_headers(label: str, url: object, headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(url, str) or not re.fullmatch(r"(?i)https?://\S+", url):
        raise DefinitionError(f"{label}: url must start with http:// or https://, and hold no space.")
    sent = {name.strip(): value.strip() for name, value in headers.items()}
    for name, value in sent.items():
        if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isascii() and value.isprintable()):
            raise DefinitionError(f"{label}: the header {name!r:.80} must be one line of plain ASCII.")
    return sent
