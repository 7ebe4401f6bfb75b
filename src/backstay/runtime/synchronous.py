"""`Runtime`: an `AsyncRuntime` on a background loop. Its methods are derived from the async ones, with their types."""

import concurrent.futures
import copy
import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from backstay.core.caller import Caller
from backstay.engine.access import Role
from backstay.engine.background_loop import BackgroundLoop
from backstay.engine.service import Service
from backstay.engine.sync_wrapper import BlockingService, blocking, blocking_form
from backstay.memory.service import MemoryService
from backstay.runtime.asynchronous import AsyncRuntime
from backstay.runtime.options import RuntimeOptions
from backstay.uploads.service import UploadService
from backstay.users.service import UserService

if TYPE_CHECKING:
    from backstay.agents.service import AgentService
    from backstay.learning.service import LearningService
    from backstay.learning.skill_service import SkillService
    from backstay.operations.service import OperationService
    from backstay.schedules.service import ScheduleService

P = ParamSpec("P")
R = TypeVar("R")


def _takes_arguments_of(_: Callable[P, object]) -> Callable[[Any], Callable[Concatenate["Runtime", P], None]]:
    """Return a decorator that gives `Runtime.__init__` the signature of `AsyncRuntime.__init__`."""
    return functools.wraps(AsyncRuntime.__init__)


