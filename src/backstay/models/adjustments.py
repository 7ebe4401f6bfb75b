"""Applies the concessions, the user's options and the output limit to a request. It does no I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from backstay.core.endpoint import Request
from backstay.core.messages import Text, UserMessage
from backstay.models import schemas
from backstay.models.concessions import SCHEMA_MODES, STREAM, Concessions
from backstay.models.wire import Json, Target


def adjusted_request(request: Request, made: Concessions) -> Request:
    """Return the request with its schema and its instructions where the model takes them."""
    if request.output_schema and not made.settings.isdisjoint(SCHEMA_MODES):
        instructions = f"{request.instructions}\n\n{schemas.in_words(request.output_schema)}".lstrip()
        request = replace(request, instructions=instructions, output_schema=None)
    if request.instructions and not made.takes_instructions:
        opening = UserMessage((Text(request.instructions),))
        request = replace(request, instructions="", messages=[opening, *request.messages])
    return request


def adjust_settings(target: Target, settings: Json, budgeted: int | None, made: Concessions) -> None:
    """Change a body in place. The options override the concessions, and the lowest output limit overrides both."""
    for path in made.settings:
        _remove(settings, path)
    if STREAM in made.settings:
        settings.pop("stream_options", None)
    _merge(settings, target.model.options)
    limits = [limit for limit in (budgeted, target.model.max_output_tokens, made.output_room) if limit is not None]
    if made.output_limit and (limits or "max_tokens" in settings):
        limits.append(made.output_limit)
    if limits and made.limit_field:
        settings.setdefault(made.limit_field, min(limits))
    target.provider.wire.bound(target, settings, min(limits, default=None))


def adjusted_target(target: Target, is_sent: bool | None) -> Target:
    """Return the target with earlier turns' `reasoning_content` sent, not sent, or as usual if that is None."""
    if is_sent is None:
        return target
    if is_sent:  # Some providers take an empty one for a missing one.
        return msgspec.structs.replace(target, provider=replace(target.provider, blank_reasoning=" "))
    return msgspec.structs.replace(target, provider=replace(target.provider, blank_reasoning=None, echoes=()))


def _remove(body: Json, path: Sequence[str]) -> None:
    """Remove a setting from a body, and from the blocks of its instructions, which carry cache marks too."""
    name, *rest = path
    if rest and name in body:
        _remove(body[name], rest)
    if not (rest and body.get(name)):
        body.pop(name, None)
    for block in body.get("system", ()):
        block.pop(name, None)


def _merge(body: Json, options: Mapping[str, Any]) -> None:
    """Merge options into a body. Objects merge, `tools` is appended to, and None removes a field.

    `options` itself is never changed or shared.
    """
    for name, value in options.items():
        if value is None:
            body.pop(name, None)
        elif isinstance(value, Mapping):
            body[name] = dict(body[name]) if isinstance(body.get(name), dict) else {}
            _merge(body[name], value)
        else:
            body[name] = [*body.get(name, ()), *value] if name == "tools" else value
