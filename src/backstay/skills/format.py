"""Reads and writes `SKILL.md`. Reading accepts what people really write, and writing follows the specification.

It does no I/O.
"""

import functools
import hashlib
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backstay.core.errors import InvalidInput
from backstay.core.messages import storable
from backstay.core.text import Format, format_of

MAX_SKILL = 256 * 1024
MAX_FRONTMATTER = 16 * 1024
MAX_NAME = 64
MAX_DESCRIPTION = 1024
_MAX_DEPTH = 16
_STANDARD = ("name", "description", "license", "allowed-tools", "metadata", "compatibility")
_OPENING = re.compile(r"\s*---[ \t]*(?:\r\n|\r|\n)")
_CLOSING = re.compile(r"(?<=[\r\n])(?:---|\.\.\.)[ \t]*(?:\r\n|\r|\n|\Z)")
_KEY = re.compile(r"^([A-Za-z][\w-]*)[ \t]*:", re.MULTILINE)
_VERSION = r"""(?i:(?<![\w-])["']?version["']?)[ \t]*:(?P<gap>[ \t]*)(?P<old>[^\r\n,}#]*[^\s,}#]|)"""
_METADATA = r"""(?i:(?<![\w-])["']?metadata["']?)[ \t]*:[ \t]*"""
_PLACES_TRIED = 4


@dataclass(frozen=True)
class Skill:
    """A parsed `SKILL.md`.

    `fields` is the whole frontmatter, with every scalar as text. `path` is None for a skill that is kept in the
    store. If `allowed_tools` is empty, the skill restricts nothing. `warnings` say where the file departs from the
    specification.
    """

    name: str
    description: str
    allowed_tools: tuple[str, ...]
    body: str = field(repr=False)
    fields: Mapping[str, Any] = field(repr=False)
    content: bytes = field(repr=False)
    path: Path | None = None
    warnings: tuple[str, ...] = field(default=(), repr=False)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The `metadata` mapping of the frontmatter, which is empty if there is none."""
        return found if isinstance(found := self.fields.get("metadata"), dict) else {}

    @property
    def version(self) -> str:
        """The version that the skill states, or "1.0"."""
        stated = self.metadata.get("version") or self.fields.get("version")
        return stated if stated and isinstance(stated, str) else "1.0"

    @property
    def digest(self) -> str:
        """A hash of the content, which tells versions apart whatever version they state."""
        return hashlib.sha256(self.content).hexdigest()[:16]


def parse(content: bytes, folder: str, path: Path | None = None) -> Skill:
    """Return the skill in this content. `folder` is the name of its folder, which is used if it states no name."""
    form, text = decode(content)
    start, end, after = _frontmatter(text)
    warnings = [f"It is saved as {form.describe()}, not plain UTF-8."] if form.bom or form.encoding != "utf-8" else []
    fields = _fields(storable(form.with_lf(text[start:end])), warnings)
    body = storable(form.with_lf(text[after:])).strip()
    name, description = (_as_text(fields.get(key)) for key in ("name", "description"))
    if not (body or description):
        raise InvalidInput("It is empty. Give it a description and instructions.")
    warnings += _spec_warnings(fields, name, description, folder) if after else ["It has no frontmatter."]
    name = name or folder
    if len(name) > 2 * MAX_NAME or not name.isprintable() or re.search(r"[/\\]|^\.*$", name):
        raise InvalidInput(f"{name!r:.80} cannot name a skill. Use lower-case letters, digits and hyphens.")
    description = description or body.partition("\n")[0].lstrip("# ")[:MAX_DESCRIPTION]
    return Skill(
        name, description, _allowed_tools(fields.get("allowed-tools")), body, fields, content, path, tuple(warnings)
    )


def decode(content: bytes) -> tuple[Format, str]:
    """Return the content's format and its text, with line endings unchanged. `Format.encode` reverses this."""
    if len(content) > MAX_SKILL:
        raise InvalidInput(f"It is over {MAX_SKILL // 1024} KiB. Move the details into files beside it.")
    if (form := format_of(content)) is None:
        raise InvalidInput("It is not text. Save it as UTF-8.")
    try:
        return form, form.decode(content)[0]
    except UnicodeError:
        raise InvalidInput(f"It starts as {form.encoding}, but is damaged. Save it as UTF-8.") from None


