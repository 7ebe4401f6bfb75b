"""Checks what users hand to the runtime, before anything is stored."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from datetime import date, datetime, tzinfo
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import pydantic_core

from backstay.context.attachments import Attachable, attachment
from backstay.core.agent import Agent
from backstay.core.budget import Budget
from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput
from backstay.core.messages import Content, Document, Image, Text, storable, stored_json
from backstay.loop.invocation import Invocation

MAX_TEXT = 4_000_000
MAX_ATTACHMENTS = 50
MAX_ATTACHED_BYTES = 64 * 2**20
_MASKED = '"**********"'  # what pydantic writes for a SecretStr
MAX_PAGE = 10_000


def text(name: str, value: object) -> str:
    """Return a value as a string that can be stored. Raise `InvalidInput` if it is not a string, or is too long."""
    if not isinstance(value, str):
        raise InvalidInput(f"{name} must be a string, not {type(value).__name__}.")
    if len(value) > MAX_TEXT:
        raise InvalidInput(f"{name} has {len(value):,} characters; the limit is {MAX_TEXT:,}. Put it behind a tool.")
    return storable(str.__str__(value))


def listed(given: Any, most: int | None = None) -> tuple[Any, ...]:
    """Return at most `most` of the items given. None counts as no items, and a single value as one."""
    if given is None:
        return ()
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        return tuple(islice(given, most))
    return (given,)


def path(given: object) -> Path:
    """Return a value as a path, with `~` expanded."""
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise InvalidInput(f"{given!r:.80} is not a path. Give a string or a Path.")
    return Path(given).expanduser()


async def attached(given: Iterable[Attachable]) -> tuple[Image | Document, ...]:
    """Return the attachments as images and documents. Files are read off the event loop."""
    is_pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], bytes | bytearray | memoryview)
    several = given.items() if isinstance(given, Mapping) else given
    items = (given,) if is_pair else listed(several, MAX_ATTACHMENTS + 1)
    if len(items) > MAX_ATTACHMENTS:
        raise InvalidInput(f"There are too many attachments; the limit is {MAX_ATTACHMENTS}. Send fewer.")

    def read() -> tuple[Image | Document, ...]:
        parts, size = [], 0
        for part in map(_attachment, items):
            size += len(part.data) if isinstance(part, Image) else len(part.pdf or part.text)
            if size > MAX_ATTACHED_BYTES:
                raise InvalidInput("The attachments are over 64 MiB together. Send fewer, or put them behind a tool.")
            parts.append(part)
        return tuple(parts)

    ready = all(isinstance(each, Image | Document) for each in items)
    return read() if ready else await Invocation(read, is_async=False).result()


def _attachment(given: Any) -> Image | Document:
    match given:
        case Image() | Document():
            return given
        case str() | os.PathLike():
            return attachment(path(given))
        case (name, data) if data is not None:
            return attachment(name, data)
    raise InvalidInput(
        f"attachments takes paths, (name, bytes) pairs, images and documents, not {type(given).__name__}. Give those."
    )


def prompt(words: object, attachments: tuple[Image | Document, ...] = ()) -> tuple[Content, ...]:
    """Return the parts of a prompt, which needs either text or attachments."""
    said = text("A prompt", words)
    if not said.strip() and not attachments:
        raise InvalidInput("The prompt is empty. Say what the agent should do.")
    return (Text(said), *attachments)


def prompt_for(agent: Agent, given: object, attachments: tuple[Image | Document, ...] = ()) -> tuple[Content, ...]:
    """Return the parts of what a run of this agent is started with, which for a workflow may be any value."""
    if not agent.is_workflow:
        return prompt(given, attachments)
    if attachments:
        raise InvalidInput(f"{agent.name!r} is a workflow, which takes no attachments. Give it their paths as input.")
    return (Text(text("An input", agent.prompt_text(given))),)


def context(agent: Agent, value: object) -> str:
    """Return a run's context as JSON, once it is known to fit the agent and to hold no secret."""
    stored = stored_json("The context", value)
    try:
        check_context(agent, stored)
    except ValueError as error:
        raise InvalidInput(f"The context does not fit agent {agent.name!r}: {error}. Give a valid context=.") from None
    return stored


def check_context(agent: Agent, stored: str) -> None:
    """Raise `ValueError` unless this JSON fits the agent's context type, and holds no secret."""
    read_context(agent, stored)
    if _MASKED in stored:
        raise ValueError("it is stored, so it cannot hold a secret (provide that as a resource)")


def read_context(agent: Agent, stored: str) -> Any:
    """Return a stored context as the agent's context type, or as plain JSON values if it has none."""
    return agent.context_shape.parse(stored) if agent.context_shape else pydantic_core.from_json(stored)


def fingerprint(agent: str, parts: tuple[Content, ...], stored_context: str, caller: Caller, *more: object) -> str:
    """Return a hash that is the same for the same request, whatever the order of the context's keys."""
    request = (agent, parts, pydantic_core.from_json(stored_context), caller.id, caller.tenant, *more)
    return hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest()[:32]


def budget(value: object) -> Budget | None:
    """Return the value if it is a `Budget` or None."""
    if not isinstance(value, Budget | None):
        raise InvalidInput(f"budget must be a Budget, as in Budget(usd=0.50), not {value!r:.40}.")
    return value


def timestamp(when: date | None, tz: tzinfo) -> float | None:
    """Return a date or a datetime as seconds since the epoch. One without a time zone is taken to be in `tz`."""
    if when is None:
        return None
    if not isinstance(when, date):
        raise InvalidInput(f"since and until take a date or a datetime, not {when!r:.40}.")
    moment = when if isinstance(when, datetime) else datetime(when.year, when.month, when.day)
    return moment.replace(tzinfo=moment.tzinfo or tz).timestamp()


def whole_number(name: str, value: object, least: int, most: int = MAX_PAGE) -> int:
    """Return the value if it is a whole number from `least` to `most`."""
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise InvalidInput(f"{name} must be a whole number from {least} to {most:,}, not {value!r:.40}.")
    return value
