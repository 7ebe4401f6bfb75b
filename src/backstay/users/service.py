"""`rt.users`: the people who may use the server, and their secrets. Only a secret's hash is stored."""

import builtins
import hashlib
import secrets
from collections.abc import Callable, Iterable
from typing import Literal, TypeAlias, TypeVar

from backstay.core.caller import Caller, caller_of
from backstay.core.errors import InvalidInput, NotFound
from backstay.core.messages import Value
from backstay.core.names import SEPARATOR, nearest
from backstay.engine import inputs, revocations
from backstay.engine.access import ROLES, role_of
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
    """A user is a `Caller`, known by name and tenant. Only the host may call these methods."""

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
            if old and roles is not None and set(old.roles) - set(user.roles):
                _pause_schedules(db, user, "Its user has lost a role that it runs with. Make it again.")
            if roles is not None or old is None:
                _USERS.put(db, tenant or "", name, user)
                revocations.set_roles(change, old, user)
            return _issue(db, user, "token")

        return await self._change(write)

    @access("host", "manage users")
    async def link(self, name: str, *, tenant: str | None = None) -> str:
        """Return a code that signs one browser in at `/v1/sign-in?code=`, once and within a day."""
        return await self._write(lambda db: _issue(db, _find(db, name, tenant), "link"))

    @access("host", "manage users")
    async def list(self) -> builtins.list[Caller]:
        """Return the users of every tenant, oldest first."""
        return (await self._read(_USERS.newest))[::-1]

    @access("host", "manage users")
    async def revoke(self, name: str, *, tenant: str | None = None) -> None:
        """Remove a user, with all their tokens, links and browser sessions. Their threads stay.

        Their unfinished runs are cancelled, their grants ended and their schedules paused. Nothing runs for them until
        they are added again.
        """

        def write(change: JournalWrite) -> None:
            db = change.db
            _pause_schedules(db, user := _find(db, name, tenant), "Its user was revoked.")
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
    link = blocking(AsyncUserService.link)
    list = blocking(AsyncUserService.list)
    revoke = blocking(AsyncUserService.revoke)
    ensure = blocking(AsyncUserService.ensure)
    authenticate = blocking(AsyncUserService.authenticate)
    sign_in = blocking(AsyncUserService.sign_in)
    sign_out = blocking(AsyncUserService.sign_out)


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
