"""The file tools that an agent is given. Their docstrings are what the model reads."""

from typing import Annotated

from pydantic import Field

from backstay.core.caller import ToolContext
from backstay.core.messages import Image
from backstay.core.signature import Use
from backstay.core.tool import Happened, tool
from backstay.sandbox import document_edits, edits, lookalikes, search
from backstay.sandbox.base import MAX_FILE, FileInfo, Query, Sandbox
from backstay.sandbox.blocking_work import off_loop
from backstay.sandbox.errors import SandboxError
from backstay.sandbox.paths import shown
from backstay.sandbox.text_reader import TextFileReader, large_version, version_of

MAX_LISTED = 1000


@tool(effect="read")
async def ls(sandbox: Use[Sandbox], path: str = ".") -> str:
    """List a folder. Folders end in /, symbolic links in @, and files have their size in bytes.

    Args:
        path: From the working folder, which is the root of all paths.
    """

    def line(entry: FileInfo) -> str:
        return shown(entry.name) + {"folder": "/", "link": "@", "other": "|", "file": f"\t{entry.size}"}[entry.kind]

    async with lookalikes.suggested(sandbox, path):
        entries = await sandbox.entries(path)
    lines = await off_loop(lambda: [line(entry) for entry in sorted(entries, key=lambda e: e.name)[:MAX_LISTED]])
    if len(entries) > MAX_LISTED:
        lines.append(f"[Only the first {MAX_LISTED} are shown. Use glob to find the others.]")
    return "\n".join(lines) or "[The folder is empty]"


@tool(effect="read")
async def read_file(
    ctx: ToolContext,
    sandbox: Use[Sandbox],
    path: str,
    offset: Annotated[int, Field(ge=0)] = 1,
    limit: Annotated[int, Field(ge=1)] = 2000,
) -> str | Image:
    """Read a text, Word, Excel or PowerPoint file or a notebook, or look at an image.

    Each line starts with its number and a tab, which are not in the file.

    Args:
        offset: The first line to show, counted from 1.
        limit: The most lines to show.
    """
    async with lookalikes.suggested(sandbox, path):
        reader = await TextFileReader.open(sandbox, path)
    key = await _key(sandbox, path)
    if reader.format is None:  # A binary file cannot be read further, so this counts as having read it.
        ctx.thread_notes[key] = await reader.version()
    content = await reader.image() or await reader.window(max(offset, 1), limit)
    ctx.thread_notes[key] = await reader.version()
    return content


@tool
async def write_file(ctx: ToolContext, sandbox: Use[Sandbox], path: str, content: str) -> str:
    """Make a file, with the folders above it, or replace all of one. To change part of a file, use edit_file."""
    key, before = await _key(sandbox, path), await _contents(sandbox, path)
    if before is None:
        await lookalikes.refuse_twin(sandbox, path)
    elif seen := ctx.thread_notes.get(key):
        now = await large_version(sandbox, path) if "@" in seen else await off_loop(version_of, before)
        if now != seen:
            raise SandboxError("file_changed", f"{path!r} has changed since you read it. Read it again first.")
    data, remark = await off_loop(document_edits.rewritten, path, before, content)
    ctx.thread_notes[key] = await _write(sandbox, path, data)
    return f"{'Made' if before is None else 'Replaced'} {path} ({len(data):,} bytes).{remark}"


@write_file.reconcile
async def _was_written(ctx: ToolContext, sandbox: Use[Sandbox], path: str, content: str) -> Happened | None:
    now = await _contents(sandbox, path)
    if now is None or now != (await off_loop(edits.rewritten, now, content))[0]:
        return None
    ctx.thread_notes[await _key(sandbox, path)] = await off_loop(version_of, now)
    return Happened(f"Wrote {path} ({len(now):,} bytes).")


@write_file.preview
async def _preview_write(sandbox: Use[Sandbox], path: str, content: str) -> str:
    try:
        before = await _contents(sandbox, path)
        if before is None:
            await lookalikes.refuse_twin(sandbox, path)
        return await off_loop(
            lambda: edits.diff(path, before or b"", document_edits.rewritten(path, before, content)[0])
        )
    except SandboxError as error:
        return f"As things are, this will fail: {error}"


