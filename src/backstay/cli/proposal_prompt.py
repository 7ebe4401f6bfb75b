"""Puts a proposal before a person."""

from collections.abc import Iterator

from backstay import Caller, Runtime
from backstay.cli.approval_prompt import choose, present, typed, visible
from backstay.cli.console import brief, count, note, safe
from backstay.core.errors import ApprovalClosed
from backstay.learning import Proposal

_PASSED = {True: "passed", False: "failed", None: "inconclusive"}
_SHOWN_PAIRS = 5


def described(proposal: Proposal) -> Iterator[str]:
    """What a decision needs, on one screen. The diff is whole and exact."""
    whose = f" of tenant {proposal.tenant}" if proposal.tenant else ""
    yield safe(f"{proposal.skill}{whose} → {proposal.version}  ({proposal.trigger}, {proposal.id})")
    yield f"  Why: {brief(proposal.diagnosis, 600)} (confidence {proposal.confidence or 0:g})"
    yield from (f"  Evidence: {brief(each.summary, 200)} {' '.join(each.runs)}" for each in proposal.evidence)
    if results := proposal.results:
        yield f"  Gate: {proposal.verdict}. {brief(results.summary, 300)}"
        telling = {(each.case, each.old, each.new): each for each in results.pairs if each.old != each.new or each.note}
        for pair in sorted(telling.values(), key=lambda each: each.new is not False)[:_SHOWN_PAIRS]:
            went = f"old {_PASSED[pair.old]}, new {_PASSED[pair.new]}. {brief(pair.note)}"
            yield f"    case {brief(pair.case)}: {went}".rstrip()
    yield from (f"  │ {visible(line)}" for line in proposal.diff.rstrip("\n").split("\n")[2:])
    yield from (f"  ! {safe(each)}" for each in proposal.concerns)


def review(rt: Runtime, proposals: list[Proposal], by: Caller) -> None:
    for place, proposal in enumerate(proposals, 1):
        note(f"\nProposal {place} of {len(proposals)}", "dim")
        present(described(proposal), "bold")
        question = "Adopt it? [y]es, [n]o, [e]vidence, [l]ater, [q]uit"
        while (choice := choose(question, "yes", "no", "evidence", "later", "quit")) == "evidence":
            note("\n\n".join(dict.fromkeys(each.detail or each.summary for each in proposal.evidence)))
        try:
            if choice == "yes":
                rt.learning.accept(proposal.id, by=by)
                note(f"{proposal.skill} is now at {proposal.version}.", "green")
            elif choice == "no":
                rt.learning.reject(proposal.id, by=by, reason=typed("Why not? The proposer reads this (optional)"))
                note("Rejected.")
        except ApprovalClosed as error:
            note(str(error), "yellow")
        except EOFError:
            break
        if choice == "quit":
            break
    if left := rt.learning.proposals(status="waiting"):
        note(f"Still to review: {count(len(left), 'proposal')}.")
