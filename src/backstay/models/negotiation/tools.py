"""Concessions for a refused tool: first its schema is sent as text, and then it is left out."""

import re

from backstay.models.failures import Fault
from backstay.models.negotiation.draft import Draft

_MAX_TOOLS = 256
_MAX_SINGLE_TOOLS = 8  # Some providers name one refused tool at a time. After this many, all are simplified.
_TOOL_BY_INDEX = r"(?:function_?declarations|tools)[.\[/](\d{1,5})"
_ABOUT_SCHEMAS = r"schema|grammar|function_?declarations|tools?[.\[/]|parameters\b"


def simplify_named_tool(draft: Draft, fault: Fault) -> bool:
    made = draft.concessions
    if draft.target.model.tools == "text" or not fault.says(f"{_ABOUT_SCHEMAS}|invalid.function"):
        return False
    sent = [spec for spec in draft.request.tools if spec not in made.dropped_tools]
    quoted = re.findall(r"(?:function|tool)\W{1,3}([\w-]+)", fault.words, re.I)
    places = re.findall(_TOOL_BY_INDEX, fault.pointer, re.I)
    if fault.says(r"function_?declarations"):  # Gemini's one `tools[0]` holds them all.
        places = re.findall(r"declarations[.\[](\d{1,5})", fault.words, re.I)
    named = [spec for at, spec in enumerate(sent) if (str(at) in places if places else spec.name in quoted)]
    names = ", ".join(spec.name for spec in named)
    if named and len(draft.notes) >= _MAX_SINGLE_TOOLS and simplify_all_tools(draft, fault):
        return True
    if fresh := [spec for spec in named if spec not in made.plain_tools]:
        plain = (*made.plain_tools, *fresh)[-_MAX_TOOLS:]
        return draft.make(f"tool {names}", f"the schema of {names} is sent as text", plain_tools=plain)
    if not named or len(named) == len(sent):  # With no tool left, the model could only pretend.
        return False
    dropped = (*made.dropped_tools, *named)[-_MAX_TOOLS:]
    return draft.make(f"tool {names}", f"{names} is not offered", dropped_tools=dropped)


def simplify_all_tools(draft: Draft, fault: Fault) -> bool:
    if draft.target.model.tools == "text" or not fault.says(r"schema|grammar") or fault.says(r"response_?format"):
        return False
    fresh = [spec for spec in draft.request.tools if spec not in draft.concessions.plain_tools]
    plain = (*draft.concessions.plain_tools[-_MAX_TOOLS:], *fresh)
    return bool(fresh) and draft.make("tools", "the tools' schemas are sent as text", plain_tools=plain)
