"""Asks the policy whether someone may undo, redo or rewind."""

import contextlib
import dataclasses
from typing import Any

from backstay.core.caller import Caller
from backstay.core.defaults import policy_arguments
from backstay.core.errors import NotAllowed
from backstay.core.signature import json_arguments
from backstay.engine import resumption
from backstay.engine.engine import Engine
from backstay.guard.gate import consult, may_decide
from backstay.guard.policy import CallRequest
from backstay.undo.action_log import ActionRecord
from backstay.undo.context import UndoContext
from backstay.undo.scope import UndoRequest, UndoScope


async def check_permission(engine: Engine, request: UndoRequest, scope: UndoScope, context: UndoContext) -> None:
    """Raise `NotAllowed` unless the requester may use "undo" and each tool whose work would be reversed.

    The request itself counts as their approval.
    """
    root = scope.roots[0]
    policy = engine.settings.policy
    who = request.by or root.caller
    if who.tenant not in (None, root.caller.tenant):
        raise NotAllowed(f"{who.id} belongs to another tenant than run {root.id}. Ask someone of its own.")
    if policy is None:
        bound = await engine.store.read(lambda db: [run.id for run in scope.roots if resumption.needs_policy(db, run)])
        if bound:
            raise NotAllowed(
                f"Run {bound[0]} was accepted under a policy, and this runtime has none to ask about the undo. "
                "Give it policy=. If the policy is gone for good, policy=Rules() allows everything."
            )
        return
    arguments = {"id": request.id, "redo": request.redo, "rewind": request.rewind, "force": bool(request.force)}
    calls = [CallRequest(who, root.agent, "undo", "write", arguments)]
    for action in scope.actions:
        if any(state.undone == request.redo for state in action.changes):
            calls += [_call_request(who, agent, action, context) for agent in action.agents]
    for call in calls:
        verdict, reason = await consult(policy, call)
        if verdict == "deny" or may_decide(policy, who, [dataclasses.replace(call, caller=root.caller)]) is False:
            what = "undo" if call.tool == "undo" else f"undo a call of {call.tool}"
            why = f" ({reason.rstrip('.')})" if reason else ""
            raise NotAllowed(f"The policy does not let {who.id or 'its caller'} {what}{why}. Give by= someone who may.")


def _call_request(who: Caller, agent: str, action: ActionRecord, context: UndoContext) -> CallRequest:
    """Return what the policy is asked about a call, under the names that its tool has today."""
    tool = context.origin(action).tool
    name = tool.name if tool else action.started.tool
    aliases = tool.aliases if tool else ()
    return CallRequest(who, agent, name, action.started.effect, _arguments(action, context), aliases)


def _arguments(action: ActionRecord, context: UndoContext) -> Any:
    """Return a call's arguments. They include the defaults that the policy saw, if the tool can still parse them."""
    if tool := context.origin(action).tool:
        with contextlib.suppress(ValueError):
            return policy_arguments(tool.parameters.parse(action.started.arguments, action.started.pinned))
    return json_arguments(action.started.arguments)
