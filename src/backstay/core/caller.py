"""The caller that a run acts for, and what a tool or a function is told about its run."""

from collections.abc import Awaitable, Callable, Generator, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import msgspec
import pydantic_core
from typing_extensions import TypeVar

from backstay.core.change import Change
from backstay.core.errors import InvalidInput
from backstay.core.forms import PauseState
from backstay.core.messages import Value, storable, stored_json
from backstay.core.names import SEPARATOR, check_label

C = TypeVar("C", default=Any)
MAX_PIN = 2000
MAX_UNDO_DATA = 16_000_000


class _Done:
    """An awaitable that finishes at once, and gives no warning if it is never awaited."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


DONE = _Done()


class Caller(Value, frozen=True):
    """The person or service that a run acts for. A run that was started with no caller has one whose id is empty."""

    id: str
    roles: Sequence[str] = ()
    tenant: str | None = None

    def __post_init__(self) -> None:
        if self.id != "":
            check_label("A caller's id", self.id)
        if self.tenant is not None:
            check_label("A tenant", self.tenant, SEPARATOR)
        roles = [self.roles] if isinstance(self.roles, str) or not isinstance(self.roles, Iterable) else self.roles
        msgspec.structs.force_setattr(self, "roles", tuple(check_label("A role", role) for role in roles))

    def is_same(self, other: "Caller") -> bool:
        """Return whether both have the same id and tenant. Roles are ignored, because they change over time."""
        return (self.id, self.tenant) == (other.id, other.tenant)


NOBODY = Caller("")


def caller_of(given: Caller | str) -> Caller:
    """Return a Caller for a Caller or an id. Raise InvalidInput if it names nobody."""
    caller = Caller(given) if isinstance(given, str) else given
    if not isinstance(caller, Caller) or not caller.id:
        raise InvalidInput(f"{given!r:.80} names nobody. Give a Caller, or an id as a string.")
    return caller


@dataclass(frozen=True)
class RunInfo(Generic[C]):
    """The facts about a run, which are the same in any process.

    `agent` is the one that has the run now, and `context` has the changes that its tools have made so far.
    A subagent's run has a `parent` and a thread of its own. `root_thread` is the same for the whole tree.
    """

    id: str
    thread: str
    agent: str
    caller: Caller
    context: C
    root_thread: str
    parent: str | None = None


@dataclass(frozen=True)
class ToolContext(Generic[C]):
    """What a tool may know about its call. Declare a parameter of this type to get it.

    `context` is this call's own copy. If the call is not a read and succeeds, its changes are stored with its result.
    `idempotency_key` is the same for every attempt at the call. Pass it to services that accept one.
    `approved_digest` is the digest of the `BoundPreview` that a person approved for this call, or None.
    """

    run_id: str
    thread: str
    caller: Caller
    context: C
    call_id: str
    idempotency_key: str
    approved_digest: str | None = field(default=None, kw_only=True)
    _report: Callable[[str, bool], None] = field(default=lambda text, partial: None, repr=False, compare=False)
    # What the built-in tools keep about the thread. A change is committed with the call's result.
    thread_notes: MutableMapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    save_changes: Callable[[Sequence[Change]], Awaitable[None]] = field(
        default=lambda _: DONE, repr=False, compare=False
    )
    # When the call was first started, for a reconcile function. 0 during that first attempt.
    first_started_at: float = field(default=0, repr=False, compare=False)
    # The JSON of `context` as the call got it, if a change to that copy is to be kept.
    context_before: str = field(default="", repr=False, compare=False)
    # What a built-in tool goes on with, if it has returned a `Pause`.
    resumed: PauseState | None = field(default=None, repr=False, compare=False, kw_only=True)

    def record(self, *, target: str, before: Any = None) -> Awaitable[None]:
        """Save what the tool's undo function will need, as JSON. Call it before the effect.

        In a sync tool it returns once that is on disk. In an async tool, await it.
        """
        data = pydantic_core.from_json(stored_json("The undo data", before, MAX_UNDO_DATA))
        return self.save_changes([Change("tool", check_label("A target", target), data)])

    def pin(self, name: str, text: str | None) -> None:
        """Keep a fact in the thread's prompt, word for word, through every compaction. None takes it out again.

        Either takes effect at the next compaction, so that until then the start of the prompt stays the same.
        """
        if text is not None and (not isinstance(text, str) or len(text) > MAX_PIN):
            raise InvalidInput(
                f"A pinned fact is a string of at most {MAX_PIN:,} characters. Return longer text instead."
            )
        self.thread_notes[f"pin:{check_label('The name of a pin', name)}"] = storable(text or "")

    def progress(self, text: str, *, partial: bool = False) -> None:
        """Tell those who follow the run what the tool is doing. It returns at once, from any thread, and stores
        nothing.

        With `partial`, the text is a piece of a stream, and a secret is redacted even if it spans two pieces.
        """
        self._report(str(text), partial)
