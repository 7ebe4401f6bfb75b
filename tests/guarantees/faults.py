"""Ways to break each guarantee on purpose. Each takes a function like `setattr`, and patches the runtime with it."""

import msgspec

from backstay.context import recall
from backstay.core.signature import Arguments
from backstay.core.tool import Tool
from backstay.engine import handoffs, other_runs, resolutions, transitions
from backstay.engine.claims import ThreadClaims
from backstay.guard import consent
from backstay.guard.gate import PermissionGate
from backstay.guard.meter import BudgetMeter
from backstay.learning import proposals
from backstay.loop.execution import CallExecutor
from backstay.loop.invocation import Invocation
from backstay.loop.protocols import Permit, RecoveryResult
from backstay.loop.run_context import RunContext
from backstay.loop.state import pending
from backstay.loop.validation import AnswerValidator
from backstay.undo import requests
from backstay.undo.files.attribution import Attribution
from backstay.workflows import flow


def answering(value):
    async def answer(*_, **__):
        return value

    return answer


def drop_messages(patch):
    patch(transitions, "steer", lambda *_: None)


def rerun_writes(patch):
    patch(CallExecutor, "investigate", answering(RecoveryResult(False)))


def skip_approvals(patch):
    patch(PermissionGate, "_wants_approval", answering(False))


def reserve_nothing(patch):
    patch(BudgetMeter, "attempt", answering(Permit([])))


def overwrite_later_work(patch):
    plan = requests.plan
    patch(requests, "plan", lambda *args, **how: plan(*args, **how | {"force": True, "skip": ()}))


def forget_what_was_compacted(patch):
    search = recall._search
    patch(recall, "_search", lambda messages, *rest: search(messages[-2:], *rest))


def adopt_unproven_edits(patch):
    patch(proposals, "judged", lambda work, _: work.but(status="adopting"))


def accept_truncated_answers(patch):
    plan, replace = AnswerValidator.plan_reply, msgspec.structs.replace
    patch(
        AnswerValidator,
        "plan_reply",
        lambda self, run, **how: plan(self, replace(run, reply=replace(run.reply, stop="end")), **how),
    )


def take_errors_for_failures(patch):
    patch(Invocation, "had_no_effect", True)


def ignore_aliases(patch):
    define = Tool.__init__
    patch(Tool, "__init__", lambda self, function, **settings: define(self, function, **settings | {"aliases": ()}))


def use_todays_defaults(patch):
    parse = Arguments.parse
    patch(Arguments, "parse", lambda self, text, pinned="": parse(self, text))
    patch(consent, "fingerprint", lambda *_: "")


def drive_without_the_policy(patch):
    patch(ThreadClaims, "note_missing_policy", lambda *_: False)


def blame_the_command_for_every_change(patch):
    patch(Attribution, "doubt", lambda *_, **__: "")


def lose_results(patch):
    resolve = resolutions.resolve

    def resolve_with_another(change, delivery, shape_of):
        resolved = msgspec.structs.replace(delivery.resolved, result="0")
        return resolve(change, resolutions.Delivery(delivery.tenant, delivery.key, resolved), shape_of)

    patch(resolutions, "resolve", resolve_with_another)


def accept_every_result(patch):
    resolve = resolutions.resolve
    patch(resolutions, "resolve", lambda *args, **how: ("delivered", resolve(*args, **how)[1]))


def withdraw_nothing(patch):
    patch(other_runs.OtherRunsOfThread, "withdraw", answering(True))


def leave_pending_calls_unanswered(patch):
    patch(pending, "_results_so_far", lambda _: [])


def forget_handoffs(patch):
    patch(handoffs, "_first_agent", lambda entry, *_: entry.name)


def drop_context_changes(patch):
    patch(RunContext, "changes", lambda *_: ())


def give_workflows_no_results(patch):
    patch(flow, "value_of", lambda *_: None)


# Each has the guarantee that it breaks, and the steps of the walk that find it soonest.
FAULTS = {
    fault.__name__: (guarantee, fault, steps)
    for guarantee, fault, *steps in [
        (1, drop_messages, "steer"),
        (1, ignore_aliases, "deploy"),
        (1, lose_results, "race_results"),
        (1, leave_pending_calls_unanswered, "change_mind"),
        (1, forget_handoffs, "hand_over"),
        (1, drop_context_changes, "start_workflow"),
        (1, give_workflows_no_results, "start_workflow"),
        (2, accept_every_result, "race_results"),
        (2, rerun_writes, "trap"),
        (2, take_errors_for_failures, "mishap", "start"),
        (3, skip_approvals, "start"),
        (3, withdraw_nothing, "change_mind"),
        (3, use_todays_defaults, "deploy"),
        (3, drive_without_the_policy, "deploy_without_policy"),
        (4, reserve_nothing, "start"),
        (5, overwrite_later_work, "undo"),
        (5, blame_the_command_for_every_change, "edit_during_command"),
        (6, forget_what_was_compacted, "recall"),
        (7, adopt_unproven_edits, "learn"),
        (8, accept_truncated_answers, "start"),
    ]
}
# A write that acted and is called a failure is misreported too, which shows first if the model does not repeat it.
ALSO_BREAKS = {take_errors_for_failures.__name__: 8}
