"""Runs a call whose intent is committed, and turns however it ended into a result."""

from __future__ import annotations  # Otherwise the inner functions' annotations are evaluated for every call.

import asyncio
import collections
import contextlib
import json
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, MutableMapping, Sequence
from typing import Any

import msgspec

from backstay.core.caller import DONE, ToolContext
from backstay.core.change import Change
from backstay.core.deferred import Deferred
from backstay.core.errors import ToolError
from backstay.core.forms import Pause
from backstay.core.hooks import Replace, Retry, Stop
from backstay.core.log import log
from backstay.core.messages import Content, Outcome, storable, text_of
from backstay.core.redact import redact
from backstay.core.results import content_of, read_result, read_typed_result
from backstay.core.tool import Happened, Tool
from backstay.journal import entries as e
from backstay.loop import deferral, raised_errors
from backstay.loop.activity import Activity
from backstay.loop.call_endings import CONFIRMED, UNCHECKED, ended, unfinished_call
from backstay.loop.failures import NotStarted, UnknownOutcome, may_still_arrive
from backstay.loop.feed import Preview
from backstay.loop.invocation import Invocation, describe
from backstay.loop.protocols import Bodies, RecoveryResult, RunSetup, WrappedCall, context_for
from backstay.loop.state import CallState

# How long a cancelled async tool may take to unwind before the run goes on without it.
UNWIND_SECONDS = 1.0


