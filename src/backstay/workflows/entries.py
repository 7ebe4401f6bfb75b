"""The entries that only workflows write. Their calls are `CallProposed` entries, which the loop folds."""

from typing import TypeAlias

from backstay.journal.entries import CallProposed, EntryBody


class ClockRead(EntryBody, frozen=True, tag="clock_read"):
    """The function asked for the time, and was told this Unix time."""

    time: float


class PatchTaken(EntryBody, frozen=True, tag="patch_taken"):
    """The function reached a change of code that `flow.patched` guards, and took the new way."""

    name: str


# Whatever a function asks of its `Flow`. The journal has these in the order in which they were asked.
FlowRequest: TypeAlias = CallProposed | ClockRead | PatchTaken
