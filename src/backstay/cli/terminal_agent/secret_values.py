"""Tells which values in a `.env` or a key file are secret, and takes them out of a text. It does no I/O."""

import base64
import io
import json
import logging
import re
import urllib.parse
from collections.abc import Iterator

from backstay.text import redact, text_of

PLACEHOLDER = re.compile(r"\[withheld: [^\]\n]{1,200} in [^\]\n]{1,400}\]")
# A part of a key that is this long is withheld too, so a line that was cut or wrapped shows none of it.
FRAGMENT = 12
_MAX_BINARY_KEY = 8192
_ENV_FILE = re.compile(r"\.env(?:rc|[._-].*)?|.+\.env|\.dev\.vars|\.flaskenv")
_KEY_FILE = re.compile(
    r".+\.(?:pem|key|p8|ppk|p12|pfx|jks|keystore|tfvars)|id_(?:rsa|dsa|ecdsa|ed25519)[^.]*|\.(?:npmrc|pypirc|netrc)"
    r"|\.git-credentials|credentials|(?:credentials|secrets?|client_secret.*|.*service[-_]?account.*|.*-adminsdk-.*)"
    r"\.(?:json|ya?ml|toml|ini)"
)
_TEMPLATE = re.compile(r"[._-](?:example|sample|template|dist|defaults?)(?:\.\w+)?$")
# Comments count too, since that is where the last key is often left.
_ASSIGNMENT = re.compile(r"""(?m)(?<![\w.-])([A-Za-z_][\w.-]{0,99})["']?[ \t]*(?:=|:(?!//))[ \t]*(\S.*)$""")
_JSON_PAIR = re.compile(r'"([\w.-]{1,100})"\s*:\s*"((?:[^"\\]|\\.)+)"')
_SENSITIVE_NAME = re.compile(r"(?i)pass|pwd|secret|token|key|credential|auth|salt|private|dsn|(?<![a-z])pin(?![a-z])")
_SETTING = re.compile(
    r"(?i)\d{1,5}|[\d.]{1,7}[smhd]|true|false|yes|no|on|off|none|null|dev|development|test|staging|prod|production|local"
    r"|debug|info|warn|warning|error|utf-?8|utc|\$\{?\w+\}?"
    r"|(?:\w+://)?(?:localhost|127\.0\.0\.1|0\.0\.0\.0)(?::\d+)?(?:/[a-z/]{0,20}\d?)?"
)
_SWITCH = re.compile(r"(?i)true|false|[01]|\$\{?\w+\}?")
_TOKEN = re.compile(r"[\w+/=-]{16,}")

logging.getLogger("dotenv.main").setLevel(logging.ERROR)  # It would warn of each line that it cannot read.


def holds_secrets(name: str) -> bool:
    """Return whether a file of this name is a `.env` or a key file, and not an example of one."""
    name = name.lower()
    return bool(_ENV_FILE.fullmatch(name) or _KEY_FILE.fullmatch(name)) and not _TEMPLATE.search(name)


