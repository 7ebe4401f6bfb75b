"""Decides what a reply is that holds no call, though its finish reason or its markup says that it does.

There are three outcomes. A reply that is nothing but whole calls of offered tools makes them. Markup that is plainly
quoted or explained is part of an answer. For anything between, the model is asked again: a wrong guess would either
run a call that was only an example, or complete a run whose action never happened.
"""

import functools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import msgspec

from backstay.core import call_markup
from backstay.core.call_markup import Tools
from backstay.core.endpoint import Reply, Request
from backstay.core.messages import AssistantMessage, Call, Text, ToolResult, storable
from backstay.loop.validation import INVENTED_RESULT

MAX_MARKERS = 1000
_CONTEXT = 400  # How many characters before a block are read to tell what it is.

_MISSING = "Your reply was to hold a call, but none arrived, so nothing ran."
_WRITTEN = (
    "Your reply has a call written as text, so nothing ran. Send a call alone, with no other text and no code fence. "
    "If it is only an example, say so, and put it between backticks inside a sentence."
)
_IN_REASONING = "Your call is inside your reasoning, so nothing ran. End the reasoning first."
_RESULT_MARK = re.compile(r"</?(?:tool_response|tool_result|function_results)>|\[/?TOOL_RESULTS\]")

_KEYS = "|".join(
    (*call_markup.NAME_KEYS, *call_markup.ARGUMENT_KEYS, *call_markup.ENVELOPE_KEYS, *call_markup.LABEL_KEYS)
)
_JSON_START = rf"""(?:\[\s*+)?\{{\s*+["'](?:{_KEYS})["']\s*+:"""
_NAMES_A_TOOL = re.compile(rf"""["'](?:{"|".join(call_markup.NAME_KEYS)})["']\s*+:\s*+["'](?:functions\.)?([\w.-]++)""")
_PLAIN_CALL = re.compile(r"(?m)^[ \t]*+(?:\[(?=[\w-]++\()|\**Action\**:\** *+(?=[\w-]++\s++\**Action Input))([\w-]++)")
_LONE_CALL = re.compile(r"\s*+(?:```\w*+\s*+)?(?:print\()?([\w-]++)\((?:\w++ ?=.*)?\)\s*+(?:```)?\s*+", re.S)
_FENCE = re.compile(r"(?m)^[ \t]*+(`{3,}+|~{3,}+)[^`\n]*+\n(?s:.*?)(?:\1|\Z)")
_SHOWING = re.compile(
    r"(?i)\b(examples?|e\.g|for instance|such as|like (this|so)|looks? like|would|syntax|markup|formats?|templates?"
    r"|writes?|wrote|emits?|says|said|reads|contains?|quot\w+|shows?)\b"
)
_ACTING = re.compile(
    r"(?i)\b(I['\u2019]ll|I will|let me|let['\u2019]s|going to|I need to|I should|I would|calling)\b"
    r"(?! (show|explain|give|quote|illustrate|demonstrate))"
)


@dataclass(frozen=True)
class _Written:
    """A block that is not plainly an example. `calls` is empty unless all of it can be made as it stands."""

    start: int
    end: int
    calls: list[Call]


def resolve(reply: Reply, request: Request, answer_keys: Collection[str] = ()) -> Reply:
    """Return the reply with its written calls made real, or marked as malformed, or else unchanged.

    `answer_keys` are the fields of the structured answer, if the agent has one.
    """
    message = reply.message
    if reply.stop != "end" or message.calls:
        return reply
    text = message.text.strip()
    if not request.tools:
        # Without tools, markup is only content, but a summary that opens with it has gone on with the conversation.
        if request.errand and _marker().match(text):
            return _malformed(reply, _WRITTEN)
        return _malformed(reply, _MISSING) if reply.announces_call else reply
    tools = {spec.name: spec for spec in request.tools}
    if not reply.announces_call and _is_data(text, answer_keys):
        return reply
    if found := list(_written(text, tools)):
        first = found[0]
        is_alone = first.end == len(text) and (first.start == 0 or reply.announces_call)
        if first.calls and is_alone and not _is_echo(text[first.start :], request):
            return _with_calls(reply, text[: first.start].strip(), first.calls)
        return _malformed(reply, _WRITTEN)
    if _RESULT_MARK.match(text) and not (answer_keys or reply.announces_call):
        return _without_result_markup(reply, request)
    reasoning = message.reasoning.strip()
    if (found := list(_written(reasoning, tools))) and (last := found[-1]).end == len(reasoning):
        is_alone = len(found) == 1 and not text and (last.start == 0 or reply.announces_call)
        if last.calls and is_alone and not _is_echo(reasoning[last.start :], request):
            return _with_calls(reply, "", last.calls)
        return _malformed(reply, _IN_REASONING)
    return _malformed(reply, _MISSING) if reply.announces_call else reply


