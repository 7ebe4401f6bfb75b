"""A run's context while it is driven: each call gets a copy, and a successful write's changes go in the journal."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from backstay.core.caller import RunInfo, ToolContext
from backstay.core.log import log
from backstay.core.messages import storable, stored_json
from backstay.core.redact import redact
from backstay.core.tool import Tool
from backstay.journal import entries as e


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

    def follow(self, stored: str) -> None:
        """Take note of the context that the run has now."""
        if stored is not self._stored and stored != self._stored:
            self._value = self._read(stored)
            # All the parts of the run's setup share this one `RunInfo`, which is frozen for its users.
            object.__setattr__(self._run, "context", copy.deepcopy(self._value))
        self._stored = stored

    def copy_for(self, tool: Tool) -> Any:
        """Return the context for one call of the tool, which it may change."""
        takes_it = tool.function.context or tool.reconcile_function
        return copy.deepcopy(self._value) if takes_it else None

    def changes(self, tool: Tool, given: ToolContext) -> Sequence[e.EntryBody]:
        """Return the entries for what a successful call has made of its copy.

        The call has had its effect, so a change that cannot be kept leaves its result alone, and fails the run.
        """
        if given.context is None:
            return ()
        try:
            stored = stored_json("The context", given.context)
            if stored == stored_json("The context", self._value):
                return ()
            self._check(stored)
        except ValueError as error:
            if tool.effect != "read":
                message = (
                    f"The call of {tool.name} succeeded, but its change to ctx.context cannot be kept: "
                    f"{str(error).rstrip('.')}. Fix the tool. The run can be resumed without that change."
                )
                return [e.Halted("failed", "context", redact(storable(message)))]
        else:
            if tool.effect != "read":
                return [e.ContextChanged(given.call_id, stored)]
        log.warning("%s is a read, so its change to ctx.context is dropped. Give it effect='idempotent'.", tool.name)
        return ()
