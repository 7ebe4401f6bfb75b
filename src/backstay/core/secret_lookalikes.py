"""Recognises values under a sensitive name that are not secrets: placeholders, versions, messages and code."""

from backstay.core.secret_shapes import regex

PLACEHOLDER = (
    r"\W{,3}|[*.•]+|\$[A-Z_]+|\$[a-z_]+|\$\{.*|\{[^\"\\]*\}|\$\(.*|<.*>|%(?:\(\w+\))?[sr]|%\w+%|\[redacted\]?"
    r"|(?i:none|null|nil|true|false|undefined|required|optional|include|omit|same-origin)"
    r"|(?:[A-Za-z_-]{,12}[-_])?(?:\.\.\.|…|\*{3,}|[xX]{4,})`?"
    r"|(?i:your[-_ ](?:[a-z]+[-_ ]){,3}(?:key|token|secret|password)(?:[-_ ]here)?)"
)
_VERSION = (
    r"(?:(?:[~^]|[<>=~]=?)\s?v?\d+(?:\.[\dx*]+){,2}|v?\d{1,3}\.\d{1,3}\.[\dx]{1,3})"
    r"(?:-[a-z]+[.\d]*|[ ,][ ,|<>=^~.\dx]+)?"
)
_SETTING = (
    r"(?:str|string|boolean|number)\??|read|write|inherit|latest|workspace:.*|#[0-9a-fA-F]{6}"
    r"|(?:Basic|Bearer|Token) (?:[<{$%].*)?|[A-Z]+_(?:API_KEY|AUTH_TOKEN|ACCESS_TOKEN)"
)
# Narrow on purpose, since a passphrase is a sentence too.
_MESSAGE = (
    r"(?i:\b(?:is (?:required|invalid|incorrect|missing)|has expired"
    r"|(?:must|should|cannot) (?:not )?(?:be|have|contain)"
    r"|please (?:enter|provide)|at least \d|too (?:short|long|weak|common)|not match)\b)"
    r"|^(?:Password|Token|Secret|API [Kk]ey)s? [a-z]"
    r"|^(?:The|Your|New|Old|Current|Wrong|Invalid|Incorrect|Missing|Expired|Enter|Confirm|Forgot|Reset|Change|Show|Hide)"
    r" [a-zA-Z ]*(?i:password|token|secret|key|credentials)\b"
)
_NAME = r"[$#]?[A-Za-z_]+(?:(?:\d{1,3}|25519)(?:[A-Z_][A-Za-z_]+)?)?"
_CLASS = r"[A-Z][A-Za-z]*\d+(?:[A-Z][a-z]+)*(?:Key|Auth|Credentials|Bearer)[)\]:]*$"
_MEMBER = rf"[!&*@]{{,2}}{_NAME}(?:(?:[?!]?\.|->|::){_NAME})+[!?]?"
_CODE = (
    rf"(?:{_MEMBER}|[!&*]{{1,2}}{_NAME})(?:\?\.)?[(\[]"
    r"|/\^|\d\*[a-z]+$|lambda$|\$[a-z_]+-$|[&*]+(?:str|String|Token|Secret)$"
)


def is_harmless(name: str, value: str) -> bool:
    """Return whether a value is a placeholder, a version, a setting, a message or its own name repeated."""
    if len(value) > 200:
        return bool(regex(PLACEHOLDER).fullmatch(value))
    if regex(f"{PLACEHOLDER}|{_VERSION}|{_SETTING}").fullmatch(value):
        return True
    if " " in value and regex(r"[A-Za-z][\w ,.:;!?'’(){}%-]+").fullmatch(value) and regex(_MESSAGE).search(value):
        return True
    # People really do choose these three as passwords.
    if value in ("password", "secret", "pass"):
        return False
    letters = _letters(value)
    return len(letters) >= 5 and _letters(name).endswith(letters)


def is_code(value: str) -> bool:
    """Return whether an unquoted value starts an expression, such as `form?.password` or `!headers.get(`."""
    return bool(regex(_CODE).match(value)) or bool(regex(_CLASS).match(value)) or is_member(value)


def is_member(value: str) -> bool:
    """Return whether a value is an attribute access, such as `settings.API_KEY`."""
    value = value.rstrip(".:,)]}")
    return len(value) < 64 and bool(regex(_MEMBER).fullmatch(value))


def is_variable(value: str) -> bool:
    """Return whether a value is an identifier of several words, in camel or snake case."""
    return bool(regex(r"_*[a-z]+(?:[A-Z][a-z]+|_[a-z]+)+\d?").fullmatch(value))


def _letters(text: str) -> str:
    return regex(r"[-_ :]").sub("", text).lower()
