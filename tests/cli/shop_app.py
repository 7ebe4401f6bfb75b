"""A user's app, which the tests copy into their project as shop.py."""

import os
import time
from pathlib import Path

from pydantic import BaseModel

from backstay import Agent, AsyncRuntime, Catalog, Model, Price, Rule, Rules, Runtime, Use, ask_user, tool


def log(name, line):
    with open(name, "a") as file:
        print(line, file=file)


class Till:
    name = "till"


@tool(approval=True)
def refund(cents: int, till: Use[Till], memo: str = "") -> str:
    """Refund."""
    log("refunds", f"{cents} {till.name}")
    return "refunded"


@refund.undo
def charge_again(cents: int, till: Use[Till]):
    log("refunds", f"-{cents} {till.name}")


def jot(text: str) -> str:
    """Write a note."""
    print("the tool's own print")
    log("notes", text)
    return f"noted {text}"


@tool(on_interrupt="ask")
def ship() -> str:
    """Ship, slowly."""
    log("shipped", "once")
    while not Path("go").exists():
        time.sleep(0.01)
    return "shipped"


class Verdict(BaseModel):
    score: int


URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:9")
MODEL = Model("openai-chat:own", base_url=URL, api_key="own-key", price=Price(input=1, output=2))
clerk = Agent("clerk", model=MODEL, tools=[refund, jot, ship, ask_user])
careful = Agent("careful", model=MODEL, tools=[jot], approval="writes")
judge = Agent("judge", model=MODEL, output=Verdict)
agents = [careful, judge]
resources = {Till: lambda run: Till()}
rt = Runtime(agents=[clerk], resources=resources, on_end=lambda run: log("ended", run.id))
catalog = Catalog(models={"own": MODEL}, tools=[refund, jot, ship])
studio = Runtime("studio.db", resources=resources, catalog=catalog)
rules = Rules(Rule("deny", tool="jot", reason="no notes"), Rule("ask", tool="refund", approvers="boss"))
ruled = AsyncRuntime("ruled.db", agents=[clerk], resources=resources, policy=rules)
