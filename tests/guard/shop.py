"""Tools that note what they did, and short ways to say what a run looks like."""

from backstay import Agent, tool
from backstay.testing import ScriptedModel, call

REFUND = call("refund", order="7", cents=500)


class Shop:
    def __init__(self):
        self.done = done = []

        @tool(effect="read")
        def look(order: str = "7") -> str:
            """Look at an order."""
            done.append(f"look {order}")
            return "shipped"

        @tool
        def note(text: str) -> None:
            """Write a note."""
            done.append(f"note {text}")

        @tool(approval=True, same_call=["order"])
        def refund(order: str, cents: int) -> str:
            """Refund an order."""
            done.append(f"refund {order} {cents}")
            return "refunded"

        @tool(approval=True)
        def shell(command: str, folder: str = ".") -> None:
            """Note a command. Nothing is executed."""
            done.append(command)

        self.tools = [look, note, refund, shell]

    def agent(self, *script, name="support", tools=(), **settings):
        """The script ends with the answer "Done"."""
        return Agent(name, model=ScriptedModel([*script, "Done"]), tools=[self.tools, tools], **settings)


def results(rt, run):
    return [message for message in rt.messages(run.thread) if message.role == "tool"]


def outcomes(rt, run):
    return [result.outcome for result in results(rt, run)]


def approved(rt, run, **how):
    """Approve all that the run waits for, and wait for it again."""
    assert run.approvals, run
    for approval in run.approvals:
        rt.approve(approval.id, **{"by": "ops", **how})
    return rt.wait(run, timeout=30)
