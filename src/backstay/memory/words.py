"""Splits text into the terms that it is found by. No I/O.

Stored indexes depend on `terms`, so a change to it needs a migration.
"""

import functools
import re
import unicodedata
from typing import Any

# Scripts that put no space between words, or (Hangul) join particles to them.
_UNSPACED = "".join(rf"\p{{scx={name}}}" for name in ("Hani", "Hira", "Kana", "Hang", "Thai", "Laoo", "Khmr", "Mymr"))
# Accents, Hebrew and Arabic vowel points, and what is invisible. The marks of other scripts are part of the spelling.
_IGNORED = r"[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u0640\u064b-\u065f\u0670\u00ad\u200c\u200d\ufe00-\ufe0f]"
_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})
_COMMON = """a about after again all also am an and any are as at be because been before being both but by can could d
did didn do does doesn doing don during each for from had has have having he her here hers herself him himself his how i
if in into is isn it its just ll m many me more most much my myself no nor not of off on or other our ours out over re s
she should so some such t than that the their theirs them then there these they this those through to too up us ve very
was wasn we were what when where which while who whom whose why will with would you your yours"""
_IRREGULAR = """became:become began:begin begun:begin bought:buy broke:break broken:break brought:bring built:build
came:come caught:catch children:child chose:choose chosen:choose drank:drink drawn:draw drew:draw driven:drive
drove:drive ate:eat eaten:eat fell:fall felt:feel flew:fly flown:fly forgot:forget forgotten:forget fought:fight
found:find gave:give given:give goes:go gone:go got:get gotten:get grew:grow grown:grow heard:hear held:hold hid:hide
kept:keep knew:know known:know led:lead left:leave lost:lose made:make meant:mean men:man met:meet paid:pay ran:run
rode:ride said:say sang:sing sat:sit saw:see seen:see sent:send shot:shoot slept:sleep sold:sell spent:spend
spoke:speak spoken:speak stood:stand swam:swim taken:take taught:teach thought:think threw:throw told:tell took:take
went:go woke:wake women:woman won:win wore:wear written:write wrote:write"""
COMMON = frozenset(_COMMON.split())
_BASES = dict(pair.split(":") for pair in _IRREGULAR.split())
# English endings, taken off in this order. What is left need not be a word, only the same for a word's forms.
_ENDINGS = (
    (r"(?<=..[^sui])s$", ""),
    (r"^(.*[aeiouy].*?)(?:(?<!e)ed|ing)$", r"\1"),
    (r"(?<=....)(?:ly|ness|ment|ful|ship|ity)$", ""),
    (r"(?<=....)(?:ation|ator|ate?|(?<=[st])(?:ion|ive|or)|al|er|ist)$", ""),
    (r"(?<=..[^e])e$", ""),
    (r"(?<=.[^aeiou])y$", "i"),
    (r"(?<=..)([b-df-hj-np-tv-z])\1$", r"\1"),
)


def terms(text: str) -> list[str]:
    """Return the terms that an item is indexed by. In a script without spaces, those are each character and pair."""
    return [term if term in COMMON else stem(term) for term in words(text)]


def asked(query: str) -> list[str]:
    """Return the distinct terms of a query, without the commonest words unless it has no others."""
    found = words(query, singles=False)
    return list(dict.fromkeys([stem(word) for word in found if word not in COMMON] or found))


def words(text: str, *, singles: bool = True) -> list[str]:
    """Return the words of a text, in lower case and without accents.

    A script without spaces gives pairs of characters, and single characters too. Without `singles`, only a character
    that stands alone or is a Chinese one is given by itself.
    """
    if text.isascii():
        return re.findall("[a-z0-9]+", text.lower())
    found = []
    for unspaced, word in _pattern().findall(folded(text)):
        found += [word] if word else [unspaced[at : at + 2] for at in range(len(unspaced) - 1)]
        found += [each for each in unspaced if singles or len(unspaced) == 1 or "\u3400" <= each <= "\u9fff"]
    return found


def folded(text: str) -> str:
    """Return a text in lower case and without accents."""
    if text.isascii():
        return text.lower()
    plain = re.sub(_IGNORED, "", unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold()))
    return unicodedata.normalize("NFC", plain.translate(_LETTERS))


def with_accents(text: str) -> list[str]:
    """Return the words of the scripts that have spaces, in lower case but with their accents."""
    if text.isascii():
        return words(text)
    plain = re.sub(_IGNORED, "", unicodedata.normalize("NFKC", text).lower())
    return [word for _, word in _pattern().findall(plain) if word]


@functools.lru_cache(maxsize=2**14)
def stem(word: str) -> str:
    """Return what the forms of an English word have in common."""
    word = _BASES.get(word, word)
    if word.isascii() and word.isalpha() and len(word) < 30:
        for ending, replacement in _ENDINGS:
            word = re.sub(ending, replacement, word)
    return word


@functools.cache
def _pattern() -> Any:
    import regex

    letter = r"[\p{L}\p{M}\p{N}]"
    return regex.compile(
        rf"(?V1)([{letter}&&[{_UNSPACED}]--[\p{{Latin}}\u02bc]]+)|([{letter}--[{_UNSPACED}]]+|\p{{So}})"
    )
