"""Upper bounds on the input tokens that a provider can bill, found without a tokenizer.

No tokenizer makes more than one token of a byte, so text is bounded by its bytes. What a provider adds once to a
request, such as its own prompt for tool use, is `Ceiling.overhead_tokens` and is not counted here.
"""

import json
import struct
import unicodedata
from math import ceil
from typing import Any

from backstay.core.endpoint import ToolSpec
from backstay.core.messages import Call, Content, Document, Image, Message, Opaque, Part, ToolResult

# The tokens of markup that a chat template puts around each of these.
_MESSAGE = 8
_PART = 4
_CALL = 32
_ARGUMENT = 8
_TOOL = 32
_IMAGE = 128
# An image whose header cannot be read is taken to be the largest that is billed.
_LARGEST = (8192, 8192)
# Providers draw each page of a PDF at a size of their own. These are the costliest shapes that we allow for.
_PAGES = ((2048, 2048), (768, 2048))
_MAX_JPEG_SEGMENTS = 4096
_dumps = json.JSONEncoder(ensure_ascii=False, default=str).encode


def bound(message: Message, model: str = "") -> int:
    """Return the most tokens that the message can add to a request. Naming the model tightens the bound on images."""
    total = _MESSAGE
    for part in message.parts:
        total += _PART + _part(part, model)
    if isinstance(message, ToolResult):
        # Some protocols and templates wrap a result in a JSON string.
        text = message.text
        escapes = len(json.encoder.encode_basestring(text)) - len(text)
        total += _CALL + _text(message.tool) + _text(message.call) + escapes
    return total


def bound_preamble(instructions: str, tools: tuple[ToolSpec, ...], output_schema: dict[str, Any] | None) -> int:
    """Return the most tokens that the instructions, the tools and the output's schema can add to a request."""
    total = _MESSAGE + _text(instructions)
    total += sum(_TOOL + _json([tool.name, tool.description]) + _schema(tool.schema) for tool in tools)
    return total if output_schema is None else total + _TOOL + _schema(output_schema)


def _part(part: Content | Part, model: str) -> int:
    if isinstance(part, Image):
        width, height = _size(part.data) or _LARGEST
        return _IMAGE + _text(part.name) + _image(width, height, model)
    if isinstance(part, Document):
        # A page is billed as a picture and as its text. In a tool's result, the text may be escaped as JSON.
        page = _IMAGE + max(_image(width, height, model) for width, height in _PAGES)
        return _json(part.quoted()) + part.pages * page + (_text(part.name) if part.pdf else 0)
    extra = _json(part.extra) if part.extra else 0
    if isinstance(part, Opaque):
        return extra
    if isinstance(part, Call):
        # Arguments are written out again, with a space after each comma or with tags around each one.
        markup = _CALL + _ARGUMENT * part.arguments.count('":') + part.arguments.count(",")
        return markup + _text(part.name) + _text(part.provider_id or part.id) + _text(part.arguments) + extra
    return _text(part.text) + extra


def _text(text: str) -> int:
    if text.isascii():
        return len(text)
    # Some tokenizers normalise first, which makes a few characters much longer.
    return max(len(form.encode("utf-8", "surrogatepass")) for form in (text, unicodedata.normalize("NFKC", text)))


def _json(value: object) -> int:
    return _text(_dumps(value))


def _schema(schema: dict[str, Any]) -> int:
    """Return a bound on a schema. A provider may write a definition out at each place that refers to it."""
    definitions = {
        f'"#/{section}/{name}"': _dumps(definition)
        for section in ("$defs", "definitions")
        if isinstance(schema.get(section), dict)
        for name, definition in schema[section].items()
    }
    if not definitions:
        return _json(schema)
    body = {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}
    return max(_json(schema), _expanded(_dumps(body), definitions, {}))


def _expanded(text: str, definitions: dict[str, str], sizes: dict[str, int]) -> int:
    total = _text(text)
    for reference, definition in definitions.items():
        if uses := text.count(reference):
            if reference not in sizes:
                sizes[reference] = 0  # A definition inside itself stays a reference.
                sizes[reference] = _expanded(definition, definitions, sizes)
            total += uses * sizes[reference]
    return total


def _image(width: int, height: int, model: str) -> int:
    """Return the most tokens that any known provider bills for an image of this size."""

    def squares(side: float, scale: float = 1) -> int:
        return ceil(width * scale / side) * ceil(height * scale / side)

    long, short = max(width, height), min(width, height)
    tiles = squares(512, min(1, 2048 / long, 768 / short))
    return max(
        min(squares(28), 16_384),  # Claude, Qwen
        ceil(1.2 * min(squares(32), 30_000)),  # GPT, at the original size
        ceil(2.46 * min(squares(32), 1536)),  # the small GPT models
        258 * min(squares(min(max(short / 1.5, 256), 768)) + 1, 64),  # Gemini 2
        squares(16, min(1, 1024 / long)) + 64,  # Pixtral
        1792,  # Gemini 3 and Grok, which may scale a small image up
        2833 + 5667 * min(tiles, 8) if not model or "4o-mini" in model.lower() else 0,
    )


def _size(data: bytes) -> tuple[int, int] | None:
    """Return an image's width and height, or None if they cannot be read. Its format is told from its bytes."""
    try:
        if data.startswith(b"\x89PNG\r\n\x1a\n") and data[12:16] == b"IHDR":
            width, height = struct.unpack_from(">II", data, 16)
        elif data.startswith(b"GIF8"):
            width, height = struct.unpack_from("<HH", data, 6)
        elif data.startswith(b"RIFF") and data[8:12] == b"WEBP":
            width, height = _webp_size(data)
        else:
            width, height = _jpeg_size(data) if data.startswith(b"\xff\xd8") else (0, 0)
    except struct.error:
        return None
    return (width, height) if width and height else None


def _webp_size(data: bytes) -> tuple[int, int]:
    match data[12:16]:
        case b"VP8 ":
            width, height = struct.unpack_from("<HH", data, 26)
            return width & 0x3FFF, height & 0x3FFF
        case b"VP8L":
            (bits,) = struct.unpack_from("<I", data, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"VP8X":
            width, height = struct.unpack_from("3s3s", data, 24)
            return int.from_bytes(width, "little") + 1, int.from_bytes(height, "little") + 1
    return 0, 0


def _jpeg_size(data: bytes) -> tuple[int, int]:
    at = 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        lead, marker, length = struct.unpack_from(">BBH", data, at)
        if lead != 0xFF or marker == 0xDA:
            break
        if 0xC0 <= marker <= 0xCF and marker not in (0xC4, 0xC8, 0xCC):
            height, width = struct.unpack_from(">HH", data, at + 5)
            return width, height
        at += 1 if marker == 0xFF else 2 + length
    return 0, 0
