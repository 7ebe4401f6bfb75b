"""One trial: a run of an agent on a case, in a copy of the files, that touches nothing else."""

import asyncio
import contextlib
import dataclasses
import filecmp
import functools
import hashlib
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from backstay.context.transcript import Transcript
from backstay.core.agent import Agent
from backstay.core.budget import SpendLimit
from backstay.core.caller import NOBODY, Caller, RunInfo, caller_of
from backstay.core.errors import InvalidInput, NotFound, RuntimeUnavailable, ThreadBusy
from backstay.core.messages import Content, storable
from backstay.core.signature import Function
from backstay.core.tool import Tool
from backstay.engine import history, inputs, operations, transitions
from backstay.engine.access import find_run
from backstay.engine.engine import Engine
from backstay.engine.inherited_hooks import check_may_quote
from backstay.engine.placement import RunOverrides, RunPlacement
from backstay.engine.transitions import JournalWrite, Submission
from backstay.engine.views import Run
from backstay.evals.cases import Case, ToolCall
from backstay.evals.leftovers import TRIAL, leftover_trials
from backstay.evals.replay import Replay, ReplayedRuns, TrialGate, calls_of
from backstay.evals.replay_history import with_current_skills
from backstay.journal import clock, runs, threads
from backstay.journal import entries as e
from backstay.journal.run_entries import entries_of
from backstay.journal.store import Connection
from backstay.loop.draft import inherited
from backstay.loop.no_wrapper import NoWrapper
from backstay.loop.protocols import RunSetup, companion
from backstay.loop.resources import Resources
from backstay.loop.state import CallState
from backstay.memory.tools import MemoryAccess
from backstay.sandbox import Sandbox, file_tools, local, probe_bubblewrap
from backstay.sandbox.relocation import relocated
from backstay.skills.toolset import skills_of
from backstay.undo import forks
from backstay.undo.files import FileHistory
from backstay.workflows.entries import ClockRead
from backstay.workflows.program import WorkflowProgram


@dataclass(frozen=True)
class TrialStart:
    """The state that a case starts from.

    `first` is the thread's first entry. For a past run, `added` is the context that was added to its prompt, and
    `times` are those that its workflow read.
    """

    request: e.Submitted
    prompt: tuple[Content, ...]
    first: e.Forked | e.Imported
    calls: Sequence[ToolCall]
    snapshot: Any = None
    added: tuple[Content, ...] | None = None
    times: Sequence[float] = ()


def start_of(db: Connection, case: Case, agent: Agent, skill: str | None, caller: Caller | None) -> TrialStart:
    """Return how a case starts. Raises `InvalidInput` or `NotFound` if it does not fit the agent or the store."""
    if case.run is None:
        who = caller_of(case.caller) if case.caller else caller or NOBODY
        request = e.Submitted(agent.name, who, inputs.context(agent, case.context), skill=skill)
        first = e.Imported(history.imported(case.history))
        return TrialStart(request, inputs.prompt_for(agent, case.prompt), first, case.calls)
    record = find_run(db, case.run, None)
    if record.parent or record.status in runs.UNFINISHED:
        raise InvalidInput(f"Run {record.id} is a subagent's, or has not ended. Use a whole run that has.")
    check_may_quote(db, agent, [record.id])
    bodies = [each.body for each in entries_of(db, record)]
    request, *_ = (each for each in bodies if isinstance(each, e.Submitted))
    sent, *later = (each for each in bodies if isinstance(each, e.MessageReceived))
    if later:
        raise InvalidInput(f"Run {record.id} was sent more messages on its way, so its prompt is not its whole task.")
    snapshot = forks.starting_point(db, record).snapshot
    added = next((each.added for each in bodies if isinstance(each, e.MessageRead)), ())
    calls = [*calls_of(db, record.id), *case.calls]
    pointer = msgspec.structs.replace(forks.pointer_before(db, record), replay=True)
    times = [each.time for each in bodies if isinstance(each, ClockRead)]
    return TrialStart(request, sent.parts, pointer, calls, snapshot, added, times)


