"""An entry's body as bytes: JSON, compressed unless it is short. A large body's large values move to blobs."""

import functools
import hashlib
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, Union

import msgspec

from backstay.journal.entries import ENTRY_TYPES, EntryBody

SHORT_BODY = 200
LARGE_BODY = 2048
LARGE_VALUE = 1024
# Where a value was (keys and indexes from the root), its hash, and whether it is text.
Reference: TypeAlias = tuple[list[str | int], str, bool]

# Compression starts out knowing this text. It is part of the stored format, so it can never change.
_COMMON = (
    b'{"type":"call_started","call":"c00000000","tool":"","arguments":"{\\"":"key":"","effect":"read"}'
    b'{"type":"call_ended","call":"c00000000","tool":"","parts":[{"type":"text","text":"'
    b'{"type":"replied","message":{"role":"assistant","parts":[{"type":"call","name":"","arguments":"{\\"'
    b'}","id":"c00000000","provider_id":"call_"}],"origin":"anthropic:claude-google:gemini-openai-chat:"},'
    b'"tokens":{"input":,"output":,"cache_read":,"usd":0.000}}'
)
_encode = msgspec.json.Encoder().encode
_entry_types = list(ENTRY_TYPES)


def encode(body: EntryBody) -> tuple[bytes, bytes | None, dict[str, bytes]]:
    """The body, its references if it has any, and the contents they refer to."""
    whole = _encode(body)
    if len(whole) < LARGE_BODY:
        return _packed(whole), None, {}
    references: list[Reference] = []
    contents: dict[str, bytes] = {}
    light = _lightened(msgspec.to_builtins(body, builtin_types=(bytes,), str_keys=True), [], references, contents)
    return _packed(_encode(light)), _encode(references) if references else None, contents


def _lightened(value: Any, path: list[str | int], references: list[Reference], contents: dict[str, bytes]) -> Any:
    if isinstance(value, dict):
        return {key: _lightened(item, [*path, key], references, contents) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_lightened(item, [*path, index], references, contents) for index, item in enumerate(value)]
    if isinstance(value, str | bytes) and len(value) >= LARGE_VALUE:
        data = value.encode() if isinstance(value, str) else value
        digest = hashlib.sha256(data).hexdigest()[:32]
        contents[digest] = data
        references.append((path, digest, isinstance(value, str)))
        return None
    return value


def register_entry_types(types: Iterable[type[EntryBody]]) -> None:
    """Make a feature's entries readable. It happens when Backstay is imported, so any process reads any thread."""
    _entry_types.extend(types)
    _decoder.cache_clear()


def entry_types() -> tuple[type[EntryBody], ...]:
    """Return every entry type that this version can read."""
    return tuple(_entry_types)


@functools.cache
def _decoder() -> msgspec.json.Decoder[EntryBody]:
    return msgspec.json.Decoder(Union[entry_types()])  # noqa: UP007


def reader(fetch: Callable[[str], bytes]) -> Callable[[bytes, bytes | None], EntryBody]:
    """Return a function that decodes a body and its references. `fetch` gives a blob by its hash."""
    return functools.partial(_decode, _decoder(), fetch)


def _decode(
    decoder: msgspec.json.Decoder[EntryBody], fetch: Callable[[str], bytes], body: bytes, references: bytes | None
) -> EntryBody:
    body = body if body.startswith(b"{") else zlib.decompressobj(zdict=_COMMON).decompress(body)
    if references is None:
        return decoder.decode(body)
    tree = msgspec.json.decode(body)
    for (*path, last), digest, is_text in msgspec.json.decode(references):
        data = fetch(digest)
        functools.reduce(lambda node, key: node[key], path, tree)[last] = data.decode() if is_text else data
    whole: EntryBody = msgspec.convert(tree, decoder.type)
    return whole


def _packed(body: bytes) -> bytes:
    """A window no wider than needed: setting up the default one costs more than compressing."""
    if len(body) < SHORT_BODY:
        return body
    strategy = zlib.Z_FIXED if len(body) < 2 * SHORT_BODY else zlib.Z_DEFAULT_STRATEGY  # too short for its own codes
    packer = zlib.compressobj(
        1, zlib.DEFLATED, min((len(body) + len(_COMMON)).bit_length() + 1, 15), 3, strategy, _COMMON
    )
    return packer.compress(body) + packer.flush()


def compress(data: bytes) -> bytes:
    return zlib.compress(data, 1)
