"""Lists of runs and threads, and their counts, as one viewer may see them."""

import itertools

from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput
from backstay.engine import inputs, titles, visibility
from backstay.engine.access import find_thread, full_id, has_role, require_role
from backstay.engine.engine import Engine
from backstay.engine.run_filters import RunFilter
from backstay.engine.views import Run, RuntimeStatus, Status, Thread, thread_view
from backstay.journal import runs, threads
from backstay.journal.store import Connection, Store


def runs_of(
    db: Connection,
    engine: Engine,
    viewer: Caller | None,
    whose: Caller | None,
    limit: int,
    everyone: bool,
    sift: RunFilter,
    **given: str | None,
) -> list[Run]:
    """Return a page of runs, newest first. `given` has the filters of `AsyncRuntime.runs`."""
    if (status := given["status"]) is not None and status not in list(Status):
        raise InvalidInput(f"{status!r:.40} is no status. Use one of {', '.join(Status)}.")
    where = {
        name: full_id(value, viewer if name in ("thread", "parent", "before") else None)
        for name, value in given.items()
        if value is not None
    }
    # An admin who names a thread or a parent means it, whoever it belongs to.
    everyone = covers_tenant(
        viewer, everyone or bool((given["thread"] or given["parent"]) and has_role(viewer, "admin"))
    )
    limit = inputs.whole_number("limit", limit, 1)
    found = list(itertools.islice(sift.sift(db, engine, page=limit, caller=whose, everyone=everyone, **where), limit))
    if viewer is None:
        return [engine.view(db, each) for each in found]
    return [visibility.run_for_caller(db, each, engine.view(db, each)) for each in found]


async def threads_of(
    store: Store,
    viewer: Caller | None,
    whose: Caller | None,
    search: str,
    limit: int,
    before: str | None,
    everyone: bool,
) -> list[Thread]:
    """Return a page of threads, either the newest or those that match `search`."""
    everyone = covers_tenant(viewer, everyone)
    limit = inputs.whole_number("limit", limit, 1)
    last = None if before is None else await store.read(lambda db: find_thread(db, before, viewer))
    if (search := inputs.text("search", search)).strip():
        found = await titles.search(store, search, whose, everyone, limit, last.id if last else None)
    else:
        found = await store.read(lambda db: threads.newest(db, whose, limit, last.key if last else None, everyone))
    return await store.read(lambda db: [thread_view(db, each) for each in found])


def status(db: Connection, engine: Engine, viewer: Caller | None) -> RuntimeStatus:
    """Return the counts of runs. Only the host also gets the store's name and the missing agents."""
    counts = runs.counts(db, viewer)
    if viewer:
        return RuntimeStatus("", counts, counts.get("running", 0), {})
    return RuntimeStatus(engine.store.name, counts, len(engine.dispatcher.driving), engine.blockers.missing_agents(db))


def covers_tenant(viewer: Caller | None, everyone: bool) -> bool:
    """Return whether a list covers the viewer's whole tenant. The host's lists cover everything anyway."""
    if everyone:
        require_role(viewer, "admin", "see everyone's runs")
    return everyone and viewer is not None
