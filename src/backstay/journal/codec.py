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
    """Return a body's bytes, its references to blobs if it has any, and the contents of those blobs by hash."""
    whole = _encode(body)
    if len(whole) < LARGE_BODY:
        return _packed(whole), None, {}
    references: list[Reference] = []
    contents: dict[str, bytes] = {}
    light = _extract_blobs(msgspec.to_builtins(body, builtin_types=(bytes,), str_keys=True), [], references, contents)
    return _packed(_encode(light)), _encode(references) if references else None, contents


def _extract_blobs(value: Any, path: list[str | int], references: list[Reference], contents: dict[str, bytes]) -> Any:
    """Return the value with None in place of each large item, and add those to `references` and `contents`."""
    if isinstance(value, dict):
        return {key: _extract_blobs(item, [*path, key], references, contents) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_extract_blobs(item, [*path, index], references, contents) for index, item in enumerate(value)]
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
    body = unpacked(body)
    if references is None:
        return decoder.decode(body)
    tree = msgspec.json.decode(body)
    for (*path, last), digest, is_text in msgspec.json.decode(references):
        data = fetch(digest)
        parent = tree
        for key in path:
            parent = parent[key]
        parent[last] = data.decode() if is_text else data
    whole: EntryBody = msgspec.convert(tree, decoder.type)
    return whole


def unpacked(body: bytes) -> bytes:
    """Return the JSON of a stored body, without the values that are in blobs."""
    return body if body.startswith(b"{") else zlib.decompressobj(zdict=_COMMON).decompress(body)


def _packed(body: bytes) -> bytes:
    """Compress a body unless it is short. The window is kept small, since setting up the default one is slow."""
    if len(body) < SHORT_BODY:
        return body
    strategy = zlib.Z_FIXED if len(body) < 2 * SHORT_BODY else zlib.Z_DEFAULT_STRATEGY  # Too short for its own codes.
    packer = zlib.compressobj(
        1, zlib.DEFLATED, min((len(body) + len(_COMMON)).bit_length() + 1, 15), 3, strategy, _COMMON
    )
    return packer.compress(body) + packer.flush()


def compress(data: bytes) -> bytes:
    """Return the contents of a blob as they are stored."""
    return zlib.compress(data, 1)
