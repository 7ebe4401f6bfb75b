"""Recognises secrets by their form: keys with an issuer's prefix, and tokens in the path of a URL."""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import cache

regex: Callable[[str], re.Pattern[str]] = cache(re.compile)  # compiled late, to keep the import quick

_DASHED = r"[\w-]{20}"
_PLAIN = r"[A-Za-z0-9]{20}"
_HEX = r"[0-9a-f]{32}"
# Prefixes that ordinary names never have, and what must follow them.
_CERTAIN = {
    "sk- xai- pplx- glpat- glrt- xapp- ya29. github_pat_ bst_": r"(?!ecdsa-|ssh-)(?=[\w-]*[0-9A-Z])[\w-]{16}",
    "xox": r"[a-z]-(?=[\w-]*[0-9A-Z])[\w-]{16}",
    "sk_ rk_": r"(?:live_|test_)?" + _PLAIN,
    "whsec_ ghp_ gho_ ghu_ ghs_ ghr_ hf_ gsk_ npm_ shpat_ shpss_ shpca_ shppa_ NRAK-": _PLAIN,
    "lin_api_ lin_oauth_": _PLAIN,
    "AKIA ASIA": r"[A-Z0-9]{16}\b",
    "AIza": r"[\w-]{30}",
    "pypi-AgE GOCSPX- ATATT AGE-SECRET- PMAK- dckr_pat_ sq0atp- sq0csp- xkeysib- tskey- nvapi- tgp_v1_": _DASHED,
    "SG.": r"[\w-]{20,}\.[\w-]{20}",
    "eyJ": r"[\w-]{8,}\.[\w-]{8}",
    "pat": r"[A-Za-z0-9]{14}\." + _HEX,
    "dapi fc- key- dop_v1_ doo_v1_ dor_v1_ rubygems_ sbp_": _HEX,
}
# Prefixes that a name in a program may have too, so what follows must also look random.
_LIKELY = {
    "fw_ r8_ csk- jina_ ntn_ nfp_ sntryu_ sntrys_ e2b_ napi_ rnd_ phx_ xaat-": r"[\w-]{20}",
    "pcsk_ lsv2_ tvly- gldt- glptt- glsa_ glc_ figd_ pscale_ sb_secret_ pat- ops_ pul- hvs. hvb.": r"[\w-]{20}",
    "dp.": r"(?:pt|st|ct|sa)\.[\w.-]{40}",
    "re_": r"[A-Za-z0-9]{8}_" + _PLAIN,
    "pa- 1//0": r"[\w-]{40}",
    "api_ pat_ key_ token_ secret_": r"(?:live_|test_)?[A-Za-z0-9]{32}",  # as in acme_api_...
}
KEY_CUES = frozenset(prefix.lower() for prefixes in (*_CERTAIN, *_LIKELY) for prefix in prefixes.split())
_DOTTED = ("eyJ", "SG.", "ya29.", "hv", "dp.", "pat", "glpat-", "glrt-", "1//0")

_MAX_SEGMENTS = 12
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_SECRET_PLACES = (
    r"(?i)(?:incoming-?|web-?)?hooks?(?:b2|-test)?|(?:api|access|auth)?[-_]?(?:key|token)|secret|bot|ping|hc-ping|push"
    r"|(?:password[-_])?reset(?:[-_]password)?|invit(?:e|ation)s?|verify|confirm|magic(?:[-_]?link)?|login|rpc|quiknode"
)
# What follows these is an identifier or a hash. So is what follows a plural, as in /orders/ID.
_PUBLIC_PLACES = r"[a-z_-]+s|d|e|id|file|folder|commit|blob|tree|raw|blame|resolve|compare|tx|address|account|artifact"
_KNOWN_PATHS = (
    r"/bot\d+(?::|%3[Aa])([\w-]{30,})"  # Telegram
    r"|/hooks\\*/(?:catch|standard)\\*/\d+\\*/(\w{5,})"  # Zapier
    r"|/services\\*/T[A-Z0-9]+\\*/B[A-Z0-9]+\\*/(\w{16,})"  # Slack
    r"|/(?:webhooks|interactions)\\*/\d{15,}\\*/([\w.-]{30,})"  # Discord
)