def is_standard_name(name: str) -> bool:
    """Return whether the specification allows this name."""
    plain = name == unicodedata.normalize("NFKC", name).lower()
    return plain and len(name) <= MAX_NAME and all(word.isalnum() for word in name.split("-"))


def render(name: str, description: str, body: str, metadata: Mapping[str, str] | None = None) -> bytes:
    """Return the content of a new skill, at version 1.0 unless `metadata` says otherwise."""
    if not is_standard_name(name):
        raise InvalidInput(f"{name!r:.80} cannot name a skill. Use up to {MAX_NAME} of a-z, 0-9 and single hyphens.")
    if not 0 < len(description := " ".join(description.split())) <= MAX_DESCRIPTION:
        raise InvalidInput(f"A skill's description has 1 to {MAX_DESCRIPTION:,} characters. Say when to use it.")
    more = [f"  {key}: {_quoted(value)}" for key, value in {"version": "1.0", **(metadata or {})}.items()]
    lines = ["---", f"name: {_quoted(name)}", f"description: {_quoted(description)}", "metadata:", *more, "---", ""]
    return storable("\n".join([*lines, body.strip(), ""])).encode()


def next_version(version: str) -> str:
    """Return the next minor version: 1.3 becomes 1.4, and 2.1.1 becomes 2.2.0."""
    if not (found := re.match(r"(v?[0-9]{1,9})(?:\.([0-9]{1,9}))?(\.[0-9]+)?", version)):
        return "1.1"
    return f"{found[1]}.{int(found[2] or 0) + 1}{'.0' if found[3] else ''}"


def with_version(content: bytes, version: str) -> bytes:
    """Return the content with only its version changed. If it states none, one is added under `metadata`.

    A file may repeat a key or not be YAML at all, so each likely place is tried until the file reads back as it
    should.
    """
    form, text = decode(content)
    start, end, after = _frontmatter(text)
    newline = form.newline
    value = _quoted(version)
    if not after:
        return form.encode(f"---{newline}metadata:{newline}  version: {value}{newline}---{newline}{text}")

    def version_and_rest(head: str) -> tuple[Any, dict[str, Any]]:
        fields = _fields(storable(form.with_lf(head)), [])
        inner = dict(fields.pop("metadata")) if isinstance(fields.get("metadata"), dict) else {}
        stated = inner.pop("version", None), fields.pop("version", None)
        return stated[0] or stated[1], {**fields, "metadata": inner or fields.get("metadata") or None}

    head = text[start:end]
    wanted = version, version_and_rest(head)[1]
    for at, stop, new in _version_edits(head, value, newline):
        if version_and_rest(changed := head[:at] + new + head[stop:]) == wanted:
            return form.encode(text[:start] + changed + text[end:])
    raise InvalidInput('Its version cannot be raised. State it on one line under metadata, as in version: "1.0".')


def _version_edits(head: str, value: str, newline: str) -> Iterator[tuple[int, int, str]]:
    """Yield ways to state a version in this frontmatter, best first, each as a span and its replacement."""

    def last(pattern: str) -> list[re.Match[str]]:
        return list(re.finditer(pattern, head))[::-1][:_PLACES_TRIED]  # of two keys, the later counts

    for each in (*last(_VERSION), *last(_VERSION.replace(r"(?P<gap>[ \t]*)", r"(?P<gap>\s+)"))):
        yield *each.span("old"), value if each["gap"] else f" {value}"
    for each in last(_METADATA + r"(?:#[^\r\n]*)?(?:\r\n|\r|\n)"):
        yield each.end(), each.end(), f"{_indent(head[each.end() :]) or '  '}version: {value}{newline}"
    for each in (*last(_METADATA + r"\{"), *last(r"\A\s*\{")):
        yield each.end(), each.end(), f"version: {value}, "
    yield len(head), len(head), f"{_indent(head)}metadata:{newline}{_indent(head)}  version: {value}{newline}"
    yield len(head), len(head), f"version: {value}{newline}"


