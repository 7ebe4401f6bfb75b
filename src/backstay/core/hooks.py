"""Guardrails: functions that see a prompt, a request's text, a call's arguments or result, or an answer first."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from backstay.core.budget import check_choice
from backstay.core.caller import RunInfo
from backstay.core.errors import DefinitionError

Point: TypeAlias = Literal["prompt", "request", "arguments", "result", "output"]
# Hooks at these points also bind an agent's subagents, and the runs that its tools make.
INHERITED: tuple[Point, ...] = ("request", "arguments")


@dataclass(frozen=True)
class Replace:
    """A hook's answer that replaces the value with this one."""

    value: Any


@dataclass(frozen=True)
class Retry:
    """A hook's answer that withholds the value, and asks the model to try again with this message."""

    message: str


@dataclass(frozen=True)
class Stop:
    """A hook's answer that withholds the value, and ends the run as `stopped` with this message."""

    message: str


Ruling: TypeAlias = Replace | Retry | Stop | None


@dataclass(frozen=True)
class HookContext:
    """Tells a hook where its value comes from. `tool` and `arguments` are set for a call's arguments and result."""

    run: RunInfo
    tool: str | None = None
    arguments: Any = None


@dataclass(frozen=True)
class Hook:
    """A guardrail that checks each value at the point that `on` names.

    `check(value)` or `check(value, ctx)` may be sync or async. It returns None to let the value pass, or else a
    `Replace`, a `Retry` or a `Stop`.

    A "request" hook sees every text on its way to a provider. It cannot see into an image, so images are left out
    unless it has `allow_images`. An "arguments" hook sees a call's arguments as a dict, before they are validated.

    A "result" hook with `model_only` guards the model and not the caller, who still sees a tool's progress and the
    replies of subagents.
    """

    on: Point
    check: Callable[..., Ruling | Awaitable[Ruling]]
    allow_images: bool = field(default=False, kw_only=True)
    model_only: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("A Hook's first argument", self.on, Point)
        if not callable(self.check):
            raise DefinitionError(f"A Hook needs a function, not {self.check!r:.80}.")
        if self.allow_images and self.on != "request":
            raise DefinitionError(f"allow_images is for a Hook('request', ...), not a Hook({self.on!r}, ...).")
        if self.model_only and self.on != "result":
            raise DefinitionError(f"model_only is for a Hook('result', ...), not a Hook({self.on!r}, ...).")


def points_of(hooks: Iterable[Hook]) -> tuple[Point, ...]:
    """Return the points at which these hooks stand between a run and its caller or provider, each once."""
    return tuple(dict.fromkeys(hook.on for hook in hooks if not hook.model_only))