@cache
def _key_forms() -> dict[str, tuple[str, bool]]:
    """Return the pattern for each cue, and whether a match needs no further check."""
    return {
        prefix.lower(): (f"(?a){re.escape(prefix)}{rest}", table is _CERTAIN)
        for table in (_CERTAIN, _LIKELY)
        for prefixes, rest in table.items()
        for prefix in prefixes.split()
    }


def key_pattern(cue: str, start: str) -> str | None:
    """Return a pattern for the whole key if `start` begins a key with the prefix `cue`, otherwise None."""
    form, is_certain = _key_forms()[cue]
    if not regex(form).match(start):
        return None
    letters = r"[\w.-]*" if start.startswith(_DOTTED) else r"[\w-]*"
    body = regex("(?a)" + letters).match(start, len(cue))
    if not is_certain and not (body and looks_random(body[0].rstrip("."))):
        return None
    return f"(?a).{{{len(cue)}}}{letters}"


def looks_random(text: str) -> bool:
    """Return whether the text is unlike words, a number or an identifier. It needs about 16 characters to tell."""
    if regex(f"{_UUID}|[0-9a-f]{{20}}").search(text):
        return not text.isdigit()
    if text.islower() or text.isupper():
        return any(
            len(part) >= 16 and len(regex(r"\d+").findall(part)) >= 2 and not part.isdigit()
            for part in regex(r"[-_.]").split(text)
        )
    runs = regex(r"[A-Z][a-z]{2,}|[a-z]{4,}|[A-Z]{5,}|[-_.]").findall(text)
    in_words = sum(len(run) for run in runs if regex(r"(?i)[-_.aeiouy]").search(run))
    return in_words < 0.8 * len(text) and len(regex(r"[a-z][A-Z]|[A-Za-z]\d|\d[a-z]").findall(text)) >= 3


def path_tokens(address: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of the tokens in a path, which may follow a host. Identifiers and hashes are not tokens."""
    if end := regex(r":\\*/\\*/|\\[^\\/]").search(address):  # another URL, or an escape such as \n
        address = address[: end.start()]
    if known := regex(_KNOWN_PATHS).search(address):
        yield known.span(known.lastindex or 0)
    host = address.partition("/")[0].rpartition("@")[2]
    labels = host.rstrip("\\").split(".")[:-1]
    in_secret_place = any(regex(_SECRET_PLACES).fullmatch(label) for label in labels)
    previous = ""
    for segment in itertools.islice(regex(r"(?a)/([\w-]*)([^/\\]*)").finditer(address), _MAX_SEGMENTS):
        name, ending = segment.groups()
        if len(name) >= 16 and looks_random(name):
            if in_secret_place and previous not in ("commit", "blob", "tree", "raw"):
                is_token = True
            elif regex(r"v\d+").fullmatch(previous) or (not previous and "api" in labels):
                is_token = len(name) >= 24 and not ending.strip(".:")  # an identifier would follow the name of its kind
            else:
                is_public = ending.strip(".:") or regex(_PUBLIC_PLACES).fullmatch(previous)
                is_token = not is_public and _is_token_anywhere(name)
            if is_token:
                yield segment.start(1), segment.end() - len(ending) + len(ending.rstrip(".:"))
        in_secret_place = in_secret_place or bool(regex(_SECRET_PLACES).fullmatch(name))
        previous = name


def _is_token_anywhere(name: str) -> bool:
    """Return whether a path segment is a token, whatever comes before it.

    Hashes and UUIDs have letters of one case, titles have many separators, and `cs_...` says what it identifies.
    """
    is_one_case = name.islower() or name.isupper()
    is_title = name.count("-") + name.count("_") > len(name) // 8 or bool(regex("[0-9a-f]{20}").search(name))
    return len(name) >= 32 and not (is_one_case or is_title or regex(r"[a-z]{2,10}[_-]").match(name))
