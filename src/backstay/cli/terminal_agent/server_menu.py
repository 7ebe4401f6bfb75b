"""The prompts and resources of an agent's MCP servers, as the chat's commands and `@` completions."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from backstay import Agent, BackstayError, InvalidInput, Runtime
from backstay.text import nearest

if TYPE_CHECKING:
    from backstay.integrations.mcp import FilledPrompt, McpPrompt, McpServer

# A list is asked for again after this many seconds, and not at every key.
_FRESH_SECONDS = 30
_WORD = re.compile(r"""(?:([\w.-]+)=)?(?:"([^"]*)"|“([^”]*)”|'([^']*)'(?!\S)|(\S+))""")


class ServerMenu:
    """No server is started until something of it is asked for."""

    def __init__(self, rt: Runtime, agent: Agent, caller: str | None) -> None:
        self._caller = caller
        self._servers: dict[str, McpServer] = {}
        self._lists: dict[tuple[str, str], tuple[float, list[Any]]] = {}
        if "backstay.integrations.mcp" in sys.modules:  # Otherwise the agent has no server.
            from backstay.integrations import mcp

            self._servers = {each.name: each for each in agent.toolsets if isinstance(each, mcp.McpServer)}
            self._service = rt.service(mcp.McpService)
        self._mentioned = [name for name, each in self._servers.items() if each.mention_resources in agent.mentions]

    def has_command(self, word: str) -> bool:
        """Return whether a word has the form `/SERVER:PROMPT`, for one of the servers."""
        return ":" in word and word[1:].partition(":")[0] in self._servers

    def filled_prompt(self, word: str, words: str) -> "FilledPrompt":
        """Return the prompt that a command stands for, filled in with the words after it."""
        name, _, wanted = word[1:].partition(":")
        server = self._servers[name]
        prompts = {_command(name, each): each for each in self._service.prompts(server, caller=self._caller)}
        if (prompt := prompts.get(word)) is None:
            raise InvalidInput(f"{name} has no prompt {wanted!r:.80}.{nearest(word, prompts)} Nothing was sent.")
        filled: FilledPrompt = self._service.prompt(server, prompt.name, _arguments(prompt, words), caller=self._caller)
        return filled

    def help(self) -> Iterator[str]:
        """Yield a line for each prompt."""
        for name in self._servers:
            for prompt in self._listed("prompts", name):
                blanks = [each.upper() if each in prompt.required else f"[{each.upper()}]" for each in prompt.arguments]
                yield f"{' '.join([_command(name, prompt), *blanks])}  {prompt.description[:100]}".strip()

    def commands(self, typed: str) -> list[str]:
        """Return the commands that go on from what is typed. Up to the colon, those are only the servers' names."""
        if self.has_command(typed):
            name = typed[1:].partition(":")[0]
            found = [_command(name, each) for each in self._listed("prompts", name)]
        else:
            found = [f"/{name}:" for name in self._servers]
        return [each for each in found if each.startswith(typed)]

    def mentions(self, typed: str) -> list[str]:
        """Return the mentions that fit what is typed after an `@`, without the `@`. A template ends at its blank."""
        name, colon, wanted = typed.partition(":")
        if not (colon and name in self._mentioned):
            return [f"{each}:" for each in self._mentioned if each.startswith(typed)]
        found = []
        for each in self._listed("resources", name):
            if wanted.casefold() in f"{each.uri}\n{each.name}".casefold():
                found.append(f"{name}:{each.uri.partition('{')[0]}" if each.is_template else each.mention[1:])
        return list(dict.fromkeys(found))

    def _listed(self, what: str, name: str) -> list[Any]:
        """Return a server's prompts or resources, or none if it is not available."""
        at, found = self._lists.get((what, name), (None, []))
        if at is None or time.monotonic() > at + _FRESH_SECONDS:
            ask = self._service.prompts if what == "prompts" else self._service.resources
            with contextlib.suppress(BackstayError):
                found = ask(self._servers[name], caller=self._caller)
            self._lists[what, name] = (time.monotonic(), found)
        return found


def _command(server: str, prompt: "McpPrompt") -> str:
    name = re.sub(r"[\s/]+", "-", prompt.name)
    return f"/{server}:{name}"


def _arguments(prompt: "McpPrompt", words: str) -> dict[str, str]:
    """Return the arguments in a command. Words fill them in order or as `name=value`, and the last takes the rest."""
    named = {}
    plain = []
    for word in _WORD.finditer(words):
        value = next(each for each in word.groups()[1:] if each is not None)
        if word[1] in prompt.arguments:
            named[word[1]] = value
        else:
            plain.append(word[0] if word[1] else value)
    free = [name for name in prompt.arguments if name not in named]
    if plain and not free:
        raise InvalidInput(f"The prompt takes no more words, so {plain[0]!r:.80} is left over. Nothing was sent.")
    if len(plain) > len(free):
        plain[len(free) - 1 :] = [" ".join(plain[len(free) - 1 :])]
    return named | dict(zip(free, plain, strict=False))
