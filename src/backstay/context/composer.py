"""What a run adds to the prompt: its instructions, and the things that a message mentions."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from backstay.context.mentions import MentionContext, Shown, names_in
from backstay.context.templates import Template, rendered
from backstay.core.agent import Agent
from backstay.core.caller import RunInfo
from backstay.core.errors import ToolError
from backstay.core.hooks import Replace, Retry, Stop
from backstay.core.log import log
from backstay.core.messages import MAX_DOCUMENT, Call, Content, Document, Image, Text, text_of
from backstay.core.redact import redact
from backstay.core.results import content_of
from backstay.core.signature import Function
from backstay.core.tool import Tool
from backstay.core.toolset import ToolsetContext
from backstay.guard.hooks import HookRunner
from backstay.journal import entries as e
from backstay.loop.invocation import Invocation, describe
from backstay.loop.protocols import Gate, Instructions
from backstay.loop.resources import Resources
from backstay.loop.state import CallState

MAX_NAMES = 100
MAX_MENTIONS = 20
MAX_SHOWN = 60_000  # The characters of one mention. A window of a file fits in this.
MAX_ALL_SHOWN = 300_000
MAX_ALL_MEDIA = 20 * 2**20
MENTION_SECONDS: float = 30
_LONG_MESSAGE = 100_000


class Composer:
    """Makes one run's instructions, and resolves the mentions in its messages."""

    def __init__(
        self, agent: Agent, run: RunInfo, resources: Resources, gate: Gate, for_toolsets: ToolsetContext
    ) -> None:
        self._agent = agent
        self._run = run
        self._resources = resources
        self._gate = gate
        self._for_toolsets = for_toolsets
        self._rulings: list[e.HookRan | e.Halted] = []

    async def instructions(self) -> Instructions:
        """Return the agent's instructions, calling its function or rendering its template if it has one."""
        if (function := self._agent.instructions_function) is None:
            return Instructions(str(self._agent.instructions))
        used: list[str] = []
        token = rendered.set(used)
        try:
            text = await self._call(function, "", lambda made: made(self._run) if isinstance(made, Template) else made)
        finally:
            rendered.reset(token)
        if not isinstance(text, str):
            raise TypeError(f"The function returned {type(text).__name__}, not text or a Template")
        if len(text) > MAX_DOCUMENT:
            raise ValueError(f"They have {len(text):,} characters, and the limit is {MAX_DOCUMENT:,}")
        return Instructions(str.__str__(text), tuple(dict.fromkeys(used)))

    async def mentions(self, text: str, *, first: bool) -> Sequence[Content | e.HookRan | e.Halted]:
        """Return what the text mentions, and the entries for the hooks' rulings on that.

        A subagent's mentions are not resolved: its task was written by a model, which must use tools to read.
        """
        if not self._agent.mention_resolvers or self._run.parent or "@" not in text:
            return ()
        self._rulings = []
        return [*await self._mentioned(text), *self._rulings]

    async def _screened(self, tool: Tool, arguments: str, shown: Shown) -> Shown:
        """Return a mentioned file as the result hooks leave it, as if `tool` had read it."""
        hooks = HookRunner(self._run, self._agent.hooks)
        call = CallState(Call(tool.name, arguments), arguments)
        ruling, bodies = await hooks("result", text_of(content_of(shown)), call)
        self._rulings += [each for each in bodies if isinstance(each, e.HookRan | e.Halted)]
        match ruling:
            case Replace(value):
                return value if isinstance(value, Document | Image) else text_of(content_of(value))
            case Retry(message) | Stop(message):
                return f"[Not shown: {message}]"
        return shown

    async def _mentioned(self, text: str) -> list[Content]:
        def find() -> list[str]:
            return list(itertools.islice(names_in(text), MAX_NAMES + 1))

        names = await Invocation(find, is_async=False).result() if len(text) > _LONG_MESSAGE else find()
        added: list[Content] = []
        count = 0
        deadline = asyncio.get_running_loop().time() + MENTION_SECONDS
        for place, name in enumerate(names):
            if place == MAX_NAMES or count == MAX_MENTIONS:
                return [*added, _note(name, "the message has too many mentions. Later ones are left out too.")]
            try:
                async with asyncio.timeout_at(deadline):
                    parts = await self._resolve(name)
            except TimeoutError:
                return [*added, _note(name, "looking it up took too long. Later mentions are left out too.")]
            added += parts if _fits([*added, *parts]) else [_note(name, "the message's mentions are too large.")]
            if parts:
                count += 1
            if any(isinstance(each, e.Halted) for each in self._rulings):
                break
        return added

    async def _resolve(self, name: str) -> list[Content]:
        """Return the first resolver's answer, or else a note on the first failure."""
        notes: list[Content] = []
        for resolver in self._agent.mention_resolvers:
            try:
                content = await self._call(resolver, name, lambda value: None if value is None else content_of(value))
            except ToolError as error:
                notes.append(_note(name, str(error)))
            except Exception as error:
                log.warning("Run %s could not resolve %r: %s", self._run.id, name, describe(error))
                notes.append(_note(name, redact(describe(error))))
            else:
                if content is not None:
                    return [_named(name, part) for part in content]
        return notes[:1]

    async def _call(self, function: Function, name: str, then: Callable[[Any], Any]) -> Any:
        run = self._run
        context = MentionContext(
            run.id,
            run.thread,
            run.caller,
            run.context,
            "",
            run.id,
            _refusal=self._gate.refusal,
            _screened=self._screened,
            for_toolsets=self._for_toolsets,
        )
        arguments = {each: run if each == function.run else name for each in function.arguments}
        await self._resources.provide(function)
        return await self._resources.invoke(function, arguments, context, then).result()


def _named(name: str, part: Content) -> Content:
    if isinstance(part, Image):
        return part if part.name else msgspec.structs.replace(part, name=f"@{name}")
    if not isinstance(part, Text) and part.pdf:
        return part
    over = len(part.text) - MAX_SHOWN
    text = part.text[:MAX_SHOWN]
    if over > 0:
        text += f"\n[{over:,} more characters left out]"
    return Document(f"@{name}" if isinstance(part, Text) else part.name, text)


def _note(name: str, cause: str) -> Document:
    return Document(f"@{name}", f"[Not shown: {cause:.1000}]")


def _fits(parts: Sequence[Content]) -> bool:
    documents = [part for part in parts if isinstance(part, Document)]
    media = sum(len(part.data) for part in parts if isinstance(part, Image)) + sum(len(each.pdf) for each in documents)
    return media <= MAX_ALL_MEDIA and sum(len(each.text) for each in documents if not each.pdf) <= MAX_ALL_SHOWN
