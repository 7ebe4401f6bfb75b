"""Which runs are of one task. Pure.

The request decides, by the cosine of its weighted words. Many tasks use the same tools, so those only tip the scale.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from backstay.memory.words import COMMON, terms

SIMILAR = 0.3
TOOL_OVERLAP = 0.6
_SUPPORT = 0.05


def keywords(text: str) -> list[str]:
    return [term for term in terms(text) if term not in COMMON]


class Tasks:
    """Runs, each as its request and the tools that it called, known by their place in the list."""

    def __init__(self, runs: Sequence[tuple[str, Collection[str]]]) -> None:
        counted = [Counter(keywords(request)) for request, _ in runs]
        holders = Counter(term for each in counted for term in each)
        self._tools = [set(tools) for _, tools in runs]
        self._vectors: list[dict[str, float]] = []
        self._index: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for place, each in enumerate(counted):
            weights = {term: (1 + math.log(n)) * math.log(1 + len(runs) / holders[term]) for term, n in each.items()}
            length = math.hypot(*weights.values())
            self._vectors.append({term: weight / length for term, weight in weights.items()})
            for term, weight in self._vectors[-1].items():
                self._index[term].append((place, weight))

    def like(self, place: int) -> list[int]:
        """The others of that run's task, most similar first."""
        scores, own = defaultdict[int, float](float), self._tools[place]
        for term, weight in self._vectors[place].items():
            for other, theirs in self._index[term]:
                scores[other] += weight * theirs
        for other in scores:
            if own and len(own & self._tools[other]) >= TOOL_OVERLAP * len(own | self._tools[other]):
                scores[other] += _SUPPORT
        found = (other for other, score in scores.items() if other != place and score >= SIMILAR)
        return sorted(found, key=lambda other: (-scores[other], other))
