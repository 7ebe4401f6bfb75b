"""Finds files by name and lines by content, in the same way on every backend."""

import itertools
import math
import os
import re
import time
from collections.abc import Iterator

from backstay.core.paths import join
from backstay.core.text import format_of
from backstay.sandbox import gitignore, lookalikes
from backstay.sandbox.base import SEARCH_SECONDS, Query, Sandbox
from backstay.sandbox.blocking_work import off_loop
from backstay.sandbox.errors import SandboxError, path_error
from backstay.sandbox.host_paths import slashed
from backstay.sandbox.paths import parse_glob, shown
from backstay.sandbox.text import clipped
from backstay.sandbox.text_reader import TextFileReader

MAX_FILES = 500
MAX_MATCHES = 200
MAX_PATTERN = 1000
MATCH_SECONDS = 2  # of processor time for a file, and one more for each MiB of it
_BATCH = 100
_IGNORED_HINT = " What .gitignore names was not searched; set `ignored` for that."
_LINE_SHOWN = 360  # enough that a match is still shown when request hooks drop the text beside each cut
_WINDOW = 2**18  # characters; backtracking takes memory for each one that a match passes


async def find_files(sandbox: Sandbox, pattern: str, path: str, *, ignored: bool) -> str:
    """Return the result of the `glob` tool."""
    files, hint = await _files(sandbox, pattern, path, None, ignored=ignored)
    found = await off_loop(lambda: [shown(file) for file in itertools.islice(files, MAX_FILES + 1)])
    if len(found) > MAX_FILES:
        found[-1] = f"[Only the first {MAX_FILES} are shown. Narrow the pattern.]"
    if found:
        return "\n".join(found)
    return f"No files match.{await _similar_files(sandbox, pattern, path, ignored=ignored)}{hint}"


async def _similar_files(sandbox: Sandbox, pattern: str, path: str, *, ignored: bool) -> str:
    """Return a sentence that names the files which only look like a match, or "" if there are none."""
    try:
        folder = await sandbox.resolve(path)
        clean = lookalikes.folded(sandbox._relative(pattern))
        glob = parse_glob(clean if "/" in pattern else f"**/{clean}")
        files, _ = await _files(sandbox, "./**", path, None, ignored=ignored)
        skipped = 0 if folder == "." else len(folder) + 1
        similar = (file for file in files if glob.matches(lookalikes.folded(file[skipped:])))
        names = await off_loop(lambda: [lookalikes.spelt(file) for file in itertools.islice(similar, 5)])
    except SandboxError:  # The whole folder may be too large, or the folded pattern no pattern.
        return ""
    return f" These differ only in case, spaces or Unicode form: {', '.join(names)}." if names else ""


async def find_lines(sandbox: Sandbox, query: Query, path: str, pattern: str | None, *, ignored: bool) -> str:
    """Return the result of the `grep` tool."""
    matches = await off_loop(_Matches, query)
    hint = ""
    if (await sandbox.stat(path)).kind == "folder":
        files, hint = await _files(sandbox, pattern or "./**", path, query, ignored=ignored)
        ended = await _in_folder(sandbox, matches, files)
    else:
        reader = await TextFileReader.open(sandbox, path)
        name = await sandbox.resolve(path)
        line = 1
        async for block in reader.blocks():
            line = await off_loop(matches.add, name, block, line)
            if matches.full:
                break
        ended = reader.ended
    if matches.full:
        matches.lines[-1] = f"[Only the first {MAX_MATCHES} are shown. Narrow the search.]"
    elif not ended:
        matches.lines.append(f"[Stopped after {SEARCH_SECONDS} s, before the end. Narrow the search.]")
    if matches.lines:
        return "\n".join(matches.lines)
    if not query.regex and re.search(r"[|\\*^]", query.pattern):
        return f"No matches. The pattern was taken literally; set `regex` for a regular expression.{hint}"
    return f"No matches.{hint}"


async def _in_folder(sandbox: Sandbox, matches: "_Matches", files: Iterator[str]) -> bool:
    """Search the files in batches, and return whether the search ended before its deadline."""
    waiting: list[str] = []
    deadline = time.monotonic() + SEARCH_SECONDS

    def advance(contents: list[bytes]) -> None:
        for data in contents:
            name = waiting.pop(0)
            if not matches.full and time.monotonic() < deadline and (form := format_of(data)):
                matches.add(name, form.readable(data), 1)
        waiting.extend(itertools.islice(files, _BATCH - len(waiting)))

    await off_loop(advance, [])
    while waiting and not matches.full and time.monotonic() < deadline:
        await off_loop(advance, await sandbox._read_some(waiting))
    return time.monotonic() < deadline


