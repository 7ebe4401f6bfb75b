"""`rt.operations`: the health of the queue, metrics, the errors of tools, and changes to many runs at once."""

from datetime import date
from typing import TypedDict, Unpack

from backstay.core.budget import Budget
from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput, NotAllowed
from backstay.engine import inputs
from backstay.engine.access import find_run, full_id, require_role
from backstay.engine.run_filters import RunFilter
from backstay.engine.service import Service, access
from backstay.engine.sync_wrapper import BlockingService, blocking
from backstay.engine.views import root_of
from backstay.journal.store import Connection
from backstay.operations import bulk, metrics
from backstay.operations.bulk import BulkResult, RunSelection, Verb
from backstay.operations.health import Health, health_of
from backstay.operations.tool_errors import TRACEBACKS, ToolTraceback

# A caller with this role and no tenant may read about the whole store.
OPERATOR = "store-operator"


class RunFilters(TypedDict, total=False):
    """The filters that choose runs for a change in bulk, as in `runs`. A run must match all that are given."""

    status: str | None
    reason: str | None
    since: date | None
    until: date | None
    agent: str | None
    caller: Caller | str | None
    group: str | None


class AsyncOperationService(Service):
    """An admin's view covers their tenant. One with the role "store-operator" and no tenant reads about all tenants."""

    @access("viewer")
    async def health(self) -> Health:
        """Return the depth and age of the queues, what is waited for, how runs have ended, and today's spend."""
        tenant = self._visible_tenant("see the health of the queue")
        return await health_of((await self._engine()).store, tenant)

    @access("viewer")
    async def prometheus(self) -> str:
        """Return `health` in Prometheus's text format. It needs the `server` extra."""
        return metrics.prometheus_text(await self.health())

    @access("viewer")
    async def tracebacks(
        self, run: str | None = None, *, limit: int = 100, before: str | None = None
    ) -> list[ToolTraceback]:
        """Return the unexpected exceptions of tools, newest first, or only those of one run's tree.

        They show the host's code, so no caller in a tenant may read them. For the next page, give the last id as
        `before`.
        """
        if self._viewer and self._viewer.tenant:
            raise NotAllowed(f"{self._viewer.id} may not read tracebacks. Ask whoever operates this service.")
        tenant = self._visible_tenant("read tracebacks")
        limit = inputs.whole_number("limit", limit, 1)
        last = None if before is None else full_id(before, None)

        def read(db: Connection) -> list[ToolTraceback]:
            if run is None:
                return TRACEBACKS.newest(db, tenant, state="", before=last, limit=limit)
            found = find_run(db, run, None if tenant is None else self._viewer)
            return TRACEBACKS.newest(db, found.caller.tenant or "", parent=root_of(found.id), before=last, limit=limit)

        return await self._read(read)

    @access("admin", "resume runs in bulk")
    async def resume_runs(
        self, *, dry_run: bool = False, budget: Budget | None = None, limit: int = 1000, **filters: Unpack[RunFilters]
    ) -> BulkResult:
        """Resume the matching runs that failed, stopped or are held by a backup. It does not wait for them."""
        selection = self._selection("resume", filters, limit)
        return await bulk.resume(await self._engine(), selection, inputs.budget(budget), dry_run=dry_run)

    @access("admin", "cancel runs in bulk")
    async def cancel_runs(
        self, *, dry_run: bool = False, limit: int = 1000, **filters: Unpack[RunFilters]
    ) -> BulkResult:
        """Cancel the matching runs that are unfinished. None of them starts a call after this returns."""
        selection = self._selection("cancel", filters, limit)
        return await bulk.cancel(await self._engine(), selection, self._viewer, dry_run=dry_run)

    def _visible_tenant(self, action: str) -> str | None:
        """Return the tenant that the viewer may read about, or None for all."""
        viewer = self._viewer
        if viewer is None or (OPERATOR in viewer.roles and viewer.tenant is None):
            return None
        require_role(viewer, "admin", action)
        return viewer.tenant or ""

    def _selection(self, verb: Verb, filters: RunFilters, limit: int) -> RunSelection:
        known = ", ".join(RunFilters.__annotations__)
        if unknown := filters.keys() - RunFilters.__annotations__.keys():
            raise InvalidInput(f"{min(unknown)!r:.40} is no filter. Use {known}.")
        if all(value is None for value in filters.values()):
            raise InvalidInput(f"Say which runs to {verb}, with at least one of {known}.")
        statuses = bulk.STATUSES[verb]
        if (status := filters.get("status")) is not None:
            if status not in statuses:
                raise InvalidInput(f"To {verb} runs, status must be one of {', '.join(statuses)}, not {status!r:.40}.")
            statuses = (str(status),)
        given = filters.get("caller")
        whose = None if given is None else self._in_own_tenant(given)
        agent, group = (
            None if each is None else full_id(each, None) for each in (filters.get("agent"), filters.get("group"))
        )
        where = {"agent": agent, "group": group, "caller": whose or self._viewer, "everyone": whose is None}
        sift = RunFilter.checked(filters.get("since"), filters.get("until"), filters.get("reason"))
        return RunSelection(statuses, sift, where, inputs.whole_number("limit", limit, 1))


class OperationService(BlockingService):
    """`AsyncOperationService` without `await`."""

    health = blocking(AsyncOperationService.health)
    prometheus = blocking(AsyncOperationService.prometheus)
    tracebacks = blocking(AsyncOperationService.tracebacks)
    resume_runs = blocking(AsyncOperationService.resume_runs)
    cancel_runs = blocking(AsyncOperationService.cancel_runs)
