"""Routes for agents, for what they may be made of, and for their schedules."""

from typing import Any

from fastapi import Request

from backstay.schedules import Schedule
from backstay.server.dependencies import Id, State, View
from backstay.server.routing import Count, Name, NewBudget, Page, Paging, RequestBody, Routes
from backstay.types import AgentChange, AgentInfo, Choices, Missed, Mode

route = Routes("agents")


class NewAgent(RequestBody):
    """`model`, `tools` and `skills` are names out of the catalog.

    With `replaces`, it is saved only if that is still the agent's version. For a new agent that is 0.
    """

    instructions: str = ""
    model: Name | None = None
    tools: tuple[Name, ...] = ()
    skills: tuple[Name, ...] = ()
    approval: Mode = "declared"
    budget: NewBudget | None = None
    description: str = ""
    memory: bool = False
    replaces: Count | None = None


class NewSchedule(RequestBody):
    """Give either `cron` or `at`. A known `id` replaces that schedule.

    With `replaces` it is an edit, which is saved only if that is still the schedule's digest.
    """

    agent: Name
    prompt: str
    cron: Name | None = None
    at: Name | None = None
    tz: Name = "UTC"
    id: Name | None = None
    thread: Name | None = None
    missed: Missed = "once"
    context: Any = None
    replaces: Name | None = None


@route("GET /agents")
async def list_agents(rt: View, page: Paging, removed: bool = False) -> Page[AgentInfo]:
    return page.within(await rt.agents.list(removed=removed))


@route("GET /agents/{agent}")
async def get_agent(rt: View, agent: Id) -> AgentInfo:
    return await rt.agents.get(agent)


@route("GET /agents/{agent}/versions")
async def list_agent_versions(rt: View, agent: Id, page: Paging) -> Page[AgentChange]:
    """List a stored agent's history, newest first. A removed agent still has one."""
    return page.within(await rt.agents.history(agent))


@route("PUT /agents/{agent}")
async def save_agent(rt: View, agent: Id, body: NewAgent) -> AgentInfo:
    """Make an agent, or its next version. A run keeps the version that it started with."""
    budget = body.budget.budget() if body.budget else None
    return await rt.agents.save(agent, budget=budget, **body.model_dump(exclude={"budget"}))


@route("DELETE /agents/{agent}")
async def remove_agent(rt: View, agent: Id) -> None:
    await rt.agents.remove(agent)


@route("GET /catalog")
async def get_catalog(rt: View) -> Choices:
    return await rt.agents.choices()


@route("GET /schedules")
async def list_schedules(rt: View, page: Paging) -> Page[Schedule]:
    return page.of(await rt.schedules.list(limit=page.limit + 1, before=page.cursor))


@route("POST /schedules", 201)
async def add_schedule(request: Request, rt: View, state: State, body: NewSchedule) -> Schedule:
    rt.require_role("member", "make schedules")  # A viewer must not reach the host's context function.
    context = await state.context_for(request.state.caller, body.agent, body.context)
    return await rt.schedules.add(**dict(body, context=context))


@route("GET /schedules/{schedule}")
async def get_schedule(rt: View, schedule: Id) -> Schedule:
    return await rt.schedules.get(schedule)


@route("DELETE /schedules/{schedule}")
async def remove_schedule(rt: View, schedule: Id) -> None:
    await rt.schedules.remove(schedule)


@route("POST /schedules/{schedule}/pause")
async def pause_schedule(rt: View, schedule: Id) -> Schedule:
    return await rt.schedules.pause(schedule)


@route("POST /schedules/{schedule}/resume")
async def resume_schedule(rt: View, schedule: Id) -> Schedule:
    return await rt.schedules.resume(schedule)
