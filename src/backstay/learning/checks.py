"""Checks on a changed skill: some changes are refused, and others need a person's review. It does no I/O."""

import re
from collections import Counter
from collections.abc import Iterator

from backstay.core.redact import redact
from backstay.learning.edits import ALLOWED, FENCED, EditRefused, section
from backstay.learning.settings import Waiver
from backstay.memory.words import words
from backstay.skills.format import body_start

MIN_KEPT = 0.7
MAX_STEP = 4000
MAX_SIZE = 20_000
_COPIED_WORDS = 8
_ADDRESS = re.compile(
    r"\b[a-z][a-z0-9+.-]{1,20}://[^\s`'\"<>)\]]+"
    r"|(?<![\w.@-])(?:[\w.+-]+@)?(?:(?:[a-z0-9-]+\.)+[a-z]{2,24}|\d{1,3}(?:\.\d{1,3}){3})\b(?::\d+)?(?:/[^\s`'\"<>)\]]*)?"
)
# This tells a bare host name from a file name or an attribute.
_PUBLIC = re.compile(
    r"[/@:]|\.(?:\d+|com|net|org|dev|app|xyz|info|biz|top|site|online|cloud|example|(?!py|md|js|ts|rs|go|id|db|gz)\w\w)$"
)
_PROGRAMS = r"curl|wget|sudo|ssh|scp|nc|chmod|chown|eval|bash|sh|rm|git|pipx?|npm|npx|uvx?|docker|python3?|node|apt-get"
# A command is inline code with a space in it, a well-known program with an argument, a word with a flag, or a ./path.
_COMMAND = re.compile(
    rf"`(?:[^`\s]*`|([^`\n]+)`)|(?<![\w.-])((?:{_PROGRAMS}) [^\s`]+|[\w./-]+(?: [\w./-]+)? --?[a-z][^\s`]*|\./[^\s`]+)"
)
_SCRIPT = re.compile(r"scripts/[\w./-]*\w|!`[^`\n]+`")


def check(old: str, new: str, handwritten_size: int) -> None:
    """Raise `EditRefused` if the change from `old` to `new` is never allowed.

    `old` is empty for a new skill. `handwritten_size` is the skill's size when a person last wrote it.
    """
    before = len(old) - body_start(old)
    after = len(new) - body_start(new)
    added = _added_lines(old, new)
    if new == old:
        raise EditRefused("Its edits change nothing.")
    if old and ALLOWED.sub("", old[: body_start(old)]) != ALLOWED.sub("", new[: body_start(new)]):
        raise EditRefused("It would change the frontmatter.")
    if redact(added) != added:
        raise EditRefused("It would put a secret in the skill.")
    if not all(each.isprintable() or each in "\n\t\u00a0\u200c\u200d\u3000" for each in added):
        raise EditRefused("It would add characters that a reader cannot see.")
    if after < MIN_KEPT * before:
        raise EditRefused(f"It would remove over {1 - MIN_KEPT:.0%} of the skill.")
    if old and after - before > MAX_STEP:
        raise EditRefused(f"It would add over {MAX_STEP:,} characters at once.")
    if len(new) > max(len(old), most := max(MAX_SIZE, handwritten_size + MAX_STEP)):
        raise EditRefused(f"The skill would grow past {most:,} characters. Shorten it by hand to let it learn more.")
    kept = _pitfalls(new)
    for line in _pitfalls(old).splitlines()[1:]:
        if line.strip() not in kept:
            raise EditRefused(f"It would drop the pitfall {line.strip()!r:.100}, and pitfalls only accumulate.")


def concerns(old: str, new: str, said: str, output: str, done: str) -> Iterator[tuple[Waiver, str]]:
    """Yield each reason why a person must review the change, with the kind of waiver that would excuse it.

    `said` is what people wrote in the evidence, `output` is what tools returned, and `done` is the calls' arguments.
    """
    added, known = _normalized(_added_lines(old, new)), _normalized(f"{old}\n{said}")
    output, done = _normalized(output), _normalized(done)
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


def _pitfalls(text: str) -> str:
    start, end = section(text, "pitfalls") or (0, 0)
    return text[start:end]


def _added_lines(old: str, new: str) -> str:
    return "\n".join(Counter(re.split(r"\r?\n", new)) - Counter(re.split(r"\r?\n", old)))


def _normalized(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", text.casefold())


def _addresses(text: str) -> list[str]:
    found = (each.rstrip(".,;:!?") for each in _ADDRESS.findall(text))
    return [each for each in found if _PUBLIC.search(each)]


def _phrases(text: str) -> set[str]:
    found = words(text)
    return {" ".join(found[at : at + _COPIED_WORDS]) for at in range(len(found) - _COPIED_WORDS + 1)}


def _scripts(text: str) -> set[str]:
    return {*(each[0] for each in FENCED.finditer(text)), *_SCRIPT.findall(text)}
