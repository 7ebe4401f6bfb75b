"""A desk whose models are chosen by tenant. `KILL_AT` names the point at which its process kills itself."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from backstay import Agent, Happened, Model, ToolContext, tool


@dataclass
class Ticket:
    shop: str
    order: str = ""


def reach(point):
    if os.environ.get("KILL_AT") == point:
        os.kill(os.getpid(), signal.SIGKILL)


def done(what):
    with open("done", "a") as file:
        file.write(what + "\n")


def model_for(run):
    reach(f"the model of {run.agent}")
    key = "-".join(("tenant", "key", "of", run.context.shop))
    return Model("openai-chat:test", base_url=os.environ["OPENAI_BASE_URL"], api_key=key)


@tool
def open_ticket(ctx: ToolContext[Ticket], order: str):
    """Open a ticket."""
    ctx.context.order = order
    done("opened")
    reach("open_ticket")


@open_ticket.reconcile
def is_open(ctx: ToolContext[Ticket], order: str):
    ctx.context.order = order
    return Path("done").exists()


@tool
def refund(ctx: ToolContext[Ticket]):
    """Refund the ticket's order."""
    done(f"refunded {ctx.context.order}")
    reach("refund")


refund.reconcile(lambda: Happened("Refunded"))


def instructions(run):
    reach("the instructions of billing")
    return f"Settle order {run.context.order}."


billing = Agent("billing", model=model_for, instructions=instructions, tools=[refund], context=Ticket)
triage = Agent("triage", model=model_for, instructions="Sort.", tools=[open_ticket], context=Ticket, handoffs=[billing])