@dataclass(frozen=True)
class TrialRun:
    """The run of one trial. It is stored with no caller, so it uses up no caller's limit and no caller sees it."""

    engine: Engine
    id: str
    agent: Agent
    start: TrialStart
    group: str
    limits: Sequence[SpendLimit]
    simulators: Mapping[str, Function]
    sandbox: Callable[[Path], Sandbox] | None
    folder: Path

    async def copy_files(self, case: Case) -> bool:
        """Put the case's files in the folder, and return whether it has any. Raises `NotFound` if they are missing."""
        engine, files, snapshot = self.engine, case.files, self.start.snapshot
        file_history = engine.extensions.get(FileHistory)
        if isinstance(files, Mapping):
            await asyncio.to_thread(_write_files, self.folder, files)
            return True
        uses_sandbox = any(key is Sandbox for each in self.agent.with_subagents() for _, key in each.needed_resources())
        if not (files or snapshot or uses_sandbox):
            return False
        if case.run is None:
            context = inputs.read_context(self.agent, self.start.request.context)
            info = RunInfo(self.id, self.id, self.agent.name, self.start.request.caller, context, self.id)
            own = Resources({Sandbox: lambda _: local(files)} if files else engine.providers, info, engine.tasks.spawn)
            try:
                snapshot = await file_history.with_snapshots().begin(info, file_tools, own.get)
            finally:
                await own.close()
        await file_history.checkout(snapshot, self.folder)
        if case._source:
            await asyncio.to_thread(_remove_case_file, case._source, self.folder)
        return True

    async def run(self) -> Run:
        """Submit the run, drive it to its end, and return it."""
        engine, start = self.engine, self.start
        nobody = Caller("", tenant=start.request.caller.tenant)
        kept = ("context", "budget", "approval", "skill", "overtakes", "client_tools", "restart")
        own: dict[str, Any] = {name: getattr(start.request, name) for name in kept}
        own["workflow"] = self.agent.is_workflow
        request = e.Submitted(TRIAL, nobody, group=self.group, root_agent=self.agent.name, **own)
        skills = await skills_of(engine.store, self.agent, nobody.tenant or "")

        def submit(change: JournalWrite) -> None:
            first, source = e.Entry(1, clock.now(), "", start.first), None
            if isinstance(start.first, e.Forked):
                source = change.thread(start.first.thread).id
                if skills:
                    first = with_current_skills(inherited(change.db, first), skills) or first
            thread = threads.create(change.db, self.id, nobody, first.at, source=source)
            threads.append(change.db, thread.key, [first])
            transitions.submit(change, Submission(self.id, self.id, request, start.prompt, ""))
            threads.set_owner(change.db, thread.key, engine.store.owner)  # Otherwise it would look abandoned.

        async def begin() -> asyncio.Task[Any]:
            await engine.writer.change(None, submit)
            overrides = RunOverrides(
                agent=self.agent.name,
                caller=start.request.caller,
                limits=self.limits,
                providers={Sandbox: self._provide_sandbox},
                adapt=self._adapt,
            )
            return engine.dispatcher.launch(self.id, self.id, RunPlacement(self.agent, self.id, overrides=overrides))

        beginning = asyncio.create_task(begin())
        try:
            await asyncio.shield(await asyncio.shield(beginning))
        except asyncio.CancelledError:
            with contextlib.suppress(RuntimeUnavailable):  # its tools must be done before the folder goes
                driving = await beginning
                await self._halt("Its evaluation was stopped.")
                await asyncio.wait([driving])
            raise
        run = await engine.store.read(lambda db: engine.view(db, find_run(db, self.id, None), self.agent.output_format))
        if run.status in runs.UNFINISHED:
            raise RuntimeUnavailable("The evaluation was cut off. Run it again with the same id to go on.")
        return dataclasses.replace(
            run,
            agent=self.agent.name,
            last_agent=self.agent.name if run.last_agent == TRIAL else run.last_agent,
            caller=start.request.caller,
            _context_shape=self.agent.context_shape,
        )

    def _adapt(self, setup: RunSetup) -> RunSetup:
        """Return the run's setup with the trial's gate, and with nothing recorded for undo."""

        async def recorded_context(text: str, *, first: bool) -> Sequence[Content]:
            """Return the context that the past run had, since memory would now recall that very run."""
            return () if setup.run.parent else self.start.added or ()

        if isinstance(setup.program, WorkflowProgram) and not setup.run.parent:
            setup.program.times = self.start.times
        gate = TrialGate(setup.gate, self._replay, functools.partial(self._is_inside, setup), self._halt)
        sources = setup.sources if self.start.added is None else [recorded_context]
        others = ReplayedRuns(self.engine.store, setup.run.thread)
        on_takeover = setup.takeover_sources if self.start.added is None else ()
        return msgspec.structs.replace(
            setup, gate=gate, sources=sources, takeover_sources=on_takeover, wrapper=NoWrapper(), others=others
        )

    @functools.cached_property
    def _replay(self) -> Replay:
        return Replay(self.start.calls, self.simulators)

    async def _is_inside(self, setup: RunSetup, tool: Tool, call: CallState) -> bool:
        """Return whether a call stays inside the trial, and so may really run.

        A user's tool may do anything besides using its sandbox, unless it declares that it only reads.
        """
        needs = set(tool.function.needs.values())
        if tool.subagent or needs == {Transcript} or tool.confined_to == "definition":
            return True
        if needs == {MemoryAccess}:
            return tool.effect == "read" and self.start.added is None
        if needs != {Sandbox}:
            return False
        if tool.effect == "read" or tool.confined_to == "files":
            return True
        if tool.confined_to != "commands" or not (self.sandbox or probe_bubblewrap()):
            return False
        if tool.widened_sandbox and isinstance(tool.approval, Function):
            # Such a tool asks for approval exactly when the call would widen its sandbox.
            return not await companion(tool.approval, tool, call, setup.run, setup.resources)
        return True

    async def _provide_sandbox(self, run: RunInfo) -> AsyncIterator[Sandbox]:
        own = Resources(self.engine.providers, run, self.engine.tasks.spawn)
        try:
            make = self.sandbox or functools.partial(relocated, await own.get(Sandbox))
            yield await asyncio.to_thread(make, self.folder)
        finally:
            await own.close()

    async def _halt(self, why: str) -> None:
        def halt(change: JournalWrite) -> None:
            transitions.halt(
                change, find_run(change.db, self.id, None), e.Halted("cancelled", "inconclusive", storable(why))
            )

        await self.engine.tasks.shielded(self.engine.writer.change(self.id, halt))


