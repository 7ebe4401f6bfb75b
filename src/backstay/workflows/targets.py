"""The tools through which one workflow makes its calls."""

from collections.abc import Iterable
from typing import Any

from backstay.core.agent import Agent
from backstay.core.errors import DefinitionError
from backstay.core.signature import Shape, name_of
from backstay.core.tool import Tool, tool
from backstay.core.toolset import Toolset
from backstay.guard.questions import ask_user
from backstay.workflows.values import result_shape
from backstay.workflows.waiting import sleep, wait_for


class Targets:
    """A workflow's `tools`, each of which is found by the object that its function passes to the flow.

    One that is `listed` takes the place of one of the same name that was `found` in the function.
    """

    def __init__(
        self, workflow: str, listed: Iterable[Tool | Agent | Toolset], found: Iterable[Tool | Agent | Toolset]
    ) -> None:
        self.tools: list[Tool] = []
        self.toolsets: list[Toolset] = []
        self._workflow = workflow
        self._by_name: dict[str, Tool] = {}
        self._by_object: dict[Any, Tool] = {}
        self._shapes: dict[str, Shape] = {}
        for each in listed:
            self._add(each)
        stand_ins = dict(self._by_name)
        for each in found:
            if isinstance(each, Tool | Agent) and each.name in stand_ins:
                self._by_object[each] = stand_ins[each.name]
            elif not (isinstance(each, Toolset) and any(inner.name in stand_ins for inner in each)):
                self._add(each)
        for own in (ask_user, sleep, wait_for):
            if known := self._by_object.get(own.function.call):
                self._by_object[own] = known
            else:  # It gives way to a tool of the same name.
                self._add(tool(name=f"flow_{own.name}")(own) if own.name in self._by_name else own, known_as=own)

    def _add(self, given: Tool | Agent | Toolset, known_as: object = None) -> None:
        if isinstance(given, Toolset):
            if not any(each is given for each in self.toolsets):
                self.toolsets.append(given)
                for each in given:
                    self._add(each)
            return
        if given in self._by_object:
            return
        made = given if isinstance(given, Tool) else given.as_tool(input=None if given.is_workflow else Any)
        if self._by_name.setdefault(made.name, made) is not made:
            raise DefinitionError(
                f"Workflow {self._workflow!r} uses two tools or agents named {made.name!r}. Rename one."
            )
        self.tools.append(made)
        self._by_object[known_as or given] = made
        self._by_object.setdefault(made.function.call, made)

    def find(self, given: object) -> Tool:
        """Return the tool for a tool, its function, its name or an agent. Raise `DefinitionError` if there is none."""
        if found := self.named(given) if isinstance(given, str) else self._by_object.get(given):
            return found
        name = given if isinstance(given, str) else getattr(given, "name", None) or name_of(given)  # type: ignore[arg-type]
        raise DefinitionError(
            f"Workflow {self._workflow!r} does not have {name!r:.80}. Make it with @tool or Agent() outside the "
            "function, or list it in @workflow(tools=[...])."
        )

    def named(self, name: str) -> Tool | None:
        """Return the fixed tool of this name, or None."""
        return self._by_name.get(name)

    def shape_of(self, called: Tool | None) -> Shape:
        """Return the shape of a tool's result. A tool that only a toolset has gives plain JSON or text."""
        name = called.name if called else ""
        if name not in self._shapes:
            self._shapes[name] = result_shape(called) if called else Shape(Any, "A result")
        return self._shapes[name]
