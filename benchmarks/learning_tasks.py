"""Families of small tasks for the learning benchmark. Each has house rules that only its checker knows.

A family's items are split by position: the first for training, the next for the gate, and the last are held out.
"""

import calendar
import re
from collections.abc import Callable
from dataclasses import dataclass

TRAINING, GATE = 3, 12


@dataclass(frozen=True)
class Rule:
    """A house rule: how the checker words it, and whether an answer keeps it, given the right answer."""

    text: str
    holds: Callable[[str, str], object]


@dataclass(frozen=True)
class Family:
    name: str
    description: str
    first_skill: str
    rules: tuple[Rule, ...]
    tasks: list[tuple[str, str]]

    @property
    def training(self) -> list[tuple[str, str]]:
        return self.tasks[:TRAINING]

    @property
    def gate(self) -> list[tuple[str, str]]:
        return self.tasks[TRAINING : TRAINING + GATE]

    @property
    def held_out(self) -> list[tuple[str, str]]:
        return self.tasks[TRAINING + GATE :]

    def score(self, answer: str, right: str) -> float:
        """Return 1 for the right answer, and otherwise a part for each rule that is kept."""
        if answer.strip() == right:
            return 1
        return sum(bool(rule.holds(answer.strip(), right)) for rule in self.rules) / (len(self.rules) + 1)

    def correction(self, answer: str, right: str) -> str | None:
        """Return what the checker says: the first broken rule and the right answer, or None if nothing is wrong."""
        if answer.strip() == right:
            return None
        broken = [rule.text for rule in self.rules if not rule.holds(answer.strip(), right)]
        return " ".join([*broken[:1], f"This one should be {right}"])


_TITLES = """Sales Plan, Travel Policy, Team Budget, Safety Rules, Price List, Board Minutes, Hiring Guide,
Launch Notes, Annual Report, Office Map, Brand Colors, Client Survey, Release Steps, Audit Findings, Holiday Rota,
Supplier Terms, Training Agenda, Risk Register, Press Kit, Design Review, Meeting Rooms, Tax Summary,
Product Roadmap, Fire Drill, Welcome Letter, Stock Count, Parking Permits, Support Hours, Market Study,
Backup Schedule"""
_NAMES = """Ada Brook, Ben Carter, Cora Dunn, Dev Ellis, Eva Frost, Finn Grant, Gia Hale, Hugo Irwin, Iris Jones,
Jack Knox, Kate Lowe, Leo Marsh, Mia Nash, Noah Owen, Olga Price, Paul Quinn, Rosa Stone, Sam Tate, Tina Vance,
Umar Wells, Vera Young, Will Adams, Zoe Blake, Alan Cole, Beth Drake, Carl Evans, Dina Ford, Eric Gray, Faye Holt,
Glen Kerr"""


def _items(text: str) -> list[list[str]]:
    return [item.split() for item in text.split(",")]


def _date(number: int) -> tuple[str, str]:
    day, month, year = 1 + number * 11 % 28, 1 + number * 5 % 12, 2021 + number % 7
    return f"Stamp the date {day} {calendar.month_name[month]} {year}", f"{year}/{month:02}/{day:02}"


FAMILIES = [
    Family(
        "files",
        "Name a file.",
        "Answer with the file name only.",
        (
            Rule("File names are lower case, with hyphens.", lambda answer, right: right[:-3] in answer),
            Rule("File names end in .md.", lambda answer, right: answer.endswith(".md")),
        ),
        [(f"Name the file for: {first} {last}", f"{first}-{last}.md".lower()) for first, last in _items(_TITLES)],
    ),
    Family(
        "badges",
        "Print a badge.",
        "Answer with the text of the badge only.",
        (
            Rule(
                "A badge has the last name, a comma, then the first name.",
                lambda answer, right: right.lower() in answer.lower(),
            ),
            Rule("A badge is all in capitals.", lambda answer, right: answer.isupper()),
        ),
        [(f"Print a badge for {first} {last}", f"{last}, {first}".upper()) for first, last in _items(_NAMES)],
    ),
    Family(
        "dates",
        "Stamp a date.",
        "Answer with the date only, in digits.",
        (Rule("Dates are written as YYYY/MM/DD.", lambda answer, right: re.search(r"\d{4}/\d\d/\d\d", answer)),),
        [_date(number) for number in range(2, 32)],
    ),
]
