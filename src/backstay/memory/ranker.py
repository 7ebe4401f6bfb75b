"""Indexes an item, and ranks the items of a search scope for a query.

The index only says which items have a term. The score is BM25F over an item, its neighbours and its source. It is
computed here from the scope's own counts, so that what other scopes hold has no bearing on it.
"""

import bisect
import collections
import functools
import heapq
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec

from backstay.journal.store import Connection
from backstay.memory import dates, memories, stems, words
from backstay.memory.memories import BLOCK, MARGIN, Item, Scope, SearchScope

# What a match is worth to the item so many places after it. A reply says more about a message than the reverse.
_SPREAD = {0: 1.0, 1: 0.5, 2: 0.25, -1: 0.25, -2: 0.15}
_SOURCE_WEIGHT = 0.1
_SATURATION = 1.2
_DATE_WEIGHT = 2.0
# Words may share a stem by chance, so another form of a word counts for less than the word.
_OTHER_FORM_WEIGHT = 0.7
# When a query names a speaker, what they said counts for more, and their name in others' words for little.
_SPEAKER_BOOST = 1.5
_NAME_WEIGHT = 0.2
# Whatever the query, an item is likelier to hold a fact if it opens its source, says when, asks little, and is near
# `_BEST_LENGTH` terms: a short one says less, and a long one matches by chance.
_OPENING_BOOST = 1.2
_TIME_BOOST = 1.2
_QUESTION_PENALTY = 0.25
_BEST_LENGTH = 60
_LENGTH_EXPONENT = 0.15
# An episode is a request, however that is put, and counts as a short statement does.
_EPISODE_WEIGHT = 0.75
_TIME_WORDS = """yesterday today tonight tomorrow ago last next week weekend month year recently
monday tuesday wednesday thursday friday saturday sunday"""
MAX_TERMS = 128
# Only the best so many items by their own terms are scored in full, with their neighbours.
_SEEDS = 60
# Once rarer terms have found so many items, commoner ones only add to their scores.
_ENOUGH_CANDIDATES = 1000
# Counting further would take longer than the search, and shift every term's weight alike.
_MAX_COUNTED = 10_000


class _Term(NamedTuple):
    """A term of a query, with the keys of the items that have it. If it `spreads`, their neighbours score too."""

    weight: float
    keys: list[int]
    spreads: bool = True


def put(db: Connection, item: Item, key: int | None = None) -> None:
    """Store an item with its index terms. `key` gives it back an earlier place among its neighbours."""
    terms = words.terms(item.text)
    memories.put(db, item, [*terms, *_further_terms(item)], _weight(item, terms), key)


def reindex(db: Connection, scope: Scope, limit: int) -> int:
    """Index again so many of the items that an earlier format stored, and return how many there were."""
    db.lock(memories.lock_name(scope), table="memories")
    items = memories.unstemmed(db, scope, limit)
    for key, item in items.items():
        memories.replace_terms(db, key, item, [*words.terms(item.text), *_further_terms(item)])
    return len(items)


def _further_terms(item: Item) -> list[str]:
    """Return the terms for the other forms of an item's words, for its speaker and for its date."""
    # A run's speakers are roles, and a query that has the word "user" does not name one.
    speaker = words.terms(item.speaker) if item.speaker and item.kind == "fact" else []
    return [*stems.index_terms(item.text), *(f"@{each}" for each in speaker), *dates.tags(item.at)]


def speakers(db: Connection, scope: SearchScope, query: str) -> dict[str, list[int]]:
    """Return the query's terms that name a speaker, each with the keys of a few of their items."""
    facts = SearchScope(scope.scope, ["fact"])
    tags = {term: f"@{term}" for term in _query_terms(query)}
    if not ("fact" in scope.kinds and tags and memories.having(db, facts, *tags.values(), most=1)):
        return {}
    return {term: keys for term, tag in tags.items() if (keys := memories.having(db, facts, tag, most=10))}