def _indent(text: str) -> str:
    """Return the indentation of the first line that is neither blank nor a comment."""
    return found[1] if (found := re.search(r"(?:\A|[\r\n])([ \t]*)[^\s#]", text)) else ""


def body_start(text: str) -> int:
    """Return the offset at which a decoded skill's body starts."""
    return _frontmatter(text)[2]


def _frontmatter(text: str) -> tuple[int, int, int]:
    """Return where the frontmatter's fields start and end, and where the body starts. All are 0 if there is none."""
    if not (opening := _OPENING.match(text)):
        return 0, 0, 0
    closing = _CLOSING.search(text, opening.end())
    if closing is None or closing.start() > MAX_FRONTMATTER:
        raise InvalidInput(f"Its frontmatter is not closed within {MAX_FRONTMATTER // 1024} KiB. End it with ---.")
    return opening.end(), closing.start(), closing.end()


def _fields(text: str, warnings: list[str]) -> dict[str, Any]:
    """Return the frontmatter's fields.

    If the whole is not valid YAML, each field is parsed alone, and one that still fails is taken as plain text.
    """
    found = _yaml(text)
    if found is None or any(not isinstance(found.get(key, ""), str) for key in ("name", "description")):
        found, pieces = {}, _KEY.split(text)
        for key, raw in zip(pieces[1::2], pieces[2::2], strict=True):
            value = (_yaml(f"{key}: {raw}") or {}).get(key)
            if value is None or (key in ("name", "description") and not isinstance(value, str)):
                warnings.append(f"The field {key!r} is not valid YAML. Put its value in quotes.")
                value = " ".join(raw.split())
            found[key] = value
    plain = {key: re.sub(r"^allowed[ _]?tools$", "allowed-tools", key.strip().lower()) for key in found}
    return {key if plain[key] in found else plain[key]: value for key, value in found.items()}


@functools.lru_cache(2000)  # it is slow, and stored skills are parsed for each run
def _yaml(text: str) -> dict[str, Any] | None:
    import yaml

    depth = 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH or isinstance(event, yaml.AliasEvent):  # aliases can multiply without end
                return None
        found = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError):
        return None
    return found if isinstance(found, dict) else None


def _allowed_tools(given: Any) -> tuple[str, ...]:
    """Return the tools in a list, or in a string that separates them by commas or spaces outside brackets."""
    if isinstance(given, list):
        return tuple(filter(None, map(_as_text, given)))
    text = re.sub(r"^\[(.*)\]$|^- ", r"\1", _as_text(given)).replace(" - ", " ")
    pieces = re.findall(r"(?:[^,(]|\([^)]*\)?)+", text)
    pattern = r"[^\s(]+(?: ?\([^)]*\)?)?"
    words = (word for piece in pieces for word in ([piece] if _is_single_tool(piece) else re.findall(pattern, piece)))
    return tuple(filter(None, (word.strip(" '\"\n") for word in words)))


def _is_single_tool(piece: str) -> bool:
    """Return whether this is one tool even if it has a space, as `Server Name/tool` does."""
    return piece.count("/") == 1 and "(" not in piece


def _as_text(value: Any) -> str:
    if not value:
        return ""
    return storable(value if isinstance(value, str) else json.dumps(value)).strip()


def _spec_warnings(fields: Mapping[str, Any], name: str, description: str, folder: str) -> Iterator[str]:
    if not name:
        yield "It has no name, so its folder's is used."
    elif not is_standard_name(name):
        yield f"Its name should be up to {MAX_NAME} lower-case letters, digits and single hyphens."
    elif name != folder:
        yield f"Its name differs from its folder's, {folder!r}."
    if not 0 < len(description) <= MAX_DESCRIPTION:
        yield f"Its description should have 1 to {MAX_DESCRIPTION:,} characters."
    if others := [key for key in fields if key not in _STANDARD]:
        yield f"These fields are outside the specification: {', '.join(others)}."


def _quoted(text: str) -> str:
    """Return the text as a JSON string, which is also valid YAML.

    Any `---` is escaped, because other readers take it for the end of the frontmatter wherever it stands.
    """
    printable = "".join(each if each.isprintable() else " " for each in text)
    return json.dumps(printable, ensure_ascii=False).replace("---", "-\\u002d-").replace("---", "-\\u002d-")
