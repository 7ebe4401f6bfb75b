"""Makes text safe to show: without secrets, of bounded length, and harmless to a terminal.

One scanner serves whole texts and streams. It looks for cues, which are fixed strings such as `passw` or `://`, and
reads a bounded distance around each. A read that meets the end of an unfinished stream decides nothing, and is tried
again when there is more. So the result cannot depend on where a stream is split.
"""

import binascii
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import Any, Literal, TypeAlias
from urllib.parse import quote

from backstay.core.secret_lookalikes import PLACEHOLDER, is_code, is_harmless, is_member, is_variable
from backstay.core.secret_shapes import KEY_CUES, key_pattern, looks_random, path_tokens, regex

REDACTED = "[redacted]"
MAX_SECRET = 16_384
MIN_VARIABLE = 8

_Span: TypeAlias = tuple[int, int]
_LOOKBEHIND = 96  # No decision looks further back from its cue.

_NAME_CUES = ("pass", "pwd", "secret", "token", "key", "credential", "auth", "cookie", "sig")
_URL_CUES = ("://", ":\\/\\/")
_PATH_CUES = ("url: /", "/hook", "/webhook", "/services/t")  # HTTP clients and servers quote a path without its host
_TELEGRAM_CUES = (":aa", "%3aaa")
_QUERY_CUES = ("code=", "appid=")
_LOGIN_CUES = ("-u ", "--user ")
_CUES = frozenset((*_NAME_CUES, *KEY_CUES, *_URL_CUES, *_PATH_CUES, *_TELEGRAM_CUES, *_QUERY_CUES, *_LOGIN_CUES)) | {
    "bearer ",
    "basic ",
    "-----begin ",
}
# A key's prefix counts only at the start of a word, which may follow an escape, so a stream holds back no other.
_MAY_START_WORD = r"(?:(?<![a-z0-9])|(?<=\\[nrt])|(?<=%..)|(?<=[\[\d;]m))"
# Names are judged in snake case, by how they end. A strong name hides any literal, a weak one only what looks random.
_SUFFIX = r"(?:_?\d{1,2}|_(?:base|value|string|b64|prod|production|staging|dev|test|live|old|new))?$"
_STRONG = (
    r"(?:pass_?(?:word|wd|phrase)|_pwd|(?:db|smtp|mail|admin|user|redis|mysql|ssh)_?pass|secret|token|credentials?"
    r"|authorization|cookie|(?:api|access|secret|private|signing|encryption|master|account|subscription|auth)_?key)"
)
_WEAK = r"(?:^|_)(?:pwd|pass|auth|sig|signature|key)"
_HARMLESS = (
    r"(?:^|_)(?:next|prev|page|pagination|continuation|sync|cancel|cancellation|start|stop|end|first|last|max|per"
    r"|bos|eos|pad|unk|sep|cls|mask|idempotency)_?token$|^(?:is|has|use|no|allow|requires?)_[a-z]+$"
    r"|(?:^|_)(?:idempotency|public|publishable|primary|foreign|sort|partition|cache|object|gpg|row)_key$"
)
_EXPRESSION = r"(?:[A-Za-z_]+\d{,3}\.)*[A-Za-z_]*(?:\d\d[a-z]*)?[(\[{]|--|<\w|\$[A-Z_]{2}"
_TYPE = r"str|string|bytes|int|bool|boolean|number|any|object|text|(?:[A-Z][a-z]+)+|[A-Z]+_[A-Z_]+"
_PROSE = (
    r"is|are|was|to|for|and|or|if|in|on|as|with|of|the|flags?|options?|arguments?|parameters?|when|instead|must|can"
)
_SCHEME = r"(?i)(?:bearer|basic|token|bot|key|api-?key|digest|negotiate|ntlm|oauth|aws4\S+) "
# Scripts that are written without spaces end a value, so that the sentence after it is not taken too.
_WORD = r"""[^\s"'`\\\u2e80-\U0010ffff"""


