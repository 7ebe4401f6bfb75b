"""Limits on one run (`Budget`) and on many runs (`SpendLimit`)."""

import math
from dataclasses import dataclass
from datetime import UTC, tzinfo
from typing import Literal, TypeAlias, get_args
from zoneinfo import ZoneInfo

import msgspec

from backstay.core.errors import BackstayError, DefinitionError
from backstay.core.messages import Value

DEFAULT_STEPS = 50
Per: TypeAlias = Literal["all", "tenant", "caller", "agent", "group"]
Window: TypeAlias = Literal["day", "month", "total"]


def check_amount(
    name: str,
    value: object,
    *,
    whole: bool = False,
    positive: bool = False,
    error: type[BackstayError] = DefinitionError,
) -> None:
    """Raise `error` unless the value is a finite number of zero or more, or None, which means no limit."""
    if value is None:
        return
    if (
        isinstance(value, bool)
        or not isinstance(value, int if whole else int | float)
        or not math.isfinite(value)
        or value < 0
        or (positive and value == 0)
    ):
        kind = "a whole number" if whole else "a number"
        least = "above zero" if positive else "of zero or more"
        raise error(f"{name} must be {kind} {least}, or None for no limit, not {value!r}.")


def check_choice(name: str, value: object, choices: object, error: type[BackstayError] = DefinitionError) -> None:
    """Raise `error` unless the value is one of those that the Literal type `choices` allows."""
    if value not in get_args(choices):
        raise error(f"{name} must be one of {', '.join(map(repr, get_args(choices)))}, not {value!r}.")


class Budget(Value, frozen=True, kw_only=True):
    """Limits on a run together with its subagents. `steps` counts model attempts, and is 50 unless set."""

    usd: float | None = None
    tokens: int | None = None
    steps: int | None = None
    tool_calls: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            check_amount(f"Budget({name}=)", value, whole=name not in ("usd", "seconds"))

    def __or__(self, other: "Budget | None") -> "Budget":
        """Return this budget, overridden by the fields that the other one sets."""
        given = msgspec.structs.asdict(other) if other else {}
        return msgspec.structs.replace(self, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class SpendLimit:
    """A limit on all the runs of each tenant, caller, agent or group, or of the store, in a calendar window."""

    usd: float | None = None
    tokens: int | None = None
    per: Per = "all"
    window: Window = "day"
    tz: str | tzinfo = "UTC"

    def __post_init__(self) -> None:
        check_amount("SpendLimit(usd=)", self.usd)
        check_amount("SpendLimit(tokens=)", self.tokens, whole=True)
        check_choice("SpendLimit(per=)", self.per, Per)
        check_choice("SpendLimit(window=)", self.window, Window)
        if self.usd is None and self.tokens is None:
            raise DefinitionError("This SpendLimit limits nothing. Give usd= or tokens=.")
        zone(self.tz)


def zone(tz: str | tzinfo) -> tzinfo:
    """Return the time zone of that name. Raise DefinitionError if there is none."""
    if isinstance(tz, tzinfo):
        return tz
    try:
        return UTC if tz == "UTC" else ZoneInfo(tz)
    except (KeyError, ValueError, TypeError, OSError):
        raise DefinitionError(f"{tz!r} is no time zone. Use a name such as 'Europe/Paris'.") from None
