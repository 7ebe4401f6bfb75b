"""The four triggers. They only queue evidence, under an id that follows from its cause, so none is queued twice."""

import hashlib
import re
from collections.abc import Iterator, Sequence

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
from backstay.learning.run_summary import RunSummary, SummaryCall, story_of
from backstay.learning.similarity import Tasks, keywords
from backstay.learning.views import Evidence, Trigger

MARGIN = 0.15
_LOOK_BACK = 5
_FEW_WORDS = 3
_PASSING = re.compile(
    r"rate.?limit|too.?many.?requests|throttl|quota|timed?.?out|ran out of time|deadline.?exceeded|temporar|overloaded"
    r"|(?:service|server).?(?:is )?(?:unavailable|busy|error)|bad gateway|try (?:again )?later|retry.?after"
    r"|(?:http|status|code|error)\W{0,3}(?:429|50[0234])\b|connect(?:ion)?.?(?:reset|refused|aborted|closed|error)"
    r"|network is|name resolution|database is locked|deadlock",
    re.IGNORECASE,
)
_CORRECTS = re.compile(
    r"\A\W*(?:no(?! (?:problem|worries|thank|need|further|more))|nope|wrong|incorrect|actually|wait|stop|don't)\b"
    r"(?!\W*(?:thank|that(?:'s| is| will be) (?:all|it|everything)))"
    r"|\b(?:that|this|it)(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct|what))|\bnot what i\b"
    r"|\b(?:that|this|it) (?:isn't|wasn't) (?:right|correct|what)|\b(?:didn't|doesn't|did not|does not) work"
    r"|\bi (?:said|meant|asked (?:for|you)|told you)\b|\bthe wrong\b|\bshould(?:n't| not)? have\b|\bnext time\b"
    r"|\byou (?:forgot|missed|skipped|ignored|broke|didn't|did not|were supposed)\b",
    re.IGNORECASE,
)


class EvidenceRecord(Value, frozen=True):
    """`digest` is that of the skill as the run loaded it. `said` is what a person wrote about it.

    One with a reason to be `skipped` is queued only so that the reason is given.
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


# A piece is "queued", under its first run, and then "used" under its proposal, or "skipped".
EVIDENCE = Records("evidence", EvidenceRecord)


def piece(
    trigger: Trigger, cause: str, skill: str, summary: str, notes: Sequence[OutcomeRecord], skipped: str = ""
) -> EvidenceRecord:
    first = notes[0]
    id = "evidence_" + hashlib.sha256(repr((first.run, trigger, cause, skill)).encode()).hexdigest()[:16]
    evidence = Evidence(id, trigger, skill, tuple(each.run for each in notes), summary)
    callers, digest = tuple(each.caller for each in notes), first.skills.get(skill, "")
    return EvidenceRecord(evidence, first.agent, first.tenant, callers, first.thread, first.definition, digest, skipped)


def queue(db: Connection, new: EvidenceRecord) -> None:
    if not EVIDENCE.get(db, new.tenant, new.evidence.id):
        move(db, new, "queued")


def queued(db: Connection, tenant: str | None) -> list[EvidenceRecord]:
    """Return the queued evidence of one tenant or of all, oldest first."""
    return EVIDENCE.newest(db, tenant, state="queued")[::-1]


def queue_scanned(db: Connection, new: EvidenceRecord) -> None:
    """Unless, since the scan began, a run has been deleted or has taught another process's scan."""
    notes = [note for run in new.evidence.runs if (note := OUTCOMES.get(db, new.tenant, run))]
    is_new = new.evidence.trigger == "new"
    if len(notes) == len(new.evidence.runs) and not (is_new and any(each.taught for each in notes)):
        queue(db, new)
        for note in notes if is_new else ():
            keep(db, replace(note, taught=True))


def move(db: Connection, old: EvidenceRecord, state: str, proposal: str = "") -> None:
    parent = proposal or next(iter(old.evidence.runs), "")
    EVIDENCE.put(db, old.tenant, old.evidence.id, old, parent=parent, state=state, thread=old.thread)


def described(db: Connection, run: RunRecord, note: OutcomeRecord) -> tuple[OutcomeRecord, RunSummary]:
    story = story_of(db, run)
    request = "\n".join(story.said)
    for earlier in _before(db, run) if len(keywords(request)) < _FEW_WORDS else ():  # "Yes, please" names no task
        request = "\n".join([*story_of(db, earlier).said, request])
    tools = tuple(dict.fromkeys(step.tool for step in story.steps))
    facts = {"request": excerpt(request), "tools": tools, "skills": story.skills, "excused": bool(_fault(story))}
    return replace(note, **facts), story


def examine(db: Connection, run: RunRecord, note: OutcomeRecord, story: RunSummary) -> None:
    """Queue what an ended run shows. What was queued for it and no longer holds, as after a new score, is withdrawn."""
    for old in EVIDENCE.newest(db, note.tenant, parent=run.id, state="queued"):
        if old.evidence.trigger in ("repair", "better") or old.evidence.summary == _UNDONE:
            EVIDENCE.remove(db, old.tenant, old.evidence.id)
    for each in (*_repairs(note, story), *_corrections(db, run, note, story)):
        queue(db, each)


