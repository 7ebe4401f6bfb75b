"""A store of format 4, in `store.zip`: the kinds of entry and record that format 3 lacks, and each kind of wait.

`python -m tests.journal.format4.app` makes the file, and `archives` makes `postgres.zip` from it. Once the format is
released, keep both: a new kind needs a new fixture.
"""

import contextlib
import os
import tempfile
import threading
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from unittest import mock

from pydantic import BaseModel

from backstay import (
    BoundPreview,
    Catalog,
    ClientTool,
    ClientTools,
    Deferred,
    Flow,
    Hook,
    Replace,
    Runtime,
    ToolContext,
    Use,
    sleep,
    tool,
    workflow,
)
from backstay.credentials.vault import KEY_VARIABLE, Vault
from backstay.testing import ScriptedModel, call
from tests.journal import archives
from tests.journal.format1.app import ANN, agent, talker
from tests.waiting import until

# No wait in the store may run out while the project lasts.
AGES = timedelta(days=30_000)
ADDRESS = "ann@example.com"
done, clocks = [], {}
entered, released = threading.Event(), threading.Event()


class Verdict(BaseModel):
    paid: bool


@dataclass
class Ticket:
    order: str = ""


@tool
def file_claim(ctx: ToolContext) -> Deferred[Verdict]:
    """File a claim with the carrier."""
    done.append("filed")
    return Deferred(f"key-{ctx.thread}", note="Filed.", timeout=AGES, metadata={"carrier": "post"})


@tool(effect="idempotent")
def note_order(ctx: ToolContext[Ticket], order: str) -> str:
    """Note which order the customer means."""
    ctx.context.order = order
    return "Noted."


@tool(approval=True, aliases=["pay_back"])
def credit(ctx: ToolContext[Ticket]) -> str:
    """Credit the order."""
    done.append(f"credited {ctx.context.order}")
    return "Credited."


@credit.preview
def preview_credit(ctx: ToolContext[Ticket]) -> BoundPreview:
    return BoundPreview(f"Credit order {ctx.context.order}", ctx.context.order)


@tool(approval=True, caller_may_approve=True)
def mail(to: str) -> str:
    """Send the invoice."""
    done.append(f"mailed {to}")
    return f"Sent to {to}."


@tool(approval=True)
def wrap() -> str:
    """Wrap the parcel, for long enough that another message comes."""
    entered.set()
    released.wait(30)
    return "Wrapped."


@tool(effect="read")
def look_up() -> str:
    """Fail unexpectedly."""
    raise KeyError("shelf")


@tool
def book(invoice: str) -> int:
    """Book an invoice."""
    done.append(f"booked {invoice}")
    return 17


def mask(text):
    return Replace(text.replace(ADDRESS, "MAIL_1"))


def restore(arguments):
    return Replace({"to": arguments["to"].replace("MAIL_1", ADDRESS)})


def shout(text):
    return Replace(text.upper())


def allow(text):
    return None


claimer = agent("claimer", call(file_claim), "Paid.", tools=[file_claim])
sleeper = agent("sleeper", call(sleep, seconds=AGES.total_seconds()), "Awake.", tools=[sleep])
guide = agent("guide", call("open_page", path="/orders"), "Opened.", tools=[ClientTools()])
finder = agent("finder", call(look_up), {"paid": False}, tools=[look_up], output=Verdict)
wrapper = agent("wrapper", [call(wrap), call(mail, to="bob")], "Soon.", "Sent.", tools=[wrap, mail])
chatter = agent("chatter", call(mail, to="bob"), "A manager has it.", "Mailed.", tools=[mail])
HOOKS = {"request": mask, "arguments": restore, "output": shout, "prompt": allow, "result": allow}
masked = agent("masked", call(mail, to="MAIL_1"), "Sent.", tools=[mail], hooks=[Hook(*each) for each in HOOKS.items()])
desk = ScriptedModel.for_agents(
    {
        "triage": [[call(note_order, order="7"), call("transfer_to_billing")]],
        "billing": [call(credit), "Done.", "Monday."],
    }
)
billing = agent("billing", tools=[credit], context=Ticket, hooks=[Hook("output", shout)]).replace(model=desk)
triage = agent("triage", tools=[note_order], context=Ticket, handoffs=[billing]).replace(model=desk)
greeter = agent("greeter", "Hello.")


