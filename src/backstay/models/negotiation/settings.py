"""Concessions for a refused setting, or for a field of the turns."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from backstay.models.concessions import SCHEMA_MODES, STREAM, SettingPath
from backstay.models.failures import Fault
from backstay.models.negotiation.draft import ConcessionDraft
from backstay.models.wire import Json

_QUOTED_LEVEL = r"(?<=['\"`])(none|minimal|low|medium|high)(?=['\"`])"
_NAMES_SCHEMA_MODE = (
    r"response.?(format|mime.?type|(json.?)?schema)|text\.format|output[_ ](config\.)?format|json[_ ](schema|mode)"
    r"|structured outputs?"
)
_REFUSES_INSTRUCTIONS = (
    r"(system|developer)[ _]?(role|message|prompt|instruction)s? (is |are )?(not |un)(supported|enabled|allowed)"
    r"|not support (the )?\W?(system|developer)\b|only user and assistant roles|unexpected (message )?role"
)
# The settings that are optional, each with the words that name it. Of two that are named at one place, the first wins.
_OPTIONAL: dict[SettingPath, str] = {
    ("temperature",): r"temperature",
    ("generationConfig", "temperature"): r"temperature",
    ("reasoning", "summary"): r"reasoning.summar\w+|summary",
    ("thinking", "display"): r"thinking[\w.]*\.display|display",
    ("output_config", "effort"): r"(output_config\.)?effort",
    ("generationConfig", "thinkingConfig"): r"thinking\w*|include_?thoughts|budget",
    ("include",): r"include|(reasoning\.)?encrypted.content",
    ("reasoning_effort",): rf"reasoning(_?effort)?|thinking|think|{_QUOTED_LEVEL}",
    ("reasoning",): rf"reasoning(_?effort)?|effort|thinking|{_QUOTED_LEVEL}",
    ("thinking",): r"thinking|budget_tokens|reasoning",
    ("prompt_cache_key",): r"prompt_cache_key",
    ("cache_control",): r"cache_control|prompt caching",
    ("stream_options",): r"stream_options|include_usage",
    STREAM: r"stream(ing)?",
    **dict.fromkeys(SCHEMA_MODES, _NAMES_SCHEMA_MODE),
}


class RefusedSettings:
    """Leaves out the optional settings that refusals name."""

    def __init__(self, draft: ConcessionDraft) -> None:
        self._draft = draft
        self._dropped: dict[SettingPath, str] = {}  # Each setting that was dropped, with the refusal that named it.

    def drop_setting(self, fault: Fault, settings: Json) -> bool:
        named = {
            path: found.start()
            for path, pattern in _OPTIONAL.items()
            if path not in self._dropped
            and _holds(settings, path)
            and (found := re.search(rf"\b({pattern})\b", fault.pointer, re.I))
        }
        path = min(named, key=named.__getitem__, default=None)
        if path is None or _holds(self._draft.target.model.options, path):
            return False
        name, self._dropped[path] = ".".join(path), fault.message
        return self._draft.make(name, f"{name} is left out", settings=self._draft.concessions.settings | {path})

    def restore_settings(self, fault: Fault) -> None:
        """Put back a setting whose removal changed nothing, so that it is not remembered along with the real cause."""
        for path, message in self._dropped.items():
            if message == fault.message and (name := ".".join(path)) in self._draft.notes:
                del self._draft.notes[name]
                self._draft.concessions = msgspec.structs.replace(
                    self._draft.concessions, settings=self._draft.concessions.settings - {path}
                )

    def change_reasoning_field(self, fault: Fault) -> bool:
        if not fault.says(r"reasoning_content") or "reasoning" in self._draft.notes:
            return False
        is_wanted = fault.says(r"missing|must be passed|required")
        note = f"earlier turns are sent {'with' if is_wanted else 'without'} reasoning_content"
        return self._draft.make("reasoning", note, sends_reasoning=is_wanted)

    def move_instructions(self, fault: Fault) -> bool:
        if not fault.says(_REFUSES_INSTRUCTIONS):
            return False
        return self._draft.make("instructions", "the instructions are sent as user text", takes_instructions=False)


def _holds(body: Mapping[str, Any], path: SettingPath) -> bool:
    inner = body.get(path[0])
    return inner is not None and (len(path) == 1 or (isinstance(inner, Mapping) and _holds(inner, path[1:])))
