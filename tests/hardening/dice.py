"""Seeded chance. `BACKSTAY_TEST_FUZZ=50` makes each run 50 times as long, with other seeds."""

import copy
import itertools
import os
import random

TIMES = int(os.environ.get("BACKSTAY_TEST_FUZZ", "1"))
JUNK = [None, True, -1, 1e308, 10**30, float("nan"), "", "\ud800", "error", [], [None], [[]], {}, {"type": []}, [{}]]


class Dice(random.Random):
    def soup(self, pieces, most):
        return "".join(self.choices(pieces, k=self.randint(0, most)))

    def cut(self, whole):
        places = sorted({0, len(whole), *(self.randint(0, len(whole)) for _ in range(self.choice([1, 5, 200])))})
        return [whole[start:end] for start, end in itertools.pairwise(places)]


def rounds(count):
    return (Dice(f"{TIMES} {number}") for number in range(count * TIMES))


def swap_a_value(value, rng):
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(JUNK))
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = swap_a_value(value[key], rng)
    return value
