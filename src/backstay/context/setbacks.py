"""Compaction's counters. They are read from `RunState.setbacks`, which the loop keeps from one reply to the next."""

from backstay.core.errors import ContextOverflow
from backstay.journal import entries as e
from backstay.loop.state import RunState


def overflow(run: RunState) -> str:
    """Return the provider's complaint if it found the prompt as it stands too long, and otherwise an empty string."""
    for setback in reversed(run.setbacks[run.setbacks_before_reshaping :]):
        if isinstance(setback, e.ModelRequestFailed):
            return setback.message if _is_overflow(setback) else ""
    return ""


def count_overflows(run: RunState) -> int:
    """Return how often the current model has found the prompt too long."""
    count = 0
    for setback in run.setbacks:
        if isinstance(setback, e.ModelRequestFailed):
            if setback.fallback:
                count = 0
            elif _is_overflow(setback):
                count += 1
    return count


def count_failed_compactions(run: RunState) -> int:
    """Return how many compactions have failed, whichever model they were for."""
    return sum(isinstance(setback, e.CompactionFailed) for setback in run.setbacks)


def _is_overflow(failed: e.ModelRequestFailed) -> bool:
    return failed.reason == ContextOverflow.reason and not failed.fallback
