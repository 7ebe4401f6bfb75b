"""Narrows a search to the files of a folder on this machine that may match, with ripgrep or without it.

Only names come from here. What a search shows is read through the sandbox, and matched in one way for all backends.
"""

import os
import subprocess
import threading
import time
from contextlib import suppress

from backstay.core.paths import Glob, join
from backstay.sandbox import process
from backstay.sandbox.base import MAX_FILE, MAX_FOUND_BYTES, SEARCH_SECONDS, Query, search_too_big
from backstay.sandbox.host_paths import is_junction, slashed

# Bytes that UTF-8 never has in this order. ripgrep cannot match letters in a file that is saved in a code page.
_NOT_UTF8 = r"(?-u)(?:^|[\x00-\x7f])[\x80-\xbf]|[\xc0-\xff](?:[^\x80-\xbf]|$)|\x1b\$"
_ONLY_GITIGNORE = ["--no-require-git", *(f"--no-ignore-{kind}" for kind in ("dot", "exclude", "global", "parent"))]


def find(
    folder: str, glob: Glob, query: Query | None, ripgrep: str | None, stop: threading.Event, *, ignored: bool
) -> list[str]:
    """Return the files under a folder that may match, relative to it. `ripgrep` is that program's path, if any."""
    ignoring = ["--no-ignore"] if ignored else _ONLY_GITIGNORE
    if ripgrep and (found := _ask_ripgrep([ripgrep, *ignoring], folder, glob, query, stop)) is not None:
        return found
    return _walk(folder, glob, query, stop)


def _ask_ripgrep(
    program: list[str], folder: str, glob: Glob, query: Query | None, stop: threading.Event
) -> list[str] | None:
    argv = [*program, "--no-config", "--no-ignore-messages", "--hidden", "--no-messages", "--null"]
    patterns = ["/".join(pattern) for pattern in glob.loosened()]
    if patterns != ["**"]:
        argv += [f"--glob=/{pattern}" for pattern in patterns]
    argv += [f"--glob=!{name}/" for name in glob.skipped]
    if query is None:
        return _names([*argv, "--files", "."], folder, stop)
    argv += ["--files-with-matches", f"--max-filesize={MAX_FILE}"]
    flags = []
    if query.ignore_case:
        flags.append("--ignore-case")
    if not query.regex:
        flags.append("--fixed-strings")
    if query.regex and "$" in query.pattern:
        flags.append("--crlf")
    found = _names([*argv, *flags, f"--regexp={query.pattern}", "."], folder, stop)
    if found is not None and (query.regex or not query.pattern.isascii()):
        return list({*found, *(_names([*argv, f"--regexp={_NOT_UTF8}", "."], folder, stop) or ())})
    return found


def _names(argv: list[str], folder: str, stop: threading.Event) -> list[str] | None:
    """Run ripgrep and return the names that it prints, or None if it fails, as it does on a look-behind."""
    names = bytearray()

    def keep(data: bytes) -> bool:
        names.extend(data)
        return len(names) <= MAX_FOUND_BYTES

    code = process.run(argv, keep, stop, SEARCH_SECONDS, cwd=folder, stderr=subprocess.DEVNULL)
    if isinstance(code, str):
        raise search_too_big()
    if not names:
        return [] if code <= 1 else None
    return slashed(os.fsdecode(bytes(names[2:-1]))).split("\0./")


def _walk(folder: str, glob: Glob, query: Query | None, stop: threading.Event) -> list[str]:
    found = []
    waiting = ["."]
    size = 0
    deadline = time.monotonic() + SEARCH_SECONDS
    while waiting and not stop.is_set():
        here = waiting.pop()
        with suppress(OSError), os.scandir(os.path.join(folder, here)) as entries:
            for entry in entries:
                path = join(here, entry.name)
                if (size := size + len(path)) > MAX_FOUND_BYTES or time.monotonic() > deadline:
                    raise search_too_big()
                if entry.is_dir(follow_symlinks=False) and not is_junction(entry):
                    if entry.name not in glob.skipped and glob.may_match_under(path):
                        waiting.append(path)
                elif entry.is_file(follow_symlinks=False):
                    with suppress(OSError):
                        if query is None or entry.stat().st_size <= MAX_FILE:
                            found.append(path)
    return found
