"""Defines a tool: a function that a model may call, with what the runtime must know to call it safely."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, overload

from typing_extensions import ParamSpec, TypeVar

from backstay.core.budget import check_amount, check_choice
from backstay.core.data_values import unpacked
from backstay.core.deferred import result_shape
from backstay.core.endpoint import ToolSpec
from backstay.core.errors import DefinitionError
from backstay.core.messages import storable
from backstay.core.names import check_label, check_name, nearest
from backstay.core.signature import (
    Arguments,
    Function,
    json_arguments,
    name_of,
    read_companion,
    read_docstring,
    read_function,
    underlying,
)

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)
F = TypeVar("F", bound=Callable[..., Any])
Effect: TypeAlias = Literal["read", "idempotent", "write"]
OnInterrupt: TypeAlias = Literal["report", "ask"]
# All that a built-in tool can touch. A trial uses this to decide whether a call may really run.
#   "definition": it only reads what the agent was defined with, such as its skills or its list of tools.
#   "files": it only uses the files of its sandbox.
#   "commands": it also runs commands in its sandbox.
Confinement: TypeAlias = Literal["definition", "files", "commands"]


@dataclass(frozen=True)
class Happened:
    """A reconcile function's answer that the call took effect, with the result to give the model.

    The result may be a `Deferred`, and then the call waits as if it had returned that.
    """

    result: object


@dataclass(frozen=True)
class BoundPreview:
    """A preview function's answer that binds the approval to what it showed.

    The approver reads `text`. `digest` stands for all that the call would touch, as a hash of the matching rows does.
    If the digest is different when the approved call is about to start, the approver is asked again.
    """

    text: str
    digest: str

    def __post_init__(self) -> None:
        check_label("A preview's digest", self.digest)


class Tool(Generic[P, R]):
    """A function that a model may call. Make one with `@tool`, which documents the settings.

    Calling it directly calls the plain function, as a unit test would.
    """

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        effect: Effect = "write",
        approval: bool | Callable[..., Any] = False,
        same_call: Sequence[str] | None = None,
        timeout: float | None = None,
        on_interrupt: OnInterrupt = "report",
        cost: float | Callable[..., Any] = 0,
        aliases: Sequence[str] = (),
        caller_may_approve: bool = False,
    ) -> None:
        if isinstance(inner := underlying(function), Tool):
            raise DefinitionError(
                f"{inner!r} is wrapped in another function, which drops its settings. Put @tool outermost."
            )
        functools.update_wrapper(self, function, updated=())
        self.name = name_of(function) if name is None else name
        check_name("a tool", self.name)
        label = f"Tool {self.name!r}"
        self.function = read_function(function, label)
        documented, notes = read_docstring(function)
        self.description = documented if description is None else description
        if not isinstance(self.description, str) or not self.description.strip():
            raise DefinitionError(f"{label} has no description. Write a docstring, or give description=.")
        check_choice(f"{label}: effect", effect, Effect)
        check_choice(f"{label}: on_interrupt", on_interrupt, OnInterrupt)
        check_amount(f"{label}: timeout", timeout, positive=True)
        if not callable(cost):
            check_amount(f"{label}: cost", "nothing" if cost is None else cost)
        if not isinstance(aliases, list | tuple):
            raise DefinitionError(f"{label}: aliases must be a list of its earlier names, not {aliases!r:.80}.")
        for alias in aliases:
            check_name("a tool", alias)
        if not isinstance(caller_may_approve, bool):
            raise DefinitionError(f"{label}: caller_may_approve must be True or False. For a condition, use a Rule.")
        self.aliases = tuple(alias for alias in dict.fromkeys(aliases) if alias != self.name)
        self.caller_may_approve = caller_may_approve
        self._settings: dict[str, Any] = {
            "name": self.name,
            "description": self.description,
            "effect": effect,
            "approval": approval,
            "same_call": same_call,
            "timeout": timeout,
            "cost": cost,
            "on_interrupt": on_interrupt,
            "aliases": aliases,
            "caller_may_approve": caller_may_approve,
        }
        self.effect: Effect = effect
        self.timeout = timeout
        self.on_interrupt = on_interrupt
        self.parameters = Arguments(self.function, notes, label)
        # The type of a result that comes through `resolve`, if the function's annotation gives one.
        self.result_shape = result_shape(function, label)
        self.spec = ToolSpec(self.name, storable(self.description), self.parameters.schema)
        self._same_call: Any = same_call if isinstance(same_call, list | tuple | set | None) else [same_call]
        for argument in self._same_call or ():
            if argument not in self.function.arguments and not self.function.rest:
                hint = nearest(str(argument), self.function.arguments)
                raise DefinitionError(f"{label}: same_call names {argument!r}, which is no argument of it.{hint}")
        self.approval = approval if isinstance(approval, bool) else self._companion("approval", approval)
        self.cost = self._companion("cost", cost) if callable(cost) else cost
        self.reconcile_function: Function | None = None
        self.preview_function: Function | None = None
        # A tool that widens its sandbox sets this. Given the sandbox and a call's arguments, it returns the sandbox
        # that the call may change, so that undo records the other folders too.
        self.widened_sandbox: Callable[[Any, dict[str, Any]], Any] | None = None
        self.undo_function: Function | None = None
        # Set for the two kinds of tool whose result comes from elsewhere: a subagent, and a person.
        self.subagent: Any = None  # It is an `Agent` or None. Agents are built from tools, so the type is not imported.
        self.asks_person = False
        # Whether it may run beside neighbouring reads, if it is a read. What follows a sleep must not.
        self.overlaps = True
        # Set for the tool that hands the conversation over: the name of the agent that gets it.
        self.handoff = ""
        # None for a user's tool, which may do anything.
        self.confined_to: Confinement | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.function.call(*args, **kwargs)
        return result

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, effect={self.effect!r})"

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON schema of the arguments, as the model sees it."""
        return self.spec.schema

    @property
    def all_names(self) -> tuple[str, ...]:
        """The tool's name, followed by its aliases.

        :meta private:
        """
        return (self.name, *self.aliases)

    def reconcile(self, function: F) -> F:
        """Register the function that says whether a call that a crash cut off took effect.

        It returns `Happened(result)` or True if so, False if it certainly did not, and None if it cannot tell.
        """
        self.reconcile_function = self._companion("reconcile", function)
        return function

    def preview(self, function: F) -> F:
        """Register the function that describes a call to the person who must approve it.

        It returns text, or a `BoundPreview` if the approval must hold only while what it showed stays the same.
        """
        self.preview_function = self._companion("preview", function)
        return function

    def undo(self, function: F) -> F:
        """Register the function that compensates for a call. It is called at most once for each `ctx.record`.

        Beside the call's arguments it may take that record's `target` and `before`, and the call's `result` as text.
        """
        known = [*self.function.arguments, "target", "before", "result"]
        self.undo_function = read_companion(function, f"The undo function of {self.name!r}", known)
        return function

    def _companion(self, role: str, function: Callable[..., Any]) -> Function:
        return read_companion(function, f"The {role} function of {self.name!r}", self.function.arguments)

    def needed_resources(self) -> set[Hashable]:
        """Return the keys of the resources that the tool or any of its registered functions uses.

        :meta private:
        """
        functions = (
            self.function,
            self.approval,
            self.cost,
            self.reconcile_function,
            self.preview_function,
            self.undo_function,
        )
        return {key for function in functions if isinstance(function, Function) for key in function.needs.values()}

    def compare_calls(self, first: str, second: str) -> Literal["identical", "same", "different"]:
        """Compare two calls by the values of their arguments, so that spelling, order and defaults do not matter.

        Return "identical" if all the arguments are equal, "same" if those in `same_call` are, and otherwise
        "different".

        :meta private:
        """
        try:
            if json_arguments(first) == json_arguments(second):
                return "identical"
            pinned = self.parameters.pin(first)  # Otherwise a default factory would make any two calls differ.
            one = unpacked(self.parameters.parse(first, pinned))
            other = unpacked(self.parameters.parse(second, pinned))
            if one == other:
                return "identical"
            named = self._same_call is not None and all(one.get(name) == other.get(name) for name in self._same_call)
        except ValueError:  # The signature has changed since, or `==` has no answer, so nothing shows that they differ.
            return "same"
        return "same" if named else "different"


