"""The check before each call: the policy, the agent's mode, repeats of interrupted calls, approvals and grants."""

import contextlib
import functools
from collections.abc import Sequence
from typing import get_args

import msgspec
import pydantic_core

from backstay.core.agent import Agent, Mode
from backstay.core.caller import Caller, RunInfo
from backstay.core.defaults import policy_arguments
from backstay.core.log import log
from backstay.core.messages import storable, text_of
from backstay.core.names import new_id
from backstay.core.redact import redact
from backstay.core.results import content_of
from backstay.core.signature import is_async
from backstay.core.tool import BoundPreview, Tool
from backstay.guard import consent, grants
from backstay.guard.policy import CallRequest, Policy, Verdict
from backstay.guard.rules import Rules
from backstay.journal import clock
from backstay.journal import entries as e
from backstay.journal.store import Store
from backstay.loop.invocation import Invocation, describe
from backstay.loop.overtaking import pending_like
from backstay.loop.protocols import Allowed, Denied, companion
from backstay.loop.resources import Resources
from backstay.loop.state import CallState, State
from backstay.loop.state.call import Decided

_VERDICTS = get_args(Verdict)


class PermissionGate:
    """The loop's `Gate` for one run.

    `lineage` is the run's agent and those above it. A call must satisfy them all, and the run's own `mode`.
    """

    def __init__(
        self,
        run: RunInfo,
        lineage: Sequence[Agent],
        mode: Mode | None,
        policy: Policy | None,
        resources: Resources,
        store: Store,
    ) -> None:
        self._run = run
        self._lineage = lineage
        self._policy = policy
        self._resources = resources
        self._store = store
        self._modes = {mode, *(agent.approval for agent in lineage)}
        self._quick: dict[str, bool] = {}

    def offers(self, tool: Tool) -> bool:
        """Return whether the model may be offered this tool."""
        if self._breaks_read_only(tool):
            return False
        if (offers := getattr(self._policy, "offers", None)) is None:
            return True
        policy, caller = self._policy, self._run.caller
        if isinstance(policy, Rules) and type(policy).offers is Rules.offers:  # Rules also know a tool's aliases.
            return all(policy._offers(caller, agent.name, tool.all_names, tool.effect) for agent in self._lineage)
        try:
            return all(offers(caller, agent.name, tool.name, tool.effect) for agent in self._lineage)
        except Exception as error:
            log.error("The policy failed on %s: %s", tool.name, describe(error))
            return False

    def is_quick(self, tool: Tool) -> bool:
        """Return whether checking a call of this tool runs none of the user's code."""
        if tool.name not in self._quick:
            may_ask = tool.approval or tool.preview_function or {"writes", "always"} & self._modes
            self._quick[tool.name] = not may_ask and self._is_policy_quick(tool)
        return self._quick[tool.name]

    def _is_policy_quick(self, tool: Tool) -> bool:
        if type(self._policy) is not Rules:
            return self._policy is None
        rules, caller = self._policy, self._run.caller
        return not any(rules._may_ask(caller, agent.name, tool.all_names, tool.effect) for agent in self._lineage)

    async def check(self, state: State, call: CallState, tool: Tool) -> Allowed | Denied | e.ApprovalRequested:
        """Allow the call, deny it, or return the request that a person must decide first."""
        requests = self._requests(call.arguments, tool, call.pinned) if self._policy else []
        permission = await self._permission(tool, requests)
        if isinstance(permission, Denied):
            return permission
        reasons_to_ask = permission
        if tool.asks_person:
            return await self.ask("question", call, tool)
        earlier = [] if tool.effect == "read" else _repeated(state, call, tool)
        key = next((each.idempotency_key for each, identical in earlier if identical), None) if earlier else None
        harmless = tool.effect == "idempotent" and key is not None
        if earlier and not (harmless or call.intent or "repeat" in call.approved):
            return await self.ask("repeat", call, tool)
        if tool.effect != "read" and (other := await self._pending_in(state, call, tool)):
            return await self.ask("repeat", call, tool, f"A call like this one is already pending, in run {other}.")
        needs_approval = not call.approved and (reasons_to_ask or await self._wants_approval(call, tool))
        if needs_approval and not await self._is_granted(call, tool, requests):
            return await self.ask("call", call, tool, reasons_to_ask[0] if reasons_to_ask else "")
        if call.consent and (new_request := await self._recheck_consent(call, tool, call.consent)):
            return new_request
        repeats = tuple(each.idempotency_key for each, _ in earlier)
        return Allowed(key, repeats, gated=bool(needs_approval or call.approved))

    async def _pending_in(self, state: State, call: CallState, tool: Tool) -> str | None:
        """Return another run whose pending call this one would repeat. A call that was there first repeats none."""
        run = state.runs.get(self._run.id)
        if run is None or not (state.paused or run.preempted) or run.is_set_aside or call.intent or call.consent:
            return None
        return await self._store.read(lambda db: pending_like(db, self._run.root_thread, state, call, tool))

    async def _recheck_consent(self, call: CallState, tool: Tool, approval: Decided) -> e.ApprovalRequested | None:
        """Return a new request if the call is no longer what its approver saw, otherwise None."""
        asked, decided = approval.request, approval.decision
        # A preview that was plain text binds nothing, and need not be made again.
        is_unbound = asked.fingerprint and asked.digest is None
        if is_unbound and not consent.what_changed(asked, decided, self._request(asked.kind, call, tool, "", None)):
            return None
        current = await self.ask(asked.kind, call, tool)
        if (note := consent.what_changed(asked, decided, current)) is None:
            return None
        return msgspec.structs.replace(current, preview=f"{note}\n{current.preview}".strip("\n"))

    async def refusal(self, tool: Tool, arguments: str) -> str | None:
        """Return why a read that nobody can be asked about may not be made, or None if it may."""
        permission = await self._permission(tool, self._requests(arguments, tool))
        if isinstance(permission, Denied):
            return permission.reason
        reasons_to_ask = permission
        own = self._lineage[-1].tools_by_name.get(tool.name, tool)
        gated = reasons_to_ask or "always" in self._modes or own.approval
        return f"it needs approval. Call {tool.name} to ask for that." if gated else None

    async def recheck_approver(self, call: CallState, tool: Tool) -> e.ApprovalRequested | None:
        """Return a new approval request if the approver was not authorized, and otherwise None.

        The process that stored the decision may not have known the policy. An approver who edited the arguments must be
        authorized for both versions.
        """
        if not isinstance(call.phase, Decided) or call.phase.request.kind == "question":
            return None
        asked, decided = call.phase.request, call.phase.decision
        if not (self._policy or asked.caller_may_approve):
            return None
        before = msgspec.structs.replace(call, arguments=asked.arguments, pinned=asked.pinned)
        requests: list[CallRequest] = []
        for version in (before, call):
            with contextlib.suppress(ValueError):  # A call with invalid arguments never runs.
                requests += self._requests(version.arguments, tool, version.pinned)
        if decided.verdict == "denied" or not decided.by or not requests:
            return None
        if self._may_approve(decided.by, tool, requests, restricted=decided.restricted):
            return None
        return await self.ask(
            asked.kind, before, tool, f"{decided.by.id} {decided.verdict} this, but is not allowed to."
        )

    async def ask(self, kind: e.ApprovalKind, call: CallState, tool: Tool, note: str = "") -> e.ApprovalRequested:
        """Return a request of this kind about the call, with `note` above its preview."""
        preview, digest = "", None
        if tool.preview_function:
            try:
                shown = await companion(tool.preview_function, tool, call, self._run, self._resources)
                if isinstance(shown, BoundPreview):
                    digest = shown.digest
                    shown = shown.text
                preview = text_of(content_of(shown))
            except Exception as error:
                preview, digest = f"(No preview: {redact(describe(error))})", consent.NO_PREVIEW
        return self._request(kind, call, tool, storable(f"{note}\n{preview}").strip("\n"), digest)

    def _request(
        self, kind: e.ApprovalKind, call: CallState, tool: Tool, preview: str, digest: str | None
    ) -> e.ApprovalRequested:
        timeouts = [agent.approval_timeout for agent in self._lineage if agent.approval_timeout]
        deadline = clock.now() + min(timeouts) if timeouts else None
        defaults = {name: spec["default"] for name, spec in tool.schema["properties"].items() if "default" in spec}
        return e.ApprovalRequested(
            approval=new_id("approval"),
            call=call.call.id,
            kind=kind,
            tool=tool.name,
            effect=tool.effect,
            arguments=call.arguments,
            preview=preview,
            deadline=deadline,
            defaults=pydantic_core.to_json(defaults).decode(),
            pinned=call.pinned,
            fingerprint=consent.fingerprint(tool, call.arguments, call.pinned),
            digest=digest,
            aliases=tool.aliases,
            caller_may_approve=tool.caller_may_approve,
            agent=self._run.agent,
        )

    async def _permission(self, tool: Tool, requests: Sequence[CallRequest]) -> Denied | list[str]:
        """Return a denial, or else the policy's reasons to ask a person, which may be none."""
        if self._breaks_read_only(tool):
            return Denied("this agent may only read.")
        verdicts = [await consult(self._policy, request) for request in requests] if self._policy else []
        if reasons := [reason for verdict, reason in verdicts if verdict == "deny"]:
            return Denied(reasons[0] or "the policy does not allow this call.")
        if type(self._policy) is not Rules and not self.offers(tool):  # Rules hide only what they deny.
            return Denied("this tool is not available to this caller.")
        return [reason for verdict, reason in verdicts if verdict == "ask"]

    def _breaks_read_only(self, tool: Tool) -> bool:
        """Return whether read-only mode forbids the tool. A subagent inherits the mode, so it is allowed."""
        return "read-only" in self._modes and tool.effect != "read" and not tool.subagent

    def _requests(self, given: str, tool: Tool, pinned: str = "") -> list[CallRequest]:
        arguments = policy_arguments(tool.parameters.parse(given, pinned))
        return [
            CallRequest(self._run.caller, each.name, tool.name, tool.effect, arguments, tool.aliases)
            for each in self._lineage
        ]

    async def _wants_approval(self, call: CallState, tool: Tool) -> bool:
        if "always" in self._modes or ("writes" in self._modes and tool.effect != "read" and not tool.subagent):
            return True
        if isinstance(tool.approval, bool):
            return tool.approval
        try:
            return bool(await companion(tool.approval, tool, call, self._run, self._resources))
        except Exception as error:
            log.error("The approval function of %s failed, so it asks: %s", tool.name, describe(error))
            return True

    async def _is_granted(self, call: CallState, tool: Tool, requests: Sequence[CallRequest]) -> bool:
        given = await self._store.read(lambda db: grants.of_thread(db, self._run.root_thread))
        return any(
            grants.covers(grant, self._run.agent, tool, call.arguments, call.pinned)
            and self._may_approve(grant.by, tool, requests, restricted=grant._restricted)
            for grant in given
        )

    def _may_approve(self, by: Caller, tool: Tool, requests: Sequence[CallRequest], *, restricted: bool) -> bool:
        """Return whether this person may approve. One who is `restricted` needs the policy or the tool to say so."""
        if (named := may_decide(self._policy, by, requests)) is not None:
            return named
        return not restricted or (tool.caller_may_approve and by.is_same(self._run.caller))


