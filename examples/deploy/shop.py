"""The app that the server and the workers of `compose.yaml` load. A script plays the model, so no key is needed."""

from backstay import Agent, Runtime, tool
from backstay.testing import ScriptedModel, call


@tool(approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."


def reply(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else call(refund, order=7)


support = Agent("support", model=ScriptedModel(reply), tools=[refund])

# The store comes from BACKSTAY_STORE. With drive="none" the server only answers requests, and workers drive the runs.
runtime = Runtime(agents=[support], drive="none")
