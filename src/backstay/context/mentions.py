"""Finds the `@names` in a message, and resolves those of files."""

import json
import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from backstay.context.attachments import MAX_BYTES, attachment, is_pdf
from backstay.core.caller import ToolContext
from backstay.core.errors import DefinitionError, ToolError
from backstay.core.messages import MAX_NAME, Content, Document, Image, Text
from backstay.core.signature import Use
from backstay.core.tool import Tool
from backstay.core.toolset import ToolsetContext

if TYPE_CHECKING:
    from backstay import sandbox as sandboxes
else:

    class _LazySandboxPackage:
        """`backstay.sandbox` is slow to import, so that waits until an agent reads the annotation that names it."""

        def __getattr__(self, name):
            from backstay import sandbox

            return getattr(sandbox, name)

    sandboxes = _LazySandboxPackage()

Shown: TypeAlias = str | Document | Image
MAX_LINES = 2000
_LINES = r"(?::|[#]L)(\d{1,9})(?:-L?(\d{1,9}))?"
_MENTION = rf"""(?mx)
      ^[ \t]*+(?P<fence>```++|~~~++)[^`\n]*+\n(?s:.*?)(?:^[ \t]*+(?P=fence)|\Z)  # Code is skipped.
    | (?<!`)(?P<ticks>`++)[^`\n]*+(?P=ticks)
    # Not within an e-mail address or a URL. Chinese and Japanese put no space before it.
    | (?<![^\W\u3040-\u9fff])(?<![@./=+%\\-])@(?:
          ["“](?P<quoted>[^"”\n]{{1,{MAX_NAME}}})["”](?P<lines>{_LINES})?
        | (?P<bare>[^\s@"'`“”‘’<>()\[\]{{}},;!?*|…\u3001-\u3003\u3008-\u3011\uff01-\uff20]++)(?!@)
      )
"""


@dataclass(frozen=True)
class MentionContext(ToolContext):
    """The `ToolContext` that a resolver gets.

    `_refusal` returns the gate's reason to refuse a call of a tool, if it has one. `_screened` puts what stands in for
    that call's result through the agent's result hooks.
    """

    _refusal: Callable[[Tool, str], Awaitable[str | None]] = field(kw_only=True, repr=False, compare=False)
    _screened: Callable[[Tool, str, Shown], Awaitable[Shown]] = field(kw_only=True, repr=False, compare=False)
    # For a resolver that belongs to a toolset, and shares its connections.
    for_toolsets: ToolsetContext = field(kw_only=True, repr=False, compare=False)

    async def read_as(self, tool: Tool, arguments: str, read: Callable[[], Awaitable[list[Shown]]]) -> list[Content]:
        """Read something under the rules and the result hooks that a call of this tool would meet."""
        if reason := await self._refusal(tool, arguments):
            raise ToolError(reason)
        parts = [await self._screened(tool, arguments, each) for each in await read()]
        return [Text(each) if isinstance(each, str) else each for each in parts]  # A list of strings would be JSON.


def names_in(text: str) -> Iterator[str]:
    """Yield each mentioned name once, in order, without its quotes or the punctuation after it."""
    seen = {""}
    for match in re.finditer(_MENTION, text):
        if match["quoted"]:
            name = match["quoted"] + (match["lines"] or "")
        else:
            bare = match["bare"] or ""
            name = bare.rstrip(".:") or bare[:1]
        if name not in seen and name != ":" and len(name) <= MAX_NAME and name.isprintable():
            seen.add(name)
            yield name


async def mention_files(
    name: str, ctx: ToolContext, sandbox: "Use[sandboxes.Sandbox]"
) -> str | Document | Image | None:
    """Resolve `@path`, `@path:10-20` and `@folder` in the run's sandbox, if the caller may read them with a tool.

    Give it to an agent in `mentions=[...]`.
    """
    from backstay.sandbox import lookalikes
    from backstay.sandbox.blocking_work import in_thread
    from backstay.sandbox.text_reader import TextFileReader
    from backstay.sandbox.tools import ls, read_file

    if not isinstance(ctx, MentionContext):
        raise DefinitionError("mention_files is a resolver, not a tool. Give it in Agent(mentions=[...]).")
    path = name
    first = 1
    count = MAX_LINES
    kind = await _kind(sandbox, path)
    if kind is None and (lines := re.fullmatch(f"(.+?){_LINES}", name)):
        first, last = sorted(max(int(number), 1) for number in (lines[2], lines[3] or lines[2]))
        path = lines[1]
        count = last - first + 1
        kind = await _kind(sandbox, path)
    # A path that may not be read gets the same answer whether it exists or not. A plain word gets none.
    like_a_path = "." in path or "/" in path
    if kind is None and not like_a_path:
        return None
    tool, arguments = (ls, {}) if kind == "folder" else (read_file, {"offset": first, "limit": count})
    call = json.dumps({"path": path, **arguments})
    if reason := await ctx._refusal(tool, call):
        if like_a_path:
            raise ToolError(reason)
        return None
    if kind is None:
        if hint := await lookalikes.hint(sandbox, path):
            raise ToolError(hint)
        return None
    shown: Shown
    if kind == "folder":
        shown = await ls(sandbox, path)
    elif is_pdf(await sandbox.read(path, 0, 1024)):
        shown = await in_thread(attachment, path, await sandbox.read(path, 0, MAX_BYTES + 1))
    else:
        reader = await TextFileReader.open(sandbox, path)
        shown = await reader.image() or await reader.window(first, count)
    return await ctx._screened(tool, call, shown)


async def _kind(sandbox: "sandboxes.Sandbox", path: str) -> str | None:
    try:
        return (await sandbox.stat(path)).kind
    except sandboxes.SandboxError as error:
        if error.code == "unavailable":
            raise
        return None
