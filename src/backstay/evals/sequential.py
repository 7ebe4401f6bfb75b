"""The sequential test that judges a change from pairs of runs.

It is a bet. If the change makes no difference, a pair that only one side wins is a fair coin, so a stake multiplied by
1.5 or 0.5 is worth the same on average. By Ville's inequality it ever reaches ten times its start in at most one test
of ten, however often one looks, and so the test may stop as soon as it does.
"""

import math

WIN = 1.5
LOSS = 0.5
ENOUGH = 10
MAX_PAIRS = 60
# The fewest wins that reach ENOUGH. Repeats of fewer cases than that show nothing about other tasks.
FEWEST_CASES = math.ceil(math.log(ENOUGH, WIN))


def evidence(wins: int, losses: int) -> float:
    """Return the value of a stake of 1 after these wins and losses."""
    return math.exp(min(wins * math.log(WIN) + losses * math.log(LOSS), 100))
