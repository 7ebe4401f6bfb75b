"""The tool that searches and reads what the prompt leaves out."""

import asyncio
import functools
import math
import re
from collections.abc import Sequence

from backstay.context import tokens
from backstay.context.transcript import Transcript
from backstay.context.view import media, view_of, written
from backstay.core.errors import ToolError
from backstay.core.messages import AssistantMessage, Image, Message, ToolResult
from backstay.core.signature import Use
from backstay.core.tool import Tool
from backstay.loop import request_mask

MAX_QUERY = 1000
MAX_WORDS = 16
MAX_HITS = 10
_EXCERPT = 240
_LARGEST_PAGE = 8000
_FRAME = 60  # The tokens of the label and the hint around a page.


@functools.cache
def recall_tool(name: str) -> Tool:
    """Return the recall tool under this name."""

    async def recall(
        transcript: Use[Transcript], query: str = "", message: int | None = None, offset: int = 0
    ) -> object:
        state = await transcript.state()
        # What it returns must not be previewed in turn.
        page = min(view_of(state.compacted).preview or _LARGEST_PAGE, _LARGEST_PAGE) - _FRAME
        if message is not None and not 0 <= message < len(state.messages):
            raise ToolError(f"There is no message {message}. They are numbered from 0 to {len(state.messages) - 1}.")
        if len(query) > MAX_QUERY:
            raise ToolError(f"The query has over {MAX_QUERY:,} characters. Give a few words.")
        messages = state.messages
        if mask := request_mask.current.get():  # They are masked before they are cut, as in the prompt.
            messages = await mask.messages(messages, use="recall")
            query = await mask.text(query)
        if query.strip():
            return await asyncio.to_thread(_search, messages, query, message, name, page)
        if message is None:
            raise ToolError("Give a query to search for, or the number of a message to read.")
        return _read(messages[message], message, max(offset, 0), page)

    description = (
        "Get back what was left out of this conversation. Give `query` to search all its messages for words, or "
        "`message` (a number) to read one from character `offset` on. Give both to search within that message."
    )
    return Tool(recall, name=name, description=description, effect="read")


def _read(message: Message, number: int, offset: int, page: int) -> object:
    text = written(message)
    if offset and offset >= len(text):
        raise ToolError(f"Message {number} has only {len(text):,} characters.")
    end = offset + tokens.fitting(text[offset : offset + 8 * page], page)
    more = f"\n[Go on with offset={end}, of {len(text):,}.]" if end < len(text) else ""
    shown = f"[{_label(message, number)}]\n{text[offset:end]}{more}"
    # A PDF with text has been read as that. A scan has only its pages.
    pictures = [] if offset else [part for part in media(message) if isinstance(part, Image) or not part.text.strip()]
    return [shown, *pictures] if pictures else shown


def _search(messages: Sequence[Message], query: str, within: int | None, name: str, page: int) -> str:
    """Return excerpts of the messages that match best.

    The whole phrase counts most, then rare words, then being recent. Substrings match, so a language needs no spaces.
    """
    phrase = query.strip().casefold()
    terms = list(dict.fromkeys([phrase, *re.findall(r"\w+", phrase)]))[: MAX_WORDS + 1]
    numbers = [n for n, each in enumerate(messages) if not _is_recall(each, name)] if within is None else [within]
    texts = {number: written(messages[number]).casefold() for number in numbers}
    holders = {term: {number for number, text in texts.items() if term in text} for term in terms}
    scores: dict[int, float] = {}
    for term, found in holders.items():
        weight = math.inf if term == phrase else math.log(1 + len(texts) / max(len(found), 1))
        scores |= {number: scores.get(number, 0) + weight for number in found}
    if not scores:
        return "Nothing matches. Try other words, or part of one."
    terms.sort(key=lambda term: len(holders[term]))
    lines: list[str] = []
    for number in sorted(scores, key=lambda number: (scores[number], number), reverse=True)[:MAX_HITS]:
        text = written(messages[number])
        term = next(term for term in terms if number in holders[term])
        pattern = re.compile(re.escape(term), re.I)
        start = end = 0
        for _ in range(1 if within is None else MAX_HITS):
            if not (match := pattern.search(text, end)) and end:
                break
            start = max(end, match.start() - _EXCERPT // 3) if match else 0
            end = start + _EXCERPT
            lines.append(f"[{_label(messages[number], number)}, offset {start}] {' '.join(text[start:end].split())}")
    listing = "\n".join(lines)
    return f"Messages that match: {len(scores)}. The best first:\n{listing[: tokens.fitting(listing, page)]}"


def _is_recall(message: Message, name: str) -> bool:
    if isinstance(message, AssistantMessage):
        return not message.text and all(call.name == name for call in message.calls)
    return isinstance(message, ToolResult) and message.tool == name


def _label(message: Message, number: int) -> str:
    source = f"result of {message.tool}" if isinstance(message, ToolResult) else message.role
    return f"message {number}, {source}"
