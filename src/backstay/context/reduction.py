"""Decides what to leave out of a prompt that has grown too long. It is pure, and runs only past the trigger."""

import math

import msgspec
from msgspec.structs import replace

from backstay.context import setbacks, tokens
from backstay.context.summary import carried
from backstay.context.view import PendingSummary, PromptView, prompt, shown, sizes, turns
from backstay.core.compaction import Compaction
from backstay.core.cuts import start_of
from backstay.core.endpoint import Request
from backstay.core.messages import Document, UserMessage
from backstay.journal import entries as e
from backstay.loop.state import RunState, State
from backstay.loop.state.pending import listed

_LARGEST_PREVIEWED = 25_000
_SMALLEST_PREVIEWED = 150
_LONGEST_SUMMARY = 6000
_LONGEST_ARGUMENTS = 2000
# Each compaction empties the provider's cache, so it must be worth that. Both of these are shares of the trigger.
# Masking is preferred to a summary if it brings the prompt down to `ENOUGH`.
ENOUGH = 0.6
# Unless the prompt cannot be sent, a compaction must gain as much as going down to `WORTHWHILE` would.
WORTHWHILE = 0.85
_ASSUMED_TRIGGER = 32_000
_PARTS = {
    "user": "the current request",
    "instructions": "the instructions",
    "tools": "the tools",
    "kept": "what is pinned or kept word for word",
    "summary": "the summary",
    "assistant": "the model's replies",
    "results": "tool results",
}


class TokenLimits(msgspec.Struct, frozen=True):
    """A model's limits in tokens. One that is not known is infinite. `room` is the window less the answer's share."""

    window: float
    answer: int
    room: float
    trigger: float
    preview: int

    @classmethod
    def of(cls, window: float, answer: int, overhead: int, settings: Compaction) -> "TokenLimits":
        """Return the limits for a model with this window, output limit and overhead."""
        room = window - min(answer, window / 4) - min(overhead, window / 8) if window < math.inf else window
        trigger = min(_share(settings.trigger, room), room)
        preview = min(_share(settings.preview, room), _LARGEST_PREVIEWED if settings.preview <= 1 else math.inf)
        return cls(window, answer, room, trigger, int(max(min(preview, trigger / 2), _SMALLEST_PREVIEWED)))


