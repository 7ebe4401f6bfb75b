"""Services: each method declares who may call it, and both runtimes reach any service."""

import functools

import pytest

from backstay import AsyncRuntime, Caller, DefinitionError, InvalidInput, NotAllowed
from backstay.engine.service import Service, access

ADMIN, VIEWER = Caller("boss", ["admin"]), Caller("vic", ["viewer"])
# Whatever is not listed here is open to every caller, within what they may see.
ROLES = {
    "": {
        "member": "answer approve cancel compact create_thread delete deny feedback fork map redo rename resolve "
        "resume revoke rewind run send start undo",
        "admin": "erase waits",
        "host": "add_usage check_store checkout complete_id configure gc last_changed options reply_calls request "
        "sent_messages wait_closed",
    },
    "agents": {"admin": "history remove save", "host": "load_version"},
    "learning": {"admin": "accept proposal proposals propose reject rollback scan versions"},
    "memory": {"member": "add forget"},
    "schedules": {"member": "add pause remove resume"},
    "skills": {"admin": "remove save"},
    "uploads": {"member": "add"},
    "users": {"admin": "link list revoke save", "host": "add authenticate ensure sign_in sign_out"},
}


class Mixin:
    async def inherited(self):
        return "secret"


class Notes(Mixin, Service):
    @access("member", "write notes")
    async def write(self):
        return await self._read(lambda db: (self._viewer, db.execute("SELECT 1").fetchone()[0]))

    @access("viewer")
    async def stream(self, count):
        for number in range(count):
            yield number

    async def coroutine(self):
        return "secret"

    async def generator(self):
        yield "secret"

    def plain(self):
        return "secret"

    @property
    def attribute(self):
        return "secret"

    @functools.cached_property
    def cached(self):
        return "secret"


UNDECLARED = {
    "coroutine": lambda notes: notes.coroutine(),
    "generator": lambda notes: next(notes.generator()),
    "plain": lambda notes: notes.plain(),
    "attribute": lambda notes: notes.attribute,
    "cached": lambda notes: notes.cached,
    "inherited": lambda notes: notes.inherited(),
}


@pytest.mark.parametrize("name", UNDECLARED)
def test_a_member_with_no_declaration_serves_the_host_and_refuses_even_an_admin(rt, name):
    assert UNDECLARED[name](rt.service(Notes)) == "secret"
    with pytest.raises(NotAllowed, match=f"boss may not use {name}: only the host"):
        UNDECLARED[name](rt.as_caller(ADMIN).service(Notes))


async def test_a_method_added_to_the_runtime_with_no_declaration_refuses_callers(store):
    class Extended(AsyncRuntime):
        async def forgotten(self):
            return "secret"

    assert await Extended(store).forgotten() == "secret"
    with pytest.raises(NotAllowed):
        await Extended(store).as_caller(ADMIN).forgotten()


def test_a_new_service_blocks_on_runtime_and_keeps_to_its_declared_roles(rt):
    assert rt.service(Notes).write() == (None, 1)
    assert rt.as_caller(ADMIN).service(Notes).write() == (ADMIN, 1)
    assert list(rt.as_caller(VIEWER).service(Notes).stream(3)) == [0, 1, 2]
    with pytest.raises(NotAllowed, match="vic may not write notes: that takes the role 'member'"):
        rt.as_caller(VIEWER).service(Notes).write()


async def test_a_new_service_is_awaited_on_the_async_runtime(store):
    async with AsyncRuntime(store) as rt:
        assert await rt.as_caller("ann").service(Notes).write() == (Caller("ann"), 1)


@pytest.mark.parametrize("wrong", [dict, "memory", AsyncRuntime])
def test_only_a_service_class_is_taken(rt, wrong):
    with pytest.raises(InvalidInput, match="subclass of Service"):
        rt.service(wrong)


def test_a_misspelt_role_is_refused(rt):
    with pytest.raises(DefinitionError, match="'memeber'"):
        access("memeber")
    with pytest.raises(InvalidInput):
        rt.has_role("memeber")


@pytest.mark.parametrize("name", ROLES)
def test_the_built_in_methods_take_these_roles(name):
    service = getattr(AsyncRuntime(), name) if name else AsyncRuntime()
    declared = {}
    for attribute, member in vars(type(service)).items():
        if not attribute.startswith("_") and not isinstance(member, classmethod):
            declared.setdefault(getattr(member, "fget", member).required_role, set()).add(attribute)
    declared.pop("viewer", None)
    assert declared == {role: set(names.split()) for role, names in ROLES[name].items()}
