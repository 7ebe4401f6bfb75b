"""Indexes an item, and ranks a shelf's items for a query.

The index only says which items have a term. The score is BM25F over an item, its neighbours and its source, worked out
here from the shelf's own counts, so that what other scopes hold has no bearing on it.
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

from backstay.journal import memories
from backstay.journal.memories import BLOCK, MARGIN, Item, SearchScope
from backstay.journal.store import Connection
from backstay.memory import dates, words

# What a match is worth to the item so many places after it. A reply says more about a message than the reverse.
_SPREAD = {0: 1.0, 1: 0.5, 2: 0.25, -1: 0.25, -2: 0.15}
_IN_SOURCE = 0.1
_SATURATION = 1.2
_DATE = 2.0
# When a query names a speaker, what they said counts for more, and their name in others' words for little.
_SPEAKER, _NAME = 1.5, 0.2
# Whatever the query, an item is likelier to hold a fact if it opens its source, says when, asks little, and is near
# this many terms: a short one says less, and a long one matches by chance.
_OPENS, _SAYS_WHEN, _ASKS = 1.2, 1.2, 0.25
_LENGTH, _BEST_LENGTH = 0.15, 60
# An episode is a request, however that is put, and counts as a short statement does.
_EPISODE = 0.75
_WHEN = """yesterday today tonight tomorrow ago last next week weekend month year recently
monday tuesday wednesday thursday friday saturday sunday"""
MAX_TERMS = 128
# Only the best so many items by their own terms are scored in full, with their neighbours.
_SEEDS = 60
# Once rarer terms have found so many items, commoner ones only add to their scores.
_ENOUGH = 1000
# Counting further would take longer than the search, and shift every term's weight alike.
_COUNTED = 10_000


class _Term(NamedTuple):
    weight: float
    keys: list[int]
    spreads: bool = True


def put(db: Connection, item: Item, key: int | None = None) -> None:
    # A run's speakers are roles, and a query that has the word "user" does not name one.
    speaker = words.terms(item.speaker) if item.speaker and item.kind == "fact" else []
    terms = words.terms(item.text)
    memories.put(db, item, [*terms, *(f"@{each}" for each in speaker), *dates.tags(item.at)], _weight(item, terms), key)


def speakers(db: Connection, shelf: SearchScope, query: str) -> dict[str, list[int]]:
    """The query's terms that name a speaker, each with a few of their items."""
    facts, tags = SearchScope(shelf.scope, ["fact"]), {term: f"@{term}" for term in _asked(query)}
    if not ("fact" in shelf.kinds and tags and memories.having(db, facts, *tags.values(), most=1)):
        return {}
    return {term: keys for term, tag in tags.items() if (keys := memories.having(db, facts, tag, most=10))}


def rank(
    db: Connection, shelf: SearchScope, query: str, k: int, near: Mapping[int, float], hidden: Collection[int]
) -> list[Item]:
    """`near` has the items that are closest in meaning, best first. `hidden` ones are left out."""
    named, total = speakers(db, shelf, query), memories.count(db, shelf, _COUNTED)
    terms = [_Term(0.01, keys, False) for keys in named.values()]
    weights = {term: _NAME if term in named else 1 for term in _asked(query)}
    for term, weight in (weights | dict.fromkeys(dates.asked(query)[:MAX_TERMS], _DATE)).items():
        keys = memories.having(db, shelf, term)
        if keys := [key for key in keys if key not in hidden] if hidden else keys:
            terms.append(_Term(weight * math.log(1 + total / len(keys)), keys, term in weights))
    seeds = [*_seeds(terms, max(_SEEDS, 2 * k)), *list(near)[: max(_SEEDS, k)]]
    found = memories.traits(
        db, shelf, {key for seed in seeds for step in _SPREAD if (key := seed + step) not in hidden}
    )
    scores = _scores(terms, {key for key, _, _ in found})
    best, meaning = max(scores.values(), default=0) or 1, _spread(near, 0.5)
    closest = max(meaning.values(), default=0) or 1
    favoured = {who for who in {who for _, who, _ in found} if who and named.keys() & words.terms(who)}
    for key, speaker, weight in found:
        score = scores[key] + best * meaning[key] / closest
        scores[key] = (
            score * (_SPEAKER if speaker in favoured else 1) * weight * (_OPENS if key % BLOCK == MARGIN else 1)
        )
    top = heapq.nlargest(k, ((score, key) for key, score in scores.items()))
    items = memories.at_keys(db, [key for _, key in top])
    return [msgspec.structs.replace(items[key], score=score) for score, key in top]


def _weight(item: Item, terms: Sequence[str]) -> float:
    if item.kind == "episode":
        return _EPISODE
    length = len(terms) + 5
    asking = sum(len(each) for each in re.findall("[^.!?。！？]+.?", item.text) if each[-1] in "?？") / len(item.text)
    weight = math.pow(min(length / _BEST_LENGTH, _BEST_LENGTH / length), _LENGTH) * (1 - _ASKS * asking)
    return weight * (1 if _when().isdisjoint(terms) else _SAYS_WHEN)


@functools.cache
def _when() -> frozenset[str]:
    return frozenset(words.terms(_WHEN))


def _asked(query: str) -> list[str]:
    terms = words.asked(query)
    return terms if len(terms) <= MAX_TERMS else terms[: MAX_TERMS // 2] + terms[-MAX_TERMS // 2 :]


def _seeds(terms: Sequence[_Term], count: int) -> list[int]:
    own: dict[int, float] = {}
    for weight, keys, _ in sorted(terms, key=lambda term: -term.weight):
        if not own:
            own = dict.fromkeys(reversed(keys), weight)  # among equals, the newest first
            continue
        for key in own.keys() & keys if len(own) >= max(_ENOUGH, count) else reversed(keys):
            own[key] = own.get(key, 0) + weight
    return sorted(own, key=own.__getitem__, reverse=True)[:count]


def _scores(terms: Sequence[_Term], candidates: set[int]) -> dict[int, float]:
    scores, sources = dict.fromkeys(candidates, 0.0), collections.defaultdict(list)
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
                    amount = matches.get(key, 0) + _IN_SOURCE
                    scores[key] += weight * amount * (1 + _SATURATION) / (amount + _SATURATION)
    return scores


def _spread(own: Mapping[int, float], reach: float = 1) -> dict[int, float]:
    spread: dict[int, float] = collections.defaultdict(float)
    for step, share in _SPREAD.items():
        for key, amount in own.items():
            spread[key + step] += share * amount * (reach if step else 1)
    return spread
