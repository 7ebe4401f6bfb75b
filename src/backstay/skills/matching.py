"""Finds the skill that a request is about, by the words that it shares with the skill's name and description. Pure."""

import math
from collections.abc import Sequence

from backstay.memory.words import COMMON, asked, terms
from backstay.skills.format import MAX_DESCRIPTION, Skill

MAX_REQUEST = 2000
_WORDS_FOR_EACH_SHARED = 4
_MOST_NEEDED = 4


def best_match(request: str, skills: Sequence[Skill]) -> Skill | None:
    """Return the skill that shares most words with the request, or None if they are too few or two skills tie.

    The longer a request is, the more words it shares with some skill by chance. With one skill, one word is enough.
    """
    wanted = {term for term in asked(request[:MAX_REQUEST]) if not term.isdigit()} - COMMON
    shared = [len(wanted.intersection(terms(f"{each.name} {each.description[:MAX_DESCRIPTION]}"))) for each in skills]
    needed = 1 if len(skills) == 1 else min(math.ceil(len(wanted) / _WORDS_FOR_EACH_SHARED), _MOST_NEEDED)
    most = max(shared, default=0)
    if most == 0 or most < needed or shared.count(most) > 1:
        return None
    return skills[shared.index(most)]
