"""Scorers, and the results of trying one agent or comparing two. The results are stored, so change no field."""

import contextlib
import functools
import inspect
import numbers
import re
import statistics
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import pydantic_core

from backstay.core.errors import DefinitionError, InvalidInput
from backstay.core.messages import Value
from backstay.core.signature import is_async, name_of
from backstay.evals.cases import ToolCall
from backstay.evals.sequential import ENOUGH, FEWEST_CASES, evidence
from backstay.evals.verdicts import Verdict
from backstay.loop.invocation import Invocation

Scorer: TypeAlias = Callable[..., Any]
SCORER_SECONDS = 600


def check_scorer(scorer: Any) -> tuple[str, ...]:
    """Return the names of the arguments that a scorer takes after the run. Raises `DefinitionError` if it is unfit.

    This is asked for every run, so the answer is cached if the scorer is hashable.
    """
    try:
        return _wanted_arguments(scorer)
    except TypeError:
        return _wanted_arguments.__wrapped__(scorer)


@functools.lru_cache(64)
def _wanted_arguments(scorer: Any) -> tuple[str, ...]:
    try:
        signature = inspect.signature(scorer)
        wanted = tuple(name for name in list(signature.parameters)[1:] if name in ("files", "expected", "calls"))
        signature.bind(None, **dict.fromkeys(wanted))
    except (TypeError, ValueError):
        raise DefinitionError(
            f"{scorer!r:.80} is no scorer. Give a function of the run, which may also take files, expected and calls."
        ) from None
    return wanted


async def score(
    scorer: Scorer, run: Any, *, files: Path | None = None, expected: Any = None, calls: Sequence[ToolCall] = ()
) -> float | None:
    """Call a scorer and return its score from 0 to 1, or None if it cannot tell."""
    given = {"files": files, "expected": expected, "calls": calls}
    call = functools.partial(scorer, run, **{name: given[name] for name in check_scorer(scorer)})
    invocation = Invocation(call, is_async=is_async(scorer))
    try:
        if not await invocation.finish(SCORER_SECONDS):
            raise InvalidInput(f"The scorer {name_of(scorer)} took over {SCORER_SECONDS} s. Make it quicker.")
        value = await invocation.result()
    finally:
        invocation.task.cancel()
    value = value.item() if type(value).__module__ == "numpy" else value
    if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise InvalidInput(f"The scorer {name_of(scorer)} gave {value!r:.40}. Return a bool, or a number from 0 to 1.")
    return None if value is None else float(value)


def exact(run: Any, expected: Any) -> bool | None:
    """Score whether the answer is the expected one. Text may differ in case, spacing and a final full stop."""
    if expected is None:
        return None
    if isinstance(run.output, str) and isinstance(expected, str):
        return _normalized(run.output).removesuffix(".") == _normalized(expected).removesuffix(".")
    return bool(_as_data(run.output) == _as_data(expected))


def contains(run: Any, expected: Any) -> bool | None:
    """Score whether the answer has the expected words or number, each of a list of them, or the expected fields."""
    if expected is None:
        return None
    if not isinstance(run.output, str) or isinstance(expected, dict):
        answer, wanted = _as_data(run.output), _as_data(expected)
        if isinstance(answer, dict) and isinstance(wanted, dict):
            return all(name in answer and answer[name] == value for name, value in wanted.items())
        if answer == wanted or isinstance(wanted, dict):
            return bool(answer == wanted)
    text = _normalized(run.output)
    return all(
        _has_whole(text, _normalized(each)) for each in (expected if isinstance(expected, list | tuple) else [expected])
    )


def _has_whole(text: str, part: str) -> bool:
    """Return whether the text has the part as a whole word or number, so that 42 is not in 142, 42.5 or -42.

    Chinese and Japanese put no spaces between words, so their characters do not count as letters.
    """
    letter = r"[^\W\u3040-\u9fff]"
    before = after = ""
    if re.match(letter, part):
        before += rf"(?<!{letter})"
    if part[:1].isdigit():
        before += r"(?<!\d[.,])(?<!(?<!\w)-)"
    if re.match(letter, part[-1:]):
        after += rf"(?!{letter})"
    if part[-1:].isdigit():
        after += r"(?![.,]\d)"
    return bool(re.search(before + re.escape(part) + after, text))


def _normalized(value: Any) -> str:
    text = value if isinstance(value, str) else pydantic_core.to_json(value).decode()
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _as_data(value: Any) -> Any:
    with contextlib.suppress(ValueError):
        return pydantic_core.from_json(value) if isinstance(value, str) else pydantic_core.to_jsonable_python(value)
    return value


class Trial(Value, frozen=True):
    """One run of an agent on a case.

    `score` is the mean of `scores`. It is None if the trial is inconclusive, and then `note` says why. `usd` is None
    if the model has no known price. `output` is the start of the answer.
    """

    case: str
    repeat: int = 1
    run: str | None = None
    score: float | None = None
    scores: dict[str, float] = {}  # noqa: RUF012
    note: str = ""
    output: str = ""
    usd: float | None = 0
    tokens: int = 0

    @property
    def cause(self) -> str:
        """The first line of the note, which has none of the run's data."""
        return self.note.partition("\n")[0]


