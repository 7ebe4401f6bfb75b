"""`rt.users`: the people who may use the server, and their secrets. Only a secret's hash is stored."""

import builtins
import hashlib
import secrets
from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias, TypeVar

from backstay.core.caller import Caller, caller_of
from backstay.core.errors import InvalidInput, NotAllowed, NotFound, RunConflict
from backstay.core.messages import Value
from backstay.core.names import SEPARATOR, nearest
from backstay.engine import inputs, revocations
from backstay.engine.access import ROLES, role_of
from backstay.engine.extensions import ErasedCaller
from backstay.engine.service import Service, access
from backstay.engine.sync_wrapper import BlockingService, blocking
from backstay.engine.transitions import JournalWrite
from backstay.journal import clock
from backstay.journal.records import Records
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection

T = TypeVar("T")
Kind: TypeAlias = Literal["token", "link", "session"]
SESSION_SECONDS = 30 * 86400
"""How long a browser session lasts."""
LIFETIME: dict[Kind, int] = {"link": 86400, "session": SESSION_SECONDS}
MAX_SECRETS = 100


class Secret(Value, frozen=True):
    """The stored hash of a token, a sign-in link's code or a browser session."""

    digest: str
    name: str
    tenant: str
    kind: Kind
    expires: float | None


_USERS, _SECRETS = Records("user", Caller), Records("secret", Secret)


class AsyncUserService(Service):
    """A user is a `Caller`, known by name and tenant.

    Through `as_caller`, an admin may list, save, link and revoke the users of their own tenant. They cannot give
    anyone, or sign anyone in with, a role of the host's that they lack themselves.
    """

    @access("host", "manage users")
    async def add(self, name: str, *, tenant: str | None = None, roles: Iterable[str] | None = None) -> str:
        """Add a user, by default as a member, and return a new token, which cannot be read again.

        A user who exists keeps their other tokens, and their roles unless new ones are given. Their unfinished
        runs that hold a role which they lose are cancelled.
        """
        user = _checked_user(name, tenant, ["member"] if roles is None else roles)

        def write(change: JournalWrite) -> str:
            db = change.db
            old = _USERS.get(db, tenant or "", name)
            if roles is not None or old is None:
                _set_roles(change, old, user)
            return _issue(db, user, "token")

        return await self._change(write)

    @access("admin", "manage users")
    async def save(
        self, name: str, roles: Iterable[str], *, replaces: Iterable[str] | None = None, tenant: str | None = None
    ) -> Caller:
        """Add a user without a token, or change their roles, and return them.

        With `replaces`, raise `RunConflict` unless those are still their roles. For a new user it is empty.
        """
        user = _checked_user(name, self._tenant(tenant) or None, roles)
        expected = None if replaces is None else set(inputs.listed(replaces))

        def write(change: JournalWrite) -> Caller:
            old = _find(change.db, name, user.tenant) if expected else _USERS.get(change.db, user.tenant or "", name)
            held = set(old.roles if old else ())
            self._check_admin(change.db, set(user.roles) - held)
            self._check_not_self(user, "change your own roles")
            if old and expected == set():
                raise RunConflict(f"There is a user named {name!r} already. Choose another name.")
            if expected not in (None, held):
                raise RunConflict(f"The roles of {name!r} were changed meanwhile, so nothing was saved.")
            _set_roles(change, old, user)
            return user

        return await self._change(write)

    @access("admin", "manage users")
    async def link(self, name: str, *, tenant: str | None = None) -> str:
        """Return a code that signs one browser in at `/v1/sign-in?code=`, once and within a day."""
        tenant = self._tenant(tenant) or None

        def write(db: Connection) -> str:
            user = _find(db, name, tenant)
            self._check_admin(db, user.roles)
            return _issue(db, user, "link")

        return await self._write(write)

    @access("admin", "manage users")
    async def list(self) -> builtins.list[Caller]:
        """Return the users of every tenant, or of an admin's own, oldest first."""
        tenant = self._tenant(None) if self._viewer else None
        return (await self._read(lambda db: _USERS.newest(db, tenant)))[::-1]

    @access("admin", "manage users")
    async def revoke(self, name: str, *, tenant: str | None = None) -> None:
        """Remove a user, with all their tokens, links and browser sessions. Their threads stay.

        Their unfinished runs are cancelled, their grants ended and their schedules paused. Nothing runs for them until
        they are added again.
        """
        tenant = self._tenant(tenant) or None

        def write(change: JournalWrite) -> None:
            db = change.db
            user = _find(db, name, tenant)
            self._check_admin(db, ())
            self._check_not_self(user, "remove yourself")
            _pause_schedules(db, user, "Its user was revoked.")
            for secret in _SECRETS.newest(db, "", parent=_key(user)):
                _SECRETS.remove(db, "", secret.digest)
            _USERS.remove(db, tenant or "", name)
            revocations.revoke_user(change, user)

        await self._change(write)

    @access("host", "manage users")
    async def ensure(self, user: Caller) -> None:
        """Add a user without a token, unless one of that name and tenant exists."""
        user = caller_of(user)
        user = _checked_user(user.id, user.tenant, user.roles)

        def write(change: JournalWrite) -> None:
            if not _USERS.get(change.db, user.tenant or "", user.id):
                _USERS.put(change.db, user.tenant or "", user.id, user)
                revocations.set_roles(change, None, user)

        await self._change(write)

    @access("host", "manage users")
    async def authenticate(self, secret: str, kind: Kind = "token") -> Caller | None:
        """Return the user who has this "token" or "session", or None if it is unknown, expired or revoked."""
        return await self._read(lambda db: _user_with_secret(db, secret, kind))

    @access("host", "manage users")
    async def sign_in(self, secret: str, kinds: Iterable[Kind] = ("token", "link")) -> tuple[Caller, str] | None:
        """Trade a token or a link's code for a session. Return the user and the session, or None if it is unknown."""

        accepted = inputs.listed(kinds)

        def write(db: Connection) -> tuple[Caller, str] | None:
            for kind in accepted:
                if user := _user_with_secret(db, secret, kind):
                    if kind == "link":
                        _SECRETS.remove(db, "", _digest(secret))
                    return user, _issue(db, user, "session")
            return None

        return await self._write(write)

    @access("host", "manage users")
    async def sign_out(self, session: str) -> None:
        """End a session."""
        await self._write(lambda db: _SECRETS.remove(db, "", _digest(session)))

    def _check_admin(self, db: Connection, given: Iterable[str]) -> None:
        """Refuse an admin who has just lost the role, or who would hand out a role of the host's that they lack."""
        if viewer := self._viewer:
            revocations.check(db, viewer)
            if lacking := sorted(set(given) - {*ROLES, *viewer.roles}):
                raise NotAllowed(f"That would give access to the role {lacking[0]!r}. Ask an admin who has it.")

    def _check_not_self(self, user: Caller, action: str) -> None:
        """Refuse a change to the viewer's own account, so that a tenant always keeps an admin."""
        if self._viewer and self._viewer.is_same(user):
            raise NotAllowed(f"You cannot {action}. Ask another admin.")

    async def _change(self, work: Callable[[JournalWrite], T]) -> T:
        """Make one write, and have the runs that it cancels driven to their end. Return the result of `work`."""
        engine = await self._engine()

        def write(change: JournalWrite) -> tuple[T, builtins.list[RunRecord]]:
            return work(change), change.halted

        async def accept() -> T:
            result, halted = await engine.writer.change(None, write)
            engine.dispatcher.wind_down(halted)
            return result

        return await engine.tasks.shielded(accept())


