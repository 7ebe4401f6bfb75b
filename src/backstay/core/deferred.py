"""A tool's answer that its result will come later, from outside."""

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any, ClassVar, Generic, Literal, TypeAlias

from typing_extensions import TypeVar

from backstay.core.errors import InvalidInput
from backstay.core.messages import stored_json
from backstay.core.names import check_label
from backstay.core.signature import Shape, resolved_hints

T = TypeVar("T", default=Any, covariant=True)
# What a deferred call waits for: a result from the host, a time, or a result from the run's own caller.
WaitKind: TypeAlias = Literal["result", "time", "client"]
MAX_NOTE = 10_000
MAX_METADATA = 100_000
LONGEST_WAIT = timedelta(days=36_500)


@dataclass(frozen=True)
class Deferred(Generic[T]):
    """Return it from a tool to make the run wait, holding nothing, until `Runtime.resolve` gives the result.

    Annotate the tool with `-> Deferred[T]` to have the result validated as `T`.

    Args:
        key: The name under which the result will come. The default is the call's `ctx.idempotency_key`.
        note: What has been done so far, for whoever asks while the call waits.
        timeout: A `timedelta` or seconds, after which a read has failed and anything else is interrupted.
        metadata: JSON that travels to the wait in `Run.waits`. The model never sees it.
    """

    key: str | None = None
    _: KW_ONLY
    note: str = ""
    timeout: timedelta | float | None = None
    metadata: Mapping[str, Any] | None = None
    kind: ClassVar[WaitKind] = "result"

    def __post_init__(self) -> None:
        if self.key is not None:
            check_label("The key of a Deferred", self.key)
        if not isinstance(self.note, str) or len(self.note) > MAX_NOTE:
            raise InvalidInput(f"The note of a Deferred must be a string of at most {MAX_NOTE:,} characters.")
        if not isinstance(self.metadata, Mapping | None):
            raise InvalidInput(f"The metadata of a Deferred must be a dict, not {type(self.metadata).__name__}.")
        self.stored_metadata()
        self.seconds()

    def seconds(self) -> float | None:
        """Return the timeout in seconds, or None if there is none.

        :meta private:
        """
        seconds = self.timeout.total_seconds() if isinstance(self.timeout, timedelta) else self.timeout
        is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and 0 <= seconds <= LONGEST_WAIT.total_seconds()):
            raise InvalidInput(f"A timeout must be a timedelta or seconds, from 0 to 100 years, not {seconds!r:.40}.")
        return seconds

    def schema(self) -> str | None:
        """Return the JSON schema of the result, if it is particular to this call and not its tool's.

        :meta private:
        """
        return None

    def stored_metadata(self) -> str:
        """Return the metadata as JSON.

        :meta private:
        """
        return stored_json("The metadata of a Deferred", dict(self.metadata or {}), MAX_METADATA)


class DeferredToTime(Deferred[None]):
    """A wait whose timeout is its ordinary end."""

    kind = "time"


class DeferredToClient(Deferred[Any]):
    """A wait for the run's caller, who carries out the call."""

    kind = "client"


def result_shape(function: Callable[..., Any], label: str) -> Shape | None:
    """Return the `T` of a function that is annotated with `Deferred[T]`, alone or in a union, and otherwise None."""
    hint = inspect.signature(function).return_annotation
    if "Deferred" not in str(hint):  # Any other return type need not be one that can be resolved.
        return None
    hint = resolved_hints(function, {"return": hint}, label)["return"]
    for member in (hint, *typing.get_args(hint)):
        if typing.get_origin(member) is Deferred:
            return Shape(typing.get_args(member)[0], f"The result of {label[0].lower()}{label[1:]}")
    return None