def rank(
    db: Connection, scope: SearchScope, query: str, k: int, near: Mapping[int, float], hidden: Collection[int]
) -> list[Item]:
    """Return the best `k` items for a query, with their scores.

    `near` has the items that are closest in meaning, best first. `hidden` ones are left out.
    """
    named = speakers(db, scope, query)
    total = memories.count(db, scope, _MAX_COUNTED)
    terms = [_Term(0.01, keys, spreads=False) for keys in named.values()]
    weights = {term: _NAME_WEIGHT if term in named else 1 for term in _query_terms(query)}
    other_forms = stems.query_terms(query)
    for term, weight in (weights | dict.fromkeys(dates.query_tags(query)[:MAX_TERMS], _DATE_WEIGHT)).items():
        for share, keys in _matches(db, scope, term, other_forms.get(term, ())):
            if hidden:
                keys = [key for key in keys if key not in hidden]
            if keys:
                terms.append(_Term(share * weight * math.log(1 + total / len(keys)), keys, spreads=term in weights))
    seeds = [*_seeds(terms, max(_SEEDS, 2 * k)), *list(near)[: max(_SEEDS, k)]]
    found = memories.traits(
        db, scope, {key for seed in seeds for step in _SPREAD if (key := seed + step) not in hidden}
    )
    scores = _scores(terms, {key for key, _, _ in found})
    best = max(scores.values(), default=0) or 1
    meaning = _spread(near, reach=0.5)
    closest = max(meaning.values(), default=0) or 1
    favoured = {who for who in {who for _, who, _ in found} if who and named.keys() & words.terms(who)}
    for key, speaker, weight in found:
        score = scores[key] + best * meaning[key] / closest
        if speaker in favoured:
            score *= _SPEAKER_BOOST
        score *= weight
        if key % BLOCK == MARGIN:  # It is the first item of its source.
            score *= _OPENING_BOOST
        scores[key] = score
    best_keys = heapq.nlargest(k, ((score, key) for key, score in scores.items()))
    items = memories.at_keys(db, [key for _, key in best_keys])
    return [msgspec.structs.replace(items[key], score=score) for score, key in best_keys]


def _matches(db: Connection, scope: SearchScope, term: str, forms: Collection[str]) -> list[tuple[float, list[int]]]:
    """Return the keys of the items with a term, and of those with any form of it, each with its share of the weight."""
    exact = memories.having(db, scope, term)
    any_form = sorted({*exact, *memories.having(db, scope, *forms)}) if forms else exact
    if len(any_form) == len(exact):
        return [(1, exact)]
    return [(1 - _OTHER_FORM_WEIGHT, exact), (_OTHER_FORM_WEIGHT, any_form)]


def _weight(item: Item, terms: Sequence[str]) -> float:
    """Return how likely an item is to hold a fact, whatever the query."""
    if item.kind == "episode":
        return _EPISODE_WEIGHT
    length = len(terms) + 5
    sentences = re.findall("[^.!?。！？]+.?", item.text)
    question_share = sum(len(each) for each in sentences if each[-1] in "?？") / len(item.text)
    weight = math.pow(min(length / _BEST_LENGTH, _BEST_LENGTH / length), _LENGTH_EXPONENT) * (
        1 - _QUESTION_PENALTY * question_share
    )
    return weight * (1 if _time_terms().isdisjoint(terms) else _TIME_BOOST)


@functools.cache
def _time_terms() -> frozenset[str]:
    return frozenset(words.terms(_TIME_WORDS))


def _query_terms(query: str) -> list[str]:
    """Return a query's terms. Of too many, those at its start and its end are kept."""
    terms = words.asked(query)
    return terms if len(terms) <= MAX_TERMS else terms[: MAX_TERMS // 2] + terms[-MAX_TERMS // 2 :]


def _seeds(terms: Sequence[_Term], count: int) -> list[int]:
    """Return the keys of the best items by their own terms alone."""
    own: dict[int, float] = {}
    for weight, keys, _ in sorted(terms, key=lambda term: -term.weight):
        if not own:
            own = dict.fromkeys(reversed(keys), weight)  # Among equals, the newest comes first.
            continue
        for key in own.keys() & keys if len(own) >= max(_ENOUGH_CANDIDATES, count) else reversed(keys):
            own[key] = own.get(key, 0) + weight
    return sorted(own, key=own.__getitem__, reverse=True)[:count]


def _scores(terms: Sequence[_Term], candidates: set[int]) -> dict[int, float]:
    """Return the BM25F score of each candidate."""
    scores = dict.fromkeys(candidates, 0.0)
    sources = collections.defaultdict(list)
    around = {key - step for key in candidates for step in _SPREAD}
    for key in candidates:
        sources[key - key % BLOCK].append(key)
    for weight, keys, spreads in terms:
        if not spreads:
            for key in candidates.intersection(keys):
                scores[key] += weight
            continue
        matches = _spread(dict.fromkeys(around.intersection(keys), 1.0))
        for start, members in sources.items():
            if (at := bisect.bisect(keys, start)) < len(keys) and keys[at] < start + BLOCK:
                for key in members:
                    amount = matches.get(key, 0) + _SOURCE_WEIGHT
                    scores[key] += weight * amount * (1 + _SATURATION) / (amount + _SATURATION)
    return scores


def _spread(own: Mapping[int, float], reach: float = 1) -> dict[int, float]:
    """Return the amounts with shares of each added to its neighbours. `reach` scales those shares."""
    spread: dict[int, float] = collections.defaultdict(float)
    for step, share in _SPREAD.items():
        for key, amount in own.items():
            spread[key + step] += share * amount * (reach if step else 1)
    return spread
