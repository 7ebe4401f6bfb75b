"""A store of format 3, in `store.zip`: a backup with the kinds of entry and record that format 2 lacks.

The code of commit dbd8fb6 made it. `postgres.zip` is the same store as that code keeps it in PostgreSQL.
"""

import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from pydantic import Field

from backstay import Budget, Rule, Rules, Runtime, SpendLimit, tool
from backstay.testing import call
from tests.journal import archives
from tests.journal.format1 import app as first

POLICY = Rules(Rule("ask", tool="ship"))
shipped = []


@tool
def ship(order: int, label: str = Field(default_factory=lambda: uuid.uuid4().hex)) -> str:
    """Ship an order."""
    shipped.append(label)
    return "shipped"


shipper = first.agent("shipper", call(ship, order=7), "Shipped.", tools=[ship])


def runtime(store, **settings):
    return Runtime(store, agents=[shipper, first.boss, first.talker], **settings)


def fill(rt):
    @tool
    def consult() -> str:
        """Ask another agent."""
        return rt.run(first.talker, "Advise", run_id="inner").status

    rt.run(first.agent("outer", call(consult), "Advised.", tools=[consult]), "Ask", run_id="outer")
    rt.run(first.talker, "Stop", run_id="rebound", budget=Budget(steps=0))
    overruled = rt.run(first.boss, "Refund order 7", run_id="overruled")
    rt.send(overruled, "Leave it")
    rt.wait(overruled)
    ahead = rt.run(shipper, "Ship order 7", thread="busy")
    rt.cancel(rt.start(first.talker, "Use the other address", thread="busy"))
    rt.cancel(ahead)
    rt.run(first.talker, "Hello", thread="busy")
    rt.users.add("bob")
    rt.users.revoke("bob")
    rt.run(shipper, "Ship order 7", run_id="waiting", caller=first.ANN)


def make(folder):
    original, store = folder / "original.db", folder / "agents.db"
    with runtime(original, policy=POLICY, limits=[SpendLimit(usd=5)]) as rt:
        fill(rt)
        (approval,) = rt.approvals()
    with runtime(original) as rt:
        rt.resume("rebound", budget=Budget(steps=5), rebind=True)
    subprocess.run([sys.executable, "-m", "backstay", "backup", store, "--store", original], check=True)
    archives.pack(3, folder, label=approval.arguments["label"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        make(Path(made))
