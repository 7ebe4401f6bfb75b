"""An app for the browser tests of the pages that manage things. It works in the current folder."""

from backstay import Agent, AsyncRuntime, Catalog, Price, SpendLimit, tool
from backstay.testing import ScriptedModel, call


@tool(approval=True)
def pay(cents: int) -> str:
    """Pay someone."""
    return "Paid."


@tool(effect="read")
def look_up(order: int) -> str:
    """Look up an order."""
    return "A teapot."


def script(request):
    return call(pay, cents=5) if request.messages[-1].text == "pay" else "Done."


model = ScriptedModel(script, price=Price(input=3, output=15))
desk = Agent("desk", model=model, tools=[pay])
SETTINGS = {
    "agents": [desk],
    "catalog": Catalog(models={"usual": model}, tools=[pay, look_up]),
    "limits": [SpendLimit(usd=5, per="caller", window="total")],
}


def __getattr__(name):
    """For `--app tests.server.web.office:runtime`."""
    if name != "runtime":
        raise AttributeError(name)
    return AsyncRuntime("store.db", **SETTINGS)
