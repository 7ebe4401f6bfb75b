"""The tools through which a model hands its conversation to another agent."""

import copy
import functools

from backstay.core.endpoint import ToolSpec
from backstay.core.errors import DefinitionError
from backstay.core.messages import storable
from backstay.core.names import check_name
from backstay.core.tool import Tool

_PREFIX = "transfer_to_"
# The name of the tool must be one that every provider accepts.
MAX_TARGET_NAME = 64 - len(_PREFIX)


def transfer_tool(target: str, description: str = "") -> Tool:
    """Return the tool that hands the conversation to the agent of this name, which has that description."""
    check_name("an agent", target)
    if len(target) > MAX_TARGET_NAME:
        raise DefinitionError(f"An agent that takes handoffs needs a name of at most {MAX_TARGET_NAME} characters.")
    tool = copy.copy(_blank())
    tool.name = _PREFIX + target
    tool.description = f"Hand this conversation to the {target} agent, which goes on in your place. {description}"
    tool.description = storable(tool.description.strip())
    tool.spec = ToolSpec(tool.name, tool.description, tool.schema)
    tool.handoff = target
    return tool


@functools.cache
def _blank() -> Tool:
    """Return what all these tools share. Making a schema is slow, and they are made whenever a run is driven."""

    def transfer() -> None:
        raise DefinitionError("Only a model can make a handoff. Give the agent handoffs=[...].")

    tool = Tool(transfer, description="Hand over.", effect="read")
    tool.overlaps = False
    tool.confined_to = "definition"
    return tool