class Runtime(BlockingService):
    """`AsyncRuntime` for scripts, Django and notebooks: the same arguments and methods, without `await`."""

    _async: AsyncRuntime
    _background: BackgroundLoop

    @_takes_arguments_of(AsyncRuntime)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(AsyncRuntime(*args, **kwargs), BackgroundLoop(at_exit=self.close))
        self._is_view = False

    @classmethod
    def from_options(cls, options: RuntimeOptions) -> Self:
        """Return a new runtime with these options. It opens on first use."""
        runtime = cls()
        runtime.configure(options)
        return runtime

    def __enter__(self) -> Self:
        try:
            self.open()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, grace: float | None = 10) -> None:
        """Start nothing new, and give running tools this many seconds. Unfinished runs go on at the next opening."""
        if not self._is_view:
            if self._background.started:
                self._background.call(lambda: self._async.close(grace))
            self._background.stop()

    def as_caller(self, caller: Caller | str) -> Self:
        """Return a view of this runtime that is limited to what a caller may see and do. Closing it does nothing."""
        view = copy.copy(self)
        view._async = self._async.as_caller(caller)
        view._is_view = True
        return view

    def has_role(self, role: Role) -> bool:
        """Return whether this view's caller has the role or a higher one. The host has every role."""
        return self._async.has_role(role)

    def require_role(self, role: Role, action: str) -> None:
        """Raise `NotAllowed` unless `has_role` is true. `action` completes the message "ann may not ..."."""
        self._async.require_role(role, action)

    @property
    def options(self) -> RuntimeOptions:
        """The runtime's checked arguments."""
        return self._async.options

    def configure(self, options: RuntimeOptions) -> None:
        """Replace the runtime's options before its first use. Raises `RuntimeUnavailable` once it is open."""
        self._async.configure(options)

    @property
    def asynchronous(self) -> AsyncRuntime:
        """The `AsyncRuntime` behind this one. Await its methods only in a function that is given to `submit`."""
        return self._async

    def submit(self, work: Callable[[], Awaitable[R]]) -> concurrent.futures.Future[R]:
        """Start an async function on the runtime's event loop, and return a future for its result."""
        return self._background.submit(work)

    def service(self, service: type[Service]) -> Any:
        """Return a feature's service, with its async methods made blocking."""
        return blocking_form(self._async.service(service), self._background)

    @property
    def uploads(self) -> UploadService:
        """Keep files for a day, for a later run to attach."""
        return UploadService(self._async.uploads, self._background)

    @property
    def memory(self) -> MemoryService:
        """Add, search, list and forget what is remembered."""
        return MemoryService(self._async.memory, self._background)

    @property
    def learning(self) -> "LearningService":
        """Propose, review and roll back changes to skills."""
        from backstay.learning.service import LearningService

        return LearningService(self._async.learning, self._background)

    @property
    def skills(self) -> "SkillService":
        """List skills, and write those that are kept in the store."""
        from backstay.learning.skill_service import SkillService

        return SkillService(self._async.skills, self._background)

    @property
    def agents(self) -> "AgentService":
        """List agents, and make and edit those that are kept in the store."""
        from backstay.agents.service import AgentService

        return AgentService(self._async.agents, self._background)

    @property
    def schedules(self) -> "ScheduleService":
        """Start agents at set times."""
        from backstay.schedules.service import ScheduleService

        return ScheduleService(self._async.schedules, self._background)

    @property
    def users(self) -> UserService:
        """Add and revoke the people who may use the server."""
        return UserService(self._async.users, self._background)

    @property
    def operations(self) -> "OperationService":
        """Watch the queue, read tracebacks, and resume or cancel many runs at once."""
        from backstay.operations.service import OperationService

        return OperationService(self._async.operations, self._background)

    open = blocking(AsyncRuntime.open)
    run = blocking(AsyncRuntime.run)
    start = blocking(AsyncRuntime.start)
    wait = blocking(AsyncRuntime.wait)
    get = blocking(AsyncRuntime.get)
    events = blocking(AsyncRuntime.events)
    map = blocking(AsyncRuntime.map)
    send = blocking(AsyncRuntime.send)
    cancel = blocking(AsyncRuntime.cancel)
    resume = blocking(AsyncRuntime.resume)
    waits = blocking(AsyncRuntime.waits)
    resolve = blocking(AsyncRuntime.resolve)
    approvals = blocking(AsyncRuntime.approvals)
    approve = blocking(AsyncRuntime.approve)
    deny = blocking(AsyncRuntime.deny)
    answer = blocking(AsyncRuntime.answer)
    grants = blocking(AsyncRuntime.grants)
    revoke = blocking(AsyncRuntime.revoke)
    feedback = blocking(AsyncRuntime.feedback)
    actions = blocking(AsyncRuntime.actions)
    undo = blocking(AsyncRuntime.undo)
    redo = blocking(AsyncRuntime.redo)
    rewind = blocking(AsyncRuntime.rewind)
    fork = blocking(AsyncRuntime.fork)
    checkout = blocking(AsyncRuntime.checkout)
    gc = blocking(AsyncRuntime.gc)
    runs = blocking(AsyncRuntime.runs)
    threads = blocking(AsyncRuntime.threads)
    messages = blocking(AsyncRuntime.messages)
    prompt = blocking(AsyncRuntime.prompt)
    usage = blocking(AsyncRuntime.usage)
    status = blocking(AsyncRuntime.status)
    create_thread = blocking(AsyncRuntime.create_thread)
    rename = blocking(AsyncRuntime.rename)
    compact = blocking(AsyncRuntime.compact)
    export = blocking(AsyncRuntime.export)
    delete = blocking(AsyncRuntime.delete)
    erase = blocking(AsyncRuntime.erase)
    wait_closed = blocking(AsyncRuntime.wait_closed)
    request = blocking(AsyncRuntime.request)
    sent_messages = blocking(AsyncRuntime.sent_messages)
    reply_calls = blocking(AsyncRuntime.reply_calls)
    timeline = blocking(AsyncRuntime.timeline)
    approval = blocking(AsyncRuntime.approval)
    may_approve = blocking(AsyncRuntime.may_approve)
    approval_contexts = blocking(AsyncRuntime.approval_contexts)
    details = blocking(AsyncRuntime.details)
    thread_choices = blocking(AsyncRuntime.thread_choices)
    undo_options = blocking(AsyncRuntime.undo_options)
    pending_calls = blocking(AsyncRuntime.pending_calls)
    diff = blocking(AsyncRuntime.diff)
    last_changed = blocking(AsyncRuntime.last_changed)
    files = blocking(AsyncRuntime.files)
    read_file = blocking(AsyncRuntime.read_file)
    thread = blocking(AsyncRuntime.thread)
    message_page = blocking(AsyncRuntime.message_page)
    limits = blocking(AsyncRuntime.limits)
    add_usage = blocking(AsyncRuntime.add_usage)
    complete_id = blocking(AsyncRuntime.complete_id)
    ping = blocking(AsyncRuntime.ping)
    check_store = blocking(AsyncRuntime.check_store)
