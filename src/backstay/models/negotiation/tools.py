"""Concessions for a refused tool: first its schema is sent as text, and then it is left out."""

import re

from backstay.models.failures import Fault
from backstay.models.negotiation.draft import ConcessionDraft

_MAX_TOOLS = 256
_MAX_SINGLE_TOOLS = 8  # Some providers name one refused tool at a time. After this many, all are simplified.
_TOOL_BY_INDEX = r"(?:function_?declarations|tools)[.\[/](\d{1,5})"
_ABOUT_SCHEMAS = r"schema|grammar|function_?declarations|tools?[.\[/]|parameters\b"
_ABOUT_SOME_TOOL = r"schema|grammar|(tool|function)s?[ .](definition|declaration|parameters)"


def simplify_named_tool(draft: ConcessionDraft, fault: Fault) -> bool:
    """Send the schema of a tool that the refusal names as text. If that was refused too, leave the tool out."""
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


def simplify_all_tools(draft: ConcessionDraft, fault: Fault) -> bool:
    """Send every schema as text, if the refusal is about some tool's but names none."""
    return fault.says(_ABOUT_SOME_TOOL) and not fault.says(r"response_?format") and _simplify_all(draft)


def suspect_tools(draft: ConcessionDraft, fault: Fault) -> bool:
    """Try the same for Gemini's refusal that gives no cause, unless a file has come under suspicion."""
    return fault.says(r"contains an invalid argument") and not draft.concessions.files and _simplify_all(draft)


def _simplify_all(draft: ConcessionDraft) -> bool:
    if draft.target.model.tools == "text":
        return False
    fresh = [spec for spec in draft.request.tools if spec not in draft.concessions.plain_tools]
    plain = (*draft.concessions.plain_tools[-_MAX_TOOLS:], *fresh)
    return bool(fresh) and draft.make("tools", "the tools' schemas are sent as text", plain_tools=plain)
