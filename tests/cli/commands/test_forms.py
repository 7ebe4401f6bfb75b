"""An MCP server's form, filled in at a terminal."""

from pathlib import Path

import pytest

from tests.cli.conftest import ended

SERVER = """
from typing import Annotated

from mcp.server.mcpserver import Elicit, MCPServer, Resolve
from pydantic import BaseModel, Field


class Booking(BaseModel):
    guest: str
    seats: int = Field(le=8)
    outside: bool = False


def details():
    return Elicit("Who is coming?", Booking)


server = MCPServer("tables")


@server.tool()
def book(booking: Annotated[Booking, Resolve(details)]) -> str:
    return f"{booking.guest} has {booking.seats} seats, outside: {booking.outside}"


server.run()
"""
APP = """
import sys

from backstay import Agent
from backstay.integrations.mcp import McpServer
from backstay.testing import ScriptedModel, call

model = ScriptedModel([call("s__book"), lambda request: request.messages[-1].text])
agent = Agent("host", model=model, tools=[McpServer("s", command=[sys.executable, "tables.py"])])
"""


@pytest.mark.long
def test_only_the_field_that_does_not_fit_is_asked_again(terminal):
    Path("tables.py").write_text(SERVER)
    Path("booking.py").write_text(APP)
    child = terminal("run", "--app", "booking:agent", "A table, please")
    for question, answer in [
        ("Go ahead.*ater: ", "y"),
        ("guest: ", ""),
        ("needs a value.*guest: ", "Ann"),
        (r"seats \(integer\): ", "9"),
        (r"maximum of 8.*seats \(integer\): ", "two"),
        (r"'two' is not.*seats \(integer\): ", "2"),
        (r"outside .*\): ", ""),
    ]:
        child.expect(question)
        child.sendline(answer)
    assert ended(child) == 0 and "Ann has 2 seats, outside: False" in child.before
