"""Finds evidence that a skill should change, by four triggers: `repair`, `correction`, `better` and `new`.

The triggers only queue evidence. Its id is derived from its cause, so nothing is queued twice.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from backstay.core.caller import Caller
from backstay.core.messages import Value, text_of
from backstay.core.redact import excerpt
from backstay.evals.verdicts import CONDUCT
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.records import Records
from backstay.journal.run_entries import entries_of
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.learning.outcomes import OUTCOMES, PASS, OutcomeRecord, blank, keep
from backstay.learning.run_summary import RunSummary, SummaryCall, summarize
from backstay.learning.similarity import TaskIndex, keywords
from backstay.learning.views import Evidence, Trigger

MARGIN = 0.15
_LOOK_BACK = 5
_FEW_WORDS = 3
_TRANSIENT = re.compile(
    r"rate.?limit|too.?many.?requests|throttl|quota|timed?.?out|ran out of time|deadline.?exceeded|temporar|overloaded"
    r"|(?:service|server).?(?:is )?(?:unavailable|busy|error)|bad gateway|try (?:again )?later|retry.?after"
    r"|(?:http|status|code|error)\W{0,3}(?:429|50[0234])\b|connect(?:ion)?.?(?:reset|refused|aborted|closed|error)"
    r"|network is|name resolution|database is locked|deadlock",
    re.IGNORECASE,
)


class EvidenceRecord(Value, frozen=True):
    """A stored piece of evidence.

    `digest` identifies the skill as the run loaded it, and `said` is what a person wrote about the run. A piece with
    a reason in `skipped` is queued only so that the reason gets reported. `follow_up` is a user's later message,
    until a model has confirmed that it is a correction.
    """

    evidence: Evidence
    agent: str
    tenant: str
    callers: tuple[Caller, ...] = ()
    thread: str | None = None
    definition: str | None = None
    digest: str = ""
    skipped: str = ""
    said: str = ""
    follow_up: str = ""


# A piece starts as "queued", under its first run. It ends as "used", under its proposal, or as "skipped".
EVIDENCE = Records("evidence", EvidenceRecord)


def piece(
    trigger: Trigger, cause: str, skill: str, summary: str, outcomes: Sequence[OutcomeRecord], skipped: str = ""
) -> EvidenceRecord:
    """Return a piece of evidence about these runs. The same first run, trigger, cause and skill give the same id."""
    first = outcomes[0]
    id = "evidence_" + hashlib.sha256(repr((first.run, trigger, cause, skill)).encode()).hexdigest()[:16]
    evidence = Evidence(id, trigger, skill, tuple(each.run for each in outcomes), summary)
    return EvidenceRecord(
        evidence=evidence,
        agent=first.agent,
        tenant=first.tenant,
        callers=tuple(each.caller for each in outcomes),
        thread=first.thread,
        definition=first.definition,
        digest=first.skills.get(skill, ""),
        skipped=skipped,
    )


def queue(db: Connection, new: EvidenceRecord) -> None:
    """Queue a piece of evidence, unless it is already stored."""
    if not EVIDENCE.get(db, new.tenant, new.evidence.id):
        move(db, new, "queued")


def queued(db: Connection, tenant: str | None) -> list[EvidenceRecord]:
    """Return the queued evidence of one tenant or of all, oldest first."""
    return EVIDENCE.newest(db, tenant, state="queued")[::-1]


def queue_scanned(db: Connection, new: EvidenceRecord) -> None:
    """Queue a piece that a scan found.

    It is dropped if, since the scan began, one of its runs was deleted or was used for a new skill by another
    process.
    """
    outcomes = [outcome for run in new.evidence.runs if (outcome := OUTCOMES.get(db, new.tenant, run))]
    is_new = new.evidence.trigger == "new"
    if len(outcomes) == len(new.evidence.runs) and not (is_new and any(each.taught for each in outcomes)):
        queue(db, new)
        for outcome in outcomes if is_new else ():
            keep(db, replace(outcome, taught=True))


def move(db: Connection, old: EvidenceRecord, state: str, proposal: str = "") -> None:
    """Store a piece of evidence in the given state."""
    parent = proposal or next(iter(old.evidence.runs), "")
    EVIDENCE.put(db, old.tenant, old.evidence.id, old, parent=parent, state=state, thread=old.thread)


def with_summary(db: Connection, run: RunRecord, outcome: OutcomeRecord) -> tuple[OutcomeRecord, RunSummary]:
    """Return the outcome with the run's request, tools and skills filled in, and the run's summary."""
    run_summary = summarize(db, run)
    request = "\n".join(run_summary.said)
    if len(keywords(request)) < _FEW_WORDS:  # "Yes, please" names no task, so earlier messages are added.
        for earlier in _earlier_runs(db, run):
            request = "\n".join([*summarize(db, earlier).said, request])
    tools = tuple(dict.fromkeys(step.tool for step in run_summary.steps))
    excused = bool(_outside_fault(run_summary))
    outcome = replace(outcome, request=excerpt(request), tools=tools, skills=run_summary.skills, excused=excused)
    return outcome, run_summary


def examine(db: Connection, run: RunRecord, outcome: OutcomeRecord, run_summary: RunSummary) -> None:
    """Queue the evidence in an ended run, and withdraw any that no longer holds, as after a new score."""
    for old in EVIDENCE.newest(db, outcome.tenant, parent=run.id, state="queued"):
        if old.evidence.trigger in ("repair", "better") or old.evidence.summary == _UNDONE:
            EVIDENCE.remove(db, old.tenant, old.evidence.id)
    for each in (*_repairs(outcome, run_summary), *_corrections(db, run, outcome, run_summary)):
        queue(db, each)


def _outside_fault(run_summary: RunSummary) -> str:
    """Describe a failure that the run did not get past and that no skill could have helped, or return ""."""
    if (ended := run_summary.ended) and ended.status != "completed" and ended.reason not in CONDUCT:
        return f"it ended as {ended.status} ({ended.reason})"
    last = {step.tool: step for step in run_summary.steps}
    return next((f"{step.tool} said {step.result!r:.100}" for step in last.values() if _is_transient(step)), "")


def _is_transient(step: SummaryCall) -> bool:
    return step.outcome == "interrupted" or (step.outcome == "failed" and bool(_TRANSIENT.search(step.result)))


def _repairs(outcome: OutcomeRecord, run_summary: RunSummary) -> Iterator[EvidenceRecord]:
    """Yield evidence for each skill that was loaded by a run which failed, scored low or met an error."""
    assert run_summary.ended
    errors = [step for step in run_summary.steps if step.outcome == "failed" and not _is_transient(step)]
    fault = _outside_fault(run_summary)
    if run_summary.ended.status != "completed":
        summary = f"The run ended as {run_summary.ended.status} ({run_summary.ended.reason})."
    elif outcome.score is not None and outcome.score < PASS:
        summary = f"The run scored {outcome.score:g}."
    elif errors:
        summary, fault = f"The run got past an error of {errors[0].tool}.", ""
    elif transient := next(filter(_is_transient, run_summary.steps), None):
        summary, fault = "The run got past an error.", f"{transient.tool} said {transient.result!r:.100}"
    else:
        return
    for skill in outcome.skills:
        skipped = f"That was a passing fault, or no fault of the skill: {fault}." if fault else ""
        yield piece("repair", "skipped" if fault else "", skill, summary, [outcome], skipped)


_UNDONE = "A person undid what the run did."


def _corrections(
    db: Connection, run: RunRecord, outcome: OutcomeRecord, run_summary: RunSummary
) -> Iterator[EvidenceRecord]:
    """Yield evidence for each way in which a person corrected this run or the one before it."""

    def about(wrong: RunRecord, cause: str, summary: str, said: str = "") -> Iterator[EvidenceRecord]:
        # A skill that was loaded a few turns ago is still in the conversation.
        loaded = (
            run_summary.skills if each is run else summarize(db, each).skills
            for each in (wrong, *_earlier_runs(db, wrong))
        )
        first = replace(blank(wrong), thread=outcome.thread, skills=next(filter(None, loaded), {}))
        none = f"It loaded no skill. To draft one from it: backstay learn --from {wrong.id}"
        for skill in first.skills or [""]:
            outcomes = [first] if wrong is run else [first, outcome]
            yield replace(
                piece("correction", cause, skill, summary, outcomes, "" if skill or said else none), said=said
            )

    for text in outcome.corrections:
        yield from about(run, text, f"Feedback on the run: {excerpt(text)}", text)
    for text in run_summary.overruled:
        yield from about(run, text, text)
    for text in run_summary.said[1:]:
        yield from _unconfirmed(about(run, text, f"The user wrote as it ran: {text}"), text)
    if outcome.undone:
        yield from about(run, "undo", _UNDONE)
    before, prompt = _earlier_runs(db, run), next(iter(run_summary.said), "")
    if before:
        yield from _unconfirmed(about(before[0], run.id, f"The user's next message: {prompt}"), prompt)
    if not before and (original := _forked_from(db, run)) and _prompt(db, original) != _prompt(db, run):
        yield from about(original, run.id, f"The user went back, and changed the request to: {prompt}")


def _unconfirmed(pieces: Iterable[EvidenceRecord], message: str) -> Iterator[EvidenceRecord]:
    """Mark the pieces as resting on a message that may be no correction. Those about no skill are dropped."""
    return (replace(each, follow_up=message) for each in pieces if each.evidence.skill and message.strip())


def _earlier_runs(db: Connection, run: RunRecord) -> list[RunRecord]:
    return runs.newest(db, limit=_LOOK_BACK, thread=run.thread, before=run.id)


def _forked_from(db: Connection, run: RunRecord) -> RunRecord | None:
    """Return the run that this one replaces, if its thread is a fork."""
    pointer = threads.entry_at(db, run.thread, 1).body
    if isinstance(pointer, e.Forked) and (source := threads.find(db, pointer.thread)):
        for entry in threads.read(db, source, pointer.position, 1):
            return runs.find(db, entry.run)
    return None


def _prompt(db: Connection, run: RunRecord) -> list[str]:
    sent = (entry.body for entry in entries_of(db, run) if isinstance(entry.body, e.MessageReceived))
    return text_of(next(sent).parts).split()


def find_by_comparison(outcomes: Sequence[OutcomeRecord], repeats: int) -> Iterator[EvidenceRecord]:
    """Yield the `better` and `new` evidence in the scored runs of one agent and tenant."""
    tasks = TaskIndex([(each.request, each.tools) for each in outcomes])
    taken: set[str] = set()
    scores = [each.score or 0 for each in outcomes]
    best = max(scores, default=0)
    for index, outcome in enumerate(outcomes):
        if outcome.skills and not outcome.excused and round(best - scores[index], 9) > MARGIN:
            higher = [other for other in tasks.similar_to(index) if round(scores[other] - scores[index], 9) > MARGIN]
            for skill in outcome.skills if higher else ():
                summary = (
                    f"The first run scored {outcome.score:g}, and the second, of a like task, {scores[higher[0]]:g}."
                )
                yield piece("better", "", skill, summary, [outcome, outcomes[higher[0]]])
        elif not outcome.skills and scores[index] >= PASS and outcome.run not in taken:
            alike = [outcome, *(outcomes[other] for other in tasks.similar_to(index))]
            good = [each for each in alike if (each.score or 0) >= PASS]
            fresh = list({each.thread: each for each in good if each.run not in taken}.values())
            is_covered = any(each.skills or each.taught for each in good)
            if is_covered or len(fresh) >= repeats:
                taken |= {each.run for each in good}
            if not is_covered and len(fresh) >= repeats:
                yield piece("new", "", "", f"{len(fresh)} runs of one task went well with no skill.", fresh[:repeats])