@functools.cache
def _marker() -> re.Pattern[str]:
    return re.compile(call_markup.MARKER)


def _is_data(text: str, answer_keys: Collection[str]) -> bool:
    """Return whether the whole text is a structured answer, whose fields may look like a call or hold markup."""
    if not answer_keys or (found := call_markup.read_json(text, 0)) is None or found[1] != len(text):
        return False
    value = json.loads(text)
    return isinstance(value, dict) and value.keys() <= set(answer_keys)


def _is_echo(block: str, request: Request) -> bool:
    """Return whether the model may only be repeating markup that a user, a document or a tool showed it."""
    wanted = "".join(block.split())
    shown = (message for message in request.messages if not isinstance(message, AssistantMessage))
    return any(wanted in "".join(getattr(part, "text", "").split()) for message in shown for part in message.parts)


def _written(text: str, tools: Tools) -> Iterator[_Written]:
    """Yield each block of the text that the model may have meant as a call."""
    if (lone := _LONE_CALL.fullmatch(text)) and lone[1] in tools:
        yield _Written(0, len(text), [])
        return
    starts = _starts(text, tools)
    fences = [match.span() for match in _FENCE.finditer(text)] if starts else []
    done = looked = 0
    for start in starts:
        if start < done:
            continue
        looked += 1
        if looked > MAX_MARKERS:
            yield _Written(start, len(text), [])
            return
        block = call_markup.read_block(text, start, tools)
        is_offered = bool(block.calls) and all(call.name in tools for call in block.calls)
        is_tagged = bool(_marker().match(text, start))
        if block.is_whole:
            done, is_call = block.end, is_tagged or is_offered
        else:
            done, is_call = _broken_block(text, start, block, tools)
        fence = next(((first, last) for first, last in fences if first <= start < last), None)
        if fence:
            is_call = is_call and _names_tool(text[start:done], tools) and not _is_fenced_example(text, start, *fence)
        else:
            is_call = is_call and not _is_example(text, start, done)
        if is_call:
            yield _Written(start, done, block.calls if block.is_whole and is_offered and not fence else [])


def _starts(text: str, tools: Tools) -> list[int]:
    starts = [match.start() for match in _marker().finditer(text)]
    starts += [match.end() - len(match[0].lstrip()) for match in _PLAIN_CALL.finditer(text) if match[1] in tools]
    if any(match[1] in tools for match in _NAMES_A_TOOL.finditer(text)):
        starts += [match.start() for match in re.finditer(_JSON_START, text)]
        if text.startswith(("{", "[")):
            starts.append(0)
    return sorted(starts)


def _broken_block(text: str, start: int, block: call_markup.Block, tools: Tools) -> tuple[int, bool]:
    """Return the end of a block that is not whole, and whether it tries to be a call."""
    if marker := _marker().match(text, start):
        rest = text[max(block.end, marker.end()) :][:_CONTEXT]
        word = re.match(r"\s*+([\w.-]*+)(\W?)", rest)
        assert word
        is_begun = word[2] in ("{", "[", "<") or word[1].removeprefix("functions.") in tools or block.end == start
        if block.calls or is_begun:
            opened = max(block.end, marker.end())
            unclosed = len(text) if _names_tool(text[start : start + _CONTEXT], tools) else opened
            return call_markup.end_of_broken(text, opened) or unclosed, True
        last_before = _line_before(text, start)[-1:]
        is_word = rest.partition("\n")[0].strip() or last_before.isalnum() or last_before in ("#", "-", "*")
        return block.end, not is_word
    if found := call_markup.read_json(text, start):
        return found[1], _resembles_call(json.loads(found[0]), tools)
    line_end = text.find("\n\n", start)
    end = len(text) if line_end < 0 else line_end
    return end, _names_tool(text[start:end], tools)


