"""Rewrites the conversation that a trial inherits, so that a skill loaded in it is the version being tested."""

from collections.abc import Mapping

from msgspec.structs import replace

from backstay.context.view import entry_for, view_of, without_signatures
from backstay.core.messages import AssistantMessage, Message, Text, ToolResult
from backstay.journal import entries as e
from backstay.skills import Skill
from backstay.skills.toolset import reloaded


def with_current_skills(first: e.Entry, skills: Mapping[str, Skill]) -> e.Entry | None:
    """Return a thread's imported first entry with each loaded skill's current text, or None if nothing changes."""
    past = first.body
    assert isinstance(past, e.Imported)
    loads = {each.text for each in past.messages if isinstance(each, ToolResult) and each.tool == "load_skill"}
    if not (changed := {old: new for old in loads if (new := reloaded(old, skills)) != old}):
        return None

    def renewed(message: Message) -> Message:
        if isinstance(message, AssistantMessage):
            return without_signatures(message)
        old = max((each for each in changed if each in message.text), key=len, default=None)
        return replace(message, parts=(Text(message.text.replace(old, changed[old])),)) if old else message

    if compacted := past.compacted:
        view = view_of(compacted)
        results = {call: renewed(each) for call, each in view.results.items()}
        compacted = entry_for(replace(view, results=results), compacted.start, compacted.message)
    return replace(first, body=replace(past, messages=tuple(map(renewed, past.messages)), compacted=compacted))