def check_aliases(tools: Collection[Tool], label: str) -> None:
    """Raise DefinitionError if an alias is also another tool's name or alias, since a call must mean one tool."""
    owners = {each.name: each for each in tools}
    for each in tools:
        for alias in each.aliases:
            if (other := owners.setdefault(alias, each)) is not each:
                raise DefinitionError(
                    f"{label}: {alias!r} is an alias of {each.name!r}, but also names {other.name!r}. Remove the alias."
                )


@overload
def tool(function: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    effect: Effect = "write",
    approval: bool | Callable[..., Any] = False,
    same_call: Sequence[str] | None = None,
    timeout: float | None = None,
    on_interrupt: OnInterrupt = "report",
    cost: float | Callable[..., Any] = 0,
    aliases: Sequence[str] = (),
    caller_may_approve: bool = False,
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Make a function a tool. Its signature gives the schema and its docstring the description.

    Args:
        name: What the model calls it, if not the function's name.
        description: What the model is told, if not the docstring.
        effect: After a crash a "read" or an "idempotent" call runs again, and a "write" does not.
        approval: True, or a predicate on the arguments, to wait for a person first.
        same_call: The arguments that make a later call a repeat of an interrupted one. The default is all.
        timeout: Seconds, after which a read has failed and anything else is interrupted.
        on_interrupt: "ask" waits for a person to say whether an interrupted call happened.
        cost: Dollars a call, or a function of the arguments, charged to budgets before the call starts.
        aliases: Its earlier names. Stored calls, grants and rules that use one of them apply to this tool.
        caller_may_approve: Whether a run's own caller may approve its calls, without the role "approver".
    """
    if function is None:
        return functools.partial(tool, **settings)
    if not isinstance(function, Tool):
        return Tool(function, **settings)
    old = function
    # This makes a copy, for instance under another name.
    new = Tool(old.function.call, **{**old._settings, **settings})
    new.overlaps = old.overlaps
    for kept in ("reconcile_function", "preview_function", "undo_function", "subagent", "asks_person", "confined_to"):
        setattr(new, kept, getattr(old, kept))
    return new