@contextlib.asynccontextmanager
async def scratch_folder(engine: Engine, trial: str) -> AsyncIterator[Path]:
    """Yield a temporary folder. Afterwards delete it, and any sandbox that was made for the trial's thread."""
    made = tempfile.TemporaryDirectory(prefix=_prefix(engine, trial), ignore_cleanup_errors=True)
    try:
        yield Path(made.name).resolve()
    finally:
        await asyncio.to_thread(made.cleanup)
        if delete := getattr(engine.providers.get(Sandbox), "delete_thread", None):
            await asyncio.to_thread(delete, trial)


async def clean_up_trials(engine: Engine) -> None:
    """End the trials that a crash cut off, and delete the old ones. Their spend stays in the ledger."""
    store = engine.store

    def delete(id: str, db: Connection) -> None:
        if thread := threads.find(db, id):
            transitions.delete(db, thread, store, engine.extensions.delete_hooks)

    for run in await store.read(lambda db: leftover_trials(db, store)):
        with contextlib.suppress(NotFound, ThreadBusy):  # another process has got there first
            if run.status not in runs.UNFINISHED:
                await store.write(functools.partial(delete, run.id), durable=False)
                continue
            await operations.cancel(engine, run, None, functools.partial(engine.view, record=run))
            async with scratch_folder(engine, run.id) as folder:
                for each in folder.parent.glob(f"{_prefix(engine, run.id)}*"):
                    await asyncio.to_thread(shutil.rmtree, each, ignore_errors=True)


def _prefix(engine: Engine, trial: str) -> str:
    return f"backstay-{hashlib.sha256(repr((engine.store.name, trial)).encode()).hexdigest()[:20]}-"


def _remove_case_file(source: Path, folder: Path) -> None:
    """Take the file of cases out of a trial's folder, where the agent could read the expected answers."""
    for depth in range(1, len(source.parts)):
        found = folder.joinpath(*source.parts[depth:])
        with contextlib.suppress(OSError):  # most of these paths do not exist
            if found.resolve() == found and filecmp.cmp(found, source, shallow=False):
                found.unlink()


def _write_files(folder: Path, files: Mapping[str, str]) -> None:
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(storable(text).encode())
    except (OSError, ValueError) as error:
        raise NotFound(f"The case's files cannot be written: {error}.") from None