class Evaluation(Value, frozen=True):
    """The trials of one agent on a set of cases. If a limit ended it early, `stopped` says which."""

    id: str
    trials: tuple[Trial, ...] = ()
    stopped: str = ""

    @property
    def score(self) -> float | None:
        """The mean score of the conclusive trials, or None if there are none."""
        return mean(each.score for each in self.trials)

    @property
    def inconclusive(self) -> int:
        """The number of trials that have no score."""
        return sum(each.score is None for each in self.trials)

    @property
    def usd(self) -> float | None:
        """What the trials cost in dollars, or None if the model has no known price."""
        costs = [each.usd for each in self.trials if each.usd is not None]
        return sum(costs) if any(costs) or len(costs) == len(self.trials) else None

    @property
    def tokens(self) -> int:
        """The input and output tokens of all trials."""
        return sum(each.tokens for each in self.trials)


class Pair(Value, frozen=True):
    """The trials of the old and the new agent on one repeat of one case."""

    case: str
    repeat: int
    old: Trial
    new: Trial

    @property
    def winner(self) -> Literal["old", "new", "tie", "inconclusive"]:
        """Which agent scored higher. It is "inconclusive" if either has no score."""
        if self.old.score is None or self.new.score is None:
            return "inconclusive"
        gain = self.new.score - self.old.score
        if abs(gain) < 1e-9:
            return "tie"
        return "new" if gain > 0 else "old"


class Comparison(Value, frozen=True):
    """The result of comparing an old and a new agent on the same cases.

    `evidence` measures how sure it is that the new agent is better. It starts at 1, and must reach 10 for
    "accepted".
    """

    id: str
    verdict: Verdict
    reason: str
    evidence: float = 1
    pairs: tuple[Pair, ...] = ()
    stopped: str = ""

    @property
    def wins(self) -> int:
        """The number of pairs in which the new agent scored higher."""
        return self._count("new")

    @property
    def losses(self) -> int:
        """The number of pairs in which the old agent scored higher."""
        return self._count("old")

    @property
    def ties(self) -> int:
        """The number of pairs in which both scored the same."""
        return self._count("tie")

    @property
    def inconclusive(self) -> int:
        """The number of pairs in which either agent has no score."""
        return self._count("inconclusive")

    @property
    def old(self) -> float | None:
        """The old agent's mean score over the conclusive pairs, with each case counted once."""
        return self._mean(lambda each: each.old)

    @property
    def new(self) -> float | None:
        """The new agent's mean score over the conclusive pairs, with each case counted once."""
        return self._mean(lambda each: each.new)

    @property
    def usd(self) -> float | None:
        """What both agents' trials cost in dollars, or None if the model has no known price."""
        return self._all_trials().usd

    @property
    def tokens(self) -> int:
        """The input and output tokens of both agents' trials."""
        return self._all_trials().tokens

    @property
    def regression(self) -> bool:
        """Whether the new agent is worse by more than chance."""
        return self.verdict == "rejected"

    def _mean(self, side: Callable[[Pair], Trial]) -> float | None:
        scores: dict[str, list[float | None]] = {}
        for each in (each for each in self.pairs if each.winner != "inconclusive"):
            scores.setdefault(each.case, []).append(side(each).score)
        return mean(map(mean, scores.values()))

    def _count(self, winner: str) -> int:
        return sum(each.winner == winner for each in self.pairs)

    def _all_trials(self) -> Evaluation:
        return Evaluation(self.id, tuple(trial for each in self.pairs for trial in (each.old, each.new)))


def judged(id: str, pairs: Iterable[Pair], stopped: str = "") -> Comparison:
    """Return the comparison that these pairs amount to.

    The sequential test accepts the new agent, and the same test with wins and losses swapped rejects it.
    """
    so_far = Comparison(id, "unproven", "", pairs=tuple(pairs))
    wins, losses = so_far.wins, so_far.losses
    inconclusive = [each for each in so_far.pairs if each.winner == "inconclusive"]
    verdict: Verdict = "unproven"
    why = stopped or "That is too little to tell from chance."
    if evidence(losses, wins) >= ENOUGH:
        verdict, why = "rejected", "It is worse."
    elif evidence(wins, losses) >= ENOUGH:
        if len({each.case for each in so_far.pairs if each.winner == "new"}) < FEWEST_CASES:
            why = stopped or f"Its wins are on fewer than {FEWEST_CASES} different cases."
        elif (so_far.new or 0) < (so_far.old or 0) - 1e-9:
            why = "Its mean score is lower all the same."
        elif evidence(wins, losses + sum(bool(each.old.score) for each in inconclusive)) < ENOUGH:
            # Otherwise a change that sends the agent to some other outside tool would never be seen to lose.
            why = stopped or "It could not be scored on cases where the old one did well."
        else:
            verdict, why = "accepted", "It is better."
    if inconclusive and verdict == "unproven" and not stopped:
        first = inconclusive[0].old if inconclusive[0].old.score is None else inconclusive[0].new
        why += f" Inconclusive: {len(inconclusive)}, such as case {first.case}. {first.cause}"
    reason = f"The new one won {wins} and lost {losses} of {len(so_far.pairs)} pairs. {why}"
    return Comparison(id, verdict, reason, evidence(wins, losses), so_far.pairs, stopped)


def mean(scores: Iterable[float | None]) -> float | None:
    """Return the mean of the scores that are not None, or None if there are none."""
    known = [each for each in scores if each is not None]
    return statistics.fmean(known) if known else None
