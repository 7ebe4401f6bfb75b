"""Runs an agent's hooks, in order, and turns their rulings into entries."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from backstay.core.caller import RunInfo
from backstay.core.hooks import Hook, HookContext, Point, Replace, Retry, Ruling, Stop
from backstay.core.log import log
from backstay.core.messages import storable
from backstay.core.redact import redact
from backstay.core.signature import is_async, json_arguments, name_of
from backstay.journal import entries as e
from backstay.loop.invocation import Invocation, describe
from backstay.loop.state import CallState

Check = Callable[[Any, HookContext], Awaitable[Ruling]]


class _NoRuling(TypeError):
    """A hook returned something that is not a ruling."""


class HookRunner:
    """Runs the hooks of one run."""

    def __init__(self, run: RunInfo, hooks: Sequence[Hook]) -> None:
        self._run = run
        self._hooks: dict[Point, list[tuple[str, Check]]] = {}
        for hook in hooks:
            self._hooks.setdefault(hook.on, []).append((name_of(hook.check), _prepared(hook)))

    def covers(self, point: Point) -> bool:
        """Return whether there are hooks at this point."""
        return point in self._hooks

    async def __call__(
        self, point: Point, value: Any, call: CallState | None = None
    ) -> tuple[Ruling, list[e.EntryBody]]:
        """Return the ruling of the hooks at this point, and the entries that record it.

        Each hook sees the value as the one before left it. A hook that raises fails the run, because the value was
        never passed.
        """
        if call:
            context = HookContext(self._run, call.call.name, json_arguments(call.arguments))
        else:
            context = HookContext(self._run)
        bodies: list[e.EntryBody] = []
        replaced: Replace | None = None
        for name, check in self._hooks.get(point, ()):
            try:
                ruling = await check(replaced.value if replaced else value, context)
            except Exception as error:
                detail = redact(storable(f"The {point} hook {name} failed: {describe(error)}"))
                message = detail
                if not isinstance(error, _NoRuling):  # An error's text may well quote the value.
                    log.error("Run %s: %s", self._run.id, detail)
                    message = f"The {point} hook {name} failed with {type(error).__name__}. The host's log says more."
                bodies += [
                    e.HookRan(name, point, "raised", detail),
                    e.Halted("failed", "hook_error", storable(message)),
                ]
                return Stop("It could not be checked."), bodies
            match ruling:
                case Stop(message):
                    message = storable(str(message))
                    return ruling, [
                        *bodies,
                        e.HookRan(name, point, "stopped", message),
                        e.Halted("stopped", "guardrail", message),
                    ]
                case Retry(message):
                    return ruling, [*bodies, e.HookRan(name, point, "retry", storable(str(message)))]
            replaced = ruling or replaced
            bodies.append(e.HookRan(name, point, "replaced" if ruling else "passed"))
        return replaced, bodies


def _prepared(hook: Hook) -> Check:
    """Return an async function that calls the hook, with the context only if it takes one."""

    @functools.cache
    def shape() -> tuple[int, bool]:
        parameters = inspect.signature(hook.check).parameters.values()
        return max(sum(each.default is each.empty for each in parameters), 1), is_async(hook.check)

    async def check(*given: Any) -> Ruling:
        parameter_count, awaited = shape()
        ruling = await Invocation(functools.partial(hook.check, *given[:parameter_count]), is_async=awaited).result()
        if not isinstance(ruling, Replace | Retry | Stop | None):
            raise _NoRuling(f"It must return None, Replace, Retry or Stop, not {type(ruling).__name__}.")
        if hook.on == "request" and isinstance(ruling, Retry):
            raise _NoRuling("It must return None, Replace or Stop, since there is nothing to try again.")
        return ruling

    return check