def _fault(story: RunSummary) -> str:
    """What went wrong, and stayed so, that no skill could have helped."""
    if (ended := story.ended) and ended.status != "completed" and ended.reason not in CONDUCT:
        return f"it ended as {ended.status} ({ended.reason})"
    last = {step.tool: step for step in story.steps}
    return next((f"{step.tool} said {step.result!r:.100}" for step in last.values() if _passes(step)), "")


def _passes(step: SummaryCall) -> bool:
    return step.outcome == "interrupted" or (step.outcome == "failed" and bool(_PASSING.search(step.result)))


def _repairs(note: OutcomeRecord, story: RunSummary) -> Iterator[EvidenceRecord]:
    assert story.ended
    errors = [step for step in story.steps if step.outcome == "failed" and not _passes(step)]
    fault = _fault(story)
    if story.ended.status != "completed":
        summary = f"The run ended as {story.ended.status} ({story.ended.reason})."
    elif note.score is not None and note.score < PASS:
        summary = f"The run scored {note.score:g}."
    elif errors:
        summary, fault = f"The run got past an error of {errors[0].tool}.", ""
    elif passed := next(filter(_passes, story.steps), None):
        summary, fault = "The run got past an error.", f"{passed.tool} said {passed.result!r:.100}"
    else:
        return
    for skill in note.skills:
        skipped = fault and f"That was a passing fault, or no fault of the skill: {fault}."
        yield piece("repair", "skipped" if fault else "", skill, summary, [note], skipped)


_UNDONE = "A person undid what the run did."


def _corrections(db: Connection, run: RunRecord, note: OutcomeRecord, story: RunSummary) -> Iterator[EvidenceRecord]:
    def about(wrong: RunRecord, cause: str, summary: str, said: str = "") -> Iterator[EvidenceRecord]:
        # A skill that was loaded a few turns ago is still in the conversation.
        loaded = (story.skills if each is run else story_of(db, each).skills for each in (wrong, *_before(db, wrong)))
        first = replace(blank(wrong), thread=note.thread, skills=next(filter(None, loaded), {}))
        none = f"It loaded no skill. To draft one from it: backstay learn --from {wrong.id}"
        for skill in first.skills or [""]:
            notes = [first] if wrong is run else [first, note]
            yield replace(piece("correction", cause, skill, summary, notes, "" if skill or said else none), said=said)

    for text in note.corrections:
        yield from about(run, text, f"Feedback on the run: {excerpt(text)}", text)
    for text in story.overruled:
        yield from about(run, text, text)
    for text in filter(is_correction, story.said[1:]):
        yield from about(run, text, f"The user corrected it as it ran: {text}")
    if note.undone:
        yield from about(run, "undo", _UNDONE)
    before, prompt = _before(db, run), next(iter(story.said), "")
    if before and is_correction(prompt):
        yield from about(before[0], run.id, f"The user's next message was a correction: {prompt}")
    if not before and (original := _forked_from(db, run)) and _prompt(db, original) != _prompt(db, run):
        yield from about(original, run.id, f"The user went back, and changed the request to: {prompt}")


def is_correction(message: str) -> bool:
    """English only, and generous: the proposer may still find it not applicable."""
    return bool(_CORRECTS.search(message.replace("\u2019", "'")))


def _before(db: Connection, run: RunRecord) -> list[RunRecord]:
    return runs.newest(db, limit=_LOOK_BACK, thread=run.thread, before=run.id)


def _forked_from(db: Connection, run: RunRecord) -> RunRecord | None:
    """The run whose place this one takes, if its thread is a fork."""
    pointer = threads.entry_at(db, run.thread, 1).body
    if isinstance(pointer, e.Forked) and (source := threads.find(db, pointer.thread)):
        for entry in threads.read(db, source, pointer.position, 1):
            return runs.find(db, entry.run)
    return None


def _prompt(db: Connection, run: RunRecord) -> list[str]:
    sent = (entry.body for entry in entries_of(db, run) if isinstance(entry.body, e.MessageReceived))
    return text_of(next(sent).parts).split()


def scanned(notes: Sequence[OutcomeRecord], repeats: int) -> Iterator[EvidenceRecord]:
    """From the scored runs of one agent and tenant."""
    tasks, taken = Tasks([(each.request, each.tools) for each in notes]), set[str]()
    scores = [each.score or 0 for each in notes]
    best = max(scores, default=0)
    for place, note in enumerate(notes):
        if note.skills and not note.excused and round(best - scores[place], 9) > MARGIN:
            higher = [other for other in tasks.like(place) if round(scores[other] - scores[place], 9) > MARGIN]
            for skill in note.skills if higher else ():
                summary = f"The first run scored {note.score:g}, and the second, of a like task, {scores[higher[0]]:g}."
                yield piece("better", "", skill, summary, [note, notes[higher[0]]])
        elif not note.skills and scores[place] >= PASS and note.run not in taken:
            alike = [note, *(notes[other] for other in tasks.like(place))]
            good = [each for each in alike if (each.score or 0) >= PASS]
            fresh = list({each.thread: each for each in good if each.run not in taken}.values())
            is_covered = any(each.skills or each.taught for each in good)
            if is_covered or len(fresh) >= repeats:
                taken |= {each.run for each in good}
            if not is_covered and len(fresh) >= repeats:
                yield piece("new", "", "", f"{len(fresh)} runs of one task went well with no skill.", fresh[:repeats])
