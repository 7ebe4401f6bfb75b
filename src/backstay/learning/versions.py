"""The only code that writes a skill. It keeps every version, and each function runs within one transaction."""

import contextlib
import dataclasses
import math
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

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
    """Where a skill is kept: in a file, which is the host's, or else in the store, for a tenant."""

    name: str
    tenant: str = ""
    path: str | None = None

    @staticmethod
    def of(skill: Skill, tenant: str) -> "SkillLocation":
        return SkillLocation(skill.name, path=str(skill.path)) if skill.path else SkillLocation(skill.name, tenant)

    def parse(self, content: bytes) -> Skill:
        return parse(content, self.name, Path(self.path) if self.path else None)

    def read(self, db: Connection) -> bytes | None:
        if self.path:
            return _read(Path(self.path))
        return stored.content if (stored := STORED.get(db, self.tenant, self.name)) else None


class VersionRecord(Value, frozen=True):
    """With no `content`, the skill was removed."""

    home: SkillLocation
    version: Version
    content: bytes | None


VERSIONS = Records("skill_version", VersionRecord)


def history(db: Connection, home: SkillLocation) -> list[VersionRecord]:
    """Oldest first. It follows a skill whose folder has moved, and leaves out a namesake in another folder."""

    def is_same(path: str | None) -> bool:
        return path == home.path or bool(path and home.path and not Path(path).parent.parent.exists())

    return [each for each in reversed(VERSIONS.newest(db, home.tenant, parent=home.name)) if is_same(each.home.path)]


def notice(db: Connection, home: SkillLocation) -> bytes | None:
    """The skill as it is now, which becomes a version if someone has changed it by hand."""
    content, past = home.read(db), history(db, home)
    if content != (past[-1].content if past else None):
        cause: Cause = "removed" if content is None else "edited" if past else "found"
        _keep(db, home, content, Version(home.name, cause))
    return content


def write(db: Connection, home: SkillLocation, old: bytes | None, new: bytes | None, version: Version) -> None:
    """`old` must be on disk as a version already, since a file does not roll back with the transaction.

    For the same reason, a skill that is `new` already is taken to be from an attempt that was cut off.
    """
    if (now := home.read(db)) not in (old, new):
        raise _edited(home.name)
    if home.path and now != new:
        try:
            _swap(Path(home.path), old, new)
        except OSError as error:
            raise InvalidInput(f"{home.path} cannot be written: {error.strerror}. Put that right first.") from None
    elif not home.path:
        if new is None:
            STORED.remove(db, home.tenant, home.name)
        else:
            STORED.put(db, home.tenant, home.name, StoredSkill(home.name, new))
    _keep(db, home, new, version)


def numbered(db: Connection, home: SkillLocation, content: bytes) -> bytes:
    """With its minor version raised until no earlier text has the same."""
    stated, taken = home.parse(content).version, {each.version.version for each in history(db, home)}
    version = stated
    while version in taken:
        version = next_version(version)
    return content if version == stated else with_version(content, version)


def chosen(past: Sequence[VersionRecord], to: int | str | None) -> tuple[int, bytes | None]:
    """The number and the text to go back to. By default, what today's text replaced when it first came."""
    now, name = past[-1].content, past[-1].home.name
    if to is None:
        number = len(past) - 1 if now is None else [each.content for each in past].index(now)
        if number == 0 and past[0].version.trigger in BY_HAND:
            raise InvalidInput(f"The skill {name!r} is at its first version. To go to a later one, name it.")
    else:
        named = [n for n, each in enumerate(past, 1) if str(to).strip() in (str(n), each.version.version or n)]
        if not (number := max(named, default=0)):
            raise NotFound(f"The skill {name!r} has no version {to!r:.40}. `backstay skills log` lists them.")
    if (content := past[number - 1].content if number else None) == now:
        raise InvalidInput(f"The skill {name!r} has that text already. Name another version.")
    return number, content


def bare(version: Version) -> Version:
    """For a tenant, which is not to learn of others' runs from a skill that they share."""
    return dataclasses.replace(version, reason="", runs=(), proposal=None, by="")


def _keep(db: Connection, home: SkillLocation, content: bytes | None, version: Version) -> None:
    with contextlib.suppress(InvalidInput):  # what a person left unreadable is kept all the same
        if content is not None:
            skill = home.parse(content)
            version = dataclasses.replace(version, version=skill.version, digest=skill.digest)
    VERSIONS.put(db, home.tenant, new_id("version"), VersionRecord(home, version, content), parent=home.name)


def _read(path: Path) -> bytes | None:
    try:
        if not path.exists():
            return None
        if not path.is_file() or not path.resolve().is_relative_to(path.parent) or path.stat().st_size > MAX_SKILL:
            raise InvalidInput(f"{path} leads out of its folder, or is too large for a skill. Move it away.")
        return path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}. Put that right first.") from None


def _swap(path: Path, old: bytes | None, new: bytes | None) -> None:
    if not path.resolve().is_relative_to(path.parent):
        raise InvalidInput(f"{path} leads out of its folder. Remove the link.")
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(".SKILL.md.tmp")  # writers take turns, and the next replaces one that a kill left
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") as file:
            file.write(new or b"")
            file.flush()
            os.fsync(file.fileno())
        if _read(path) != old:  # again, now that the slow part is over
            raise _edited(path.parent.name)
        if old is not None:
            shutil.copymode(target, draft)
        path.unlink() if new is None else draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every system can sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        target.parent.rmdir()  # only if nothing is left in it


def _edited(name: str) -> RunConflict:
    return RunConflict(f"The skill {name!r} was edited meanwhile, and stays as it is. Start from its new text.")


def text_of(content: bytes | None) -> str:
    """For reading: its line ends are plain."""
    try:
        form, text = decode(content or b"")
    except InvalidInput as error:
        return f"[{error}]\n"
    return storable(form.with_lf(text))


diff = skill_diff


def log(db: Connection, home: SkillLocation, tenant: str | None) -> list[Version]:
    """Newest first, each with how the scored runs that loaded it went: those of one tenant, or all."""
    outcomes: dict[str, list[bool]] = {}
    for note in scored(db, tenant if home.path else home.tenant):
        if note.score is not None and not note.excused and home.name in note.skills:
            outcomes.setdefault(note.skills[home.name], []).append(note.score >= PASS)
    past, found, text, baseline = history(db, home), list[Version](), "", list[bool]()
    for number, kept in enumerate(past, 1):
        own, before, text = outcomes.get(kept.version.digest, []), text, text_of(kept.content)
        facts = dataclasses.replace(kept.version, number=number, text=text, diff=skill_diff(home.name, before, text))
        dropped, baseline = has_dropped(baseline, own), own or baseline
        found.append(
            dataclasses.replace(facts, current=kept is past[-1], scored=len(own), passed=sum(own), dropped=dropped)
        )
    return found[::-1]


def has_dropped(before: Sequence[bool], after: Sequence[bool]) -> bool:
    """Fisher's exact test, one-sided: so few of all the passes are unlikely to fall in `after` by chance."""

    def ways(of: int, chosen: int) -> float:
        return math.lgamma(of + 1) - math.lgamma(chosen + 1) - math.lgamma(of - chosen + 1)

    passes, runs = sum(before) + sum(after), len(before) + len(after)
    splits = range(max(0, passes - len(before)), sum(after) + 1)
    chance = sum(math.exp(ways(len(after), n) + ways(len(before), passes - n) - ways(runs, passes)) for n in splits)
    return round(chance, 9) < _SIGNIFICANT
