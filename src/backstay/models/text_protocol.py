"""Tool calls written as THOUGHT and ACTION lines, for models without tool calling. It works over any protocol."""

import re
from collections.abc import Callable, Sequence

import msgspec

from backstay.core import loose_json
from backstay.core.endpoint import Reply, ToolSpec
from backstay.core.messages import AssistantMessage, Call, Content, Part, Reasoning, Text, ToolResult, text_of
from backstay.models.sections import Sections
from backstay.models.wire import Kind, check_parts, json_text

_FORM = 'ACTION: {"tool": "NAME", "arguments": {...}}'
RULES = f"""You can use tools. To use one, reply in exactly this form, and then stop:

THOUGHT: why you need it
{_FORM}

The result comes back as an OBSERVATION. Never write one yourself. When you need no more tools, reply:

ANSWER: your answer

The tools, each with the JSON Schema of its arguments:
"""
_QUOTED_ACTION = "Write an ACTION outside any code fence. If it is only an example, begin your reply with ANSWER:."
_THOUGHT = {"thought": True}


def _markers(before: str, **sections: str) -> dict[str, str]:
    forms = "{}:", "**{}:**", "**{}**:"
    return {before + form.format(word): section for word, section in sections.items() for form in forms}


_MARKERS = {
    "start": _markers("", thought="thought", action="action", answer="answer"),
    "text": _markers("\n", thought="thought", action="action", answer="answer"),
    "thought": _markers("\n", action="action", answer="answer"),
    # After its action a model may go on to imagine the result.
    "action": _markers("\n", observation="imagined", thought="imagined", answer="imagined"),
}
_NEXT_ACTION = re.compile(r"\n\**action\**:\**", re.I)


def instructions(own: str, tools: Sequence[ToolSpec]) -> str:
    listed = "".join(f"\n{spec.name}: {spec.description}\n{json_text(spec.schema)}\n" for spec in tools)
    return f"{own}\n\n{RULES}{listed}".lstrip()


def written(parts: Sequence[Part]) -> Text:
    """Return a turn as the model should have written it."""
    thought = "".join(part.text for part in parts if isinstance(part, Reasoning) and part.extra == _THOUGHT)
    actions = [f'ACTION: {{"tool": "{p.name}", "arguments": {p.arguments}}}' for p in parts if isinstance(p, Call)]
    text = text_of(tuple(parts)).strip()
    if thought:
        thought = f"THOUGHT: {thought.strip()}"
    return Text("\n".join(filter(None, [text, thought, *actions] if actions else [thought, f"ANSWER: {text}"])))


def observation(result: ToolResult) -> list[Content]:
    label = f"OBSERVATION from {result.tool}{' (error)' if result.is_error else ''}:"
    return [Text(label), *result.parts]


class TextCallParser:
    """Takes the model's text as it streams, and then rebuilds the reply around the calls in it."""

    def __init__(self, admit: Callable[[str], None]) -> None:
        self._sections, self._admit = Sections(_MARKERS), admit

    def feed(self, text: str, *, last: bool = False) -> list[tuple[Kind, str]]:
        pieces = self._sections.feed(text, last=last)
        shown = [(section, piece) for section, piece in pieces if section in ("thought", "text", "answer")]
        return [("reasoning" if section == "thought" else "text", piece) for section, piece in shown]

    def reply(self, reply: Reply) -> Reply:
        sections, stop, detail = self._sections, reply.stop, reply.detail
        parts: list[Part] = [Reasoning(reply.message.reasoning)] if reply.message.reasoning else []
        if thought := sections.text("thought"):
            parts.append(Reasoning(thought, dict(_THOUGHT)))
        if text := sections.text("text") + sections.text("answer"):
            parts.append(Text(text))
        if sections.section == "imagined" and stop == "length":
            stop = "end"
        if sections.section in ("action", "imagined"):
            actions = _NEXT_ACTION.split(sections.text("action"))
            check_parts(len(actions))
            for action in actions:
                self._admit(action)
            calls = [call for action in actions if (call := _call(action))]
            if _ends_inside_an_example(sections.text("text")):
                if stop == "end":
                    stop, detail = "malformed", _QUOTED_ACTION
            elif len(calls) == len(actions):
                parts += calls
            elif stop == "end":
                stop, detail = "malformed", f"Write an action as {_FORM}, in valid JSON. This is not: {actions[-1]}"
        elif sections.section == "thought" and stop == "end":
            stop, detail = "malformed", f"After THOUGHT, write a line with {_FORM} or with ANSWER: and your answer."
        if not any(isinstance(part, Call) for part in parts):  # The server may have read a call by itself.
            parts += reply.message.calls
        message = AssistantMessage(tuple(parts), reply.message.origin)
        return msgspec.structs.replace(reply, message=message, stop=stop, detail=detail)


def _ends_inside_an_example(text: str) -> bool:
    """Return whether the text has prose, and then a code fence that is still open."""
    return text.count("```") % 2 == 1 and not text.lstrip().startswith("```")


def _call(action: str) -> Call | None:
    """Return the call in an action, or None. It may be in the requested form, fenced, `name {...}` or `name({...})`."""
    match = re.match(r"[\s`]*(?:json\b)?\s*(?:([A-Za-z_][\w-]*)[\s(]*)?(?=\{)", action[:500])
    if not match:
        return None
    try:
        value, _ = loose_json.DECODER.raw_decode(action, match.end())
        loose_json.write(value)  # Half a surrogate pair cannot be stored.
    except (ValueError, RecursionError):
        return None
    if match[1]:
        return Call(match[1], loose_json.write(value))
    name = value.pop("tool", None) or value.pop("name", None)
    arguments = next((value[key] for key in ("arguments", "args", "parameters", "input") if key in value), value)
    if not isinstance(name, str):
        return None
    return Call(name, arguments if arguments and isinstance(arguments, str) else loose_json.write(arguments or {}))
