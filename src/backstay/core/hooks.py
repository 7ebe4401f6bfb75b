"""Guardrails: functions that see a prompt, a call's result or an answer before it counts."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from backstay.core.budget import check_choice
from backstay.core.caller import RunInfo
from backstay.core.errors import DefinitionError

Point: TypeAlias = Literal["prompt", "result", "output"]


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
    """Tells a hook where its value comes from. `tool` and `arguments` are set for a call's result."""

    run: RunInfo
    tool: str | None = None
    arguments: Any = None


@dataclass(frozen=True)
class Hook:
    """A guardrail that checks each prompt, result or output, as `on` says.

    `check(value)` or `check(value, ctx)` may be sync or async. It returns None to let the value pass, or else a
    `Replace`, a `Retry` or a `Stop`.
    """

    on: Point
    check: Callable[..., Ruling | Awaitable[Ruling]]

    def __post_init__(self) -> None:
        check_choice("A Hook's first argument", self.on, Point)
        if not callable(self.check):
            raise DefinitionError(f"A Hook needs a function, not {self.check!r:.80}.")


def points_of(hooks: Iterable[Hook]) -> tuple[Point, ...]:
    """Return the points that these hooks cover, each once."""
    return tuple(dict.fromkeys(hook.on for hook in hooks))