class SecretValues:
    """The secrets that have been seen. None is forgotten, since a command may move or delete its file."""

    def __init__(self) -> None:
        self._anywhere: dict[str, str] = {}
        self._beside_name: dict[tuple[str, str], str] = {}
        self._fragments: dict[str, str] = {}

    def add_file(self, path: str, data: bytes) -> None:
        """Learn the secrets in a file. Its `path` is what the placeholders name."""
        whole = f"[withheld: the key in {path}]"
        text = text_of(data)
        if text is None:
            self._add_encodings(data[:_MAX_BINARY_KEY], whole)
            return
        is_env = bool(_ENV_FILE.fullmatch(path.rpartition("/")[2].lower()))
        if not is_env and "-----BEGIN" in text and "PRIVATE KEY" not in text:
            return  # It is a certificate or a public key.
        for name, value in _pairs(text, is_env=is_env):
            if is_env or _SENSITIVE_NAME.search(name) or redact(value) != value:
                self._add_value(name, value, f"[withheld: {name} in {path}]")
        for line in map(str.strip, text.splitlines()):
            if _TOKEN.fullmatch(line) and "=" not in line.rstrip("="):  # A bare key, or a line of a PEM block.
                self._add_secret(line, whole)
            for password in _passwords_in(line):
                self._add_value("password", password, whole)

    def withheld_from(self, text: str) -> str:
        """Return the text with a placeholder for each secret in it."""
        spans = sorted(self._spans(text), key=lambda span: (span[0], -span[1]))
        pieces = []
        done = 0
        for start, end, placeholder in spans:
            if start >= done:
                pieces += [text[done:start], placeholder]
            done = max(done, end)
        return "".join([*pieces, text[done:]])

    def _spans(self, text: str) -> Iterator[tuple[int, int, str]]:
        for value, placeholder in self._anywhere.items():
            if value in text:
                pattern = re.escape(value) if len(value) >= 8 else rf"(?<![^\W_]){re.escape(value)}(?![^\W_])"
                yield from ((*found.span(), placeholder) for found in re.finditer(pattern, text))
        for (name, value), placeholder in self._beside_name.items():
            if value in text:
                pattern = rf"""(?i:{re.escape(name)})["']?[ \t]*[=:, ][ \t]*["']?({re.escape(value)})(?!\w)"""
                yield from ((*found.span(1), placeholder) for found in re.finditer(pattern, text))
        for word in re.finditer(rf"\S{{{FRAGMENT},}}", text) if self._fragments else ():
            for start in range(word.start(), word.end() - FRAGMENT + 1):
                if fragment_of := self._fragments.get(text[start : start + FRAGMENT]):
                    yield start, start + FRAGMENT, fragment_of

    def _add_value(self, name: str, value: str, placeholder: str) -> None:
        is_sensitive = bool(_SENSITIVE_NAME.search(name))
        if not value or (value.startswith("-----") and "\n" not in value):
            return
        if (_SWITCH if is_sensitive else _SETTING).fullmatch(value):
            return
        is_word = value.isalpha() and value.islower() and len(value) < 12
        if is_word or len(value) < (5 if is_sensitive else 8):  # Withholding it everywhere would garble the code.
            self._beside_name.setdefault((name, value), placeholder)
        else:
            self._add_secret(value, placeholder, is_key=is_sensitive)

    def _add_secret(self, value: str, placeholder: str, *, is_key: bool = False) -> None:
        for spelling in (value, json.dumps(value)[1:-1], urllib.parse.quote(value, safe="")):
            self._anywhere.setdefault(spelling, placeholder)
        for token in _TOKEN.findall(value):
            has_digit = any(map(str.isdigit, token))
            if (has_digit or (is_key and token == value)) and len(set(token)) > 4:
                self._add_fragments(token, placeholder)
        self._add_encodings(value.encode(errors="replace"), placeholder)

    def _add_encodings(self, data: bytes, placeholder: str) -> None:
        """Add the data as hexadecimal, and as base64 in each of the three ways that a longer text can align it."""
        self._add_fragments(data.hex(), placeholder)
        for skipped in range(3):
            rest = data[skipped:]
            self._add_fragments(base64.b64encode(rest[: len(rest) // 3 * 3]).decode(), placeholder)

    def _add_fragments(self, text: str, placeholder: str) -> None:
        for start in range(len(text) - FRAGMENT + 1):
            if len(set(fragment := text[start : start + FRAGMENT])) > 2:
                self._fragments.setdefault(fragment, placeholder)


def _pairs(text: str, *, is_env: bool) -> Iterator[tuple[str, str]]:
    """Yield each name with its value, both as a program would load it and as it is written."""
    if is_env:
        import dotenv

        loaded = dotenv.dotenv_values(stream=io.StringIO(text), interpolate=False)
        yield from ((name, value) for name, value in loaded.items() if value)
    else:
        yield from _JSON_PAIR.findall(text)
    for found in _ASSIGNMENT.finditer(text):
        name, written = found[1], found[2].strip()
        is_prose = is_env and "=" not in text[found.end(1) : found.start(2)] and not _SENSITIVE_NAME.search(name)
        if quoted := re.match(r"""(["'`])((?:\\.|(?!\1).)*+)\1""", written):
            written = quoted[2]
        else:
            written = re.split(r"\s#", written)[0].strip().lstrip("\"'")
        if not is_prose and written not in ("{", "[", "|", ">"):
            yield name, written


def _passwords_in(line: str) -> list[str]:
    """Return the passwords in a line's URLs, or after the word that `.netrc` has for them."""
    in_urls = re.findall(r"://[^/\s:@]*:([^\s@]+)@", line)
    in_netrc = re.findall(r"(?:^|\blogin\s+\S+\s+)password\s+([^\s=:]\S*)", line)
    return [*in_urls, *map(urllib.parse.unquote, in_urls), *in_netrc]