def redact(text: str) -> str:
    """Replace each secret with `[redacted]`."""
    spans = _spans(text)
    return _masked(text, spans, 0, len(text))[0] if spans else text


def redact_value(value: Any) -> Any:
    """Return a redacted copy of JSON-like data. Strings and numbers under a sensitive key are replaced."""
    top: list[Any] = []
    stack: list[tuple[Any, Iterator[tuple[Any, Any]], list[Any], bool]] = [(None, enumerate([value]), top, False)]
    entered: set[int] = set()
    while stack:
        source, items, copies, secret = stack[-1]
        for key, item in items:
            kind = _sensitivity(key) if isinstance(key, str) and len(key) <= _LOOKBEHIND else None
            hidden = secret or kind == "strong" or (kind == "weak" and isinstance(item, str) and _is_key(key, item))
            if hidden and isinstance(item, str) and not item.startswith("$"):  # data has no variables
                hidden = not is_harmless(str(key), item)
            if not isinstance(item, dict | list | tuple):
                copies.append(_leaf(item, hidden))
            elif id(item) in entered:
                copies.append("[circular]")
            else:
                entered.add(id(item))
                stack.append((item, iter(item.items()) if isinstance(item, dict) else enumerate(item), [], hidden))
                break
        else:
            stack.pop()
            entered.discard(id(source))
            if isinstance(source, dict):
                keys = (redact(key) if isinstance(key, str) else key for key in source)
                stack[-1][2].append(dict(zip(keys, copies, strict=True)))
            elif stack:
                stack[-1][2].append(tuple(copies) if isinstance(source, tuple) else copies)
    return top[0]


def _leaf(value: object, hidden: bool) -> object:
    if hidden and not isinstance(value, bool) and value not in (None, ""):
        return REDACTED
    return redact(value) if isinstance(value, str) else value


class StreamRedactor:
    """Redacts text that comes in chunks. The outputs, joined, equal `redact` of the whole.

    Only what may yet turn out to be a secret is held back: in prose, at most a word or two, and never over 20,000
    characters.
    """

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._text = ""
        self._spans: list[_Span] = []
        self._shown = self._cues_at = self._values_at = self._wait = 0

    def feed(self, chunk: str) -> str:
        """Add a chunk, and return the redacted text that is now safe to show."""
        self._text += chunk
        self._wait -= len(chunk)
        return "" if self._wait > 0 else self._release(final=False)

    def flush(self) -> str:
        """Return the text that was held back, redacted. The next chunk begins a new text."""
        rest = self._release(final=True)
        self._reset()
        return rest

    def _release(self, final: bool) -> str:
        text = self._text
        cued, cues_at = _Scanner(text, final).scan(self._cues_at)
        known, values_at = _variable_spans(text, self._values_at, final)
        spans = sorted(self._spans + cued + known)
        settled = min(cues_at, values_at)
        out, shown = _masked(text, spans, self._shown, settled)
        cut = max(0, settled - _LOOKBEHIND)
        self._text = text[cut:]
        self._spans = [(start - cut, end - cut) for start, end in spans if start >= settled]
        self._shown = shown - cut
        self._cues_at = cues_at - cut
        self._values_at = values_at - cut
        # Reading a long secret again for every small chunk would take quadratic time.
        held = len(text) - settled
        self._wait = held // 8 if held > 256 else 0
        return out


def clip(text: str, limit: int = 4000) -> str:
    """Shorten a text to `limit` characters, keeping its start and end and saying how much was left out.

    The result is longer only if that note alone does not fit.
    """
    return text if len(text) <= limit else _abridged(text, text, len(text), limit)


def excerpt(text: str, limit: int = 4000) -> str:
    """Redact a text and then clip it. The middle of a long text is not scanned, and is counted unredacted."""
    margin = MAX_SECRET + 2048
    reach = max(limit, 0) + margin
    if len(text) <= 2 * reach:
        return clip(redact(text), limit)
    start, end = text[:reach], text[-reach:]
    head, _ = _masked(start, _spans(start), 0, reach - margin)
    spans = [(max(first, margin), last) for first, last in _spans(end) if last > margin]
    tail, _ = _masked(end, spans, margin, reach)
    return _abridged(head, tail, len(text) - 2 * (reach - margin) + len(head) + len(tail), limit)


