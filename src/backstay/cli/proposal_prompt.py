"""Shows proposed changes of skills to the user, and asks for their decisions."""

from collections.abc import Iterator

from backstay import ApprovalClosed, Caller, Runtime
from backstay.cli.approval_prompt import choose, escape_invisible, present, read_line
from backstay.cli.console import count, note, one_line, sanitize
from backstay.learning import Proposal

_PASSED = {True: "passed", False: "failed", None: "inconclusive"}
_SHOWN_PAIRS = 5


def described(proposal: Proposal) -> Iterator[str]:
    """Yield the lines that a decision needs, to fit one screen. The diff is complete and not redacted."""
    tenant = f" of tenant {proposal.tenant}" if proposal.tenant else ""
    yield sanitize(f"{proposal.skill}{tenant} → {proposal.version}  ({proposal.trigger}, {proposal.id})")
    yield f"  Why: {one_line(proposal.diagnosis, 600)} (confidence {proposal.confidence or 0:g})"
    yield from (f"  Evidence: {one_line(each.summary, 200)} {' '.join(each.runs)}" for each in proposal.evidence)
    if results := proposal.results:
        yield f"  Gate: {proposal.verdict}. {one_line(results.summary, 300)}"
        notable = {(each.case, each.old, each.new): each for each in results.pairs if each.old != each.new or each.note}
        for pair in sorted(notable.values(), key=lambda each: each.new is not False)[:_SHOWN_PAIRS]:
            outcome = f"old {_PASSED[pair.old]}, new {_PASSED[pair.new]}. {one_line(pair.note)}"
            yield f"    case {one_line(pair.case)}: {outcome}".rstrip()
    yield from (f"  │ {escape_invisible(line)}" for line in proposal.diff.rstrip("\n").split("\n")[2:])
    yield from (f"  ! {sanitize(each)}" for each in proposal.concerns)


def review(rt: Runtime, proposals: list[Proposal], by: Caller) -> None:
    """Show each proposal in turn, and adopt or reject it as the user says."""
    for number, proposal in enumerate(proposals, 1):
        note(f"\nProposal {number} of {len(proposals)}", "dim")
        present(described(proposal), "bold")
        question = "Adopt it? [y]es, [n]o, [e]vidence, [l]ater, [q]uit"
        while (choice := choose(question, "yes", "no", "evidence", "later", "quit")) == "evidence":
            note("\n\n".join(dict.fromkeys(each.detail or each.summary for each in proposal.evidence)))
        try:
            if choice == "yes":
                rt.learning.accept(proposal.id, by=by)
                note(f"{proposal.skill} is now at {proposal.version}.", "green")
            elif choice == "no":
                rt.learning.reject(proposal.id, by=by, reason=read_line("Why not? The proposer reads this (optional)"))
                note("Rejected.")
        except ApprovalClosed as error:
            note(str(error), "yellow")
        except EOFError:
            break
        if choice == "quit":
            break
    if remaining := rt.learning.proposals(status="waiting"):
        note(f"Still to review: {count(len(remaining), 'proposal')}.")