class UserService(BlockingService):
    """`AsyncUserService` without `await`."""

    add = blocking(AsyncUserService.add)
    save = blocking(AsyncUserService.save)
    link = blocking(AsyncUserService.link)
    list = blocking(AsyncUserService.list)
    revoke = blocking(AsyncUserService.revoke)
    ensure = blocking(AsyncUserService.ensure)
    authenticate = blocking(AsyncUserService.authenticate)
    sign_in = blocking(AsyncUserService.sign_in)
    sign_out = blocking(AsyncUserService.sign_out)


def erase_user(db: Connection, erased: ErasedCaller) -> dict[str, int]:
    """Remove a person's account, with their tokens, links and sessions."""
    _SECRETS.remove_under(db, "", _key(erased.caller))
    return {"users": int(_USERS.remove(db, erased.tenant, erased.caller.id))}


def _checked_user(name: str, tenant: str | None, roles: Iterable[str]) -> Caller:
    user = Caller(caller_of(name).id, [roles] if isinstance(roles, str) else [*roles], tenant)
    if role_of(user) is None:  # Otherwise a misspelt "viewer" would count as a member.
        hint = "".join(nearest(role.lower(), ROLES) for role in user.roles)
        raise InvalidInput(f"A user needs one of the roles {', '.join(ROLES)}, beside any of your own.{hint}")
    return user


def _find(db: Connection, name: str, tenant: str | None) -> Caller:
    if user := _USERS.get(db, Caller("", tenant=tenant).tenant or "", caller_of(name).id):
        return user
    where = f"in tenant {tenant!r}" if tenant else "without a tenant"
    raise NotFound(f"There is no user {name!r} {where}. `backstay users list` shows them.")


def _set_roles(change: JournalWrite, old: Caller | None, user: Caller) -> None:
    if old and set(old.roles) - set(user.roles):
        _pause_schedules(change.db, user, "Its user has lost a role that it runs with. Make it again.")
    _USERS.put(change.db, user.tenant or "", user.id, user)
    revocations.set_roles(change, old, user)


def _pause_schedules(db: Connection, user: Caller, why: str) -> None:
    from backstay.schedules.service import pause_all

    pause_all(db, user, why)


def _issue(db: Connection, user: Caller, kind: Kind) -> str:
    """Make a secret for a user, drop expired and surplus ones, and return it."""
    secret = f"bst_{secrets.token_hex(24)}"
    now = clock.now()
    same_kind = _SECRETS.newest(db, "", parent=_key(user), state=kind)
    if kind == "token" and len(same_kind) >= MAX_SECRETS:
        raise InvalidInput(
            f"{user.id} has {MAX_SECRETS} tokens, which is the limit. Revoke the user, and add them again."
        )
    for old in (*same_kind[MAX_SECRETS - 1 :], *_SECRETS.due(db, now)):
        _SECRETS.remove(db, "", old.digest)
    new = Secret(_digest(secret), user.id, user.tenant or "", kind, now + LIFETIME[kind] if kind in LIFETIME else None)
    _SECRETS.put(db, "", new.digest, new, parent=_key(user), state=kind, due=new.expires)
    return secret


def _user_with_secret(db: Connection, secret: str, kind: Kind) -> Caller | None:
    found = _SECRETS.get(db, "", _digest(secret))
    if found is None or found.kind != kind or (found.expires and found.expires <= clock.now()):
        return None
    return _USERS.get(db, found.tenant, found.name)


def _digest(secret: str) -> str:
    """Return a secret's hash. A secret has 192 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(inputs.text("A secret", secret).strip().encode()).hexdigest()


def _key(user: Caller) -> str:
    return f"{user.tenant or ''}{SEPARATOR}{user.id}"
