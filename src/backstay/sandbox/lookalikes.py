"""Finds the file whose name only looks like the one asked for: another Unicode form, another case, or odd spaces.

Such a file is suggested, and not opened in the other's place, since the policy has judged the name that was given.
"""

import json
import unicodedata
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from backstay.core.paths import join, parts
from backstay.sandbox.base import Sandbox
from backstay.sandbox.blocking_work import off_loop
from backstay.sandbox.errors import SandboxError

_MAX_SUGGESTED = 5
_PUNCTUATION = str.maketrans({**dict.fromkeys("‘’ʼ", "'"), **dict.fromkeys("“”", '"'), **dict.fromkeys("‐‑–—−", "-")})


def folded(path: str) -> str:
    """Return what a path has in common with all that look like it."""
    if not path.isascii():
        path = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", path).casefold()).translate(_PUNCTUATION)
        path = "".join(each for each in path if unicodedata.category(each) != "Cf")
    return "/".join(" ".join(name.split()) for name in path.lower().split("/"))


def spelt(path: str) -> str:
    """Return a path as a JSON string, whose escapes show what the eye cannot tell."""
    return json.dumps(path)


@asynccontextmanager
async def suggested(sandbox: Sandbox, path: str) -> AsyncIterator[None]:
    """Add the look-alikes of a path to the error that says it does not exist."""
    try:
        yield
    except SandboxError as error:
        if error.code == "file_not_found" and (sentence := await hint(sandbox, path)):
            raise SandboxError("file_not_found", sentence) from None
        raise


async def hint(sandbox: Sandbox, path: str) -> str:
    """Return sentences that name the look-alikes of a path that does not exist, or "" if it has none."""
    if similar := await _similar(sandbox, path):
        return f"{spelt(path):.600} does not exist. {_did_you_mean(similar)}"
    return ""


async def refuse_twin(sandbox: Sandbox, path: str) -> None:
    """Raise a SandboxError if a new file at this path, or a new folder above it, would look like one that is there."""
    if similar := await _similar(sandbox, path):
        raise SandboxError(
            "similar_name",
            f"Nothing was written, since {spelt(path):.600} would add a name that looks like an existing one. "
            f"{_did_you_mean(similar)} For a new file, choose another name.",
        )


def _did_you_mean(similar: list[str]) -> str:
    return (
        f"Did you mean {' or '.join(map(spelt, similar))}? It differs only in case, spaces or Unicode form, so copy "
        "that JSON string exactly, with its escapes."
    )


async def _similar(sandbox: Sandbox, path: str) -> list[str]:
    """Return the path with each name that is missing replaced by its look-alikes. Return none if there are none."""
    try:
        wanted = parts(sandbox._relative(path))
    except SandboxError:
        return []
    found = ["."]
    for name in wanted:
        found = [join(folder, each) for folder in found for each in await _spellings(sandbox, folder, name)]
        del found[_MAX_SUGGESTED:]
    return [each for each in found if parts(each) != wanted]


async def _spellings(sandbox: Sandbox, folder: str, name: str) -> list[str]:
    """Return the look-alikes of a name in a folder, or the name itself if it exists or has none."""
    try:
        await sandbox.stat("./" + join(folder, name))
        return [name]
    except SandboxError:
        pass
    try:
        entries = await sandbox.entries(f"./{folder}")
    except SandboxError:
        return [name]
    key = folded(name)
    return await off_loop(lambda: sorted(each.name for each in entries if folded(each.name) == key)) or [name]