class Reduction:
    """The ways to shrink one prompt. `base` is the view to start from, and `used` the best count of its tokens."""

    def __init__(
        self,
        state: State,
        run: RunState,
        request: Request,
        base: PromptView,
        limits: TokenLimits,
        settings: Compaction,
        used: int,
    ) -> None:
        self._state = state
        self._run = run
        self._base = base
        self._room = limits.room
        self._count = settings.count or tokens.estimate
        self._request = request
        self._at_best = settings.count or tokens.optimistic
        self._fixed = tokens.of_preamble(request, self._count)
        unsent = (shown(base, number, each) for number, each in enumerate(state.unsent(run), state.length))
        self._unsent = sum(tokens.of_message(each, self._count) for each in unsent)
        self.now = self.size(base)
        # From here on sizes are our estimates, so the trigger is lowered by as much as they are seen to fall short.
        trigger = limits.trigger * min(1, self.now / max(used, 1))
        if setbacks.overflow(run):
            trigger = min(trigger, 0.8 * self.now)
        self._trigger = _ASSUMED_TRIGGER if trigger == math.inf else trigger
        self._summary = int(min(max(self._trigger / 5, 100), _LONGEST_SUMMARY))
        self._turns = turns(state.messages, state.offset)
        self._last = self._turns[max(len(self._turns) - 2, 0)]  # The last turn starts here, if there is one.
        fresh = replace(self._with_facts(base, settings), unsigned=state.length)
        # A shorter preview would move the place that an unfinished summary has reached within a turn.
        fresh = replace(fresh, job=fresh.job and replace(fresh.job, read=0))
        bare = carried(state, run, fresh, state.length)
        self.least = self.parts(bare, state.length)
        self._asked = bare.request.values()
        self.is_hopeless = self.cannot_fit(replace(bare, summary=""), state.length)
        self._view = self._with_smaller_previews(fresh, limits.preview)
        self._cut = self._cut_for(min(_share(settings.keep, min(self._room, 2 * self._trigger)), self._trigger / 2))
        self._masked = replace(self._view, masked=max(self._cut, base.masked))
        self._masked_size = self.size(self._masked) if self._goes_further(self._masked) else self.now

    def parts(self, view: PromptView, start: int | None = None) -> dict[str, int]:
        """Return the prompt's tokens by kind, under this view and with the messages from `start` on."""
        start = self._state.offset if start is None else start
        return self._fixed | sizes(prompt(view, self._state.messages[start - self._state.offset :], start), self._count)

    def size(self, view: PromptView, start: int | None = None) -> int:
        """Return the prompt's tokens in all, under this view and with the messages from `start` on."""
        return sum(self.parts(view, start).values()) + self._unsent

    def cannot_fit(self, view: PromptView, start: int) -> bool:
        """Return whether even an optimistic count is too large. When in doubt, the provider decides."""
        messages = prompt(view, self._state.messages[start - self._state.offset :], start)
        parts = tokens.of_preamble(self._request, self._at_best) | sizes(messages, self._at_best)
        return sum(parts.values()) > self._room

    def masked(self, share: float) -> PromptView | None:
        """Return the view with old results masked and large ones previewed.

        Return None unless that brings the prompt under this share of the trigger.
        """
        return self._masked if self._masked_size < min(share * self._trigger, self.now) else None

    def stripped(self) -> PromptView | None:
        """Return the last resort, which masks every result but the last turn's, or None if that does not help."""
        view = replace(self._view, masked=max(self._last, self._base.masked))
        return view if self._goes_further(view) and self.size(view) < self.now else None

    def summarised(self, *, urgent: bool, focus: str | None) -> PromptView | None:
        """Return the view with a pending summary of the older turns, or None if masking does as well.

        There is a `focus`, which may be empty, if the compaction was asked for.
        """
        state = self._state
        until = self._cut if focus is None else self._last
        after = self.size(carried(state, self._run, self._view, until), until)
        urgent = urgent and self._masked_size > self._trigger
        if urgent and (after > self._room or after >= self.now):
            until = state.length
            after = sum(self.least.values()) + self._unsent
        gain = min(self._masked_size, self.now) - after
        if until == state.offset or (focus is None and gain < (1 if urgent else (1 - WORTHWHILE) * self._trigger)):
            return None
        return replace(
            self._view,
            job=PendingSummary(until, batch=int(max(self._trigger, 1000)), limit=self._summary, focus=focus or ""),
        )

    def describe_sizes(self) -> str:
        """Return a list of what takes the room, largest first. It names the request's largest document."""
        parts = self.least if self.is_hopeless else self.parts(self._base)
        asked = (part for message in self._asked for part in message.parts if isinstance(part, Document))
        documents = [(tokens.of_message(UserMessage((each,)), self._count), each.name) for each in asked]
        names = dict(_PARTS)
        if documents:
            largest, name = max(documents)
            names["user"] += f" (of which {largest:,} for {name!r:.80})"
        ranked = sorted(parts.items(), key=lambda part: part[1], reverse=True)
        return ", ".join(f"{size:,} for {names[kind]}" for kind, size in ranked if size)

    def _goes_further(self, view: PromptView) -> bool:
        """Return whether the view leaves out more than the base. Every step must, or they might never end."""
        return view.masked > self._base.masked or view.preview < (self._base.preview or math.inf)

    def _cut_for(self, keep: float) -> int:
        """Return the earliest turn from which the rest comes to at most `keep` tokens. The last turn always stays."""
        cut = self._last
        keep -= self._tokens_between(self._view, cut, self._state.length)
        for first in reversed(self._turns[:-2]):
            keep -= self._tokens_between(self._view, first, cut)
            if keep < 0:
                break
            cut = first
        return cut

    def _with_smaller_previews(self, view: PromptView, preview: int) -> PromptView:
        """Return the view with previews small enough for the last turn.

        Many results of one turn may each be small enough, and together too large.
        """
        spare = max(self._trigger - sum(self.least.values()) - self._summary, self._trigger / 4)
        best = view = replace(view, preview=preview)
        least = self._tokens_between(view, self._last, self._state.length)
        while least > spare and view.preview > _SMALLEST_PREVIEWED:
            view = replace(view, preview=max(view.preview // 2, _SMALLEST_PREVIEWED))
            if (size := self._tokens_between(view, self._last, self._state.length)) < least:
                best, least = view, size
        return best

    def _tokens_between(self, view: PromptView, first: int, end: int) -> int:
        messages = self._state.messages[first - self._state.offset : end - self._state.offset]
        return sum(
            tokens.of_message(shown(view, number, each), self._count) for number, each in enumerate(messages, first)
        )

    def _with_facts(self, view: PromptView, settings: Compaction) -> PromptView:
        """Return the view with the pinned facts, the interrupted and the pending calls, and the latest changes."""
        state = self._state
        pinned = (*settings.pin, *(text for name, text in state.notes.items() if name.startswith("pin:")))
        interrupted = tuple(_call_text(each) for each in state.uncertain if each.late is None)
        pending = listed([call for run in state.paused for call in state.runs[run].open_calls])
        changed: list[str] = []
        left = self._trigger / 10
        for target in reversed(state.changed):
            left = left - self._count(target) - 1
            if left < 0:
                changed.insert(0, f"({len(state.changed) - len(changed)} earlier ones are not listed)")
                break
            changed.insert(0, target)
        return replace(view, pinned=pinned, interrupted=interrupted, pending=pending, changed=tuple(changed))


def _call_text(call: e.Interruption) -> str:
    return f"{call.tool}({start_of(call.arguments, _LONGEST_ARGUMENTS)})"


def _share(size: float, room: float) -> float:
    """Return a setting in tokens. One of at most 1 is a share of the room."""
    return size * room if size <= 1 else size
