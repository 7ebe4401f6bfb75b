"""Puts a call's arguments through the arguments hooks, before anything else looks at them."""

import msgspec
import pydantic_core

from backstay.core.hooks import Replace, Retry, Stop
from backstay.core.messages import storable
from backstay.core.signature import json_arguments
from backstay.journal import entries as e
from backstay.loop.call_endings import ended, unfinished_call
from backstay.loop.protocols import Bodies, Guardrails, RunSetup
from backstay.loop.state import CallState, RunState
from backstay.loop.state.call import Proposed


def are_due(setup: RunSetup, call: CallState) -> bool:
    """Return whether hooks have yet to see the call's arguments. A call of an unknown tool never reaches them."""
    if not setup.hooks.covers("arguments") or call.checked is not None:
        return False
    return isinstance(call.phase, Proposed) and setup.tools.get(call.call.name) is not None


async def check_turn(setup: RunSetup, run: RunState, call: CallState) -> Bodies:
    """Return the entries that pass the call's arguments, end the call, or halt the run.

    If they pass, so do those of the turn's other calls that can, so that a person is asked about all at once.
    """
    has_passed, bodies = await _check(setup.hooks, call)
    if not has_passed:
        return bodies
    others = [await _check(setup.hooks, each) for each in run.calls if each is not call and are_due(setup, each)]
    return [*bodies, *(body for has_passed, rulings in others if has_passed for body in rulings)]


async def _check(hooks: Guardrails, call: CallState) -> tuple[bool, Bodies]:
    """Return whether the arguments pass, and the entries that say so."""
    try:
        given = json_arguments(call.arguments)
        if not isinstance(given, dict):
            raise ValueError("they must be a JSON object")
    except ValueError as error:
        return False, [unfinished_call(call, storable(f"the arguments are invalid ({error})"))]
    ruling, bodies = await hooks("arguments", given, call)
    arguments = call.arguments
    match ruling:
        case Stop():
            return False, bodies
        case Retry(message):
            return False, [*bodies, ended(call, "not_started", storable(f"Not started: {message}"))]
        case Replace(value):
            try:
                if not isinstance(value, dict):
                    raise ValueError
                arguments = pydantic_core.to_json(value).decode()
            except ValueError:
                message = (
                    f"An arguments hook replaced the arguments of {call.call.name} with a {type(value).__name__} that "
                    "is no JSON object. Give Replace a dict of all the arguments, by name."
                )
                return False, [*bodies, e.Halted("failed", "hook_error", message)]
    *earlier, last = bodies
    assert isinstance(last, e.HookRan)
    return True, [*earlier, msgspec.structs.replace(last, call=call.call.id, arguments=arguments)]
