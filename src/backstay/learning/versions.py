"""Writes skills and keeps every version of them. No other code writes a skill.

Each function runs within one transaction.
"""

import contextlib
import dataclasses
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec import field

from backstay.core.errors import InvalidInput, NotFound, RunConflict
from backstay.core.messages import Value, storable
from backstay.core.names import new_id
from backstay.journal.records import Records
from backstay.journal.store import Connection
from backstay.learning.outcomes import PASS, scored
from backstay.learning.views import Cause, Version, skill_diff
from backstay.skills.format import MAX_SKILL, Skill, decode, next_version, parse, with_version
from backstay.skills.toolset import STORED, StoredSkill

BY_HAND = ("found", "edited", "saved")
_SIGNIFICANT = 0.05


class SkillLocation(Value, frozen=True):
    """Where a skill is kept: in one of the host's files, or in the store for a tenant."""

    name: str
    tenant: str = ""
    path: str | None = None

    @staticmethod
    def of(skill: Skill, tenant: str) -> "SkillLocation":
        return SkillLocation(skill.name, path=str(skill.path)) if skill.path else SkillLocation(skill.name, tenant)

    def parse(self, content: bytes) -> Skill:
        return parse(content, self.name, Path(self.path) if self.path else None)

    def read(self, db: Connection) -> bytes | None:
        """Return the skill's current content, or None if it does not exist."""
        if self.path:
            return _read(Path(self.path))
        return stored.content if (stored := STORED.get(db, self.tenant, self.name)) else None


class VersionRecord(Value, frozen=True):
    """A stored version of a skill. If `content` is None, the skill was removed."""

    location: SkillLocation = field(name="home")
    version: Version
    content: bytes | None


VERSIONS = Records("skill_version", VersionRecord)


def history(db: Connection, location: SkillLocation) -> list[VersionRecord]:
    """Return a skill's versions, oldest first.

    This follows a skill whose folder has moved, and leaves out a skill of the same name in another folder.
    """

    def is_same(path: str | None) -> bool:
        return path == location.path or bool(path and location.path and not Path(path).parent.parent.exists())

    return [
        each
        for each in reversed(VERSIONS.newest(db, location.tenant, parent=location.name))
        if is_same(each.location.path)
    ]


def notice(db: Connection, location: SkillLocation) -> bytes | None:
    """Return the skill's current content, first storing it as a version if someone has changed it by hand."""
    content, past = location.read(db), history(db, location)
    if content != (past[-1].content if past else None):
        cause: Cause = "removed" if content is None else "edited" if past else "found"
        _add_version(db, location, content, Version(location.name, cause))
    return content


def write(db: Connection, location: SkillLocation, old: bytes | None, new: bytes | None, version: Version) -> None:
    """Replace the skill's content `old` with `new`, and store that as a version.

    `old` must already be committed as a version, since a file does not roll back with the transaction. For the same
    reason, a skill that already has the content `new` is taken to be from an attempt that was cut off.
    """
    if (now := location.read(db)) not in (old, new):
        raise _edit_conflict(location.name)
    if location.path and now != new:
        try:
            _replace_file(Path(location.path), old, new)
        except OSError as error:
            raise InvalidInput(f"{location.path} cannot be written: {error.strerror}. Put that right first.") from None
    elif not location.path:
        if new is None:
            STORED.remove(db, location.tenant, location.name)
        else:
            STORED.put(db, location.tenant, location.name, StoredSkill(location.name, new))
    _add_version(db, location, new, version)


def numbered(db: Connection, location: SkillLocation, content: bytes) -> bytes:
    """Return the content with its minor version raised until no earlier version has the same number."""
    stated, taken = location.parse(content).version, {each.version.version for each in history(db, location)}
    version = stated
    while version in taken:
        version = next_version(version)
    return content if version == stated else with_version(content, version)


def rollback_target(past: Sequence[VersionRecord], to: int | str | None) -> tuple[int, bytes | None]:
    """Return the number and the content of the version to roll back to.

    By default that is the version which the current content replaced when it first appeared.
    """
    now, name = past[-1].content, past[-1].location.name
    if to is None:
        number = len(past) - 1 if now is None else [each.content for each in past].index(now)
        if number == 0 and past[0].version.trigger in BY_HAND:
            raise InvalidInput(f"The skill {name!r} is at its first version. To go to a later one, name it.")
    else:
        number = _number_of(past, to)
    if (content := past[number - 1].content if number else None) == now:
        raise InvalidInput(f"The skill {name!r} has that text already. Name another version.")
    return number, content


def _number_of(past: Sequence[VersionRecord], to: int | str) -> int:
    """Return a version's place in the history. An integer is that place, and a string is only ever a name."""
    if isinstance(to, str):
        matches = [n for n, each in enumerate(past, 1) if each.content and each.version.version == to.strip()]
    elif type(to) is int:
        matches = [to] if 1 <= to <= len(past) else []
    else:
        raise InvalidInput(f"{to!r:.40} names no version. Give its name as a string, or its number as an integer.")
    if not matches:
        which = f"named {to!r:.40}" if isinstance(to, str) else f"with the number {to}"
        raise NotFound(
            f"The skill {past[-1].location.name!r} has no version {which}. `backstay skills log` lists them."
        )
    return matches[-1]


