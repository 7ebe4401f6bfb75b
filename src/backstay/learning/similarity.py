"""Finds which runs are of the same task. It does no I/O.

Requests are compared by the cosine of their weighted words. Many tasks use the same tools, so shared tools add only
a small bonus.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from backstay.memory.words import COMMON, terms

SIMILAR = 0.3
TOOL_OVERLAP = 0.6
_TOOL_BONUS = 0.05


def keywords(text: str) -> list[str]:
    """Return the terms of a text, without the common ones."""
    return [term for term in terms(text) if term not in COMMON]


class TaskIndex:
    """An index of runs, each given as its request and the tools that it called, and identified by its position."""

    def __init__(self, runs: Sequence[tuple[str, Collection[str]]]) -> None:
        counted = [Counter(keywords(request)) for request, _ in runs]
        runs_with_term = Counter(term for each in counted for term in each)
        self._tools = [set(tools) for _, tools in runs]
        self._vectors: list[dict[str, float]] = []
        self._index: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for position, each in enumerate(counted):
            weights = {
                term: (1 + math.log(n)) * math.log(1 + len(runs) / runs_with_term[term]) for term, n in each.items()
            }
            length = math.hypot(*weights.values())
            self._vectors.append({term: weight / length for term, weight in weights.items()})
            for term, weight in self._vectors[-1].items():
                self._index[term].append((position, weight))

    def similar_to(self, position: int) -> list[int]:
        """Return the positions of the other runs of the same task, most similar first."""
        scores, own = defaultdict[int, float](float), self._tools[position]
        for term, weight in self._vectors[position].items():
            for other, theirs in self._index[term]:
                scores[other] += weight * theirs
        for other in scores:
            if own and len(own & self._tools[other]) >= TOOL_OVERLAP * len(own | self._tools[other]):
                scores[other] += _TOOL_BONUS
        found = (other for other, score in scores.items() if other != position and score >= SIMILAR)
        return sorted(found, key=lambda other: (-scores[other], other))