@tool
async def edit_file(ctx: ToolContext, sandbox: Use[Sandbox], path: str, old: str, new: str, all: bool = False) -> str:
    """Replace text in a file. The file keeps its encoding and its line ends, so write plain newlines.

    Args:
        old: The exact text, with its indentation and without line numbers. It must occur once, unless `all` is set.
        all: Replace every occurrence.
    """
    key, before = await _key(sandbox, path), await _editable(sandbox, path)
    data, count = await off_loop(document_edits.edited, path, before, old, new, all)
    # An edit keeps what others have changed without showing it, so the version that the agent saw stays old.
    was = await off_loop(version_of, before)
    fresh = ctx.thread_notes.get(key, was) == was
    version = await _write(sandbox, path, data)
    if fresh:
        ctx.thread_notes[key] = version
    remark = "" if fresh else " Other parts of it have changed since you read it."
    noun = "replacements" if count > 1 else "replacement"
    return f"Edited {path}: {count} {noun}.{remark}"


@edit_file.preview
async def _preview_edit(sandbox: Use[Sandbox], path: str, old: str, new: str, all: bool) -> str:
    try:
        before = await _editable(sandbox, path)
        return await off_loop(lambda: edits.diff(path, before, document_edits.edited(path, before, old, new, all)[0]))
    except SandboxError as error:
        return f"As things are, this will fail: {error}"


@tool(effect="read")
async def glob(sandbox: Use[Sandbox], pattern: str, path: str = ".", ignored: bool = False) -> str:
    """Find files by name. Links and folders such as .git, .venv and node_modules are passed by unless you name them.

    Args:
        pattern: Such as `src/**/*.{ts,tsx}`. One without a slash, such as `*.py`, matches at any depth.
        path: The folder to search.
        ignored: Also find the files that .gitignore names.
    """
    async with lookalikes.suggested(sandbox, path):
        return await search.find_files(sandbox, pattern, path, ignored=ignored)


@tool(effect="read")
async def grep(
    sandbox: Use[Sandbox],
    pattern: str,
    path: str = ".",
    glob: str | None = None,
    regex: bool = False,
    ignore_case: bool = False,
    ignored: bool = False,
) -> str:
    """Find lines in text files, shown as path:line:text.

    Links, files over 16 MiB and folders such as .git, .venv and node_modules are passed by unless `path` names them.

    Args:
        pattern: Literal text, unless `regex` is set.
        path: The folder or the file to search.
        glob: Search only the files that match this, such as `*.py`.
        regex: The pattern is a regular expression, as in Python.
        ignored: Also search the files that .gitignore names.
    """
    async with lookalikes.suggested(sandbox, path):
        return await search.find_lines(sandbox, Query(pattern, regex, ignore_case), path, glob, ignored=ignored)


read_tools = (ls, read_file, glob, grep)
"""The tools that only read: `ls`, `read_file`, `glob` and `grep`."""
file_tools = (ls, read_file, write_file, edit_file, glob, grep)
"""The read tools together with `write_file` and `edit_file`. They run no commands."""

for _file_tool in file_tools:
    _file_tool.confined_to = "files"


def version_key(sandbox: Sandbox, resolved: str) -> str:
    """Return the key in the thread's notes for the version of a file that the agent last saw."""
    return f"file:{sandbox.root}/{shown(resolved.removeprefix('./'))}"


async def _key(sandbox: Sandbox, path: str) -> str:
    return version_key(sandbox, await sandbox.resolve(path))


async def _contents(sandbox: Sandbox, path: str) -> bytes | None:
    try:
        return await sandbox.read(path, 0, MAX_FILE + 1)
    except SandboxError as error:
        if error.code != "file_not_found":
            raise
        return None


async def _editable(sandbox: Sandbox, path: str) -> bytes:
    async with lookalikes.suggested(sandbox, path):
        data = await sandbox.read(path, 0, MAX_FILE + 1)
    if len(data) > MAX_FILE:
        raise SandboxError("too_large", f"{path!r} is over 16 MiB. Change it with a command.")
    return data


async def _write(sandbox: Sandbox, path: str, data: bytes) -> str:
    if path.endswith("/"):
        raise SandboxError("is_directory", f"{path!r} names a folder. Name a file in it.")
    if len(data) > MAX_FILE:
        raise SandboxError("too_large", f"{path!r} would be over 16 MiB. Make it with a command.")
    version = await off_loop(version_of, data)
    await sandbox.write(path, data)
    return version