def check_unchanged(location: SkillLocation, content: bytes | None, replaces: str | None) -> None:
    """Raise `RunConflict` if `replaces` is given, and is not the digest of the content. With no content that is ""."""
    if replaces is None or replaces == (location.parse(content).digest if content else ""):
        return
    if not replaces:
        raise RunConflict(f"There is a skill named {location.name!r} already. Choose another name.")
    raise _edit_conflict(location.name)


def removed(db: Connection, tenant: str) -> list[Skill]:
    """Return the last content of each stored skill that was removed, by name."""
    gone = (name for name in VERSIONS.parents(db, tenant) if STORED.get(db, tenant, name) is None)
    pasts = {name: [each.content for each in history(db, SkillLocation(name, tenant)) if each.content] for name in gone}
    return [parse(contents[-1], name) for name, contents in pasts.items() if contents]


def without_origin(version: Version) -> Version:
    """Return a version without its origin, so that a tenant learns nothing of others' runs from a shared skill."""
    return dataclasses.replace(version, reason="", runs=(), proposal=None, by="")


def _add_version(db: Connection, location: SkillLocation, content: bytes | None, version: Version) -> None:
    with contextlib.suppress(InvalidInput):  # Content that cannot be parsed is kept too.
        if content is not None:
            skill = location.parse(content)
            version = dataclasses.replace(version, version=skill.version, digest=skill.digest)
    VERSIONS.put(
        db, location.tenant, new_id("version"), VersionRecord(location, version, content), parent=location.name
    )


def _read(path: Path) -> bytes | None:
    try:
        if not path.exists():
            return None
        if not path.is_file() or not path.resolve().is_relative_to(path.parent) or path.stat().st_size > MAX_SKILL:
            raise InvalidInput(f"{path} leads out of its folder, or is too large for a skill. Move it away.")
        return path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}. Put that right first.") from None


def _replace_file(path: Path, old: bytes | None, new: bytes | None) -> None:
    """Replace or remove a skill's file atomically and durably, unless its content is no longer `old`."""
    if not path.resolve().is_relative_to(path.parent):
        raise InvalidInput(f"{path} leads out of its folder. Remove the link.")
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # One name is enough: writers take turns, and the next one replaces a file that a crash left behind.
    temporary = target.with_name(".SKILL.md.tmp")
    temporary.unlink(missing_ok=True)
    try:
        with temporary.open("xb") as file:
            file.write(new or b"")
            file.flush()
            os.fsync(file.fileno())
        if _read(path) != old:  # again, now that the slow part is over
            raise _edit_conflict(path.parent.name)
        if old is not None:
            shutil.copymode(target, temporary)
        if new is None:
            path.unlink()
        else:
            temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        target.parent.rmdir()  # only if nothing is left in it


def _edit_conflict(name: str) -> RunConflict:
    return RunConflict(f"The skill {name!r} was edited meanwhile, and stays as it is. Start from its new text.")


def text_of(content: bytes | None) -> str:
    """Return a skill's content as text for reading, with plain line endings."""
    try:
        form, text = decode(content or b"")
    except InvalidInput as error:
        return f"[{error}]\n"
    return storable(form.with_lf(text))


def log(db: Connection, location: SkillLocation, tenant: str | None) -> list[Version]:
    """Return a skill's versions, newest first, each with the results of the scored runs that loaded it.

    Only the runs of `tenant` count, or those of all tenants if it is None.
    """
    outcomes: dict[str, list[bool]] = {}
    for outcome in scored(db, tenant if location.path else location.tenant):
        if outcome.score is not None and not outcome.excused and location.name in outcome.skills:
            outcomes.setdefault(outcome.skills[location.name], []).append(outcome.score >= PASS)
    past = history(db, location)
    found: list[Version] = []
    baseline: list[bool] = []
    text = ""
    for number, kept in enumerate(past, 1):
        own = outcomes.get(kept.version.digest, [])
        before, text = text, text_of(kept.content)
        facts = dataclasses.replace(
            kept.version, number=number, text=text, diff=skill_diff(location.name, before, text)
        )
        dropped = has_dropped(baseline, own)
        baseline = own or baseline
        found.append(
            dataclasses.replace(facts, current=kept is past[-1], scored=len(own), passed=sum(own), dropped=dropped)
        )
    return found[::-1]


def has_dropped(before: Sequence[bool], after: Sequence[bool]) -> bool:
    """Return whether the pass rate is significantly lower in `after`, by a one-sided Fisher's exact test."""

    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    passes, runs = sum(before) + sum(after), len(before) + len(after)
    splits = range(max(0, passes - len(before)), sum(after) + 1)
    chance = sum(
        math.exp(log_choose(len(after), n) + log_choose(len(before), passes - n) - log_choose(runs, passes))
        for n in splits
    )
    return round(chance, 9) < _SIGNIFICANT
