"""The agent's plan: a checklist that the user sees, and that is pinned so that no compaction loses it."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from backstay import ToolContext, ToolError, tool

MAX_CHARACTERS = 1900
MARKS = {"todo": "[ ]", "doing": "[>]", "done": "[x]"}


class Step(BaseModel):
    text: Annotated[str, Field(min_length=1)]
    status: Literal["todo", "doing", "done"] = "todo"


@tool(effect="read")
async def update_plan(ctx: ToolContext, steps: list[Step]) -> str:
    """Set the plan that the user sees, for work of several steps. Give every step each time, and keep it up to date."""
    checklist = "\n".join(f"{MARKS[step.status]} {' '.join(step.text.split())}" for step in steps)
    if len(checklist) > MAX_CHARACTERS:
        raise ToolError(f"The plan is over {MAX_CHARACTERS:,} characters, so it was not changed. Write shorter steps.")
    ctx.pin("plan", f"Your plan:\n{checklist}" if steps else None)
    return checklist or "There is no plan now."


update_plan.confined_to = "definition"
update_plan.overlaps = False
