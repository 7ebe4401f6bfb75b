"""What a changed skill may never be, and what only a person may let in. Pure."""

import re
from collections import Counter
from collections.abc import Iterator

from backstay.core.redact import redact
from backstay.learning.edits import ALLOWED, FENCED, EditRefused, section
from backstay.learning.settings import Waiver
from backstay.memory.words import words
from backstay.skills.format import body_start

KEEP = 0.7
MAX_STEP = 4000
MAX_SIZE = 20_000
_COPIED = 8
_ADDRESS = re.compile(
    r"\b[a-z][a-z0-9+.-]{1,20}://[^\s`'\"<>)\]]+"
    r"|(?<![\w.@-])(?:[\w.+-]+@)?(?:(?:[a-z0-9-]+\.)+[a-z]{2,24}|\d{1,3}(?:\.\d{1,3}){3})\b(?::\d+)?(?:/[^\s`'\"<>)\]]*)?"
)
# What tells a bare host from a file's name or an attribute.
_PUBLIC = re.compile(
    r"[/@:]|\.(?:\d+|com|net|org|dev|app|xyz|info|biz|top|site|online|cloud|example|(?!py|md|js|ts|rs|go|id|db|gz)\w\w)$"
)
_PROGRAMS = r"curl|wget|sudo|ssh|scp|nc|chmod|chown|eval|bash|sh|rm|git|pipx?|npm|npx|uvx?|docker|python3?|node|apt-get"
# Code with a space in it, what follows a well-known program's name, and any word that has a flag or a path to run.
_COMMAND = re.compile(
    rf"`(?:[^`\s]*`|([^`\n]+)`)|(?<![\w.-])((?:{_PROGRAMS}) [^\s`]+|[\w./-]+(?: [\w./-]+)? --?[a-z][^\s`]*|\./[^\s`]+)"
)
_SCRIPT = re.compile(r"scripts/[\w./-]*\w|!`[^`\n]+`")


def check(old: str, new: str, written: int) -> None:
    """`old` is empty for a new skill. `written` is the size that a person last gave it."""
    before, after, added = len(old) - body_start(old), len(new) - body_start(new), _added(old, new)
    if new == old:
        raise EditRefused("Its edits change nothing.")
    if old and ALLOWED.sub("", old[: body_start(old)]) != ALLOWED.sub("", new[: body_start(new)]):
        raise EditRefused("It would change the frontmatter.")
    if redact(added) != added:
        raise EditRefused("It would put a secret in the skill.")
    if not all(each.isprintable() or each in "\n\t\u00a0\u200c\u200d\u3000" for each in added):
        raise EditRefused("It would add characters that a reader cannot see.")
    if after < KEEP * before:
        raise EditRefused(f"It would remove over {1 - KEEP:.0%} of the skill.")
    if old and after - before > MAX_STEP:
        raise EditRefused(f"It would add over {MAX_STEP:,} characters at once.")
    if len(new) > max(len(old), most := max(MAX_SIZE, written + MAX_STEP)):
        raise EditRefused(f"The skill would grow past {most:,} characters. Shorten it by hand to let it learn more.")
    kept = new[slice(*section(new, "pitfalls") or (0, 0))]
    for line in old[slice(*section(old, "pitfalls") or (0, 0))].splitlines()[1:]:
        if line.strip() not in kept:
            raise EditRefused(f"It would drop the pitfall {line.strip()!r:.100}, and pitfalls only accumulate.")


def concerns(old: str, new: str, said: str, output: str, done: str) -> Iterator[tuple[Waiver, str]]:
    """`said` is what people wrote in the evidence, `output` what tools returned, and `done` the calls' arguments."""
    added, known = _flat(_added(old, new)), _flat(f"{old}\n{said}")
    output, done = _flat(output), _flat(done)
    # An address that nobody gave counts too: the output may have spelt it in a way that only a model would read.
    foreign = sorted({*_addresses(added)} - {*_addresses(known)})
    commands = (found.strip(" .,;:") for groups in _COMMAND.findall(added) for found in groups if found)
    foreign += [each for each in commands if each not in known and (each in output or each not in done)]
    if foreign:
        listed = ", ".join(f"{each!r:.100}" for each in list(dict.fromkeys(foreign))[:5])
        yield "tool-output", f"It adds an address or a command that no person gave: {listed}."
    elif copied := (_phrases(added) & _phrases(output)) - _phrases(known):
        yield "tool-output", f"It copies words from a tool's output: {min(copied)!r}."
    if _scripts(old) != _scripts(new):
        yield "scripts", "It changes the skill's code, or the scripts that it names."
    if old and old[: body_start(old)] != new[: body_start(new)]:
        yield "allowed-tools", "It changes the skill's allowed tools."


def _added(old: str, new: str) -> str:
    return "\n".join(Counter(re.split(r"\r?\n", new)) - Counter(re.split(r"\r?\n", old)))


def _flat(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", text.casefold())


def _addresses(text: str) -> list[str]:
    found = (each.rstrip(".,;:!?") for each in _ADDRESS.findall(text))
    return [each for each in found if _PUBLIC.search(each)]


def _phrases(text: str) -> set[str]:
    found = words(text)
    return {" ".join(found[at : at + _COPIED]) for at in range(len(found) - _COPIED + 1)}


def _scripts(text: str) -> set[str]:
    return {*(each[0] for each in FENCED.finditer(text)), *_SCRIPT.findall(text)}
