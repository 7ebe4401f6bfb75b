"""The setting that switches learning on."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from backstay.core.budget import Budget, check_amount, check_choice
from backstay.core.errors import DefinitionError
from backstay.core.model import Models
from backstay.evals.cases import Case, as_cases
from backstay.evals.replay import check_simulators

Waiver: TypeAlias = Literal["handwritten", "tool-output", "scripts", "allowed-tools"]
Questions: TypeAlias = Literal["auto", "whole", "stepwise"]
DEFAULT_TOKENS = 2_000_000


@dataclass(frozen=True, kw_only=True)
class Learning:
    """The settings for learning from runs.

    Switch it on with `Runtime(learning=Learning())`, which also turns on starting snapshots.

    Args:
        model: The model that proposes changes. By default the agent's own.
        budget: Dollars and tokens for each proposal, its gate included. 2,000,000 tokens unless either is set.
        per_day: How many proposals may be begun in 24 hours, for the host and for each tenant.
        every: Seconds between rounds of scanning and proposing, where `drive="all"`. With None, only on request.
        cases: Your own cases for the gate, or the path of a file of them.
        simulators: Stand-ins for outside tools in the gate, by the tool's name.
        unreviewed: The kinds of change that need no person once the gate has accepted them.
        repeats: How many successful runs of one kind of task suggest a new skill.
        questions: How the proposer is asked: for the `"whole"` edit at once, or `"stepwise"`, in short questions that
            a small model can answer. `"auto"` is stepwise on a local server, and after a whole answer that is unusable.
    """

    model: Models | None = None
    budget: Budget = field(default_factory=Budget)
    per_day: int = 10
    every: float | None = 600
    cases: str | os.PathLike[str] | Iterable[Case | Mapping[str, Any] | str] = ()
    simulators: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    unreviewed: Collection[Waiver] = ()
    repeats: int = 3
    questions: Questions = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.budget, Budget) or self.budget != Budget(usd=self.budget.usd, tokens=self.budget.tokens):
            raise DefinitionError("Learning(budget=) takes dollars and tokens only, as in Budget(usd=2).")
        for name, least in (("per_day", 1), ("repeats", 2)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise DefinitionError(f"Learning({name}=) must be a whole number from {least} up, not {value!r:.40}.")
        check_amount("Learning(every=)", self.every, positive=True)
        check_choice("Learning(questions=)", self.questions, Questions)
        check_simulators(self.simulators)
        given: Any = self.unreviewed
        waived = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
        for each in waived:
            check_choice("Each of Learning(unreviewed=)", each, Waiver)
        object.__setattr__(self, "unreviewed", waived)
        object.__setattr__(self, "cases", tuple(as_cases(self.cases)) if self.cases else ())
        if self.budget == Budget():
            object.__setattr__(self, "budget", Budget(tokens=DEFAULT_TOKENS))