def _abridged(head: str, tail: str, length: int, limit: int) -> str:
    note = "\n[... {:,} characters left out ...]\n"
    room = max(0, limit - len(note.format(length)))
    head, tail = head[: room - room // 2], tail[max(0, len(tail) - room // 2) :]
    return head + note.format(length - len(head) - len(tail)) + tail


def printable(text: str) -> str:
    """Return the text for a terminal, with control characters and bidi overrides escaped. Newlines and tabs stay."""
    unsafe = regex(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
    return unsafe.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def _spans(text: str) -> list[_Span]:
    return sorted(_Scanner(text, final=True).scan(0)[0] + _variable_spans(text, 0, final=True)[0])


def _masked(text: str, spans: list[_Span], at: int, stop: int) -> tuple[str, int]:
    """Return the text from `at` to `stop` with the spans masked, and the position reached.

    Spans that overlap get a single mark.
    """
    out = []
    for start, end in spans:
        if start >= stop:
            break
        if start >= at:
            out += [text[at:start], REDACTED]
        at = max(at, end)
    return "".join(out) + text[at:stop], max(at, stop)


@lru_cache(maxsize=2048)
def _sensitivity(name: str) -> Literal["strong", "weak"] | None:
    """Return how strongly a name suggests that its value is a secret, or None if it does not."""
    snake = regex(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]").sub("_", name).lower()
    if regex(_HARMLESS).search(snake):
        return None
    if regex(_STRONG + _SUFFIX).search(snake):
        return "strong"
    return "weak" if regex(_WEAK + _SUFFIX).search(snake) else None


def _is_key(name: str, value: str) -> bool:
    """Return whether a value under a weak name is a secret. Most things called a key or a signature are not."""
    if regex("key|sig").search(name.lower()):
        return name.isupper() and "_" in name and len(value) >= 16 and _is_mixed(value)
    return _is_mixed(value) and not value.startswith(("/", "http://", "https://"))


def _is_mixed(value: str) -> bool:
    """Return whether a value is unlike a word, a number or an identifier."""
    if len(value) < 6 or " " in value or not regex("[A-Za-z]").search(value):
        return False
    return bool(regex(r"\d|[!@#$%^&*+]\w").search(value)) or len(regex("[a-z][A-Z]").findall(value)) > 4


_variables: tuple[dict[Any, Any], tuple[str, ...]] = ({}, ())


def _secret_values() -> tuple[str, ...]:
    """Return the values of the secret environment variables, also as JSON and URLs spell them."""
    global _variables
    # Comparing the undecoded variables is far quicker than reading them.
    raw = getattr(os.environ, "_data", os.environ)
    if raw != _variables[0]:
        seen, forms = dict(raw), set()
        for name, given in seen.items():
            name, value = os.fsdecode(name), os.fsdecode(given).strip()[:MAX_SECRET]
            kind = _sensitivity(name.upper())
            # A password such as "postgres" is also a word, and some of these variables name a file.
            if not kind or len(value) < MIN_VARIABLE or regex("[a-z]{,11}").fullmatch(value):
                continue
            if os.path.isabs(value) and os.path.exists(value):
                continue
            if kind == "strong" or _is_key(name.upper(), value):
                forms |= {value, json.dumps(value)[1:-1], quote(value, safe="", errors="replace")}
        _variables = (seen, tuple({form[:MAX_SECRET] for form in forms}))
    return _variables[1]


def _variable_spans(text: str, at: int, final: bool) -> tuple[list[_Span], int]:
    """Return the spans of the secret variables' values, and the position from which one may be incomplete."""
    spans, settled = [], len(text)
    values = _secret_values()
    for value in () if final else values:
        start = text.find(value[0], max(at, len(text) - len(value) + 1), settled)
        while start >= 0 and not value.startswith(text[start:]):
            start = text.find(value[0], start + 1, settled)
        settled = start if start >= 0 else settled
    for value in values:
        start = text.find(value, at)
        while 0 <= start < settled:
            spans.append((start, start + len(value)))
            start = text.find(value, start + 1)
    return spans, settled


@cache
def _cue_patterns() -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Return one pattern that finds a cue, and one that finds the start of a cue at the end of the text."""
    prefixes = {cue for cue in KEY_CUES if cue[:-1] not in _NAME_CUES}
    begun = rf"(?:{_start_of(_CUES - prefixes)}|{_MAY_START_WORD}{_start_of(prefixes)})\Z"
    return re.compile(_any_of(sorted(_CUES)).encode()), re.compile(begun.encode())


def _start_of(cues: Iterable[str]) -> str:
    return _any_of(sorted({cue[:length] for cue in cues for length in range(1, len(cue))}))


def _any_of(strings: list[str]) -> str:
    """Return a pattern for the longest of some sorted strings. It is a tree, so more of them do not slow a search."""
    branches = [
        re.escape(first) + _any_of([string[1:] for string in group])
        for first, group in itertools.groupby(filter(None, strings), key=lambda string: string[0])
    ]
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)})" + ("?" if "" in strings else "")


class _NeedsMoreText(Exception):
    """The scanner cannot decide yet, because what follows in the stream could change the answer."""


class _Scanner:
    """Finds secrets in a text. `final` says that no more text will follow.

    Each method for one form of secret returns the secret's span, or None if there is no secret there.
    """

    def __init__(self, text: str, final: bool) -> None:
        self.text, self.final = text, final

    def scan(self, at: int) -> tuple[list[_Span], int]:
        """Return the spans of the secrets cued from `at` on, and the position at which to resume with more text."""
        whole, begun = _cue_patterns()
        lower = self.text.encode("ascii", "replace").lower()
        unfinished = None if self.final else begun.search(lower, max(at, len(lower) - 12))
        stop = unfinished.start() if unfinished else len(lower)
        spans: list[_Span] = []
        while (cue := whole.search(lower, at)) and cue.start() < stop:
            try:
                word = cue[0].decode()
                span = self.secret(word, cue.start(), cue.end())
                if word in _URL_CUES:
                    spans += self.path(cue.end())
                elif word in _PATH_CUES:
                    spans += self.path(cue.start() + word.index("/"))
            except _NeedsMoreText:
                return spans, cue.start()
            if span:
                spans.append(span)
            at = span[1] if span else cue.start() + 1
        return spans, max(at, stop)

    def read(self, pattern: str, at: int, most: int = 128) -> re.Match[str]:
        """Match a pattern at a position, and raise _NeedsMoreText if the match reaches the end of an open stream.

        The pattern must match any text, and look at no more than one character beyond what it takes.
        """
        found = regex(pattern).match(self.text, at, at + most)
        assert found
        if found.end() == len(self.text) and not self.final:
            raise _NeedsMoreText
        return found

    def before(self, at: int) -> str:
        return self.text[max(0, at - _LOOKBEHIND) : at]

    def secret(self, cue: str, start: int, end: int) -> _Span | None:
        if cue in _NAME_CUES:
            return self.named(start, end)
        if cue in _URL_CUES:
            return self.url(end)
        if cue in _PATH_CUES:
            return None
        if cue in _TELEGRAM_CUES:
            return self.bot_token(start, end - 2)
        if cue in _QUERY_CUES:
            return self.query_token(start, end)
        if cue in _LOGIN_CUES:
            return self.login(start, end)
        if cue[0] == "-":
            return self.private_key(start, end)
        before = self.text[max(0, start - 8) : start]
        in_word = before[-1:].isascii() and before[-1:].isalnum()
        starts_word = not in_word or regex(r"(\\[nrt]|%\w\w|\[[\d;]*m)$").search(before)
        if cue not in KEY_CUES:
            return self.credential(cue, end) if starts_word else None
        span = self.prefixed_key(cue, start) if starts_word else None
        if span is None and cue[:-1] in _NAME_CUES:  # `secret_` may start a key, or a name
            return self.named(start, end - 1)
        return span

    def prefixed_key(self, cue: str, start: int) -> _Span | None:
        """Find a key that starts with its issuer's prefix."""
        if (pattern := key_pattern(cue, self.read(r"(?a)[\w./-]*", start, 512)[0])) is None:
            return None
        return start, start + len(self.read(pattern, start, MAX_SECRET)[0].rstrip("."))

    def path(self, at: int) -> list[_Span]:
        address = self.read(r"""[^\s"'`<>?#()\[\]{}|,;\u2e80-\U0010ffff]*""", at, 1024)[0]
        return [(at + start, at + end) for start, end in path_tokens(address)]

    def bot_token(self, start: int, at: int) -> _Span | None:
        """Find a Telegram bot token, which follows the number of the bot."""
        if not regex(r"\d{6}").fullmatch(self.before(start)[-6:]):
            return None
        token = self.read(r"(?a)[\w-]*", at)
        return token.span() if len(token[0]) >= 32 else None

    def query_token(self, start: int, at: int) -> _Span | None:
        if not self.before(start).endswith(("?", "&", "&amp;")):
            return None
        token = self.read(r"(?a)[\w.~%/+=-]*", at, 2048)
        return token.span() if len(token[0]) >= 20 and looks_random(token[0]) else None

    def login(self, start: int, at: int) -> _Span | None:
        """Find the password in `curl -u name:password`."""
        if not regex(r"\bcurl\b[^|;&]*\s$").search(self.before(start)):
            return None
        login = self.read(r"""\\*["']?""" + _WORD + "]*", at, 512)
        password = login[0].partition(":")[2]
        return None if regex(PLACEHOLDER).fullmatch(password) else (login.end() - len(password), login.end())

    def credential(self, scheme: str, at: int) -> _Span | None:
        """Find the credential that follows `Bearer` or `Basic`."""
        letters = r"(?a)[\w.~+/=|:-]*"
        head = self.read(letters, at)[0].rstrip(".:")
        if scheme == "basic ":
            try:
                login = binascii.a2b_base64(head + "==")
            except binascii.Error:
                return None
            if not regex(r"[!-~]+:[ -~]*").fullmatch(login.decode("latin-1")) or len(head) % 4 or len(head) < 8:
                return None
        elif not _is_mixed(head) and len(head) < 24:
            return None
        return at, at + len(self.read(letters, at, MAX_SECRET)[0].rstrip(".:"))

    def url(self, at: int) -> _Span | None:
        login = self.read(_WORD + "/<>]*", at, 2048)[0].rpartition("@")[0]
        user, colon, password = login.partition(":")
        if regex("[?#,]").search(user):
            return None
        if len(user) >= 20 and _is_mixed(user) and "@" not in user:
            return at, at + len(login)
        return (at + len(user) + 1, at + len(login)) if colon and not regex(PLACEHOLDER).fullmatch(password) else None

    def private_key(self, start: int, at: int) -> _Span | None:
        label = self.read(r"[A-Z0-9 ]*-{0,5}", at, 48)
        if not label[0].endswith(("PRIVATE KEY-----", "PRIVATE KEY BLOCK-----")):
            return None
        at, footer = label.end(), f"-----END {label[0]}"
        if not regex(r"\r?\n|\\+[rn]|.*?[A-Za-z0-9+/]{32}").match(self.read(r"(?s).*", at, 96)[0]):
            return None
        end = self.text.find(footer, at, at + MAX_SECRET)
        return start, end + len(footer) if end >= 0 else self.read(r"(?s).*", at, MAX_SECRET).end()

    def named(self, start: int, end: int) -> _Span | None:
        """Find the value given to a sensitive name in a document, a header, a query, a command or a program."""
        lead = self.read(r"""(?a)([\w-]*)(\\*["']?\]?)([ \t]*)([:=>]*)([ \t]*)""", end)
        rest, closed, gap, sign, space = lead.groups()
        if sign not in (":", "=", ":=", "=>", ">") and (sign or not gap or closed):
            return None
        before = self.before(start)
        context = before.rstrip("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-")
        name = before[len(context) :] + self.text[start:end] + rest
        if context.endswith("\\") and name[0] in "nrt":
            context, name = "\n", name[1:]
        flag = name.startswith("--")
        query = context.endswith(("?", "&", "&amp;")) and not gap
        at = lead.end()
        if not (sign or flag):
            return self.stated_password(at) if name.lower() in ("password", "passphrase") else None
        if not (kind := _sensitivity(name)):
            return None
        if sign == ">":
            return self.element(name, at) if kind == "strong" and context.endswith("<") and not gap else None
        annotation = self.read(r"[a-z]* ?=? ?", at, 10)
        if sign == ":" and regex(r"(?:str|string|bytes) ?= ?").fullmatch(annotation[0]):
            at, sign, gap = annotation.end(), "=", " "
        opening = self.read(r"""[\[b]?(\\*)(["']?)""", at, 10)
        if opening[2]:
            span = self.quoted(opening, named_in_quotes=bool(closed))
            return span if span and _is_secret_string(name, self.text[span[0] : span[1]]) else None
        if regex("(?i)(?:authorization|cookie)$").search(name) and sign == ":" and (span := self.header(name, at)):
            return span
        # In these places a bare word cannot be a variable or a type.
        literal = query or flag or (sign == "=" and not gap and not space and name.isupper())
        if query:
            letters = _WORD + "&#<>)]*"
        elif literal:
            letters = _WORD + "]*"
        else:
            letters = _WORD + ",;<>]*"
        value = self.read(letters, at)[0]
        if sign == ":" and value in ("|", "|-", ">-") and kind == "strong":
            return self.block(at + len(value))
        if is_harmless(name, value) or regex(_EXPRESSION).match(value) or (not literal and is_code(value)):
            return None
        if literal and is_member(value) and _sensitivity(value.rstrip(",)").rpartition(".")[2]) and not query:
            return None  # as in `connect(API_KEY=settings.API_KEY)`
        if kind == "weak":
            secret = _is_key(name, value) or (query and len(value) >= 20 and _is_mixed(value))
        elif literal:
            secret = bool(sign) or _is_mixed(value) or not regex(rf"(?:[A-Z_]+|{_PROSE})\W*").fullmatch(value)
        else:
            after = self.text[at + len(value) : at + len(value) + 1]
            alone = after in ("", "\r", "\n", "\\") and not context.rpartition("\n")[2].strip(" \t-")
            tight = sign == "=" and not gap and not space and after != "," and not value.endswith(")")
            secret = _is_literal(name, value.rstrip(".:)]}"), tight or (sign == ":" and alone))
        if not secret or (not literal and is_variable(value) and self.continues_as_code(at + len(value), bool(closed))):
            return None
        value = self.read(letters, at, MAX_SECRET)[0]
        return at, at + len(value if literal else value.rstrip(".:)]}"))

    def continues_as_code(self, at: int, named_in_quotes: bool) -> bool:
        """Return whether what follows a bare word shows that it is in a program, and not in a settings file."""
        following = self.read(r"\s*[a-z]{0,4}", at, 64)
        after = self.text[following.end() : following.end() + 1]
        if following[0] in (" if", " or", " else"):
            return after == " "
        closes = not following[0].strip() and after in ("}", ")")
        return closes or (not following[0] and (named_in_quotes or (after == ";" and " = " in self.before(at))))

    def stated_password(self, at: int) -> _Span | None:
        """Find a password that is stated in prose, as in "my password is hunter2"."""
        verb = self.read(r"i?s?:? ?", at)
        if verb[0] not in ("is ", "is: "):
            return None
        word = self.read(_WORD + "]*", verb.end())[0].rstrip(".,;:)")
        is_term = regex(r"(?i)(?:base|sha|utf|md|argon|pbkdf|rot)-?\d|\d+-|[(*<{$]").match(word)
        return (verb.end(), verb.end() + len(word)) if _is_mixed(word) and not is_term else None

    def element(self, name: str, at: int) -> _Span | None:
        """Find the text of `<password>...</password>`."""
        content = self.read(r"[^<\s]*", at, 2048)
        if self.read(r"<?/?", content.end())[0] != "</" or is_harmless(name, content[0]):
            return None
        return content.span()

    def quoted(self, opening: re.Match[str], named_in_quotes: bool) -> _Span | None:
        """Find the contents of a quoted string.

        Each time that JSON is put inside a string, its quotes go from n backslashes to 2n + 1.
        """
        depth, mark, at = len(opening[1]), opening[2], opening.end()
        if depth not in (0, 1, 3, 7):
            return None
        if not depth and self.read(f"{mark}*", at, 3)[0] == mark * 2:
            at += 2
        plain, inner = rf"[^{mark}\\\r\n]", 2 * depth + 1
        body = rf"(?:{plain}++|\\{{{inner + 1}}}|\\{{{inner}}}{mark}|\\{{1,{inner}}}{plain})*+"
        found = self.read(body, at, MAX_SECRET)
        self.read(r"\\*", found.end(), 17)
        # In `input("Password: ")` the quote closes a string.
        closes = not named_in_quotes and regex(r"\s|[,;)\]}]+(?:\s|$|[.:,])|\.\w+\(|\+\w").match(found[0])
        return None if closes else found.span()

    def header(self, name: str, at: int) -> _Span | None:
        first = self.read(r"(?a)[\w.-]*[ =]?", at, 64)
        if name.lower().endswith("cookie"):
            if not first[0].endswith("="):
                return None
            return self.read(r"""(?:="(?=\w|\Z)(?:\\.?|[^"\r\n])*+"?|[^\r\n"'\\])*+""", at, MAX_SECRET).span()
        if not regex(_SCHEME).match(first[0]):
            return None
        word = self.read(_WORD + "]*", first.end())[0]
        if regex(PLACEHOLDER).fullmatch(word) or word.startswith("<"):
            return None
        listed = first[0].lower().startswith(("digest", "oauth", "aws4"))
        return self.read(r"[^\r\n'\\]*" if listed else _WORD + "]*", first.end(), MAX_SECRET).span()

    def block(self, at: int) -> _Span | None:
        """Find a YAML block, which is the lines that are indented like its first."""
        first = self.read(r"\r?\n?( *)", at)
        if not first[1] or "\n" not in first[0]:
            return None
        end, stop = first.end(), at + MAX_SECRET
        while True:
            end = self.read(r"[^\r\n]*", end, stop - end).end()
            following = self.read(r"\r?\n?( *)", end, stop - end)
            if len(following[1]) < len(first[1]):
                return (first.end(), end) if end > first.end() else None
            end = following.end()


def _is_secret_string(name: str, value: str) -> bool:
    if is_harmless(name, value):
        return False
    if name.lower().endswith("cookie"):  # a plain word is the cookie's name
        return not regex(r"[A-Za-z_.-]{,19}").fullmatch(value)
    return _sensitivity(name) == "strong" or _is_key(name, value)


def _is_literal(name: str, value: str, placed_like_one: bool) -> bool:
    """Return whether an unquoted value is data, and not a word of prose or an expression."""
    if _is_mixed(value) or (value.isdigit() and len(value) >= 4):
        return True
    ordinary = value.lower() in name.lower() or regex(f"{_TYPE}|{PLACEHOLDER}").fullmatch(value)
    return placed_like_one and len(value) >= 3 and not ordinary
