"""Defines an agent: a model with its instructions, tools and limits. It holds no state, so runs can share it."""

import collections
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, TypeAlias, overload

from typing_extensions import TypeForm, TypeVar

from backstay.core.budget import Budget, check_amount, check_choice
from backstay.core.compaction import Compaction
from backstay.core.errors import DefinitionError
from backstay.core.handoffs import transfer_tool
from backstay.core.hooks import Hook
from backstay.core.messages import storable, text_of
from backstay.core.model import ModelFunction, Models, check_model_function, is_model_function
from backstay.core.names import check_name
from backstay.core.output import SUBMIT, OutputFormat
from backstay.core.results import content_of
from backstay.core.signature import Shape, name_of, read_run_function
from backstay.core.tool import Tool, check_aliases
from backstay.core.toolset import Toolset

T = TypeVar("T", default=Any, covariant=True)
Mode: TypeAlias = Literal["declared", "writes", "always", "read-only"]
Tools: TypeAlias = "Iterable[Callable[..., Any] | Agent[Any] | Tools]"


class Agent(Generic[T]):
    """A model with instructions and tools.

    Args:
        name: Runs are stored under it, and continued by whichever process has an agent of that name.
        model: A `Model`, its name, or a list of them to fall back through. A function of the run that returns one
            of these is asked whenever a process takes the run up, and what it returns is never stored.
        instructions: Text, a template, or a function of the run. They are rendered once, and kept with the run.
        tools: Tools, plain functions, other agents, and collections of these.
        output: The type of the answer, if not text. Anything that pydantic can validate.
        context: The type that each run's JSON context must have.
        budget: The limits on each run.
        approval: Which calls wait for a person, beyond those that ask for it themselves.
        approval_timeout: Seconds after which an undecided approval is denied. The default is never.
        hooks: Guardrails on the prompt, on what a provider is sent, on arguments and results, and on the answer.
        description: What another agent is told when it has this one as a tool.
        compaction: How its prompt is kept within the model's window.
        memory: A `Memory`, to let it remember across threads.
        mentions: Resolvers for the `@names` in its callers' messages.
        scorer: A function that gives each finished run a score from 0 to 1, for learning and evaluation.
        handoffs: The agents to which it may hand the conversation. Give one by name to close a circle.
        inherits_model: Whether, as a subagent, it uses the `model=` that its parent's run was started with, if any.
    """

    is_workflow: ClassVar[bool] = False
    """Whether its decisions come from a Python function. See `workflow`."""

    @overload
    def __init__(
        self: "Agent[str]",
        name: str,
        *,
        model: Models | ModelFunction,
        instructions: str | Callable[..., Any] = "",
        tools: Tools = (),
        output: None = None,
        context: Any = None,
        budget: Budget | None = None,
        approval: Mode = "declared",
        approval_timeout: float | None = None,
        hooks: Sequence[Hook] = (),
        description: str = "",
        compaction: Compaction | None = None,
        memory: Iterable[Tool] | None = None,
        mentions: Sequence[Callable[..., Any]] = (),
        scorer: Callable[..., Any] | None = None,
        handoffs: "Sequence[Agent[Any] | str]" = (),
        inherits_model: bool = False,
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        *,
        model: Models | ModelFunction,
        instructions: str | Callable[..., Any] = "",
        tools: Tools = (),
        output: TypeForm[T],
        context: Any = None,
        budget: Budget | None = None,
        approval: Mode = "declared",
        approval_timeout: float | None = None,
        hooks: Sequence[Hook] = (),
        description: str = "",
        compaction: Compaction | None = None,
        memory: Iterable[Tool] | None = None,
        mentions: Sequence[Callable[..., Any]] = (),
        scorer: Callable[..., Any] | None = None,
        handoffs: "Sequence[Agent[Any] | str]" = (),
        inherits_model: bool = False,
    ) -> None: ...
    def __init__(
        self,
        name: str,
        *,
        model: Models | ModelFunction,
        instructions: str | Callable[..., Any] = "",
        tools: Tools = (),
        output: Any = None,
        context: Any = None,
        budget: Budget | None = None,
        approval: Mode = "declared",
        approval_timeout: float | None = None,
        hooks: Sequence[Hook] = (),
        description: str = "",
        compaction: Compaction | None = None,
        memory: Iterable[Tool] | None = None,
        mentions: Sequence[Callable[..., Any]] = (),
        scorer: Callable[..., Any] | None = None,
        handoffs: "Sequence[Agent[Any] | str]" = (),
        inherits_model: bool = False,
    ) -> None:
        check_name("an agent", name)
        label = f"Agent {name!r}"
        check_choice(f"{label}: approval", approval, Mode)
        check_amount(f"{label}: approval_timeout", approval_timeout, positive=True)
        if not isinstance(compaction, Compaction | None):
            raise DefinitionError(f"{label}: compaction must be a Compaction, not {compaction!r:.40}.")
        if not isinstance(mentions, Sequence) or not all(map(callable, mentions)):
            raise DefinitionError(f"{label}: mentions must be a list of resolvers.")
        if not (isinstance(instructions, str) or callable(instructions)):
            raise DefinitionError(
                f"{label}: instructions must be text or a function, not {type(instructions).__name__}."
            )
        if not isinstance(budget, Budget | None):
            raise DefinitionError(f"{label}: budget must be a Budget, as in Budget(usd=0.50), not {budget!r}.")
        if not isinstance(hooks, Sequence) or not all(isinstance(hook, Hook) for hook in hooks):
            raise DefinitionError(f"{label}: hooks must be a list of Hook, as in [Hook('output', check)].")
        if not (scorer is None or callable(scorer)):
            raise DefinitionError(f"{label}: scorer must be a function of the finished run, not {scorer!r:.40}.")
        if not isinstance(handoffs, list | tuple) or not all(isinstance(each, Agent | str) for each in handoffs):
            raise DefinitionError(f"{label}: handoffs must be a list of agents or their names, not {handoffs!r:.80}.")
        check_model_function(label, model)
        self.name = name
        self.handoffs = tuple(handoffs)
        self.model = model
        self.inherits_model = inherits_model
        self.instructions = storable(instructions) if isinstance(instructions, str) else instructions
        self.compaction = compaction or Compaction()
        self.memory = memory
        self.mentions = tuple(mentions)
        self.scorer = scorer
        tools = _listed(tools)
        # What `replace` starts from, where the attribute of that name holds something derived.
        self._given = {"tools": tools, "compaction": compaction}
        self.toolsets: list[Toolset] = []
        self.tools = tuple(flatten([tools, memory or (), self._transfer_tools()], label, self.toolsets))
        if kept := [name for each in self.toolsets for name in each.kept_results]:
            self.compaction = dataclasses.replace(self.compaction, keep_results=[*self.compaction.keep_results, *kept])
        # Set for a stored agent: the id of its version.
        self.stored_version: str | None = None
        # Set on the copy that drives a run after a handoff: the agent that the run was started with.
        self.acts_for: Agent[Any] | None = None
        self.output = output
        self.context = context
        self.budget = budget or Budget()
        self.approval: Mode = approval
        self.approval_timeout = approval_timeout
        self.hooks = tuple(hooks)
        self.description = description
        self.output_format = None if output in (None, str) else OutputFormat(output, f"The output of agent {name!r}")
        self.context_shape = None if context is None else Shape(context, f"The context of agent {name!r}")
        instructions_label = f"The instructions function of agent {name!r}"
        self.instructions_function = (
            None if isinstance(instructions, str) else read_run_function(instructions, instructions_label)
        )
        self.mention_resolvers = tuple(
            read_run_function(each, f"The resolver {name_of(each)!r} of agent {name!r}", takes_name=True)
            for each in mentions
        )
        self.tools_by_name: dict[str, Tool] = {}
        for each in self.tools:
            if each.name in self.tools_by_name or (each.name == SUBMIT and self.output_format):
                raise DefinitionError(f"{label} has two tools named {each.name!r}. Rename one with @tool(name=...).")
            self.tools_by_name[each.name] = each
        check_aliases(self.tools, label)
        for member in self.team().values():
            self.check_takes_over(member)

    def _transfer_tools(self) -> list[Tool]:
        tools = [
            transfer_tool(each) if isinstance(each, str) else transfer_tool(each.name, each.description)
            for each in self.handoffs
        ]
        targets = [tool.handoff for tool in tools]
        if self.name in targets or len(set(targets)) < len(targets):
            raise DefinitionError(f"Agent {self.name!r}: handoffs must name other agents, each once, not {targets}.")
        return tools

    def __repr__(self) -> str:
        return f"Agent({self.name!r}, tools={list(self.tools_by_name)})"

    def replace(self, **changes: Any) -> "Agent[Any]":
        """Return a copy with some settings changed. They are named, and checked, as in `Agent(...)`.

        A copy of a stored agent is an ordinary agent, which only the processes that are given it can run.
        """
        if unknown := [name for name in changes if name not in _SETTINGS]:
            raise DefinitionError(f"An agent has no setting {unknown[0]!r}. It has: {', '.join(_SETTINGS)}.")
        return Agent(**{name: getattr(self, name) for name in _SETTINGS} | self._given | changes)

    def as_tool(
        self, *, name: str | None = None, description: str | None = None, input: Any = str, aliases: Sequence[str] = ()
    ) -> Tool:
        """Return a tool through which another agent can delegate to this one.

        Each call is a durable child run. Its prompt is the call's `task` argument, whose type is `input`.
        """

        def delegate(task: Any) -> None:
            raise DefinitionError(f"{self.name!r} is an agent. Start it with Runtime.run().")

        delegate.__annotations__ = {"task": input}
        default = f"Hand a task to the {self.name} agent. It sees nothing of this conversation, so say all it needs."
        team = self.team()
        targets_are_known = all(tool.handoff in team for each in team.values() for tool in each.tools if tool.handoff)
        reads = targets_are_known and all(each._only_reads() for each in team.values())
        delegating_tool = Tool(
            delegate,
            name=name or self.name,
            description=description or self.description or default,
            effect="read" if reads else "idempotent",
            aliases=aliases,
        )
        delegating_tool.subagent = self
        return delegating_tool

    def prompt_text(self, given: object) -> object:
        """Return the text to store for what a run is started with. A workflow checks its input, and gives its JSON.

        :meta private:
        """
        return given

    def task_text(self, task: object) -> str:
        """Return the prompt of a child run, given the `task` argument of its call as plain JSON.

        :meta private:
        """
        return text_of(content_of(task))

    def _only_reads(self) -> bool:
        # A toolset with no fixed tools may supply any tool at run time.
        tools_are_known = all(any(each) for each in self.toolsets)
        return self.approval == "read-only" or (tools_are_known and all(each.effect == "read" for each in self.tools))

    def team(self, known: "Mapping[str, Agent[Any]] | None" = None) -> "dict[str, Agent[Any]]":
        """Return this agent and all that its handoffs reach, by name.

        A name means one of these agents if it can, and otherwise one of those that are `known`. Others are left out.

        :meta private:
        """
        team: dict[str, Agent[Any]] = {self.name: self}
        targets = collections.deque(self.handoffs)
        names: list[str] = []
        while targets or names:
            if not targets:
                if (name := names.pop()) not in team and known and name in known:
                    targets.append(known[name])
            elif isinstance(target := targets.popleft(), str):
                names.append(target)
            elif target.name not in team:
                team[target.name] = target
                targets += target.handoffs
            elif target is not team[target.name] and target.name != self.name:  # The entry agent may be a copy.
                raise DefinitionError(
                    f"The handoffs of agent {self.name!r} reach two agents named {target.name!r}. Rename one."
                )
        return team

    def check_takes_over(self, member: "Agent[Any]") -> None:
        """Raise DefinitionError unless that agent can go on with a run that was started with this one.

        :meta private:
        """
        if member is not self and member.is_workflow:
            raise DefinitionError(f"{member.name!r} is a workflow, which takes no handoff. Give it as a tool instead.")
        types = {"output": (self.output or str, member.output or str), "context": (self.context, member.context)}
        for setting, (own, other) in types.items():
            if own != other:
                raise DefinitionError(
                    f"Agent {self.name!r} can hand its run to {member.name!r}, so they must have the same {setting}=. "
                    f"One has {own!r:.80}, and the other {other!r:.80}."
                )

    def find_tool(self, name: str) -> Tool | None:
        """Return the fixed tool that has this name, or that had it before a rename.

        :meta private:
        """
        return self.tools_by_name.get(name) or next((each for each in self.tools if name in each.aliases), None)

    def models_used(self, main: Models | ModelFunction) -> list[Models]:
        """Return all the models that a run may call, given its main model, except those that a function will choose.

        :meta private:
        """
        given = [main] if self.compaction.model is None else [main, self.compaction.model]
        return [each for each in given if not is_model_function(each)]

    def needed_resources(self) -> Iterator[tuple[str, Hashable]]:
        """Yield the name of each tool or function that uses a resource, with that resource's key.

        :meta private:
        """
        yield from ((each.name, key) for each in self.tools for key in each.needed_resources())
        for function in filter(None, (self.instructions_function, *self.mention_resolvers)):
            yield from ((name_of(function.call), key) for key in function.needs.values())

    def with_subagents(self, known: "Mapping[str, Agent[Any]] | None" = None) -> Iterator["Agent[Any]"]:
        """Yield this agent, those that it can hand off to, and every subagent below them. See `team` for `known`.

        :meta private:
        """
        seen: set[Agent[Any]] = set()

        def visit(entry: Agent[Any]) -> Iterator[Agent[Any]]:
            for member in entry.team(known).values():
                if member not in seen:
                    seen.add(member)
                    yield member
                    for subagent in filter(None, (tool.subagent for tool in member.tools)):
                        yield from visit(subagent)

        return visit(self)


_SETTINGS = tuple(inspect.signature(Agent.__init__).parameters)[1:]


def _listed(tools: Any) -> Any:
    """Return a nested collection of tools in a form that can be read again. Toolsets and the like stay whole."""
    return [_listed(each) for each in tools] if isinstance(tools, list | tuple | Iterator) else tools


def flatten(tools: object, label: str, toolsets: list[Toolset]) -> Iterator[Tool]:
    """Yield the tools in a nested collection, wrapping functions and agents, and append any toolsets to `toolsets`."""
    if isinstance(tools, Toolset):
        toolsets.append(tools)
    if isinstance(tools, Tool):
        yield tools
    elif isinstance(tools, Agent):
        yield tools.as_tool()
    elif isinstance(tools, Iterable) and not isinstance(tools, str | bytes):
        for each in tools:
            yield from flatten(each, label, toolsets)
    elif callable(tools):
        yield Tool(tools)
    else:
        raise DefinitionError(f"{label}: {tools!r:.80} is no tool. Give functions, agents, or collections of them.")