def _resembles_call(value: object, tools: Tools) -> bool:
    """Return whether JSON names an offered tool beside arguments. A tool's definition or any other record does not."""
    items = value if isinstance(value, list) else [value]
    for item in items:
        if not isinstance(item, dict):
            continue
        inner = [each for key in call_markup.ENVELOPE_KEYS if isinstance(each := item.get(key), dict | list)]
        if any(_resembles_call(each, tools) for each in inner):
            return True
        for key in call_markup.NAME_KEYS:
            if isinstance(name := item.get(key), str) and name in tools and "description" not in item:
                others = item.keys() - {key, *call_markup.LABEL_KEYS}
                if others & set(call_markup.ARGUMENT_KEYS) or others <= tools[name].schema.get("properties", {}).keys():
                    return True
    return False


def _names_tool(block: str, tools: Tools) -> bool:
    return any(word in tools for word in re.findall(r"[\w-]+", block[:_CONTEXT] + " " + block[-_CONTEXT:]))


def _line_before(text: str, start: int) -> str:
    return text[max(0, start - _CONTEXT) : start].rpartition("\n")[2].strip()


def _lead_in(text: str, start: int) -> str:
    """Return the last line of prose before a block."""
    return text[max(0, start - _CONTEXT) : start].rstrip().rpartition("\n")[2]


def _is_example(text: str, start: int, end: int) -> bool:
    """Return whether a block outside any code fence is quoted, part of a sentence, or introduced as an example."""
    before, lead_in = _line_before(text, start), _lead_in(text, start)
    if not text[:start].strip("` \n") and not text[end:].strip("` \n"):
        return False
    if before.count("`") % 2 or before.endswith(("`", '"', "'", "\u201c", "\u2018")) or before.startswith(">"):
        return True
    if _ACTING.search(lead_in):
        return False
    continues = bool(text[end : end + _CONTEXT].partition("\n")[0].strip())
    if continues and (before[-1:].isalnum() or before.endswith((",", "("))):
        return True
    return bool(_SHOWING.search(lead_in)) and not lead_in.endswith((".", "!", "?"))


def _is_fenced_example(text: str, start: int, first: int, last: int) -> bool:
    """Return whether a block in the code fence from `first` to `last` is part of a program, or has prose about it."""
    if text[first:start].partition("\n")[2].strip():
        return True
    lead_in = _lead_in(text, first)
    if _ACTING.search(lead_in):
        return False
    return bool(_SHOWING.search(lead_in) or text[last:].strip())


def _without_result_markup(reply: Reply, request: Request) -> Reply:
    """Resolve a reply that is written as a tool's result. It is an answer only if it repeats the latest real one."""
    text = _RESULT_MARK.sub("", reply.message.text).strip()
    latest = next((each.text.strip() for each in reversed(request.messages) if isinstance(each, ToolResult)), "")
    if not latest or latest not in text:
        return _malformed(reply, INVENTED_RESULT)
    kept = [part for part in reply.message.parts if not isinstance(part, Text)]
    return msgspec.structs.replace(reply, message=AssistantMessage((*kept, Text(text)), reply.message.origin))


def _with_calls(reply: Reply, text: str, calls: list[Call]) -> Reply:
    kept = [part for part in reply.message.parts if not isinstance(part, Text)]
    said = [Text(text)] if text else []
    made = [Call(call.name, storable(call.arguments)) for call in calls]
    return msgspec.structs.replace(reply, message=AssistantMessage((*kept, *said, *made), reply.message.origin))


def _malformed(reply: Reply, detail: str) -> Reply:
    return msgspec.structs.replace(reply, stop="malformed", detail=detail)