class CallExecutor:
    """Runs the calls of one run. `append` commits an entry at once, for a call that is still in flight."""

    def __init__(self, setup: RunSetup, append: Callable[[e.EntryBody], Coroutine[Any, Any, None]]) -> None:
        self._setup = setup
        self._append = append
        self._read_result = read_typed_result if setup.agent.is_workflow else read_result
        self.closing = False

    async def perform(
        self,
        before: CallState,
        intent: e.CallIntent,
        tool: Tool,
        provided: dict[str, Any],
        thread_notes: dict[str, str],
        preview: Preview,
    ) -> Bodies:
        """Run the call, inside the wrapper if that covers it. Return its entries, or none to leave it open."""
        call = msgspec.structs.replace(before, intent=intent)
        notes = collections.ChainMap({}, thread_notes)  # The first map receives what this call writes.
        context = self._context(call, tool, notes, preview)
        if not intent.wrapped:
            return await self._run(call, tool, context, notes.maps[0])
        attached: list[e.ChangesRecorded] = []
        around = self._setup.wrapper.around(self._wrapped_call(call, tool, context, provided, attached))
        try:
            await around.__aenter__()
        except asyncio.CancelledError:
            return [] if self.closing else [unfinished_call(before, "it was cancelled")]
        except Exception as error:
            return [unfinished_call(before, storable(f"it could not have been undone ({redact(describe(error))})"))]
        try:
            bodies = await self._run(call, tool, context, notes.maps[0])
        finally:
            leaving = asyncio.ensure_future(around.__aexit__(None, None, None))
            while not leaving.done():  # Even a run that is cancelled meanwhile must know what the call changed.
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([leaving])
        if not leaving.cancelled() and (failure := leaving.exception()):
            log.error("What %s changed could not be recorded: %s", tool.name, describe(failure))
        # A write that is left open is investigated by the next owner, who records its changes.
        return [*attached, *bodies] if bodies or intent.effect != "write" else []

    async def _run(self, call: CallState, tool: Tool, context: ToolContext, notes: Mapping[str, str]) -> Bodies:
        arguments = tool.parameters.parse(call.arguments, call.pinned)
        observed = None if tool.effect == "read" else Activity()
        invocation = self._setup.resources.invoke(
            tool.function, arguments, context, then=self._read_unless_deferred, observed=observed
        )
        if tool.effect != "read":
            self._setup.detached_writes.watch(invocation)
        why = "it was cancelled"
        try:
            if not await invocation.finish(tool.timeout):
                why = f"it timed out after {tool.timeout:g} s"
        except asyncio.CancelledError:
            if self.closing:
                why = "the process stopped while it ran"
        if not invocation.task.done():
            invocation.stop()
            if not (invocation.in_thread and invocation.in_thread.running()):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([invocation.task], timeout=UNWIND_SECONDS)
            # An error while unwinding says nothing about whether the effect took place.
            if not invocation.task.done() or (invocation.error and not invocation.in_thread):
                return await self._end_cut_off(call, tool, invocation, why)
        if invocation.cut_off:
            return await self._end_cut_off(call, tool, invocation, why)
        if isinstance(invocation.value, Deferred):
            changes = self._setup.context.changes(tool, context)
            return [*await self.defer(call, tool, invocation.value, notes), *changes]
        if isinstance(invocation.value, Pause):
            return await self._pause(call, tool, invocation.value)
        outcome, parts = _outcome(invocation)
        raised_errors.report(self._setup, call, invocation.error)
        if invocation.error is not None and observed and not isinstance(invocation.error, ToolError):
            return await self._end_after_error(call, tool, context, notes, invocation)
        changes = self._setup.context.changes(tool, context) if outcome == "ok" else ()
        return [*await self.result(call, outcome, parts, notes), *changes]

    def _read_unless_deferred(self, value: object) -> tuple[Content, ...] | Deferred[Any] | Pause:
        return value if isinstance(value, Deferred | Pause) else self._read_result(value)

    async def _pause(self, call: CallState, tool: Tool, pause: Pause) -> Bodies:
        """Return the entries that ask a person. The tool's question passes the result hooks, as its caller reads it."""
        try:
            if pause.form is None:
                request = await self._setup.gate.ask("repeat", call, tool, pause.text)
                return [msgspec.structs.replace(request, memo=pause.memo)]
            parts, rulings = await self.apply_result_hooks(call, content_of(pause.text))
            request = await self._setup.gate.ask("question", call, tool)
        except asyncio.CancelledError:
            return [unfinished_call(call, "it was cancelled")]
        form = storable(json.dumps(pause.form, ensure_ascii=False))
        return [msgspec.structs.replace(request, memo=pause.memo, question=text_of(parts), form=form), *rulings]

    async def _end_after_error(
        self, call: CallState, tool: Tool, context: ToolContext, notes: Mapping[str, str], invocation: Invocation
    ) -> Bodies:
        """End a call that raised and is not a read. It has failed only if it is known to have had no effect."""
        error = invocation.error
        assert error is not None and invocation.observed
        never_acted = invocation.had_no_effect
        in_flight = may_still_arrive(error, invocation.observed)
        problem = storable(redact(describe(error)))
        happened = None
        with contextlib.suppress(asyncio.CancelledError):
            happened = await self._reconcile(call, tool, context)
        if happened:
            confirmed = f"The call raised {problem}, {CONFIRMED}"
            result = happened.result if isinstance(happened, Happened) else confirmed
            changes = self._setup.context.changes(tool, context)
            return [*await self.confirm(call, tool, result, notes), *changes]
        if never_acted or (happened is False and not in_flight):
            return await self.result(call, "failed", content_of(f"Failed: {problem}"), notes)
        note = ""
        if happened is False and not isinstance(error, UnknownOutcome):
            note = "It has not happened so far, but its request may still arrive."
        if tool.on_interrupt == "ask":
            return [await self._setup.gate.ask("interrupted", call, tool, f"It raised {problem}. {note}".strip())]
        # The error's message can hold whatever a result can, so it passes the same hooks.
        text = text_of(unfinished_call(call, f"it ended with an error ({problem.rstrip('.')})").parts)
        return await self.result(call, "interrupted", content_of(f"{text} {note}".strip()))

    async def _end_cut_off(self, call: CallState, tool: Tool, invocation: Invocation, why: str) -> Bodies:
        """End a call that timed out or was cancelled, or leave it open for the next owner."""
        running = invocation.running
        if running and tool.effect != "read":
            self._setup.detached_writes.add(
                invocation, self._setup.run, lambda: self._late_outcome(call, tool, invocation)
            )
        # At close, leave the call open if the next owner can do better than "interrupted". A cancelled async write
        # is not provably over: it may have handed its work to a thread or a server.
        if self.closing and (running or tool.effect != "write"):
            return []
        if not running and invocation.began is None:
            return [ended(call, "not_started", f"Not started: {why} before it could begin. Nothing was done.")]
        return await self.uncertain(call, tool, why)

    async def uncertain(self, call: CallState, tool: Tool, why: str) -> Bodies:
        """End a call whose outcome is not known, or ask a person what happened if its tool says so."""
        if tool.on_interrupt == "ask" and tool.effect != "read":
            return [await self._setup.gate.ask("interrupted", call, tool)]
        return [unfinished_call(call, why)]

    async def _late_outcome(self, call: CallState, tool: Tool, invocation: Invocation) -> Bodies:
        """Return the entries for a write that ended after it was given up, or none if its outcome is unknown."""
        if invocation.cut_off or isinstance(invocation.value, Pause):
            return []
        raised_errors.report(self._setup, call, invocation.error)
        if invocation.error is not None and not (invocation.in_thread and invocation.had_no_effect):
            return []
        if isinstance(invocation.value, Deferred):
            return await self.defer(call, tool, invocation.value, {})
        outcome, parts = _outcome(invocation)
        parts, rulings = await self.apply_result_hooks(call, parts)
        return [e.LateOutcome(call.call.id, call.call.name, outcome, parts), *rulings]

    async def investigate(
        self, call: CallState, tool: Tool, notes: MutableMapping[str, str], attached: list[e.ChangesRecorded]
    ) -> RecoveryResult:
        """Find out whether a call that was cut off happened. One that is safe to repeat counts as not having."""
        assert call.intent
        context, resources = self._context(call, tool, notes), self._setup.resources
        found = RecoveryResult()
        harmless = "write" not in (call.intent.effect, tool.effect)
        try:
            if call.intent.wrapped and self._setup.wrapper.covers(tool):
                provided = await resources.provide(tool.function)
                found = await self._setup.wrapper.recover(
                    self._wrapped_call(call, tool, context, provided, attached), call.wrapper_state
                )
        except Exception as error:
            log.error("Reconciling a call of %s failed: %s", tool.name, describe(error))
            return RecoveryResult(False) if harmless else found
        if harmless:
            return RecoveryResult(False)
        if found.happened is None:
            happened = await self._reconcile(call, tool, context)
            changes = self._setup.context.changes(tool, context) if happened else ()
            return RecoveryResult(happened, found.note, changes)
        return found

    async def _reconcile(self, call: CallState, tool: Tool, context: ToolContext) -> Happened | bool | None:
        """Return the answer of the tool's reconcile function, or None if it has none or that fails."""
        if tool.reconcile_function is None:
            return None
        try:
            async with asyncio.timeout(tool.timeout):
                arguments = tool.parameters.parse(call.arguments, call.pinned)
                answer = await self._setup.resources.call(tool.reconcile_function, arguments, context)
            if not isinstance(answer, Happened | bool | None):
                raise TypeError(f"It must return Happened(result), True, False or None, not {type(answer).__name__}.")
        except Exception as error:
            log.error("Reconciling a call of %s failed: %s", tool.name, describe(error))
            return None
        return answer

    async def confirm(self, call: CallState, tool: Tool, result: object, notes: Mapping[str, str]) -> Bodies:
        """Return the entries for a call that is found to have happened, with this result."""
        if isinstance(result, Deferred):
            return await self.defer(call, tool, result, notes)
        parts = self._read_result(result) if isinstance(result, str) else content_of(result)
        return await self.result(call, "ok", parts, notes)

    async def defer(self, call: CallState, tool: Tool, deferred: Deferred[Any], notes: Mapping[str, str]) -> Bodies:
        """Return the entries that make the call wait. Its note passes the result hooks, as the model may read it."""
        entry = deferral.deferred_entry(call, tool, deferred, notes, screened=self._setup.hooks.covers("result"))
        if not entry.note:
            return [entry]
        try:
            parts, rulings = await self.apply_result_hooks(call, content_of(entry.note))
        except asyncio.CancelledError:  # The key must not be lost.
            parts, rulings = (), ()
        return [msgspec.structs.replace(entry, note=text_of(parts)), *rulings]

    async def result(
        self, call: CallState, outcome: Outcome, parts: tuple[Content, ...], notes: Mapping[str, str] | None = None
    ) -> Bodies:
        """Return the entries that end the call with this result, once the result hooks have seen it."""
        try:
            parts, rulings = await self.apply_result_hooks(call, parts)
        except asyncio.CancelledError:  # The outcome is known, and must not turn into "interrupted".
            parts, rulings = content_of(UNCHECKED), ()
        return [e.CallEnded(call.call.id, call.call.name, parts, outcome, dict(notes or {}) or None), *rulings]

    async def apply_result_hooks(
        self, call: CallState, parts: tuple[Content, ...]
    ) -> tuple[tuple[Content, ...], Bodies]:
        """Return a result as the hooks leave it, and the entries for their rulings."""
        if not self._setup.hooks.covers("result"):
            return parts, ()
        ruling, bodies = await self._setup.hooks("result", text_of(parts), call)
        match ruling:
            case Replace(value):
                return content_of(value), bodies
            case Retry(message) | Stop(message):
                return content_of(f"[The call ran, but its result was withheld.] {message}"), bodies
        return parts, bodies

    def _context(
        self, call: CallState, tool: Tool, notes: MutableMapping[str, str], preview: Preview | None = None
    ) -> ToolContext:
        loop, loop_thread = asyncio.get_running_loop(), threading.get_ident()

        def report(text: str, partial: bool) -> None:
            with contextlib.suppress(RuntimeError):  # The tool may have outlived the runtime.
                if preview:
                    loop.call_soon_threadsafe(
                        self._setup.feed.show, preview, ("output" if partial else "progress", storable(text))
                    )

        def save(changes: Sequence[Change]) -> Awaitable[None]:
            saving = self._append(e.ChangesRecorded(call.call.id, tuple(changes)))
            if threading.get_ident() == loop_thread:
                return loop.create_task(saving)
            asyncio.run_coroutine_threadsafe(saving, loop).result()
            return DONE

        own_copy, before = self._setup.context.copy_for(tool)
        return context_for(
            self._setup.run,
            call,
            own_copy,
            context_before=before,
            _report=report,
            thread_notes=notes,
            save_changes=save,
        )

    def _wrapped_call(
        self,
        call: CallState,
        tool: Tool,
        context: ToolContext,
        provided: dict[str, Any],
        attached: list[e.ChangesRecorded],
    ) -> WrappedCall:
        arguments = tool.parameters.parse(call.arguments, call.pinned)
        return WrappedCall(self._setup.run, tool, arguments, context, provided, self._append, attached)


def _outcome(invocation: Invocation) -> tuple[Outcome, tuple[Content, ...]]:
    if (error := invocation.error) is None:
        return "ok", invocation.value
    if isinstance(error, ToolError):
        return "not_started" if isinstance(error, NotStarted) else "failed", content_of(str(error))
    return "failed", content_of(f"Failed: {redact(describe(error))}")
