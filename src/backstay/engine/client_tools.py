"""Tools that a run's caller offers and carries out itself, as a front end does."""

import copy
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import pydantic_core

from backstay.core.agent import Agent
from backstay.core.deferred import DeferredToClient
from backstay.core.endpoint import ToolSpec
from backstay.core.errors import DefinitionError, InvalidInput
from backstay.core.json_schemas import check_value
from backstay.core.messages import storable, stored_json
from backstay.core.names import check_name
from backstay.core.output import SUBMIT
from backstay.core.signature import Arguments
from backstay.core.tool import Happened, Tool
from backstay.core.toolset import OpenToolset, Toolset, ToolsetContext
from backstay.engine import inputs
from backstay.loop.state.pending import WITHDRAW

MAX_CLIENT_TOOLS = 64
MAX_DESCRIPTION = 4000
MAX_SCHEMA = 20_000
MAX_SCHEMA_DEPTH = 16
_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_RUNTIME_TOOLS = (SUBMIT, WITHDRAW, "recall", "recall_history")


@dataclass(frozen=True)
class ClientTool:
    """A tool for `client_tools=`. `schema` is the JSON schema of its arguments, and by default it takes none."""

    name: str
    description: str
    schema: Mapping[str, Any] | None = field(default=None, hash=False)


class ClientTools(Toolset):
    """Put it among an agent's tools to let each run's caller offer tools of their own, with `client_tools=`.

    A call of one is a write. It waits, as a `ClientWait`, until that caller gives its result to `Runtime.resolve`.

    Args:
        timeout: A `timedelta` or seconds, after which a call without a result is interrupted. The default is never.
    """

    def __init__(self, *, timeout: timedelta | float | None = None) -> None:
        try:
            waiting = DeferredToClient(timeout=timeout)
        except InvalidInput as error:
            raise DefinitionError(f"ClientTools: {error}") from None

        async def hand_over() -> DeferredToClient:
            return waiting

        self._blank = Tool(hand_over, description="A client's tool.")
        # The client learns of a call only once its wait is committed, so a crash before that leaves nothing in doubt.
        self._blank.reconcile(lambda: Happened(waiting))

    async def open(self, context: ToolsetContext, /) -> OpenToolset:
        """Return the tools that the run was started with.

        :meta private:
        """
        opened = OpenToolset()
        opened.tools = [self._tool(spec) for spec in context.client_tools]
        return opened

    def _tool(self, spec: ToolSpec) -> Tool:
        tool = copy.copy(self._blank)
        tool.name, tool.description, tool.spec = spec.name, spec.description, spec
        tool.parameters = _ClientArguments(spec.schema)
        return tool


class _ClientArguments(Arguments):
    """Checks arguments against the outline of a client's schema."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = schema

    @functools.cached_property
    def _outline(self) -> dict[str, Any]:
        return _outline_of(self.schema)

    def parse(self, text: str, pinned: str = "") -> dict[str, Any]:
        given: dict[str, Any] = pydantic_core.from_json(text.strip() or "{}", allow_inf_nan=False)
        check_value(self._outline, given)
        return given

    def pin(self, text: str, pinned: str = "") -> str:
        self.parse(text)
        return ""


def checked_client_tools(
    team: Sequence[Agent], given: Iterable[ClientTool | Mapping[str, Any]]
) -> tuple[ToolSpec, ...]:
    """Return a run's client tools as they are stored. Raise `InvalidInput` if one is unfit, or would shadow a tool.

    `team` is the run's agent, and then those that it can hand off to. Each that has `ClientTools` is offered them.
    """
    agent = team[0]
    tools = inputs.listed(given, MAX_CLIENT_TOOLS + 1)
    if tools and not any(isinstance(each, ClientTools) for member in team for each in member.toolsets):
        raise InvalidInput(
            f"Agent {agent.name!r} takes no client tools. To allow them, add ClientTools() to its tools."
        )
    if len(tools) > MAX_CLIENT_TOOLS:
        raise InvalidInput(f"There are too many client tools; the limit is {MAX_CLIENT_TOOLS}. Offer fewer.")
    specs: dict[str, ToolSpec] = {}
    for spec in map(_spec, tools):
        owner = next((member for member in team if member.find_tool(spec.name)), None)
        if spec.name in specs or spec.name in _RUNTIME_TOOLS or owner:
            name = (owner or agent).name
            raise InvalidInput(f"Agent {name!r} already has a tool named {spec.name!r}. Rename the client's.")
        specs[spec.name] = spec
    return tuple(specs.values())


def _spec(given: object) -> ToolSpec:
    if isinstance(given, Mapping) and {"name", "description"} <= given.keys() <= {"name", "description", "schema"}:
        given = ClientTool(**given)
    if not isinstance(given, ClientTool):
        raise InvalidInput(f"A client tool has a name, a description and perhaps a schema, unlike {given!r:.80}.")
    try:
        check_name("a client tool", given.name)
    except DefinitionError as error:
        raise InvalidInput(str(error)[-400:]) from None
    label = f"client tool {given.name!r}"
    if not (isinstance(given.description, str) and len(given.description) <= MAX_DESCRIPTION):
        raise InvalidInput(f"The description of {label} must be a string of at most {MAX_DESCRIPTION:,} characters.")
    schema = json.loads(stored_json(f"The schema of {label}", given.schema or {}, MAX_SCHEMA))
    try:
        if not isinstance(schema, dict) or schema.setdefault("type", "object") != "object":
            raise ValueError("it must describe an object")
        properties = schema.setdefault("properties", {})
        if not (isinstance(properties, dict) and all(isinstance(each, dict) for each in properties.values())):
            raise ValueError("each of its properties must be a schema")
        _outline_of(schema)
    except ValueError as error:
        raise InvalidInput(f"The schema of {label} is invalid: {error}.") from None
    return ToolSpec(given.name, storable(given.description.strip() or given.name), schema)


def _outline_of(schema: object, depth: int = 0) -> dict[str, Any]:
    """Return only the keywords that are quick to check. A caller's patterns or references could hold up the process."""
    if depth > MAX_SCHEMA_DEPTH:
        raise ValueError(f"it is nested more than {MAX_SCHEMA_DEPTH} deep")
    if not isinstance(schema, dict):
        return {}
    outline = {key: schema[key] for key in ("type", "enum", "required") if key in schema}
    _check_keywords(outline)
    if isinstance(properties := schema.get("properties"), dict):
        outline["properties"] = {name: _outline_of(each, depth + 1) for name, each in properties.items()}
    if "items" in schema and "prefixItems" not in schema:
        outline["items"] = _outline_of(schema["items"], depth + 1)
    return outline


def _check_keywords(outline: dict[str, Any]) -> None:
    """Raise `ValueError` if one is malformed. The metaschema would take seconds for one large tool."""
    kinds = outline.get("type", "object")
    if not kinds or not all(each in _TYPES for each in (kinds if isinstance(kinds, list) else [kinds])):
        raise ValueError(f"a type is one or more of {', '.join(_TYPES)}, not {kinds!r:.80}")
    if not isinstance(outline.get("enum", []), list):
        raise ValueError("an enum must be a list")
    required = outline.get("required", [])
    if not (isinstance(required, list) and all(isinstance(each, str) for each in required)):
        raise ValueError("required must be a list of names")
