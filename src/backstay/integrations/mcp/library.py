"""What a server offers beside its tools: resources and prompts."""

import base64
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mcp import Client, MCPError, types

from backstay.context.attachments import attachment
from backstay.core.errors import InvalidInput, NotFound
from backstay.core.messages import MAX_DOCUMENT, Document, Image, storable
from backstay.core.names import nearest
from backstay.integrations.mcp.tools import MAX_DESCRIPTION, part_of

MAX_LISTED = 5000
MAX_PARTS = 50


@dataclass(frozen=True)
class McpResource:
    """A resource that a server lists. `mention` is how a message names it. A template's `uri` has `{blanks}`."""

    uri: str
    name: str
    description: str
    mention: str
    is_template: bool = False


@dataclass(frozen=True)
class McpPrompt:
    """A prompt that a server lists, with the names of its `arguments` in order, and of those that are `required`."""

    name: str
    description: str
    arguments: tuple[str, ...]
    required: tuple[str, ...]


@dataclass(frozen=True)
class FilledPrompt:
    """A server's prompt with its arguments filled in, as the `prompt` and the `attachments` of a run."""

    text: str
    attachments: tuple[Document | Image, ...]


async def list_resources(client: Client, server: str) -> list[McpResource]:
    if client.server_capabilities.resources is None:
        return []
    found = [(each.uri, each, False) for each in await _listed(client.list_resources, "resources")]
    templates = await _listed(client.list_resource_templates, "resource_templates")
    found += [(each.uri_template, each, True) for each in templates]
    return [
        McpResource(storable(uri), _words(each.name), _words(each.description), _mention(server, uri), is_template)
        for uri, each, is_template in found
    ]


async def read_resource(client: Client, uri: str) -> list[types.TextResourceContents | types.BlobResourceContents]:
    contents = (await client.session.read_resource(uri)).contents
    if len(contents) > MAX_PARTS:
        raise ValueError(f"The resource has more than {MAX_PARTS} parts")
    return contents


def shown(contents: types.TextResourceContents | types.BlobResourceContents, name: str) -> str | Document | Image:
    """Return a part of a resource as the model is shown it. Bytes are read as an attached file would be."""
    if isinstance(contents, types.TextResourceContents):
        return storable(contents.text)
    with contextlib.suppress(ValueError, InvalidInput):
        return attachment(name, base64.b64decode(contents.blob))
    return f"[{_words(contents.mime_type) or 'Binary'} content is left out: it cannot be read as an attachment.]"


async def list_prompts(client: Client) -> list[McpPrompt]:
    if client.server_capabilities.prompts is None:
        return []
    return [
        McpPrompt(
            each.name,
            _words(each.description or each.title),
            tuple(argument.name for argument in each.arguments or ()),
            tuple(argument.name for argument in each.arguments or () if argument.required),
        )
        for each in await _listed(client.list_prompts, "prompts")
    ]


def check_arguments(prompts: list[McpPrompt], name: str, arguments: Mapping[str, str]) -> None:
    """Raise unless there is such a prompt, and these are its arguments."""
    if (prompt := next((each for each in prompts if each.name == name), None)) is None:
        raise NotFound(f"There is no prompt {name!r:.80}.{nearest(str(name), [each.name for each in prompts])}")
    takes = f"It takes: {', '.join(prompt.arguments) or 'nothing'}."
    if unknown := [each for each in arguments if each not in prompt.arguments]:
        raise InvalidInput(f"The prompt {name!r} has no argument {unknown[0]!r:.80}. {takes}")
    if missing := [each for each in prompt.required if each not in arguments]:
        raise InvalidInput(f"The prompt {name!r} needs {', '.join(missing)}. {takes}")
    if not all(isinstance(each, str) for each in arguments.values()):
        raise InvalidInput("The arguments of a prompt are strings.")


def filled(messages: list[types.PromptMessage]) -> FilledPrompt:
    """Return a prompt's messages as one. If some are the assistant's, each is headed by its role."""
    is_dialogue = any(each.role != "user" for each in messages)
    texts = []
    attachments: list[Document | Image] = []
    for message in messages:
        if isinstance(message.content, types.EmbeddedResource):
            name = _words(message.content.resource.uri)[-200:] or "resource"
            part = shown(message.content.resource, name)
            attachments.append(Document(name, part) if isinstance(part, str) else part)
        elif isinstance(part := part_of(message.content), str):
            texts.append(f"{message.role.title()}: {part}" if is_dialogue else part)
        else:
            attachments.append(part)
    text = storable("\n\n".join(texts))
    if len(text) > MAX_DOCUMENT or len(attachments) > MAX_PARTS:
        raise InvalidInput(f"The prompt has over {MAX_DOCUMENT:,} characters, or over {MAX_PARTS} attachments.")
    return FilledPrompt(text, tuple(attachments))


async def _listed(request: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    """Return the items on all the pages of a list."""
    found: list[Any] = []
    cursor = None
    count = 0
    while True:
        try:
            page = await request(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND:  # Many servers have resources, but no list of templates.
                return found
            raise
        found += (items := getattr(page, field))
        if (count := count + max(1, len(items))) > MAX_LISTED:
            raise ValueError(f"It lists more than {MAX_LISTED:,} {field.replace('_', ' ')}")
        if not (cursor := page.next_cursor):
            return found


def _words(text: str | None) -> str:
    return " ".join(storable(text or "")[:MAX_DESCRIPTION].split())


def _mention(server: str, uri: str) -> str:
    name = storable(f"{server}:{uri}")
    is_plain = all(each.isalnum() or each in ":/._-+=#%~&" for each in name) and name[-1] not in ".:"
    return f"@{name}" if is_plain else f'@"{name}"'
