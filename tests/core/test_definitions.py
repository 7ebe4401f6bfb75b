import functools
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
import pytest

from backstay import Agent, Budget, Caller, DefinitionError, Image, InvalidInput, Runtime, ToolContext, Use, tool
from backstay.testing import call
from tests.engine.stage import scripted


class Shop:
    def refund(self, order: str):
        """Refund an order."""


def look(order: str):
    """Look an order up."""


def google(order: str):
    """Find it.

    Args:
        order: Its number.
    """


def numpy(order: str):
    """Find it.

    Parameters
    ----------
    order : str
        Its number.
    """


def sphinx(order: str):
    """Find it.

    :param order: Its number.
    """


def needs_shop(shop: Use[Shop]):
    """Use the shop."""


def described(function, **settings):
    return tool(**{"name": "t", "description": "A tool.", **settings})(function)


def takes(annotation):
    def function(value):
        pass

    function.__annotations__ = {"value": annotation}
    return described(function)


@pytest.mark.parametrize("function", [google, numpy, sphinx])
def test_descriptions_come_from_the_docstring(function):
    made = tool(function)
    assert (made.name, made.description, made.effect) == (function.__name__, "Find it.", "write")
    assert made.schema["properties"] == {"order": {"type": "string", "description": "Its number."}}


def test_the_schema_holds_only_what_the_model_fills():
    @dataclass
    class Line:
        sku: str

    @tool
    def order(
        ctx: ToolContext,
        shop: Use[Shop],
        lines: "list[Line]",
        schema: Literal["a", "b"],
        count: Annotated[int, pydantic.Field(ge=1)] = 1,
        note: str = pydantic.Field("", description="For the packer."),
    ):
        """Order."""

    properties = order.schema["properties"]
    assert list(properties) == ["lines", "schema", "count", "note"]
    assert order.schema["required"] == ["lines", "schema"]
    assert order.schema["$defs"]["Line"]["required"] == ["sku"]
    assert (properties["count"]["minimum"], properties["note"]["description"]) == (1, "For the packer.")


def test_a_tool_can_still_be_called_as_a_function():
    assert described(lambda x: x + 1)(2) == 3


def test_functions_methods_partials_agents_and_collections_are_tools():
    tools = [look, (Shop().refund, [functools.partial(google, order="7")]), scripted(name="expert")]
    assert [each.name for each in scripted(tools=tools).tools] == ["look", "refund", "google", "expert"]


MISTAKES = {
    "cannot name an agent": lambda: Agent("two words", model="openai:m"),
    "cannot name a tool": lambda: tool(lambda: None),
    "at most 64": lambda: described(look, name="x" * 65),
    "no description": lambda: described(look, description=" "),
    "description": lambda: described(look, description=5),
    "two tools named 'look'": lambda: scripted(tools=[look, look]),
    "two tools named 'submit_answer'": lambda: scripted(tools=[described(look, name="submit_answer")], output=int),
    "Two agents are named": lambda: Runtime(agents=[scripted(), scripted()]),
    "is no tool": lambda: scripted(tools=["look"]),
    "effect must be one of": lambda: described(look, effect="readonly"),
    "timeout must be": lambda: described(look, timeout=0),
    "Did you mean 'order'": lambda: described(look, same_call=["orde"]),
    "same_call": lambda: described(look, same_call=5),
    "by position only": lambda: described(lambda *values: None),
    "takes self": lambda: tool(Shop.refund),
    "is a generator": lambda: described(lambda: (yield)),
    "cannot be described as JSON": lambda: takes(Shop),
    "cannot be resolved": lambda: takes("Missing"),
    "always provided": lambda: takes(Use[Shop] | None),
    "no argument of the tool": lambda: tool(look).reconcile(lambda customer: None),
    "The output of agent": lambda: scripted(output=Shop),
    "The context of agent": lambda: scripted(context=Shop),
    "instructions must be text": lambda: scripted(instructions=["Hi"]),
    "must be a Budget": lambda: scripted(budget=0.5),
    "whole number": lambda: Budget(steps=1.5),
    "zero or more": lambda: Budget(tool_calls=-1),
    "function of the run": lambda: Runtime(resources={Shop: Shop()}),
    "resources": lambda: Runtime(resources=[Shop]),
    "drive must be one of": lambda: Runtime(drive="some"),
    "max_concurrent_runs": lambda: Runtime(max_concurrent_runs=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_fails_at_definition(message):
    with pytest.raises(DefinitionError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (scripted(tools=[needs_shop]), "uses Shop, which has no provider"),
        (scripted(tools=[scripted(name="below", tools=[needs_shop])]), "uses Shop, which has no provider"),
        (Agent("a", model="antropic:claude"), "anthropic"),
        (Agent("a", model=[]), "at least one"),
    ],
)
def test_an_agent_that_cannot_run_fails_at_open_or_at_start(store, agent, message):
    with pytest.raises(DefinitionError, match=message), Runtime(store, agents=[agent]):
        pass
    with Runtime(store) as rt:
        with pytest.raises(DefinitionError, match=message):
            rt.start(agent, "Go")
        assert rt.runs() == []


def traced(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("wrap", [tool(name="look"), traced, functools.partial], ids=["renamed", "traced", "partial"])
def test_wrapping_a_tool_never_drops_its_approval(store, wrap):
    try:
        agent = scripted(call("look", order="7"), "Done", tools=[wrap(tool(approval=True)(look))])
    except DefinitionError as error:
        assert "@tool" in str(error)
    else:
        with Runtime(store) as rt:
            assert rt.run(agent, "Go").status == "waiting"


def test_a_later_budget_overrides_only_the_fields_it_gives():
    assert Budget(steps=5, usd=1) | Budget(steps=9) == Budget(steps=9, usd=1)


def test_an_image_knows_its_type_and_its_limit():
    assert Image(b"\xff\xd8\xff" + bytes(20 * 2**20 - 3)).media_type == "image/jpeg"
    for data, message in [(b"GIF8" + bytes(20 * 2**20), "20 MiB"), (b"%PDF", "not PNG"), ("a.png", "takes bytes")]:
        with pytest.raises(InvalidInput, match=message):
            Image(data)


def test_one_role_may_be_given_as_a_string():
    assert Caller("ann", roles="admin").roles == ("admin",)


def test_a_copy_of_an_agent_differs_only_in_what_was_replaced():
    agent = Agent("clerk", model="openai:a", tools=(each for each in [look]), budget=Budget(steps=3), output=int)
    copy = agent.replace(model="openai:b").replace(name="other")
    assert (copy.name, copy.model, copy.budget, copy.output) == ("other", "openai:b", Budget(steps=3), int)
    assert list(copy.tools_by_name) == ["look"]
    assert (agent.name, agent.model) == ("clerk", "openai:a")
    assert agent.replace(tools=[]).tools == ()


def test_a_copy_of_an_agent_is_checked_like_a_new_one():
    agent = Agent("clerk", model="openai:a")
    with pytest.raises(DefinitionError, match="no setting 'modle'"):
        agent.replace(modle="openai:b")
    with pytest.raises(DefinitionError, match="approval"):
        agent.replace(approval="sometimes")
