"""One way to break each guarantee on purpose. Each takes a function like `setattr`, and patches the runtime with it."""

import msgspec

from backstay.context import recall
from backstay.guard.gate import Gate
from backstay.guard.meter import Meter
from backstay.learning import proposals
from backstay.loop.judging import Judging
from backstay.loop.performing import Performing
from backstay.loop.seams import Finding, Permit
from backstay.runtime import changes, undoing


def answering(value):
    async def answer(*_, **__):
        return value

    return answer


def drop_messages(patch):
    patch(changes, "steer", lambda *_: None)


def rerun_writes(patch):
    patch(Performing, "investigate", answering(Finding(False)))


def skip_approvals(patch):
    patch(Gate, "_wants_approval", answering(False))


def reserve_nothing(patch):
    patch(Meter, "attempt", answering(Permit([])))


def overwrite_later_work(patch):
    plan = undoing.plan
    patch(undoing, "plan", lambda *args, **how: plan(*args, **how | {"force": True, "skip": ()}))


def forget_what_was_compacted(patch):
    search = recall._search
    patch(recall, "_search", lambda messages, *rest: search(messages[-2:], *rest))


def adopt_unproven_edits(patch):
    patch(proposals, "judged", lambda work, _: work.but(status="adopting"))


def accept_truncated_answers(patch):
    judge, replace = Judging.judge, msgspec.structs.replace
    patch(
        Judging,
        "judge",
        lambda self, run, **how: judge(self, replace(run, reply=replace(run.reply, stop="end")), **how),
    )


FAULTS = {
    fault.__name__: (guarantee, fault)
    for guarantee, fault in enumerate(
        [
            drop_messages,
            rerun_writes,
            skip_approvals,
            reserve_nothing,
            overwrite_later_work,
            forget_what_was_compacted,
            adopt_unproven_edits,
            accept_truncated_answers,
        ],
        1,
    )
}
