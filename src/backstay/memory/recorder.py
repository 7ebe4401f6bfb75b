"""Keeps a run's conversation and episode, within the commit that ends it."""

import textwrap
from datetime import UTC, datetime

from backstay.core.caller import RunInfo
from backstay.core.messages import text_of
from backstay.core.names import new_id
from backstay.core.redact import excerpt
from backstay.journal import entries as e
from backstay.journal import ledger, memories, runs, threads
from backstay.journal.hook_coverage import is_internal
from backstay.journal.memories import Episode, Item, SearchScope
from backstay.journal.store import Connection
from backstay.loop.draft import payer_of
from backstay.loop.state import RunState
from backstay.memory import ranker

MAX_MESSAGE = 20_000
MAX_CALLS = 50
PASSAGE = 1000


def record(shelf: SearchScope, info: RunInfo, db: Connection, run: RunState) -> None:
    """Only what got past the hooks is kept, with secrets redacted. After a resume, only what is new is added."""
    found = threads.find(db, thread := info.thread)
    assert found and run.ended
    entries = list(threads.read(db, found, run.first - 1, of_run=run.id))
    endings = [entry.position for entry in entries if isinstance(entry.body, e.Ended)]
    known, said = max(endings[:-1], default=0), _said(entries, "another agent" if info.parent else "user")
    record = runs.find(db, run.id)
    if record and is_internal(db, record):  # the hooks of the run that it works for have yet to see its answer
        said = [each for each in said if each[1] != "assistant"]
    for entry, speaker, text in said if "conversation" in shelf.kinds else ():
        for passage in _passages(text) if entry.position > known else ():
            at = datetime.fromtimestamp(entry.at, UTC)
            ranker.put(db, Item(new_id("mem"), passage, shelf.scope, "conversation", at, thread, speaker, run.id))
    old = memories.episode_of(db, run.id)
    was_forgotten = old is None and said and said[0][0].position < known
    if "episode" in shelf.kinds and said and said[0][2].strip() and not was_forgotten:
        calls = {body.call: body.tool for entry in entries if isinstance(body := entry.body, e.CallIntent)}
        usd = sum(tally.nano for _, _, tally in ledger.of_run(db, payer_of(run).run)) / ledger.NANO
        request, score = excerpt(said[0][2], PASSAGE), old.episode.score if old and old.episode else None
        episode = Episode(request, tuple(calls.values())[:MAX_CALLS], run.ended.status, usd, score)
        id, at = old.id if old else new_id("mem"), datetime.fromtimestamp(run.created, UTC)
        ranker.put(db, Item(id, request, shelf.scope, "episode", at, run=run.id, episode=episode))


def _said(entries: list[e.Entry], asker: str) -> list[tuple[e.Entry, str, str]]:
    """The caller's messages as the model heard them, without what was put beside them, and the answer."""
    sent = (entry.body for entry in entries if isinstance(entry.body, e.MessageReceived))
    said = []
    for entry in entries:
        match entry.body:
            case e.MessageRead(text):
                own = text_of(next(sent).parts[:1])
                said.append((entry, asker, own if text is None else text))
            case e.Ended(output=str(output)):
                said.append((entry, "assistant", output))
    return said


def _passages(text: str) -> list[str]:
    text = excerpt(text, MAX_MESSAGE).strip()
    if len(text) <= PASSAGE:
        return [text] if text else []
    return textwrap.wrap(text, PASSAGE, expand_tabs=False, replace_whitespace=False, break_on_hyphens=False)