@workflow
async def collect(flow: Flow, invoice: str) -> str:
    began = clocks[flow.info.id] = flow.now().isoformat()
    greeting = await flow.run(greeter, invoice) if flow.patched("greeting") else ""
    number = await flow.call(book, invoice=invoice)
    cents = await flow.wait_for(f"paid:{invoice}", type=int)
    return f"{greeting} {number} {cents} {began}"


@workflow(name="collect")
async def collect_without_a_guard(flow: Flow, invoice: str) -> str:
    return await flow.ask(f"Is {invoice} correct?")


def runtime(store, collector=collect, **settings):
    agents = [claimer, sleeper, guide, chatter, masked, triage, talker, collector]
    return Runtime(store, agents=agents, catalog=Catalog(models={"usual": ScriptedModel(["Hi."])}), **settings)


def begin_waits(rt):
    for name in ("claim", "resolved"):
        rt.run(claimer, "My parcel is lost", run_id=name, thread=name)
    rt.resolve("key-early", {"paid": True})
    rt.run(sleeper, "Wait", run_id="asleep")
    page = ClientTool("open_page", "Open a page.", {"properties": {"path": {"type": "string"}}})
    rt.as_caller(ANN).run(guide, "Show my orders", run_id="client", client_tools=[page])
    rt.run(masked, f"Write to {ADDRESS}", run_id="masked")
    rt.run(triage, "Credit order 7", run_id="handed", thread="desk", context=Ticket())
    for name in ("collecting", "changed"):
        rt.run(collect, name, run_id=name)


def overtake(rt):
    rt.run(chatter, "Mail it", run_id="overtaken", thread="chat", if_busy="overtake")
    rt.run(chatter, "Any news?", thread="chat", if_busy="overtake")
    giving_way = rt.run(wrapper, "Wrap and mail it", thread="parcel", if_busy="overtake")
    for approval in reversed(giving_way.approvals):
        rt.approve(approval, by="ops")
    assert entered.wait(30)
    rt.start(wrapper, "When?", thread="parcel", if_busy="overtake")
    released.set()
    assert rt.wait(giving_way, until="end").output == "Sent."


def replace_token(rt, old, new):
    """Return whether Ann's stored credential was `old`."""

    @tool
    async def swap(vault: Use[Vault]) -> bool:
        """Replace the token."""
        return await vault.swap(ANN, "token", expected=old, value=new)

    with mock.patch.dict(os.environ, {KEY_VARIABLE: "a made-up key for the fixture of format 4"}):
        run = rt.run(agent("keeper", call(swap), "Done.", tools=[swap]), "Swap it")
    return rt.messages(run.thread)[-2].text == "true"


def keep_records(rt):
    assert replace_token(rt, None, "first")
    with mock.patch("traceback.format_exception", traceback.format_exception_only):  # Its frames name the checkout.
        rt.fork(rt.run(finder, "Find it", run_id="raised").id, thread="retried")
    until(rt.operations.tracebacks)
    for instructions in ("Sell.", "Sell lamps."):
        rt.agents.save("shop", instructions=instructions, memory=True, by="ops")
    rt.agents.remove("shop", by="ops")
    rt.schedules.add(talker, "Follow up", at="2999-01-31 09:00", thread="retried", id="reminder")
    rt.run(greeter, "I am Zed", caller="zed")


def cut_off_an_erasure(rt):
    with mock.patch("backstay.engine.deletion.free_pending", side_effect=OSError), contextlib.suppress(OSError):
        rt.erase("zed")


def make(folder):
    store = folder / "agents.db"
    with runtime(store) as rt:
        begin_waits(rt)
        overtake(rt)
        keep_records(rt)
    with runtime(store, collect_without_a_guard) as rt:
        rt.resolve("paid:changed", 100)
        until(lambda: rt.get("changed").reason == "code_changed")
    with Runtime(store, drive="none") as rt:
        rt.resolve("key-resolved", {"paid": True})
        cut_off_an_erasure(rt)
    archives.pack(4, folder, clocks=clocks)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        make(Path(made))
