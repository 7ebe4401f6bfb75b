"""Routes by which an admin manages the users of their tenant."""

from typing import Annotated

from fastapi import Depends
from pydantic import Field

from backstay import AsyncRuntime, Caller, NotAllowed
from backstay.server.dependencies import Id, State, View
from backstay.server.routing import Name, Page, Paging, RequestBody, Routes

route = Routes("users")
Roles = Annotated[tuple[Name, ...], Field(max_length=100)]


class NewUser(RequestBody):
    name: Name
    roles: Roles = ("member",)


class NewRoles(RequestBody):
    """`replaces` has the roles that the user had when this change began. It is refused if they have changed since."""

    roles: Roles
    replaces: Annotated[Roles, Field(min_length=1)]


async def _view_with_users(rt: View, state: State) -> AsyncRuntime:
    if state.authenticate:
        raise NotAllowed("People sign in to the site that this is part of, so its users are managed there.")
    return rt


Managing = Annotated[AsyncRuntime, Depends(_view_with_users)]


@route("GET /users")
async def list_users(rt: Managing, page: Paging) -> Page[Caller]:
    return page.within(await rt.users.list())


@route("POST /users", 201)
async def add_user(rt: Managing, body: NewUser) -> Caller:
    """Add a user, who can sign in once they have a link."""
    return await rt.users.save(body.name, body.roles, replaces=())


@route("PATCH /users/{user}")
async def change_roles(rt: Managing, user: Id, body: NewRoles) -> Caller:
    return await rt.users.save(user, body.roles, replaces=body.replaces)


@route("POST /users/{user}/link", 201)
async def make_link(rt: Managing, user: Id) -> dict[str, str]:
    """Make a `code` that signs one browser in at `/v1/sign-in?code=`, once and within a day."""
    return {"code": await rt.users.link(user)}


@route("DELETE /users/{user}")
async def revoke_user(rt: Managing, user: Id) -> None:
    await rt.users.revoke(user)
