"""Routes for feedback, skills, their versions, and proposals to change them."""

from typing import Annotated

from pydantic import Field, Strict

from backstay.learning import Outcome, Proposal, SkillInfo, Version
from backstay.server.dependencies import Id, View
from backstay.server.routing import Count, Name, Page, Paging, RequestBody, Routes
from backstay.types import Stage

route = Routes("learning")


class Feedback(RequestBody):
    score: Annotated[float, Field(ge=0, le=1)] | None = None
    correction: str | None = None


class SkillText(RequestBody):
    """`text` is a whole SKILL.md. With `replaces`, it is saved only if that is still the skill's digest.

    For a new skill, the digest is "".
    """

    text: str
    replaces: str | None = None


class Rollback(RequestBody):
    """`to` is a version's `number` if it is an integer, and its name if it is a string.

    By default it is the one before the current. `replaces` is as when a skill is saved.
    """

    to: Annotated[Count, Strict()] | Name | None = None
    replaces: str | None = None


class Rejection(RequestBody):
    reason: str = ""


@route("POST /runs/{run}/feedback")
async def give_feedback(rt: View, run: Id, body: Feedback) -> Outcome:
    return await rt.feedback(run, score=body.score, correction=body.correction)


@route("GET /runs/{run}/feedback")
async def get_feedback(rt: View, run: Id) -> Outcome:
    return await rt.learning.outcome(run) or Outcome(run, None, "", "", {})


@route("GET /skills")
async def list_skills(rt: View, page: Paging, removed: bool = False) -> Page[SkillInfo]:
    return page.within(await rt.skills.list(removed=removed))


@route("GET /skills/{skill}")
async def get_skill(rt: View, skill: Id) -> SkillInfo:
    return await rt.skills.get(skill)


@route("PUT /skills/{skill}")
async def save_skill(rt: View, skill: Id, body: SkillText) -> SkillInfo:
    return await rt.skills.save(skill, body.text, replaces=body.replaces)


@route("DELETE /skills/{skill}")
async def remove_skill(rt: View, skill: Id) -> None:
    await rt.skills.remove(skill)


@route("GET /skills/{skill}/versions")
async def list_versions(rt: View, skill: Id, page: Paging) -> Page[Version]:
    """List a skill's versions, newest first, each with its diff from the one before."""
    return page.within(await rt.learning.versions(skill))


@route("POST /skills/{skill}/rollback")
async def roll_back(rt: View, skill: Id, body: Rollback | None = None) -> Version:
    return await rt.learning.rollback(skill, **dict(body or Rollback()))


@route("GET /proposals")
async def list_proposals(
    rt: View, page: Paging, status: Stage | None = None, skill: str | None = None
) -> Page[Proposal]:
    """List proposals, newest first. Those with the status "waiting" need a person's review."""
    return page.of(await rt.learning.proposals(status=status, skill=skill, limit=page.limit + 1, before=page.cursor))


@route("GET /proposals/{proposal}")
async def get_proposal(rt: View, proposal: Id) -> Proposal:
    return await rt.learning.proposal(proposal)


@route("POST /proposals/{proposal}/accept")
async def accept_proposal(rt: View, proposal: Id) -> Proposal:
    return await rt.learning.accept(proposal)


@route("POST /proposals/{proposal}/reject")
async def reject_proposal(rt: View, proposal: Id, body: Rejection | None = None) -> Proposal:
    return await rt.learning.reject(proposal, reason=body.reason if body else "")
