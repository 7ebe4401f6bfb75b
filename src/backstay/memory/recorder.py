"""Stores a run's conversation and episode, within the commit that ends it."""

import textwrap
from datetime import UTC, datetime
from typing import NamedTuple

from backstay.core.caller import RunInfo
from backstay.core.cuts import with_margins
from backstay.core.messages import text_of
from backstay.core.names import new_id
from backstay.core.redact import excerpt
from backstay.journal import entries as e
from backstay.journal import ledger, runs, threads
from backstay.journal.hook_coverage import is_internal, is_masked
from backstay.journal.store import Connection
from backstay.loop.draft import payer_of
from backstay.loop.state import RunState
from backstay.memory import memories, ranker
from backstay.memory.memories import Episode, Item, SearchScope

MAX_MESSAGE = 20_000
MAX_CALLS = 50
PASSAGE = 1000


class _Utterance(NamedTuple):
    entry: e.Entry
    speaker: str
    text: str


def record(scope: SearchScope, info: RunInfo, db: Connection, run: RunState) -> None:
    """Store what was said in a run that has ended, and its episode.

    Only what passed the hooks is kept, with secrets redacted. After a resume, only what is new is added.
    """
    thread = threads.find(db, info.thread)
    assert thread
    entries = list(threads.read(db, thread, run.first - 1, of_run=run.id))
    endings = [entry.position for entry in entries if isinstance(entry.body, e.Ended)]
    stored_until = max(endings[:-1], default=0)
    messages = _messages(entries, "another agent" if info.parent else "user")
    stored_run = runs.find(db, run.id)
    if stored_run and is_internal(db, stored_run):  # The hooks of the run that it works for have yet to see its answer.
        messages = [each for each in messages if each.speaker != "assistant"]
    if "conversation" in scope.kinds:
        for entry, speaker, text in messages:
            if entry.position <= stored_until:
                continue
            at = datetime.fromtimestamp(entry.at, UTC)
            passages = _passages(text)
            if len(passages) > 1 and stored_run and is_masked(db, stored_run):
                passages = with_margins(passages)
            for passage in passages:
                item = Item(new_id("mem"), passage, scope.scope, "conversation", at, info.thread, speaker, run.id)
                ranker.put(db, item)
    if "episode" in scope.kinds and messages and messages[0].text.strip():
        old = memories.episode_of(db, run.id)
        was_forgotten = old is None and messages[0].entry.position < stored_until
        if not was_forgotten:
            ranker.put(db, _episode(db, scope, run, entries, messages[0].text, old))


def _episode(
    db: Connection, scope: SearchScope, run: RunState, entries: list[e.Entry], prompt: str, old: Item | None
) -> Item:
    """Return the item for a run's episode. It keeps the id and the score of the one from before a resume."""
    assert run.ended
    tools = {body.call: body.tool for entry in entries if isinstance(body := entry.body, e.CallIntent)}
    usd = sum(tally.nano for _, _, tally in ledger.of_run(db, payer_of(run).run)) / ledger.NANO
    request = excerpt(prompt, PASSAGE)
    score = old.episode.score if old and old.episode else None
    episode = Episode(request, tuple(tools.values())[:MAX_CALLS], run.ended.status, usd, score)
    id = old.id if old else new_id("mem")
    at = datetime.fromtimestamp(run.created, UTC)
    return Item(id, request, scope.scope, "episode", at, run=run.id, episode=episode)


def _messages(entries: list[e.Entry], asker: str) -> list[_Utterance]:
    """Return the caller's messages as the model was given them, without added context, and the answer."""
    sent = (entry.body for entry in entries if isinstance(entry.body, e.MessageReceived))
    messages = []
    for entry in entries:
        match entry.body:
            case e.MessageRead(text):
                own = text_of(next(sent).parts[:1])
                messages.append(_Utterance(entry, asker, own if text is None else text))
            case e.Ended(output=str(output)):
                messages.append(_Utterance(entry, "assistant", output))
    return messages


def _passages(text: str) -> list[str]:
    text = excerpt(text, MAX_MESSAGE).strip()
    if len(text) <= PASSAGE:
        return [text] if text else []
    return textwrap.wrap(text, PASSAGE, expand_tabs=False, replace_whitespace=False, break_on_hyphens=False)
