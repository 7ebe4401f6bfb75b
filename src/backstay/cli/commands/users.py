"""The commands under `backstay users`, which say who may use the server."""

from typing import Annotated

from backstay.cli import apps
from backstay.cli.console import note
from backstay.cli.options import Common, argument, option

Name = Annotated[str, argument("The user's name, which is their id as a caller.")]
Tenant = Annotated[str | None, option("NAME", "The user's tenant, if the store has tenants.")]
Roles = Annotated[list[str] | None, option("ROLE", "viewer, member (unless set), approver or admin. Repeatable.")]


def add(common: Common, name: Name, tenant: Tenant = None, role: Roles = None) -> None:
    """Add a user and print their token. For one who exists, it makes another token, and --role replaces their roles."""
    roles = [part.strip() for each in role for part in each.split(",")] if role else None
    with apps.open_runtime(apps.load(common), drive="none", agents={}, callbacks={}) as rt:
        token = rt.users.add(name, tenant=tenant, roles=roles)
        user = next(each for each in rt.users.list() if (each.id, each.tenant) == (name, tenant))
    if not common.json:
        note(f"The token of {name} ({', '.join(user.roles)}). It is not stored, and cannot be shown again.")
    common.print_result({"id": user.id, "tenant": user.tenant, "roles": user.roles, "token": token}, token, exact=True)


def link(
    common: Common,
    name: Name,
    tenant: Tenant = None,
    url: Annotated[
        str, option("URL", "Where the server is; http://127.0.0.1:8000 unless set.")
    ] = "http://127.0.0.1:8000",
) -> None:
    """Print a link that signs one browser in as a user, once and within a day."""
    with apps.open_idle(apps.load(common)) as rt:
        address = f"{url.rstrip('/')}/v1/sign-in?code={rt.users.link(name, tenant=tenant)}"
    common.print_result({"link": address}, address, exact=True)


def list_(common: Common) -> None:
    """List the users."""
    with apps.open_idle(apps.load(common)) as rt:
        users = rt.users.list()
    rows = ((each.id, each.tenant or "", ", ".join(each.roles)) for each in users)
    if_empty = f"There are no users. Add one with: {common.command('users', 'add', 'NAME')}"
    common.print_list(users, ("USER", "TENANT", "ROLES"), rows, if_empty)


def revoke(common: Common, name: Name, tenant: Tenant = None) -> None:
    """Remove a user, with their tokens and browser sessions. A running server refuses their next request."""
    with apps.open_idle(apps.load(common)) as rt:
        rt.users.revoke(name, tenant=tenant)
    common.print_result({"revoked": name, "tenant": tenant}, f"{name} is revoked.")
