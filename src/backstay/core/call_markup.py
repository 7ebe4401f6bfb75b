"""Reads the forms in which models write a call as text, for a server that has not turned it into a call.

A *block* is a sequence of calls and of the tags around them. This module reads one block. Whether a block is a call
that the model is making, or an example that it is showing, is decided in `loop/written_calls.py`.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec

from backstay.core.endpoint import ToolSpec
from backstay.core.messages import Call

Tools: TypeAlias = Mapping[str, ToolSpec]
Found: TypeAlias = tuple[list[Call], int]

NAME_KEYS = "name", "tool", "tool_name", "function", "function_name", "action"
ARGUMENT_KEYS = "arguments", "parameters", "args", "input", "action_input", "tool_input", "params"
ENVELOPE_KEYS = "tool_calls", "tool_call", "function_call", "function"
LABEL_KEYS = "id", "type", "index", "call_id", "tool_call_id"

_MAX_PYTHON = 100_000
_MAX_DEPTH = 8
_NAME = r"(?P<name>[\w.-]{1,128}+)"
_PREFIX = r"(?:\w{1,20}:|\uff5cDSML\uff5c)?"
_BAR = r"[|\uff5c]"
_TAG = (
    rf"</?{_PREFIX}(?:tool_?calls?|function_?calls?|tool_use)>|\[(?:TOOL_CALLS|(?:END_)?TOOL_REQUEST)\]"
    rf"|<{_BAR}(?:tool[_\u2581]calls?(?:_section)?(?:[_\u2581](?:begin|start|end))?|python_tag|(?:START|END)_ACTION){_BAR}>"
)
_HARMONY = r"(?:<\|start\|>)?(?:assistant ?)?(?:<\|channel\|>)?(?:commentary |analysis )?to=functions\."
MARKER = rf"(?=[<\[act])(?:(?i:{_TAG})|<function=|<{_PREFIX}invoke name=|{_HARMONY})"
"""What begins markup, whatever tool it names."""

_TAGS = re.compile(rf"(?:\s*+(?:(?i:{_TAG})|<\|(?:call|eom_id|eot_id|im_end)\|>|</s>))*+")
_OPENING_TAG = re.compile(r"(?i)(<(?!/)(?![^>]*(end|eom|eot|\|call\|))[^<>]*>|\[TOOL_\w+\])\Z")
_CLOSER = re.compile(rf"(?i)</{_PREFIX}(?:tool_?calls?|function_?calls?|tool_use|function|invoke)>|(?:end|call){_BAR}>")
_SPACE = re.compile(r"[\s;]*+")
_JSON = json.JSONDecoder()


@dataclass(frozen=True)
class Block:
    """A block of markup. `calls` holds those that could be read, and `is_whole` says that nothing was left unread."""

    calls: list[Call]
    end: int
    is_whole: bool


def read_block(text: str, start: int, tools: Tools) -> Block:
    """Read calls, and the tags around them, from `start` until something else comes."""
    calls: list[Call] = []
    end = start
    while True:
        after_tags = _after(_TAGS, text, end)
        is_open = bool(_OPENING_TAG.search(text[end:after_tags].rstrip()[-100:]))
        position = _after(_SPACE, text, after_tags)
        found = _read_calls(text, position, tools, is_tagged=is_open)
        if found is None:
            return Block(calls, after_tags, is_whole=bool(calls) and not is_open)
        calls += found[0]
        end = found[1]


def end_of_broken(text: str, start: int) -> int | None:
    """Return where markup that cannot be read ends, or None if it has no closing tag."""
    closer = _CLOSER.search(text, start)
    return _after(_TAGS, text, closer.end()) if closer else None


def read_json(text: str, start: int) -> tuple[str, int] | None:
    """Return the JSON object or array that begins at `start`, as it was written, and where it ends."""
    if not text.startswith(("{", "["), start):
        return None
    try:
        _, end = _JSON.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    return text[start:end], end


def _after(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _read_calls(text: str, start: int, tools: Tools, *, is_tagged: bool) -> Found | None:
    readers: list[Callable[[str, int, Tools], Found | None]] = [_json_calls, _xml_call, _python_calls]
    found = _named_json(text, start, _NAMED_AFTER_TAG if is_tagged else _NAMED)
    for reader in [*readers, _glm_call] if is_tagged else readers:
        found = found or reader(text, start, tools)
    return found


# The forms in which a name is followed by a JSON object: what comes before the object, and what may follow it.
_NAMED = [
    (re.compile(rf"<function={_NAME}>\s*+"), re.compile(r"\s*+</function>")),  # Llama
    (
        re.compile(
            rf"{_HARMONY}{_NAME}(?:<\|channel\|>\w+)? ?(?:<\|constrain\|>)? ?(?:json|code)?(?:<\|message\|>)?\s*+"
        ),
        re.compile(""),
    ),
]
_NAMED_AFTER_TAG = [
    *_NAMED,
    (re.compile(rf"function<{_BAR}tool.sep{_BAR}>{_NAME}\s*+```json\s*+"), re.compile(r"\s*+```")),  # DeepSeek V3
    (re.compile(rf"{_NAME}<{_BAR}tool.sep{_BAR}>\s*+"), re.compile("")),  # DeepSeek V3.1
    (re.compile(rf"(?:functions\.)?{_NAME}:\d+\s*+<\|tool_call_argument_begin\|>\s*+"), re.compile("")),  # Kimi
    (re.compile(rf"{_NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*+"), re.compile("")),  # Mistral
]


def _named_json(text: str, start: int, forms: list[tuple[re.Pattern[str], re.Pattern[str]]]) -> Found | None:
    for before, after in forms:
        head = before.match(text, start)
        if head and text.startswith("{", head.end()) and (found := read_json(text, head.end())):
            return [Call(head["name"], found[0])], _after(after, text, found[1])
    return None


def _json_calls(text: str, start: int, tools: Tools) -> Found | None:
    if (found := read_json(text, start)) is None:
        return None
    try:
        calls = _calls_in(found[0], tools, depth=0)
    except (ValueError, RecursionError):
        return None
    return (calls, found[1]) if calls else None


def _calls_in(written: str, tools: Tools, depth: int) -> list[Call]:
    """Return the calls that JSON consists of, with their arguments as written. Raise ValueError if it holds more."""
    if depth > _MAX_DEPTH:
        raise ValueError("It is nested too deeply.")
    if written.startswith("["):
        items = msgspec.json.decode(written, type=list[msgspec.Raw])
        return [call for item in items for call in _calls_in(bytes(item).decode(), tools, depth + 1)]
    raw = msgspec.json.decode(written, type=dict[str, msgspec.Raw])
    fields = {key: bytes(value).decode() for key, value in raw.items() if key not in LABEL_KEYS}
    if len(fields) == 1:
        [(key, value)] = fields.items()
        if key in ENVELOPE_KEYS and value.startswith(("{", "[")):
            return _calls_in(value, tools, depth + 1)
    [name_key] = fields.keys() & NAME_KEYS
    name = msgspec.json.decode(fields.pop(name_key), type=str).removeprefix("functions.")
    if not fields and name in tools and not tools[name].schema.get("properties"):
        return [Call(name, "{}")]
    [(key, arguments)] = fields.items()
    if arguments.startswith('"'):
        arguments = msgspec.json.decode(arguments, type=str)
    msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    if key not in ARGUMENT_KEYS:
        raise ValueError("It has no arguments.")
    return [Call(name, arguments)]


# Qwen's form and the `invoke` form: the start of a call, one of its arguments, and its end.
_XML_FORMS = [
    (
        re.compile(rf"<function={_NAME}>"),
        re.compile(r"\s*+<parameter=([^<>\n]++)>\n?((?:(?!<parameter=).)*?)\n?</parameter>", re.S),
        re.compile(r"\s*+</function>"),
    ),
    (
        re.compile(rf'<{_PREFIX}invoke name="{_NAME}">'),
        re.compile(
            rf'\s*+<{_PREFIX}parameter name="([^"]++)"[^<>]*+>((?:(?!parameter name=").)*?)</{_PREFIX}parameter>', re.S
        ),
        re.compile(rf"\s*+</{_PREFIX}invoke>"),
    ),
]
_GLM_FORM = (
    re.compile(_NAME),
    re.compile(r"\s*+<arg_key>([^<>]++)</arg_key>\s*+<arg_value>((?:(?!<arg_key>).)*?)</arg_value>", re.S),
    re.compile(r"(?=\s*+</tool_call>)"),
)


def _xml_call(text: str, start: int, tools: Tools) -> Found | None:
    return next(filter(None, (_tagged_arguments(text, start, tools, form) for form in _XML_FORMS)), None)


def _glm_call(text: str, start: int, tools: Tools) -> Found | None:
    return _tagged_arguments(text, start, tools, _GLM_FORM)


def _tagged_arguments(text: str, start: int, tools: Tools, form: tuple[re.Pattern[str], ...]) -> Found | None:
    """Read a call whose arguments each have a tag. Only its closing tag shows that none of them is missing."""
    opening, argument, closing = form
    if (head := opening.match(text, start)) is None:
        return None
    schema = tools[head["name"]].schema if head["name"] in tools else {}
    arguments: dict[str, object] = {}
    position = head.end()
    while (match := argument.match(text, position)) and match[1] not in arguments:
        kinds = _json_types(schema.get("properties", {}).get(match[1]), schema, depth=0)
        arguments[match[1]] = _typed(match[2], kinds)
        position = match.end()
    if (tail := closing.match(text, position)) is None:
        return None
    return [Call(head["name"], msgspec.json.encode(arguments).decode())], tail.end()


def _json_types(schema: Any, root: dict[str, Any], depth: int) -> set[str]:
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return set()
    if "$ref" in schema:
        return _json_types(root.get("$defs", {}).get(str(schema["$ref"]).rpartition("/")[2]), root, depth + 1)
    own = schema.get("type", [])
    members = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    kinds = {kind for member in members for kind in _json_types(member, root, depth + 1)}
    return kinds | set(own if isinstance(own, list) else [own])


def _typed(value: str, kinds: set[str]) -> object:
    """Return an argument's value. These forms write strings bare, so only the schema tells "7" from 7."""
    if "null" in kinds and value.strip() in ("null", "None"):
        return None
    if kinds - {"null"} == {"string"}:
        return value
    try:
        return msgspec.json.decode(value, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return value


_PYTHON_LIST = re.compile(r"\[[\w.]++\(.*\)\]", re.S)


def _python_calls(text: str, start: int, tools: Tools) -> Found | None:
    """Read Llama's `[name(key=value)]`. The text is only parsed, and its values must be literals."""
    if (match := _PYTHON_LIST.match(text, start, start + _MAX_PYTHON)) is None:
        return None
    calls = []
    try:
        listed = ast.parse(match[0], mode="eval").body
        for item in listed.elts if isinstance(listed, ast.List) else ():
            if not isinstance(item, ast.Call) or item.args or not all(each.arg for each in item.keywords):
                return None
            arguments = {each.arg: ast.literal_eval(each.value) for each in item.keywords}
            calls.append(Call(ast.unparse(item.func), json.dumps(arguments, allow_nan=False)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return (calls, match.end()) if calls else None
