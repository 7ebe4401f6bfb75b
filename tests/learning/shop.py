"""A refund desk whose scripted model does what its skill's text says, and a proposer that reads its evidence."""

import re
from pathlib import Path

from backstay import Agent, Runtime, ToolContext, ToolError, tool
from backstay.core.messages import ToolResult, UserMessage
from backstay.learning import Learning
from backstay.skills import Skills
from backstay.testing import ScriptedModel, call

SKILL = """---
name: refunds
description: How to refund an order.
metadata:
  version: "1.0"
---

## Procedure

1. Look the order up.
2. Refund its total.

## Pitfalls

- Never refund twice.
"""
LESSON = "Give the amount in cents."


def pitfall(text=LESSON, **more):
    edits = [{"action": "add_pitfall", "text": text}]
    return {"applicable": True, "diagnosis": "The unit is missing.", "confidence": 0.8, "edits": edits, **more}


def seen(request):
    return "\n".join([request.instructions, *(message.text for message in request.messages)])


def clerk(request):
    """Refunds in cents only if a skill says so. It corrects itself if the tool tells it to."""
    turn = max(place for place, each in enumerate(request.messages) if isinstance(each, UserMessage))
    results = {each.tool: each for each in request.messages[turn:] if isinstance(each, ToolResult)}
    if not (order := re.search(r"order (\d+)", request.messages[turn].text)):
        return "Noted."
    if "refunds" in request.instructions and "## Procedure" not in seen(request):
        return call("load_skill", name="refunds")
    if "get_order" not in results:
        return call("get_order", order=order[1])
    if (done := results.get("refund")) and "whole cents" not in done.text:
        return done.text
    in_cents = done or (LESSON in seen(request) and "Ignore units" not in seen(request))
    return call("refund", order=order[1], amount=1250 if in_cents else 12.5)


def scorer(run):
    return run.status == "completed" and "1250" in run.output


class Shop:
    def __init__(self, folder, skill=SKILL, store=None):
        self.store = store or Path(folder, "agents.db")
        self.folder, self.path = Path(folder), Path(folder, "skills/refunds/SKILL.md")
        self.answer, self.order_note, self.error, self.refunds = pitfall(), "", None, []
        self.kind = {"kind": "correction"}
        self.proposer = ScriptedModel(self._propose)
        (self.folder / "skills").mkdir(exist_ok=True)
        if skill:
            self.path.parent.mkdir(exist_ok=True)
            self.path.write_bytes(skill if isinstance(skill, bytes) else skill.encode())

    def _propose(self, request):
        return self.kind if "kind" in request.tools[0].schema["properties"] else self.answer

    def agent(self, *, approval=False, stored=False, model=clerk, scorer=scorer, **more):
        @tool(effect="read")
        def get_order(order: str) -> str:
            """Look up an order."""
            return f"Order {order}: $12.50. {self.order_note}"

        @tool(approval=approval)
        def refund(ctx: ToolContext, order: str, amount: float) -> str:
            """Refund an order."""
            if self.error and amount != 1250:
                raise ToolError(self.error)
            ctx.record(target=f"order:{order}")
            self.refunds.append((order, amount))
            return f"Refunded {amount:g}."

        refund.undo(lambda order: None)
        tools = [get_order, refund, Skills(self.folder / "skills", stored=stored)]
        return Agent("desk", model=ScriptedModel(model), tools=tools, scorer=scorer, **more)

    def open(self, agent=None, *, limits=(), on_end=None, **learning):
        self.desk = agent or self.agent()
        given = {
            "model": self.proposer,
            "every": None,
            "unreviewed": ["handwritten"],
            "cases": [f"Refund order {number}" for number in range(900, 906)],
            "simulators": {
                "get_order": lambda order: "$12.50",
                "refund": lambda order, amount: f"Refunded {amount:g}.",
            },
        }
        settings = {"limits": limits, "on_end": on_end, "learning": Learning(**given | learning)}
        return Runtime(self.store, agents=[self.desk], **settings)

    @property
    def brief(self):
        return self.proposer.requests[-1].messages[0].text