async def consult(policy: Policy, request: CallRequest) -> tuple[Verdict, str]:
    """Return the policy's verdict on a call, with its reason. A policy that fails denies the call."""
    try:
        if type(policy) is Rules:
            answer: Verdict | tuple[Verdict, str] = policy(request)
        else:
            answer = await Invocation(functools.partial(policy, request), is_async=is_async(policy)).result()
        verdict, reason = answer if isinstance(answer, tuple) else (answer, "")
        if verdict not in _VERDICTS:
            raise ValueError(f"A policy answers 'allow', 'ask' or 'deny', not {answer!r}.")
    except Exception as error:
        log.error("The policy failed on %s: %s", request.tool, describe(error))
        return "deny", "the policy could not be checked."
    return verdict, storable(str(reason))


def may_decide(policy: Policy | None, by: Caller, requests: Sequence[CallRequest]) -> bool | None:
    """Return whether the policy lets this person decide: False if it objects for any agent, None if it is silent."""
    try:
        ask_policy = getattr(policy, "may_decide", _no_opinion)
        answers = [ask_policy(by, request) for request in requests]
    except Exception as error:
        log.error("The policy failed on an approver: %s", describe(error))
        return False
    opinions = [answer is True for answer in answers if answer is not None]
    return all(opinions) if opinions else None


def _no_opinion(by: Caller, request: CallRequest) -> None:
    return None


def _repeated(state: State, call: CallState, tool: Tool) -> list[tuple[e.Interruption, bool]]:
    """Return the interrupted calls that this one would do again, each with whether its arguments are identical."""
    found = []
    for each in state.uncertain:
        if each.tool in tool.all_names and each.late != "failed":
            likeness = tool.compare_calls(each.arguments, call.arguments)
            if likeness != "different":
                found.append((each, likeness == "identical"))
    return found
