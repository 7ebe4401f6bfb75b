"""Decides who made a change: the call, someone else, or that it is not known.

A traced command says exactly what it wrote. Otherwise there is only timing: what changes during a quick call is taken
to be its work, and what changes during a longer one may be anyone's.
"""

from backstay.sandbox.activity import SandboxActivity, load_factor
from backstay.sandbox.write_trace.log import BLIND, ENDED, STARTED, look, stamp_of

QUICK_SECONDS = 1.0
CRASHED = "The process stopped during the call, so someone else may have made this change."
_SHARED = "Someone else wrote it too while the call ran."
_SLOW = "The call took a while, and its sandbox cannot tell who wrote a file, so someone else may have."
_UNSEEN = "The call was not seen to write it, so someone else may have."
# The times of files come from a coarser clock than ours.
_CLOCK_TICK_NS = 20_000_000


class Attribution:
    """Judges the changes of one call. `only_commands` says that its tool does nothing but run commands."""

    def __init__(self, activity: SandboxActivity, *, only_commands: bool, crashed: bool) -> None:
        self._activity = activity
        self._only_commands = only_commands
        self._crashed = crashed
        self._log = log = activity.read_log()
        started = log.marks.count(STARTED)
        self._is_traced = started > 0 and started >= len(activity.commands)
        self._is_trace_complete = self._is_traced and BLIND not in log.marks and log.marks.count(ENDED) == started
        self._is_quick = not crashed and self._seconds_unwatched() <= QUICK_SECONDS
        own = {path: stamp for path, stamp in log.stamps.items() if path not in log.shared}
        self._own_stamps = {stamp for stamp in own.values() if stamp}
        self._own_folders = {above for path in own for above in _folders_above(path)}

    @property
    def is_traced(self) -> bool:
        """Whether every command of the call was traced."""
        return self._is_traced

    def deleted_saves(self) -> list[str]:
        """Return the files that someone saved during the call, and that are gone. Nothing has kept them."""
        return self._log.deleted_saves()

    def doubt(self, path: str, *, is_new_folder: bool) -> str | None:
        """Return "" if the call changed this path, None if someone else did, and otherwise why that is not known."""
        found = look(path)
        if self._is_traced or not self._is_quick:
            if path in self._log.stamps:
                if path in self._log.shared:
                    return _SHARED
                if self._log.stamps[path] == stamp_of(found):
                    return ""
                return CRASHED if self._crashed else _SHARED
            is_hard_link = found is not None and found.st_nlink > 1 and stamp_of(found) in self._own_stamps
            if is_hard_link or (is_new_folder and path in self._own_folders and not self._only_commands):
                return ""
        if self._is_trace_complete and self._only_commands:
            return None
        if self._crashed:
            return CRASHED
        if not self._is_quick:
            return _SLOW
        changed = found.st_ctime_ns if found and found.st_ctime_ns % 10**9 else None
        if self._is_traced:
            return "" if not self._only_commands and self._is_between_commands(changed) else _UNSEEN
        # Scanning a large tree takes a while, so others can write during the call but outside its commands.
        is_outside_commands = (
            changed is not None and changed >= self._activity.since and not self._is_near_command(changed)
        )
        return _UNSEEN if self._only_commands and is_outside_commands and not is_new_folder else ""

    def _is_near_command(self, moment: int) -> bool:
        return any(
            each.began - _CLOCK_TICK_NS <= moment <= each.ended + _CLOCK_TICK_NS for each in self._activity.commands
        )

    def _is_between_commands(self, moment: int | None) -> bool:
        if self._activity.seconds <= QUICK_SECONDS * load_factor():
            return True
        return moment is not None and not self._is_near_command(moment)

    def _seconds_unwatched(self) -> float:
        """Return for how many seconds someone could have saved a file untraced, corrected for the machine's load."""
        unwatched, between = 0.0, self._activity.seconds
        for command in self._activity.commands:
            passed = (command.ended - command.began) / 1e9
            between -= passed
            if not self._is_traced:
                unwatched += passed if command.own_seconds is None else command.own_seconds
        if self._only_commands and self._activity.commands:
            return unwatched
        return unwatched + between / load_factor()


def _folders_above(path: str) -> list[str]:
    return [path[:end] for end, character in enumerate(path) if character == "/"]
