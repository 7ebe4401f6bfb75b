"""Grants: an approval that also covers later calls of its tool, for the rest of the thread."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from backstay.core.caller import Caller
from backstay.core.defaults import decode_defaults, fill_in
from backstay.core.errors import InvalidInput
from backstay.core.signature import json_arguments
from backstay.core.tool import Tool
from backstay.guard.commands import END, is_simple, starts_with
from backstay.journal import approvals, runs
from backstay.journal.store import Connection

COMMAND = "command"


@dataclass(frozen=True)
class Grant:
    """An approval that also covers later calls of its tool, for the rest of the thread.

    `id` is that of the approval that it came with. With a `prefix`, it covers only the simple commands that begin so,
    and whose other arguments are as in `arguments`.
    """

    id: str
    agent: str
    tool: str
    prefix: str | None
    arguments: Mapping[str, Any]
    by: Caller
    at: datetime
    # Its giver could approve only where the policy or the tool says so, and not by their role.
    _restricted: bool = field(default=False, repr=False, compare=False)

    @staticmethod
    def for_command(command: str) -> str | None:
        """Return the `grant=` that covers exactly this command, or None if it is not one simple command."""
        return command.strip() + END if is_simple(command) else None


def of_thread(db: Connection, root: str) -> list[Grant]:
    """Return the grants that hold on a thread and on its subagents' threads."""
    found = []
    for record in approvals.grants(db, root):
        asked, _ = approvals.question(db, record)
        decision = approvals.decision(db, record)
        run = runs.find(db, record.run)
        assert decision and run
        decided, at = decision
        assert decided.by
        others = _other_arguments(asked.shown(decided.arguments, decided.pinned)) if decided.grant else {}
        when = datetime.fromtimestamp(at, UTC)
        prefix = decided.grant or None
        agent = asked.agent or run.agent
        found.append(Grant(record.id, agent, asked.tool, prefix, others, decided.by, when, decided.restricted))
    return found


def covers(grant: Grant, agent: str, tool: Tool, arguments: str, pinned: str) -> bool:
    """Return whether the grant covers this call by this agent."""
    if grant.agent != agent or grant.tool not in tool.all_names:
        return False
    if grant.prefix is None:
        return True
    given = fill_in(json_arguments(arguments), decode_defaults(pinned))
    return starts_with(given.get(COMMAND, ""), grant.prefix) and _other_arguments(given) == grant.arguments


def check_prefix(prefix: str, arguments: Mapping[str, Any]) -> None:
    """Raise `InvalidInput` unless the call is one simple command that starts with the prefix."""
    if not isinstance(arguments.get(COMMAND), str):
        raise InvalidInput(f"This call has no {COMMAND!r} argument to take a prefix of. Grant the whole tool instead.")
    if not starts_with(arguments[COMMAND], prefix):
        raise InvalidInput(f"This is not one simple command that starts with {prefix!r}. Approve it without a grant.")


def _other_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments besides the command and its timeout, which does not change what it may do."""
    return {name: value for name, value in arguments.items() if name not in (COMMAND, "timeout")}
