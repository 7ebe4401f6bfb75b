"""What a policy is asked, and what it may answer."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from backstay.core.caller import Caller
from backstay.core.tool import Effect

Verdict: TypeAlias = Literal["allow", "ask", "deny"]


@dataclass(frozen=True)
class CallRequest:
    """A call that is about to start. `arguments` are validated, with defaults filled in, as JSON values.

    `tool` is the tool's name today, and `aliases` are its earlier names.
    """

    caller: Caller
    agent: str
    tool: str
    effect: Effect
    arguments: Mapping[str, Any]
    aliases: tuple[str, ...] = ()


Answer: TypeAlias = Verdict | tuple[Verdict, str]
"""A verdict, alone or with a reason for the model and the audit record."""

Policy: TypeAlias = Callable[[CallRequest], Answer | Awaitable[Answer]]
"""A function that gives its answer on a call. A callable object may also have either of these methods:

`offers(caller, agent, tool, effect) -> bool` hides a tool that no arguments would let this caller use.
`may_decide(by, request) -> bool | None` says who may decide an approval; None leaves it to the default.
"""
