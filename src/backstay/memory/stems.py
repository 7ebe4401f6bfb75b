"""Gives the terms by which other forms of a word are found, in languages other than English. No I/O.

A short text does not show its language, so a word gets its stem in each language of its script. Stored indexes depend
on `index_terms`, so a change to it needs a migration that sets `memories.stemmed` to 0.
"""

import functools
import re
import threading
import unicodedata
from collections.abc import Iterable
from typing import Any

from backstay.memory import words

_LANGUAGES = {
    "LATIN": (
        *("czech", "danish", "dutch", "finnish", "french", "german", "hungarian", "indonesian", "italian"),
        *("norwegian", "polish", "portuguese", "romanian", "spanish", "swedish", "turkish"),
    ),
    "CYRILLIC": ("russian",),
    "GREEK": ("greek",),
    "ARMENIAN": ("armenian",),
    "ARABIC": ("arabic", "persian"),
    "DEVANAGARI": ("hindi", "nepali"),
    "TAMIL": ("tamil",),
}
MAX_WORD = 40
# What is joined to the front of a word: a conjunction, a preposition, and the article.
_PREFIXES = {
    "ARABIC": re.compile("[وف]?(?:[بك]?ال|لل|[بكل])?"),
    "HEBREW": re.compile("ו?(?:כש|מש|ש)?[בכלמ]?ה?"),
}
_MAX_PREFIX = 5
_ARABIC_ARTICLE = "ال"
# A shorter stem matches only within its language, or it would be shared by too many unrelated words.
_MIN_SHARED_STEM = 3
_ONLY_ENGLISH = frozenset(
    {"the", "and", "you", "your", "that", "this", "with", "what", "when", "where", "which", "who", "why", "how"}
    | {"did", "does", "it", "they", "she", "his", "their", "from", "about", "been", "would"}
)
_stemmers_lock = threading.Lock()  # A stemmer keeps the word that it works on.


def index_terms(text: str) -> list[str]:
    """Return the terms that an item has besides `words.terms`: its words without their prefixes, and their stems."""
    terms: list[str] = []
    for word in _foreign_words(text):
        bare = _without_prefixes(word, shortest=2)
        terms += [*map(words.folded, bare), *_stems_of([word, *bare])]
    return terms


def query_terms(query: str) -> dict[str, set[str]]:
    """Return, for each of `words.terms` that has any, the terms of the items with another form of that word."""
    forms: dict[str, set[str]] = {}
    for word in _foreign_words(query):
        stems = _stems_of([word, *_without_prefixes(word, shortest=3)])
        for term in words.terms(word):
            forms.setdefault(term, set()).update(stems)
    return forms


def _foreign_words(text: str) -> list[str]:
    """Return the distinct words that may not be English, with their accents, which the stemmers go by."""
    found = words.with_accents(text)
    is_english = not _ONLY_ENGLISH.isdisjoint(found) and 3 * sum(word in words.COMMON for word in found) >= len(found)
    return [word for word in dict.fromkeys(found) if len(word) <= MAX_WORD and not (is_english and word.isascii())]


def _without_prefixes(word: str, *, shortest: int) -> list[str]:
    """Return all that the word may be behind a prefix. The same letters also begin words, so each is a guess."""
    if (prefix := _PREFIXES.get(_script(word))) is None:
        return []
    lengths = range(1, min(_MAX_PREFIX, len(word) - shortest) + 1)
    return [word[length:] for length in lengths if prefix.fullmatch(word, 0, length)]


def _stems_of(spellings: Iterable[str]) -> list[str]:
    return [stem for word in spellings for stem in _stems(word)]


@functools.lru_cache(maxsize=2**14)
def _stems(word: str) -> tuple[str, ...]:
    script = _script(word)
    if script == "HEBREW":  # It has no stemmer.
        return (f"~{word}",)
    spellings = {word, words.folded(word)}  # People leave accents out.
    if script == "ARABIC":  # Without the article, the stemmer takes the first letter of some nouns for a verb's prefix.
        spellings.add(_ARABIC_ARTICLE + word)
    stems = set()
    for language in _LANGUAGES.get(script, ()):
        with _stemmers_lock:
            found = _stemmer(language).stemWords(list(spellings))
        for stem in map(words.folded, found):
            stems.add(f"~{stem}" if len(stem) >= _MIN_SHARED_STEM else f"{language}~{stem}")
    return tuple(sorted(stems))


def _script(word: str) -> str:
    return unicodedata.name(word[0], "").partition(" ")[0]


@functools.cache
def _stemmer(language: str) -> Any:
    import snowballstemmer  # type: ignore[import-untyped]

    return snowballstemmer.stemmer(language)
