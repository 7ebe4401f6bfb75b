"""Works out from a provider's refusal what to leave out, so that the request can be sent again. It does no I/O.

Only what a request can do without is conceded. A limit on the output may be lowered but is never removed, and what
the user put in `options` is left alone.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from backstay.core.endpoint import Request
from backstay.core.messages import AssistantMessage, Document, Image
from backstay.models import chat, media, quirks
from backstay.models.concessions import Concessions, File, FileId, SettingPath, files_of
from backstay.models.failures import Fault
from backstay.models.wire import Json, Target

MAX_RESENDS = 16
_MIN_OUTPUT = 256
_MIN_SIDE = 512
_MAX_SINGLE_GUESSES = 4
_MAX_TOOLS = 256
_MAX_SINGLE_TOOLS = 8  # Some providers name one refused tool at a time. After this many, all are simplified.

# The settings that are optional, each with the words that name it. Of two that are named at one place, the first wins.
_OPTIONAL: dict[SettingPath, str] = {
    ("temperature",): r"temperature",
    ("generationConfig", "temperature"): r"temperature",
    ("reasoning", "summary"): r"reasoning.summar\w+|summary",
    ("thinking", "display"): r"thinking[\w.]*\.display|display",
    ("output_config", "effort"): r"(output_config\.)?effort",
    ("generationConfig", "thinkingConfig"): r"thinking\w*|include_?thoughts|budget",
    ("include",): r"include|(reasoning\.)?encrypted.content",
    ("reasoning_effort",): r"reasoning(_?effort)?|thinking|think",
    ("reasoning",): r"reasoning(_?effort)?|effort|thinking",
    ("thinking",): r"thinking|budget_tokens|reasoning",
    ("prompt_cache_key",): r"prompt_cache_key",
    ("cache_control",): r"cache_control|prompt caching",
    ("stream_options",): r"stream_options|include_usage",
}
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
_NAMES_LIMIT = r"max[ _]?(completion|output|new)?[ _]?tokens"
_UNKNOWN_FIELD = (
    r"unsupported|not supported|unrecogni[sz]ed|unknown|unexpected|not permitted|not allowed|extra_forbidden"
)
_TOOL_BY_INDEX = r"(?:function_?declarations|tools)[.\[/](\d{1,5})"
_ABOUT_SCHEMAS = r"schema|grammar|function_?declarations|tools?[.\[/]|parameters\b"
_ABOUT_IMAGES = r"image|vision|multi-?modal|mmproj|pixels"
_ABOUT_PDFS = r"pdf|document|\bfiles?\b|file_(data|id)|input_file|\bpages\b"
_TEXT_ONLY = r"content.{0,40}(must|should) be a (valid )?string|only (supports? )?text|text[ -]only"
_LACKS_THE_KIND = (
    r"(not|n't|no endpoints found that) support|not (a )?(multi-?modal|vision)|not enabled|only supported by"
    r"|unknown variant|missing data required|(inputs?|images|files|type|vision) (is |are )?(not |un)supported"
    r"|at most 0 |invalid value: 'file'"
)
_ABOUT_ONE_FILE = r"format|media.type|mime|corrupt|decod|animat|encrypt|password"
_TOO_MANY = (
    r"too (many|much)|number of (images|files|documents)|(up to|at most|maximum of|more than) \d+ (image|doc|fil)"
)
_TOO_LARGE = r"dimension|pixel|resolution|patches|too (large|big)|exceed|\d ?[MK]i?B"


class Negotiation:
    """The concessions made for one request. `notes` says each in words, by its topic."""

    def __init__(self, target: Target, request: Request, known: Concessions) -> None:
        self.concessions = known
        self.notes: dict[str, str] = {}
        self._target = target
        self._request = request
        self._guesses: dict[str, Iterator[frozenset[FileId]]] = {}  # For each kind of file that a refusal named.
        self._dropped: dict[SettingPath, str] = {}  # Each setting that was dropped, with the refusal that named it.

    def concede(self, fault: Fault, settings: Json) -> bool:
        """Concede what the refusal of a request with these settings calls for. Return False if nothing would help."""
        if fault.is_rate_limit:
            return self._fit_rate_limit(fault, settings)
        if not fault.blames_request:
            return False
        if fault.code == 413 or fault.says("request_too_large"):
            return self._send_fewer_bytes(fault)
        if fault.is_overflow:
            return False
        self._restore_settings(fault)
        return (
            self._change_reasoning_field(fault)
            or self._simplify_named_tool(fault)
            or self._drop_setting(fault, settings)
            or self._change_output_limit(fault, settings)
            or self._simplify_all_tools(fault)
            or self._omit_files(fault)
        )

    def concede_once(self, fault: Fault, settings: Json) -> bool:
        """Concede for a refusal that may have been charged. Each try costs, so no file is singled out by guessing."""
        if not fault.blames_request or fault.is_overflow or fault.is_rate_limit:
            return False
        if fault.says(f"{_ABOUT_IMAGES}|pdf") and (files := self._files()):
            return self._omit(frozenset(self._newest(files) or files))
        return fault.status is None and self._drop_setting(fault, settings)

    def _make(self, topic: str, note: str, **changes: Any) -> bool:
        changed = replace(self.concessions, **changes)
        if changed == self.concessions:
            return False
        self.concessions, self.notes[topic] = changed, note
        return True

    def _drop_setting(self, fault: Fault, settings: Json) -> bool:
        words = f"{fault.fields.get('param') or ''} {fault.message[:4000]}"
        named = {
            path: found.start()
            for path, pattern in _OPTIONAL.items()
            if path not in self._dropped
            and _holds(settings, path)
            and (found := re.search(rf"\b({pattern})\b", words, re.I))
        }
        path = min(named, key=named.__getitem__, default=None)
        if path is None or _holds(self._target.model.options, path):
            return False
        name, self._dropped[path] = ".".join(path), fault.message
        return self._make(name, f"{name} is left out", settings=self.concessions.settings | {path})

    def _restore_settings(self, fault: Fault) -> None:
        """Put back a setting whose removal changed nothing, so that it is not remembered along with the real cause."""
        for path, message in self._dropped.items():
            if message == fault.message and (name := ".".join(path)) in self.notes:
                del self.notes[name]
                self.concessions = replace(self.concessions, settings=self.concessions.settings - {path})

    def _change_reasoning_field(self, fault: Fault) -> bool:
        if not fault.says(r"reasoning_content") or "reasoning" in self.notes:
            return False
        is_wanted = fault.says(r"missing|must be passed|required")
        note = f"earlier turns are sent {'with' if is_wanted else 'without'} reasoning_content"
        return self._make("reasoning", note, sends_reasoning=is_wanted)

    def _change_output_limit(self, fault: Fault, settings: Json) -> bool:
        name, sent = _output_limit(settings)
        if not (sent and (fault.says(_NAMES_LIMIT) or fault.fields.get("param") == name)):
            return False
        if allowed := [number for number in _numbers(fault.message) if _MIN_OUTPUT <= number < sent]:
            most = max(allowed) - 1 if fault.says(r"exclusive") else max(allowed)
            return self._make("limit", f"replies are limited to {most:,} tokens", output_limit=most)
        other = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}.get(name)
        if not (other and fault.says(_UNKNOWN_FIELD)) or "field" in self.notes or name in self._target.model.options:
            return False
        is_chat = self._target.provider.wire is chat
        return is_chat and self._make("field", f"the output limit is sent as {other}", limit_field=other)

    def _fit_rate_limit(self, fault: Fault, settings: Json) -> bool:
        """Lower an output limit that, with the prompt, is more than the account may use in a whole minute."""
        _, sent = _output_limit(settings)
        found = re.search(r"Limit:? (\d[\d,]{0,14}).{0,40}?Requested:? ~?(\d[\d,]{0,14})", fault.message[:4000], re.I)
        if not (sent and found and fault.says(r"tokens per min|TPM")):
            return False
        allowed, requested = (int(number.replace(",", "")) for number in found.groups())
        room = allowed - max(0, requested - sent)
        if requested <= allowed or room < _MIN_OUTPUT:
            return False
        # Half of a minute's tokens leaves the other half for prompts, and for the next step.
        most = max(allowed // 2, _MIN_OUTPUT)
        return self._make("limit", f"replies are limited to {most:,} tokens", output_limit=most, output_room=room)

    def _simplify_named_tool(self, fault: Fault) -> bool:
        made = self.concessions
        if self._target.model.tools == "text" or not fault.says(f"{_ABOUT_SCHEMAS}|invalid.function"):
            return False
        sent = [spec for spec in self._request.tools if spec not in made.dropped_tools]
        quoted = re.findall(r"(?:function|tool)\W{1,3}([\w-]+)", fault.message[:4000], re.I)
        places = re.findall(_TOOL_BY_INDEX, f"{fault.fields.get('param') or ''} {fault.message[:4000]}", re.I)
        if fault.says(r"function_?declarations"):  # Gemini's one `tools[0]` holds them all.
            places = re.findall(r"declarations[.\[](\d{1,5})", fault.message[:4000], re.I)
        named = [spec for at, spec in enumerate(sent) if (str(at) in places if places else spec.name in quoted)]
        names = ", ".join(spec.name for spec in named)
        if named and len(self.notes) >= _MAX_SINGLE_TOOLS and self._simplify_all_tools(fault):
            return True
        if fresh := [spec for spec in named if spec not in made.plain_tools]:
            plain = (*made.plain_tools, *fresh)[-_MAX_TOOLS:]
            return self._make(f"tool {names}", f"the schema of {names} is sent as text", plain_tools=plain)
        if not named or len(named) == len(sent):  # With no tool left, the model could only pretend.
            return False
        dropped = (*made.dropped_tools, *named)[-_MAX_TOOLS:]
        return self._make(f"tool {names}", f"{names} is not offered", dropped_tools=dropped)

    def _simplify_all_tools(self, fault: Fault) -> bool:
        if self._target.model.tools == "text" or not fault.says(r"schema|grammar") or fault.says(r"response_?format"):
            return False
        fresh = [spec for spec in self._request.tools if spec not in self.concessions.plain_tools]
        plain = (*self.concessions.plain_tools[-_MAX_TOOLS:], *fresh)
        return bool(fresh) and self._make("tools", "the tools' schemas are sent as text", plain_tools=plain)

    def _files(self) -> dict[FileId, File]:
        """Return the files that are still being sent, oldest first."""
        made, target = self.concessions, self._target
        takes = {
            Image: made.takes_images and quirks.takes_images(target.name),
            Document: made.takes_pdf and target.provider.pdf is not None,
        }
        return {
            key: file for key, file in files_of(self._request.messages) if takes[type(file)] and key not in made.files
        }

    def _newest(self, files: Mapping[FileId, File]) -> list[FileId]:
        """Return those of the files that came after the model's last turn."""
        messages = self._request.messages
        start = max((at for at, each in enumerate(messages) if isinstance(each, AssistantMessage)), default=0)
        return [key for key, _ in files_of(messages[start:]) if key in files]

    def _omit_files(self, fault: Fault) -> bool:
        files = dict(files_of(self._request.messages))
        kinds = {type(file) for file in files.values()}
        kind: type[File] | None = None
        if Image in kinds and fault.says(_ABOUT_IMAGES):
            kind = Image
        elif Document in kinds and fault.says(_ABOUT_PDFS):
            kind = Document
        files = {key: file for key, file in self._files().items() if kind in (None, type(file))}
        if files and self._fit_limit_on_files(fault, files, kind):
            return True
        topic = kind.__name__ if kind else "file"
        if topic not in self._guesses:
            self._guesses[topic] = self._guess(self.concessions.files, files, is_named=kind is not None)
        guess = next(self._guesses[topic], None)
        return guess is not None and self._make("omitted", "a file is replaced by a note", files=guess)

    def _fit_limit_on_files(self, fault: Fault, files: Mapping[FileId, File], kind: type[File] | None) -> bool:
        """Concede to a refusal that is about all the files of a kind, and not about one of them."""
        if fault.says(_TEXT_ONLY):
            return self._make("files", "files are sent as notes or text", takes_images=False, takes_pdf=False)
        if kind and fault.says(_LACKS_THE_KIND) and not fault.says(_ABOUT_ONE_FILE):
            if kind is Image:
                return self._make("images", "images are replaced by a note", takes_images=False)
            return self._make("pdfs", "only the text of a PDF is sent", takes_pdf=False)
        if kind and fault.says(_TOO_MANY):
            allowed = max((number for number in _numbers(fault.message) if number < len(files)), default=None)
            return self._omit_oldest(files, keep=allowed)
        return kind is Image and fault.says(_TOO_LARGE) and self._shrink_images(fault)

    def _send_fewer_bytes(self, fault: Fault) -> bool:
        """Omit earlier files first. The newest are what the model is to look at now, so they are scaled if possible."""
        files = self._files()
        newest = self._newest(files)
        if len(newest) < len(files):
            return self._omit(frozenset(list(files)[: len(files) - max(len(files) // 2, len(newest))]))
        has_images = any(isinstance(file, Image) for file in files.values())
        return (has_images and self._shrink_images(fault)) or self._omit_oldest(files, keep=None)

    def _guess(
        self, omitted: frozenset[FileId], files: Mapping[FileId, File], *, is_named: bool
    ) -> Iterator[frozenset[FileId]]:
        """Yield sets of files to omit, the smallest first, since a refusal seldom says which file it means."""
        broken = [key for key, file in files.items() if isinstance(file, Image) and not media.is_readable(file)]
        newest = self._newest(files)
        singles = [[key] for key in list(files)[::-1][:_MAX_SINGLE_GUESSES]] if is_named else []
        older = [key for key in files if key not in newest] if is_named else []
        guesses = (frozenset(keys) for keys in (broken, *singles, newest, older, files) if keys)
        return (omitted | guess for guess in dict.fromkeys(guesses))

    def _shrink_images(self, fault: Fault) -> bool:
        side = self.concessions.image_side or quirks.image_limits(self._target).side
        stated = [number for number in _numbers(fault.message) if _MIN_SIDE <= number < side]
        side = max(stated, default=side // 2)
        return side >= _MIN_SIDE and self._make("side", f"images are scaled to {side} pixels", image_side=side)

    def _omit_oldest(self, files: Mapping[FileId, File], keep: int | None) -> bool:
        """Omit more of the oldest files than is needed, so that the next steps fit too and find their cache."""
        keep = len(files) // 2 if keep is None else min(keep, max((keep + 1) // 2, len(self._newest(files))))
        return self._omit(frozenset(list(files)[: len(files) - keep]))

    def _omit(self, files: frozenset[FileId]) -> bool:
        return self._make("omitted", "files are replaced by notes", files=self.concessions.files | files)


def _holds(body: Mapping[str, Any], path: SettingPath) -> bool:
    inner = body.get(path[0])
    return inner is not None and (len(path) == 1 or (isinstance(inner, Mapping) and _holds(inner, path[1:])))


def _output_limit(settings: Json) -> tuple[str, int]:
    """Return the name and the value of the output limit that was sent, or 0 for its value if none was."""
    fields = settings | settings.get("generationConfig", {})
    return next(((name, fields[name]) for name in _LIMIT_FIELDS if isinstance(fields.get(name), int)), ("", 0))


def _numbers(message: str) -> list[int]:
    """Return the whole numbers that stand alone in a message, and not those in a path, a name or a date."""
    found = re.findall(r"(?<![\w.-])(?:\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?![\w-]|\.\w|\]\.)", message[:4000])
    return [int(number.replace(",", "")) for number in found]
