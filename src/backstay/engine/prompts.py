"""What the model saw at a step, rebuilt from the journal."""

import asyncio
import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from backstay.context import tokens, view
from backstay.core.endpoint import Request, ToolSpec
from backstay.core.errors import NotFound
from backstay.core.messages import Message, Text, UserMessage
from backstay.engine.access import find_thread
from backstay.engine.partial_fold import PartialFold, length_at
from backstay.engine.slices import SLICE, read_thread, slices, span_of, unchanged
from backstay.journal import entries as e
from backstay.journal import threads
from backstay.journal.hook_coverage import coverage_of
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord
from backstay.loop.draft import inherited
from backstay.loop.state import State
from backstay.loop.withheld_replies import WITHHELD, for_caller


@dataclass(frozen=True)
class Prompt:
    """One request that a run sent to its model, exactly and unredacted, but before any request hooks.

    `step` counts from 1 to `steps`, with retries but not summaries. `estimate` gives the tokens of each kind that is
    present: "instructions", "tools", "summary", "kept", "user", "assistant" and "results". It errs on the high side.
    `input_tokens` is the provider's own count, if it gave one. `templates` has the "name@version" of each template that
    went into the instructions.
    """

    run: str
    step: int
    steps: int
    model: str
    instructions: str
    tools: tuple[ToolSpec, ...] = field(hash=False)
    output_schema: dict[str, Any] | None = field(hash=False)
    messages: tuple[Message, ...] = field(hash=False)
    estimate: Mapping[str, int] = field(hash=False)
    input_tokens: int | None
    templates: tuple[str, ...]


class _Offer(msgspec.Struct):
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None


async def prompt_at(store: Store, record: RunRecord, step: int | None, *, exact: bool) -> Prompt:
    """Return a run's request. Unless it is to be `exact`, it lacks what hooks keep from the caller."""
    thread = await store.read(lambda db: find_thread(db, record.thread, None))
    attempts: list[tuple[int, str, int | None]] = []
    started: list[e.Started] = []
    # For each attempt, the entry with the instructions of the agent that made it.
    instructed: list[e.Started] = []
    has_new_agent = True
    async for entries in slices(store, span_of(thread, record), record.first - 1, unchanged, of_run=record.id):
        for entry in entries:
            if isinstance(entry.body, e.HandoffMade):
                has_new_agent = True
            elif isinstance(entry.body, e.Started) and has_new_agent:
                started.append(entry.body)
                has_new_agent = False
            elif isinstance(entry.body, e.ModelRequested) and not entry.body.auxiliary:
                attempts.append((entry.position, entry.body.model, None))
                instructed.append(started[-1])
            elif isinstance(entry.body, e.ModelReplied) and entry.body.tokens:
                attempts[-1] = (*attempts[-1][:2], entry.body.tokens.input)
    if not attempts:
        raise NotFound(f"Run {record.id} has sent no request to its model, so it has no prompt to show.")
    step = len(attempts) if step is None else step
    if type(step) is not int or not 1 <= step <= len(attempts):
        raise NotFound(f"Run {record.id} has no step {step!r:.40}. Give a number from 1 to {len(attempts)}.")
    position, model, reported = attempts[step - 1]

    state, offer = await _state_at(store, thread._replace(head=position), exact=exact)
    shown = list(view.prompt(view.view_of(state.compacted), state.messages, state.offset))
    request = Request(instructed[step - 1].instructions, [each for _, each in shown], offer.tools, offer.output_schema)
    sizes = await asyncio.to_thread(lambda: tokens.of_preamble(request) | view.sizes(shown))
    messages = request.messages
    if not exact:
        coverage = await read_thread(store, thread, lambda db: coverage_of(db, record))
        messages = _for_caller(shown, withholds=coverage.withholds_replies)
    return Prompt(
        run=record.id,
        step=step,
        steps=len(attempts),
        model=model,
        instructions=request.instructions,
        tools=offer.tools,
        output_schema=offer.output_schema,
        messages=tuple(messages),
        estimate={kind: size for kind, size in sizes.items() if size},
        input_tokens=reported,
        templates=instructed[step - 1].templates,
    )


def _for_caller(shown: list[tuple[str, Message]], *, withholds: bool) -> list[Message]:
    """Return a prompt's messages without what hooks withheld, and without a summary that may tell of it."""
    withholds = withholds or any(message.screened for _, message in shown)
    stand_in = UserMessage((Text(WITHHELD),))
    return [stand_in if withholds and kind in ("summary", "kept") else for_caller(each) for kind, each in shown]


async def _state_at(store: Store, thread: ThreadRecord, *, exact: bool) -> tuple[State, _Offer]:
    """Return the state at the thread's head, and the latest offer of tools."""
    start, compaction = await _starting_point(store, thread)

    def begin(db: Connection) -> PartialFold:
        fold = PartialFold(store, thread, State(thread.id, thread.key), exact=exact)
        if start:
            fold.begin_at(db, start)
        return fold

    fold = await read_thread(store, thread, begin)
    offered = "{}"
    async for entry in fold.entries():
        if isinstance(entry.body, e.Forked):
            fold.apply(await read_thread(store, thread, functools.partial(inherited, pointer=entry)))
        elif not (isinstance(entry.body, e.Compacted) and entry.position < compaction):
            fold.apply(entry)
        if isinstance(entry.body, e.ModelRequested) and entry.body.offer:
            offered = entry.body.offer
    return fold.state, msgspec.json.decode(offered, type=_Offer)


async def _starting_point(store: Store, thread: ThreadRecord) -> tuple[e.Entry | None, int]:
    """Return the request at which a fold for the prompt can begin, and the position before which compactions are void.

    That is the last request before the messages which the latest compaction keeps, or before a rewind that holds its
    whole context. With None, the fold begins at the first entry.
    """
    compaction = 0
    kept_from = 0
    has_offer = False

    def read(db: Connection, end: int) -> list[e.Entry]:
        return list(threads.read(db, thread._replace(head=end), max(0, end - SLICE)))

    for end in range(thread.head, 0, -SLICE):
        for entry in reversed(await read_thread(store, thread, functools.partial(read, end=end))):
            match entry.body:
                case e.Rewound(messages=messages):
                    if messages is None or not has_offer:
                        return None, 0
                    compaction, kept_from = max(compaction, entry.position), sys.maxsize
                case e.Compacted(start=start) if not compaction:
                    compaction, kept_from = entry.position, start
                case e.ModelRequested() if has_offer and 0 < length_at(entry) <= kept_from:
                    return entry, compaction
                case e.ModelRequested(offer=str()):
                    has_offer = True
    return None, 0
