"""`McpServer`: where a server is, and how far its tools are trusted."""

import copy
import difflib
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeAlias

from mcp import types

from backstay.core.budget import check_choice
from backstay.core.caller import ToolContext
from backstay.core.errors import DefinitionError, ToolError
from backstay.core.log import log
from backstay.core.messages import storable
from backstay.core.tool import Effect, Tool
from backstay.core.toolset import OpenToolset, Toolset, ToolsetContext
from backstay.integrations.mcp.connection import McpConnection, McpConnections
from backstay.integrations.mcp.search import SearchableTools
from backstay.integrations.mcp.tools import MAX_DESCRIPTION, configure_tool, portable_names
from backstay.integrations.mcp.transports import HttpTransport, StdioTransport

Per: TypeAlias = Literal["all", "tenant", "caller", "thread"]


class McpServer(Toolset):
    """The tools of an MCP server, for an agent's `tools`. Each is named `{name}__{tool}`.

    Patterns are globs on the server's own names, or on ours if they begin with `{name}__`. The last that matches
    decides, and one that starts with `!` excludes.

    Args:
        name: Up to 32 letters, digits, `-` and single `_`.
        command: A program with its arguments, to speak to over stdio. No shell runs it.
        url: Or else the address of a server that speaks streamable HTTP.
        env: The program's variables, beside HOME, LOGNAME, PATH, SHELL, TERM and USER. It gets no others.
        cwd: The program's working folder.
        headers: Sent with each HTTP request.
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
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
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
        if (command is None) == (url is None) or (headers if url is None else env or cwd):
            raise DefinitionError(f"{label} takes either command=, with env= and cwd=, or url=, with headers=.")
        self._make_transport = (
            _stdio_factory(label, command, env, cwd) if url is None else _http_factory(label, url, headers)
        )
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

    def __repr__(self) -> str:
        return f"McpServer({self.name!r})"

    async def open(self, context: ToolsetContext) -> OpenToolset:
        """Connect to the server, and return its tools for one run.

        :meta private:
        """
        pool = context.keep(
            self, lambda: McpConnections(lambda: McpConnection(self.name, self._make_transport, self._connect_timeout))
        )
        caller = context.run.caller
        key = {
            "all": (),
            "tenant": (caller.tenant,),
            "caller": (caller.tenant, caller.id),
            "thread": (caller.tenant, caller.id, context.run.root_thread),
        }[self._per]
        opened = OpenToolset()
        connection: McpConnection = pool.of(key)
        try:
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
                tools.append(self._tool(names[listed.name], listed, lambda: pool.of(key)))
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

    def _tool(self, name: str, listed: types.Tool, connection: Callable[[], McpConnection]) -> Tool:
        async def call(arguments: dict[str, Any], ctx: ToolContext) -> object:
            return await connection().call(listed, arguments, self._timeout, ctx.progress)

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


def _http_factory(label: str, url: object, headers: object) -> Callable[[], StdioTransport | HttpTransport]:
    if not isinstance(url, str) or not re.fullmatch(r"(?i)https?://\S+", address := url.strip()):
        raise DefinitionError(f"{label}: url must start with http:// or https://, and hold no space.")
    sent = {name.strip(): value.strip() for name, value in _mapping(f"{label}: headers", headers).items()}
    for name, value in sent.items():
        if not (re.fullmatch(r"[\w.-]+", name, re.ASCII) and value.isascii() and value.isprintable()):
            raise DefinitionError(f"{label}: the header {name!r:.80} must be one line of plain ASCII.")
    return lambda: HttpTransport(address, sent)
