"""Concessions for a refused limit on the output. It may be lowered or renamed, but is never removed."""

import re

from backstay.models import chat
from backstay.models.failures import Fault
from backstay.models.negotiation.draft import ConcessionDraft
from backstay.models.wire import Json

_MIN_OUTPUT = 256
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
_NAMES_LIMIT = r"max[ _]?(completion|output|new)?[ _]?tokens"
_UNKNOWN_FIELD = (
    r"unsupported|not supported|unrecogni[sz]ed|unknown|unexpected|not permitted|not allowed|extra_forbidden"
)


def change_output_limit(draft: ConcessionDraft, fault: Fault, settings: Json) -> bool:
    name, sent = _output_limit(settings)
    if not (sent and (fault.says(_NAMES_LIMIT) or fault.fields.get("param") == name)):
        return False
    if allowed := [number for number in fault.numbers if _MIN_OUTPUT <= number < sent]:
        most = max(allowed) - 1 if fault.says(r"exclusive") else max(allowed)
        return draft.make("limit", f"replies are limited to {most:,} tokens", output_limit=most)
    other = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}.get(name)
    if not (other and fault.says(_UNKNOWN_FIELD)) or "field" in draft.notes or name in draft.target.model.options:
        return False
    is_chat = draft.target.provider.wire is chat
    return is_chat and draft.make("field", f"the output limit is sent as {other}", limit_field=other)


def fit_rate_limit(draft: ConcessionDraft, fault: Fault, settings: Json) -> bool:
    """Lower an output limit that, with the prompt, is more than the account may use in a whole minute."""
    _, sent = _output_limit(settings)
    if stated := re.search(r"\b(\d[\d,]{2,14}) output tokens per min", fault.words, re.I):
        # This wording does not say whether the limit was the cause, so the lower one is not kept.
        room = int(stated[1].replace(",", ""))
        return _MIN_OUTPUT <= room < sent and _limit_once(draft, room)
    found = re.search(r"Limit:? (\d[\d,]{0,14}).{0,40}?Requested:? ~?(\d[\d,]{0,14})", fault.words, re.I)
    if not (sent and found and fault.says(r"tokens per min|TPM")):
        return False
    allowed, requested = (int(number.replace(",", "")) for number in found.groups())
    room = allowed - max(0, requested - sent)
    if requested <= allowed or room < _MIN_OUTPUT:
        return False
    # Half of a minute's tokens leaves the other half for prompts, and for the next step.
    most = max(allowed // 2, _MIN_OUTPUT)
    return draft.make("limit", f"replies are limited to {most:,} tokens", output_limit=most, output_room=room)


def fit_credit(draft: ConcessionDraft, fault: Fault) -> bool:
    """Lower the output limit to what the account can pay for. OpenRouter wants the credit for all of it in advance."""
    found = re.search(r"can only afford (\d{1,9})\b", fault.words)
    if not (found and fault.says(_NAMES_LIMIT)) or (room := int(found[1])) < _MIN_OUTPUT:
        return False
    return _limit_once(draft, room)


def _limit_once(draft: ConcessionDraft, room: int) -> bool:
    return draft.make("limit", f"this reply is limited to {room:,} tokens", output_room=room)


def _output_limit(settings: Json) -> tuple[str, int]:
    """Return the name and the value of the output limit that was sent, or 0 for its value if none was."""
    fields = settings | settings.get("generationConfig", {})
    return next(((name, fields[name]) for name in _LIMIT_FIELDS if isinstance(fields.get(name), int)), ("", 0))
