"""A run's context while it is driven: each call gets a copy, and a successful write's changes go in the journal."""

import copy
import json
from collections.abc import Callable, Sequence
from typing import Any

import pydantic_core

from backstay.core.caller import RunInfo, ToolContext
from backstay.core.log import log
from backstay.core.messages import storable, stored_json
from backstay.core.redact import redact
from backstay.core.tool import Tool
from backstay.journal import entries as e

_ABSENT = object()


class RunContext:
    """Follows the context in the journal, and keeps `run.context` the same as that.

    `read` turns stored JSON into the agent's context type. `check` raises `ValueError` for JSON that may not be stored.
    """

    def __init__(self, run: RunInfo, stored: str, read: Callable[[str], Any], check: Callable[[str], None]) -> None:
        self._run = run
        self._stored = stored
        self._read = read
        self._check = check
        # Hooks and providers are given `run.context`, so calls are copied from a value that nobody else can change.
        self._value = copy.deepcopy(run.context)
        self._json = ""

    def follow(self, stored: str) -> None:
        """Take note of the context that the run has now."""
        if stored != self._stored:
            self._value, self._json = self._read(stored), ""
            # All the parts of the run's setup share this one `RunInfo`, which is frozen for its users.
            object.__setattr__(self._run, "context", copy.deepcopy(self._value))
        self._stored = stored

    def copy_for(self, tool: Tool) -> tuple[Any, str]:
        """Return the context for one call of the tool, which it may change, and its JSON before that."""
        if self._value is None or not (tool.function.context or tool.reconcile_function):
            return None, ""
        return copy.deepcopy(self._value), self._as_json()

    def changes(self, tool: Tool, given: ToolContext) -> Sequence[e.EntryBody]:
        """Return the entries for what a successful call has made of its copy. They must pass through `merged`."""
        if not given.context_before:
            return ()
        try:
            stored = stored_json("The context", given.context)
            if stored == given.context_before:
                return ()
            self._check(stored)
        except ValueError as error:
            if tool.effect != "read":
                return [_not_kept(f"The call of {tool.name}", error)]
        else:
            if tool.effect != "read":
                return [e.ContextChanged(given.call_id, stored, before=given.context_before)]
        log.warning("%s is a read, so its change to ctx.context is dropped. Give it effect='idempotent'.", tool.name)
        return ()

    def merged(self, bodies: Sequence[e.EntryBody], stored: str) -> Sequence[e.EntryBody]:
        """Return a call's entries for a run whose context is now `stored`. A workflow's writes can overlap."""
        if not bodies or not isinstance(changed := bodies[-1], e.ContextChanged):
            return bodies
        self.follow(stored)
        context = changed.context
        if changed.before != self._as_json():
            try:
                versions = map(json.loads, (changed.before, changed.context, self._as_json()))
                context = stored_json("The context", _merge("context", *versions))
                self._check(context)
            except ValueError as error:
                return [*bodies[:-1], _not_kept(f"Call {changed.call}", error)]
        return [*bodies[:-1], e.ContextChanged(changed.call, context)]

    def _as_json(self) -> str:
        """Return the context as a call's copy is written, which may differ from the stored JSON by its defaults."""
        self._json = self._json or pydantic_core.to_json(self._value, round_trip=True, fallback=repr).decode()
        return self._json


def _merge(path: str, before: Any, ours: Any, theirs: Any) -> Any:
    """Return a JSON value with the changes of two calls that overlapped. Raise `ValueError` if one would be lost."""
    if ours == before:
        return theirs
    if theirs == before:
        return ours
    versions = (before, ours, theirs)
    if all(isinstance(each, dict) for each in versions):
        fields = {
            name: _merge(f"{path}.{name}", *(each.get(name, _ABSENT) for each in versions)) for name in theirs | ours
        }
        return {name: value for name, value in fields.items() if value is not _ABSENT}
    if all(isinstance(each, list) and each[: len(before)] == before for each in versions):
        return theirs + ours[len(before) :]
    if ours == theirs and type(ours) in (str, bool, type(None)):  # Equal numbers may be two additions to a total.
        return ours
    raise ValueError(f"another call changed {path:.200} at the same time")


def _not_kept(call: str, error: ValueError) -> e.Halted:
    """Return the entry that fails the run. The call has had its effect, so it keeps its result."""
    message = (
        f"{call} succeeded, but its change to ctx.context cannot be kept: {str(error).rstrip('.')}. "
        "Fix the tool. The run can be resumed without that change."
    )
    return e.Halted("failed", "context", redact(storable(message)), drain=True)
