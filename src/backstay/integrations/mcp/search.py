"""Keeps a large server's tools out of the prompt until the model has searched for them."""

import math
import re
import time
from collections.abc import Sequence

from backstay.core.caller import ToolContext
from backstay.core.tool import Tool
from backstay.core.toolset import Notes, OpenToolset
from backstay.memory.words import asked, terms

MAX_FOUND = 8
MAX_SHOWN = 32


class SearchableTools(OpenToolset):
    """A server's tools, each of which is shown only once a search has found it.

    The thread's notes record what was found and when, so that this survives a crash or a compaction.
    """

    def __init__(self, server: str, tools: Sequence[Tool]) -> None:
        def search(query: str, ctx: ToolContext) -> str:
            found = ranked(tools, query)[:MAX_FOUND]
            ctx.thread_notes.update({_key(tool): f"{time.time():017.6f}" for tool in found})
            shown = sorted(
                (key for key in map(_key, tools) if ctx.thread_notes.get(key)), key=ctx.thread_notes.__getitem__
            )
            ctx.thread_notes.update(dict.fromkeys(shown[:-MAX_SHOWN], ""))
            lines = [f"{tool.name}: {' '.join(tool.description.split())[:200]}" for tool in found]
            return (
                "\n".join(["You can now call these tools:", *lines]) if found else "No tool matches. Try other words."
            )

        description = (
            f"Search the {len(tools)} tools of {server} by a few words on what you want to do, or by name. "
            "Those that are found become available to you."
        )
        self._search = Tool(search, name=f"{server}_search_tools", description=description, effect="read")
        self._search.confined_to = "definition"
        self.tools = [self._search, *tools]

    def shows(self, tool: Tool, notes: Notes) -> bool:
        return tool is self._search or bool(notes.get(_key(tool)))


def ranked(tools: Sequence[Tool], query: str) -> list[Tool]:
    """Return the tools that match a query, best first.

    A rare word counts for more than a common one, and a word of the name for more than a word of the description.
    """
    names = [set(terms(_spaced(tool.name.partition("__")[2]))) for tool in tools]
    texts = [name | set(terms(tool.description)) for name, tool in zip(names, tools, strict=True)]
    query_words = set(re.findall(r"[\w-]+", query))
    scores = [1000.0 if query_words & {tool.name, tool.name.partition("__")[2]} else 0.0 for tool in tools]
    for word in asked(_spaced(query[:1000])):
        indexes = [index for index, text in enumerate(texts) if word in text]
        for index in indexes:
            scores[index] += math.log(1 + len(tools) / len(indexes)) * (2 if word in names[index] else 1)
    return [tools[index] for index in sorted(range(len(tools)), key=lambda index: -scores[index]) if scores[index]]


def _spaced(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)


def _key(tool: Tool) -> str:
    return f"mcp:{tool.name}"