async def _files(
    sandbox: Sandbox, pattern: str, path: str, query: Query | None, *, ignored: bool
) -> tuple[Iterator[str], str]:
    """Return the files that match a glob, in order, and a hint if `.gitignore` may have left some out.

    Iterating takes time, so do it off the event loop.
    """
    if not 0 < len(pattern) <= MAX_PATTERN or pattern.startswith("!"):
        raise SandboxError(
            "invalid_pattern", f"Give a glob of 1 to {MAX_PATTERN} characters that does not start with !."
        )
    pattern = slashed(pattern)
    if pattern.startswith("/") or os.path.isabs(pattern):
        path = "."
    elif (await sandbox.stat(path)).kind != "folder":
        raise path_error("not_a_directory", path)
    clean = sandbox._relative(pattern)
    if pattern.endswith("/"):
        clean += "/**"
    whole = parse_glob(clean if "/" in pattern else f"**/{clean}")
    folder = await sandbox.resolve(join(path or ".", whole.start()))
    glob = whole.under_start()
    try:
        if whole.start() != "." and (await sandbox.stat(folder)).kind != "folder":
            return iter(()), ""
    except SandboxError as error:
        if error.code not in ("file_not_found", "not_a_directory"):
            raise
        return iter(()), ""
    candidates = await sandbox._candidates(folder, glob, query, ignored=ignored)
    rules = gitignore.IgnoreRules() if ignored else await gitignore.load(sandbox, folder, candidates)

    def in_order() -> Iterator[str]:
        deadline = time.monotonic() + 2 * SEARCH_SECONDS
        for candidate in sorted(candidates):
            if time.monotonic() > deadline:
                raise SandboxError("timed_out", "The glob takes too long to match. Give a simpler one.")
            if glob.matches(candidate) and not rules.ignores(join(folder, candidate)):
                yield join(folder, candidate)

    return in_order(), _IGNORED_HINT if rules.by_folder else ""


class _Matches:
    def __init__(self, query: Query) -> None:
        import regex  # unlike re, it can time out, and lets other threads run

        pattern = query.pattern
        if not 0 < len(pattern) <= MAX_PATTERN or re.search("[\0\r\n\ud800-\udfff]", pattern):
            raise SandboxError("invalid_pattern", f"Give a pattern of 1 to {MAX_PATTERN} characters, on one line.")
        if query.regex and _unrolled(pattern) > 100_000:
            raise SandboxError("invalid_pattern", "The counted repeats are too large. Use * or + instead.")
        try:
            flags = regex.MULTILINE | (regex.IGNORECASE if query.ignore_case else 0)
            self._pattern = regex.compile(pattern if query.regex else regex.escape(pattern), flags)
        except (regex.error, RecursionError, ValueError) as error:
            raise SandboxError("invalid_pattern", f"{error}. Fix the expression, or leave `regex` off.") from None
        self._anchored = query.regex and bool(re.search(r"\$|\\[Zz]", pattern))
        self.lines: list[str] = []

    @property
    def full(self) -> bool:
        return len(self.lines) > MAX_MATCHES

    def add(self, name: str, text: str, number: int) -> int:
        """Search text whose first line has this number, and return the number of the line after it."""
        place = counted = 0
        deadline = time.thread_time() + MATCH_SECONDS + len(text) / 2**20

        def search(start: int, end: int, anchored: bool = False) -> int | None:
            try:
                while (left := deadline - time.thread_time()) > 0:
                    stop = min(end, start + _WINDOW)
                    found = self._pattern.search(text, start, stop, concurrent=True, timeout=left)
                    start += _WINDOW // 2  # windows overlap, since `$` also matches where one is cut
                    if stop == end or (found and found.start() < start and not (anchored and found.end() == stop)):
                        return found.start() if found else None
            except (TimeoutError, MemoryError):
                pass
            raise SandboxError("timed_out", f"The expression takes too long on {name!r}. Avoid nested repeats.")

        while place < len(text) and not self.full and (at := search(place, len(text))) is not None:
            start = text.rfind("\n", 0, at) + 1
            end = found if (found := text.find("\n", at)) >= 0 else len(text)
            # The first match may span lines, so the line is tried alone.
            if start < len(text) and (at := search(start, end, self._anchored)) is not None:
                number, counted = number + text.count("\n", counted, start), start
                self.lines.append(f"{shown(name)}:{number}:{clipped(text[start:end], _LINE_SHOWN, at - start)}")
            place = end + 1
        return number + text.count("\n", counted)


def _unrolled(pattern: str) -> int:
    """Return an upper bound on the copies that compiling makes for counted repeats, which multiply when nested."""
    counts = [(bool(group), max(int(count), 1)) for group, count in re.findall(r"(\)\s*)?\{(\d+)", pattern)]
    return math.prod(n for group, n in counts if group) * (1 + sum(n for group, n in counts if not group))
