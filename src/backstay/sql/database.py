"""A database as a toolset, and the transaction and receipt that surround each call."""

import contextlib
import datetime
import functools
import inspect
import json
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, overload

import msgspec
import sqlalchemy as sa

from backstay.core.budget import check_amount
from backstay.core.caller import MAX_UNDO_DATA, ToolContext
from backstay.core.change import Change
from backstay.core.errors import DefinitionError, InvalidInput, StoreError, ToolError
from backstay.core.log import log
from backstay.core.messages import text_of
from backstay.core.names import check_name
from backstay.core.redact import redact
from backstay.core.results import collected, content_of
from backstay.core.signature import Function, is_async, name_of, resource_key
from backstay.core.tool import BoundPreview, Happened, Tool
from backstay.journal import clock
from backstay.loop.failures import UnknownOutcome, watching_outside_effects
from backstay.loop.invocation import describe
from backstay.sql import receipts, tools
from backstay.sql.session import checked_engine, problem, session
from backstay.sql.table import Operation, Table, operations
from backstay.sql.transaction import RowWrite, Transaction

WRITES = ("insert", "update", "delete")
_NO_PREVIEW = "no preview"
Work = Callable[[Transaction], Any]


class Database:
    """Tools to describe, query, insert, update and delete. Put it in an agent's `tools`.

    Args:
        engine: A SQLAlchemy engine, a URL, or `Use[Engine]` for one that `resources=` provides to each run.
        tables: `Table`s, or the names of tables to read.
        name: Begins each tool's name, and is stored with each change in place of the URL.
        approval: Which calls wait for a person: True for all writes, some operations, or a function of the
            operation and the table.
        max_rows: The most rows that one call may change, cascades included.
        max_results: The most rows that one query returns.
        timeout: Seconds for each PostgreSQL statement, and to wait for the lock of a SQLite file given by URL.
    """

    def __init__(
        self,
        engine: sa.Engine | sa.URL | str | Any,
        tables: Iterable[Table | str],
        *,
        name: str = "db",
        approval: bool | Iterable[Operation] | Callable[[str, str], bool] = False,
        max_rows: int = 100,
        max_results: int = 200,
        timeout: float = 30,
    ) -> None:
        check_name("a database", name)
        label = f"Database {name!r}"
        for setting, count in {"max_rows": max_rows, "max_results": max_results}.items():
            if type(count) is not int or not 1 <= count <= 10_000:
                raise DefinitionError(f"{label}: {setting} must be a whole number from 1 to 10,000, not {count!r:.80}.")
        check_amount(f"{label}: timeout", timeout or 0, positive=True)
        self.name = name
        self._max_rows = max_rows
        self._max_results = max_results
        self._timeout = timeout
        self._resource: Hashable | None = resource_key(engine)
        self._engine = None if self._resource else checked_engine(_engine_from(engine, timeout))
        self._tables: dict[str, Table] = {}
        for given in tables if isinstance(tables, Iterable) and not isinstance(tables, str) else [tables]:
            table = given if isinstance(given, Table) else Table(given)
            if table.name in self._tables or table.name.lower().endswith("backstay_receipts"):
                raise DefinitionError(f"{label} has {table.name!r} twice, or it is Backstay's own. Take it out.")
            self._tables[table.name] = table
        if not self._tables:
            raise DefinitionError(f"{label} has no tables. Name them, as in Database(engine, ['orders']).")
        chosen = WRITES if approval is True else approval or ()
        if is_async(chosen):
            raise DefinitionError(f"{label}: approval must be a plain function, not an async one.")
        needs_approval = chosen if callable(chosen) else operations(f"{label}: approval", chosen)
        self._tools = [self._built_in(operation, needs_approval) for operation in tools.offered(self._tables)]

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools)

    @overload
    def tool(self, function: Callable[..., Any], /) -> Tool: ...
    @overload
    def tool(self, /, **settings: Any) -> Callable[[Callable[..., Any]], Tool]: ...
    def tool(self, function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
        """Make a tool, as `@tool` does, of a function whose first parameter takes a `Transaction`.

        Its writes get a receipt, and can be undone.
        """
        return DatabaseTool(self, function, **settings) if function else functools.partial(self.tool, **settings)

    def check(self, engine: sa.Engine | None = None) -> None:
        """Raise `DefinitionError` now if a declaration does not fit the database. Otherwise its first use fails."""
        with session(self._resolve_engine(engine), self._timeout, writes=False) as opened:
            transaction = Transaction(opened, self._tables, _NO_CALL, 0)
            for name in self._tables:
                transaction._access(name)

    def create_receipts(self, engine: sa.Engine | None = None) -> None:
        """Create the table `backstay_receipts` if it is missing, as the first write otherwise does."""
        receipts.create(self._resolve_engine(engine), self._timeout)

    def prune_receipts(self, older_than: datetime.timedelta, engine: sa.Engine | None = None) -> int:
        """Delete old receipts, and return how many. Keep them for as long as a run may be resumed or undone."""
        if not isinstance(older_than, datetime.timedelta) or older_than < datetime.timedelta(0):
            raise InvalidInput(f"older_than must be an age, as in timedelta(days=90), not {older_than!r:.80}.")
        return receipts.prune(
            self._resolve_engine(engine), self._timeout, int(clock.now() - older_than.total_seconds())
        )

    def _resolve_engine(self, engine: object) -> sa.Engine:
        """Return the given engine, or without one the database's own."""
        if engine is None and self._engine is None:
            raise DefinitionError(f"The engine of database {self.name!r} is a resource. Give one as engine=.")
        return checked_engine(self._engine if engine is None else engine)

    def _built_in(self, operation: str, approval: tuple[str, ...] | Callable[[str, str], bool]) -> Tool:
        """Return the built-in tool for one operation. A write gets a preview, which is a rolled-back trial of it."""
        function = tools.FUNCTIONS[operation]
        writes = operation in WRITES

        def asks_approval(table: str) -> bool:
            return approval(operation, table) if callable(approval) else operation in approval

        def preview(_context: ToolContext, _engine: object = None, **arguments: Any) -> BoundPreview:
            try:
                with self._open(_engine, _context, writes=True) as transaction:
                    function(transaction, **arguments)
                    transaction._session.check_deferred()
                    return BoundPreview(tools.preview(transaction._writes), tools.digest(transaction))
            except Exception as error:  # An approval of this covers no rows.
                return BoundPreview(f"(No preview: {redact(describe(error))})", _NO_PREVIEW)

        tool = DatabaseTool(
            self,
            functools.partial(function, most=self._max_results) if operation == "query" else function,
            name=f"{self.name}_{operation}",
            description=tools.description(operation, self._tables),
            effect="write" if writes else "read",
            approval=operation != "describe" and asks_approval,
        )
        tool._is_previewed = writes
        tool.preview_function = tool._with_database(preview) if writes else None
        return tool

    @contextlib.contextmanager
    def _open(self, engine: object, context: ToolContext, *, writes: bool) -> Iterator[Transaction]:
        with (
            _database_errors_as_tool_errors(),
            session(self._resolve_engine(engine), self._timeout, writes=writes) as opened,
        ):
            yield Transaction(opened, self._tables, context, self._max_rows)

    def _write(self, engine: object, context: ToolContext, work: Work) -> Any:
        """Run `work` in a transaction with a receipt, and return its result.

        It raises `ToolError` exactly when the transaction is known not to have committed.
        """
        committing = False
        try:
            with _database_errors_as_tool_errors():
                identity = receipts.create(self._resolve_engine(engine), self._timeout).attempt
            with self._open(engine, context, writes=True) as transaction:
                result, changes = self._attempt(transaction, context, identity, work)
                # This comes before COMMIT, so that no crash leaves a change that undo does not know of.
                context.save_changes(changes)
                transaction._session.should_commit = True
                committing = True
            return result
        except ToolError:
            if not committing:
                raise
            try:  # The connection may have been lost after the server committed.
                happened = self._reconcile(context, engine)
            except ToolError:
                happened = None
            if happened is None:
                raise UnknownOutcome("The database was lost during the commit.") from None
            if not happened:
                raise
            return result
        except Exception as error:
            if committing or isinstance(error, UnknownOutcome | StoreError):
                raise
            log.info("A transaction was rolled back:\n%s", "".join(traceback.format_exception(error)))
            raise ToolError(redact(describe(error))) from error

    def _attempt(self, tx: Transaction, context: ToolContext, identity: str, work: Work) -> tuple[Any, list[Change]]:
        """Do the work, unless its receipt shows that it is done. Return its result and its changes."""
        opened = tx._session
        key = context.idempotency_key
        receipt, ours = receipts.claim(opened, key)
        if not ours:
            return json.loads(receipt.result), msgspec.json.decode(receipt.changes, type=list[Change])
        with tx._watch_connection(), watching_outside_effects():
            result = collected(work(tx))
        where = {"database": self.name, "identity": identity, "zone": opened.zone}
        receipt_facts = {"id": key, "attempt": receipt.attempt, "at": receipt.at}
        changes = []
        for step, write in enumerate(tx._writes):
            change = _change(write, where | {"receipt": receipt_facts | {"step": step}})
            if change.before != change.after or "effects" in change.where:
                changes.append(change)
        if tx._has_unrecorded_sql:  # Undo then reports it, or calls the tool's own undo function.
            changes.append(Change("tool", f"{self.name}: other SQL"))
        if len(data := msgspec.json.encode(changes)) > MAX_UNDO_DATA:
            raise ToolError(f"These rows are too large to keep for undo (over {MAX_UNDO_DATA:,} bytes). Change fewer.")
        receipts.complete(opened, key, json.dumps(text_of(content_of(result))), data.decode())
        return result, changes

    def _reconcile(self, _context: ToolContext, _engine: object = None, **_: Any) -> Happened | bool | None:
        """Return whether a call's write committed, by its receipt, or None if that may have been pruned."""
        with _database_errors_as_tool_errors():
            receipts.create(self._resolve_engine(_engine), self._timeout)
        with self._open(_engine, _context, writes=True) as transaction:
            receipt, ours = receipts.claim(transaction._session, _context.idempotency_key)
            if not ours:
                return Happened(json.loads(receipt.result))
            since = _context.first_started_at or clock.now()
            return None if receipts.may_be_pruned(transaction._session, since) else False


class DatabaseTool(Tool):
    """A tool whose function runs in a transaction of `database`."""

    def __init__(self, database: Database, function: Callable[..., Any], **settings: Any) -> None:
        first = next(iter(inspect.signature(function).parameters.values()), None)
        if not first or is_async(function) or not (first.annotation is first.empty or "Transaction" in str(first)):
            raise DefinitionError(
                f"Tool {name_of(function)!r} must be a plain function, not an async one, whose first parameter takes "
                "the transaction, as in def refund(tx: Transaction, order: int)."
            )
        super().__init__(functools.partial(function, **{first.name: None}), **settings)
        functools.update_wrapper(self, function, updated=())
        self._is_previewed = False
        self.database = database
        self._plain = function
        own = self.function

        def run(_context: ToolContext, _engine: object = None, **keywords: Any) -> Any:
            def work(transaction: Transaction) -> Any:
                context_argument = {own.context: _context} if own.context else {}
                result = function(transaction, **keywords, **context_argument)
                # The rows are locked by now, so nothing comes between this check and the commit.
                if self._is_previewed and _context.approved_digest not in (None, tools.digest(transaction)):
                    raise ToolError(
                        "Nothing was changed: the rows that match are not the ones that were approved. "
                        "Make the call again to have them approved."
                    )
                return result

            if self.effect != "read":
                return database._write(_engine, _context, work)
            with database._open(_engine, _context, writes=False) as transaction:
                result = collected(work(transaction))
                if transaction._writes:
                    raise DefinitionError(f"Tool {self.name!r} wrote, which was rolled back. Take out effect='read'.")
                return result

        needs = {**own.needs, **self._with_database(run).needs}
        self.function = msgspec.structs.replace(own, call=run, context="_context", needs=needs)
        self.reconcile_function = self._with_database(database._reconcile)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._plain(*args, **kwargs)

    def _with_database(self, call: Callable[..., Any]) -> Function:
        """Return a function that is given `_context`, and `_engine` too if the engine is a resource."""
        needs = {"_engine": self.database._resource} if self.database._resource else {}
        return Function(call, False, {}, inspect.Parameter("rest", inspect.Parameter.VAR_KEYWORD), "_context", needs)


_NO_CALL: Any = None  # A declaration is checked without its row filter, so it needs no context.


def _engine_from(engine: object, timeout: float) -> object:
    """Return an engine for a URL, and anything else as it is."""
    if not isinstance(engine, str | sa.URL):
        return engine
    try:
        url = sa.make_url(engine)
        if url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() == "sqlite":
            return sa.create_engine(url, connect_args={"timeout": timeout})
        return sa.create_engine(url, pool_pre_ping=True)
    except ImportError as error:
        raise DefinitionError(f"{error}. For PostgreSQL, run `pip install 'psycopg[binary]'`.") from None
    except (sa.exc.ArgumentError, ValueError):  # Its message may hold the password.
        raise DefinitionError("That is no database URL. Write sqlite:///shop.db or postgresql://host/shop.") from None


@contextlib.contextmanager
def _database_errors_as_tool_errors() -> Iterator[None]:
    try:
        yield
    except sa.exc.StatementError as error:
        raise ToolError(f"Nothing was changed: {problem(error)}.") from None


def _change(write: RowWrite, where: dict[str, Any]) -> Change:
    """Return the change for one row's write. That of an update holds only the assigned columns that changed."""
    access, before, after = write.access, write.before, write.after
    names = [name for name, column in access.layout.columns.items() if not column.computed]
    if before and after:
        names = [name for name in write.assigned if before[name] != after[name]]
    old, new = (None if row is None else {name: row[name] for name in names} for row in (before, after))
    target = access.target(write.row)
    facts: dict[str, Any] = {
        "table": access.name,
        "key": access.layout.key_of(write.row),
        # The diff is for readers of the journal, who do not know which columns are hidden.
        "diff": access.diff(target, old, new),
        "likenesses": write.likenesses,
    }
    if write.effects:
        facts["effects"] = write.effects
    return Change("row", target, old, new, where | facts)
