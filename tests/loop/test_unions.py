"""An invalid value is sent back to the model, though a laxer member of its union would take it."""

import datetime
import enum
import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from pydantic import BaseModel, ConfigDict, Field, Json, RootModel, create_model, model_validator
from typing_extensions import TypedDict

from backstay import Hook, Replace
from backstay.testing import call
from tests.engine.stage import outcomes, scripted

DAY = datetime.date(2025, 1, 10)
BAD, GOOD = {"number": "AK1", "date": "Jan 10"}, {"number": "AK1", "date": "2025-01-10"}


class Flight(BaseModel):
    number: str
    date: datetime.date


class NoFlight(BaseModel):
    """There is none."""


class Note(BaseModel):
    text: str = ""


class Number(BaseModel):
    number: str


class Anything(BaseModel):
    model_config = ConfigDict(extra="allow")


class Checked(Flight):
    @model_validator(mode="after")
    def is_ours(self):
        if not self.number.startswith("AK"):
            raise ValueError("not one of ours")
        return self


@dataclass
class DataFlight:
    number: str
    date: datetime.date


@dataclass
class DataNote:
    text: str = ""


class DictFlight(TypedDict):
    number: str
    date: datetime.date


class DictNote(TypedDict, total=False):
    text: str


class Leg(NamedTuple):
    found: Flight | NoFlight


class Trip(BaseModel):
    found: Flight | NoFlight | None = Field(None, alias="Found")
    later: "list[Trip | NoFlight]" = []


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: list[Flight | NoFlight] = []


FLIGHT = Flight(**GOOD)
Strict, Lax = create_model("Strict", leg=(Flight, ...)), create_model("Lax", leg=(NoFlight, ...))
Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("kind", "bad", "good", "value"),
    [
        *((Flight | lax, BAD, GOOD, FLIGHT) for lax in (NoFlight, Note, Number, Anything, DataNote, DictNote)),
        *((lax | Flight, BAD, GOOD, FLIGHT) for lax in (NoFlight, Note, Number, DataNote, DictNote)),
        (Flight | dict[str, Any], BAD, {"other": 1}, {"other": 1}),
        (Flight | NoFlight | None, BAD, None, None),
        (Flight | NoFlight, {"number": "AK1"}, {}, NoFlight()),
        (Flight | NoFlight, {"flight": GOOD}, GOOD, FLIGHT),
        (Flight | Number, {"number": "AK1", "day": "2025-01-10"}, {"number": "AK1"}, Number(number="AK1")),
        (Checked | NoFlight, GOOD | {"number": "X"}, GOOD, Checked(**GOOD)),
        (Flight | str, json.dumps(BAD), "None today.", "None today."),
        (DataNote | DataFlight, BAD, GOOD, DataFlight("AK1", DAY)),
        (DictNote | DictFlight, BAD, GOOD, {"number": "AK1", "date": DAY}),
        (list[Flight | NoFlight], [GOOD, BAD], [GOOD, {}], [FLIGHT, NoFlight()]),
        (list[NoFlight] | list[Flight], [GOOD, BAD], [GOOD], [FLIGHT]),
        (Sequence[Flight | NoFlight], [BAD], [GOOD], [FLIGHT]),
        (deque[Flight | NoFlight], [BAD], [GOOD], deque([FLIGHT])),
        (tuple[Flight | NoFlight, ...], [GOOD, BAD], [GOOD], (FLIGHT,)),
        (tuple[int, Flight | NoFlight], [1, BAD], [1, GOOD], (1, FLIGHT)),
        (Leg, [BAD], [GOOD], Leg(FLIGHT)),
        (list[dict[str, Flight | NoFlight]], [{"a": BAD}], [{"a": GOOD}], [{"a": FLIGHT}]),
        (Lax | Strict, {"leg": BAD}, {"leg": GOOD}, Strict(leg=FLIGHT)),
        (Trip | None, {"later": [{"Found": BAD}]}, {"Found": GOOD}, Trip(Found=FLIGHT)),
        (RootModel[Flight | NoFlight], BAD, GOOD, RootModel[Flight | NoFlight](FLIGHT)),
        (Pet, {"kind": "dog", "tricks": [BAD]}, {"kind": "cat"}, Cat(kind="cat")),
    ],
    ids=lambda value: str(value).replace(f"{__name__}.", "")[:30],
)
def test_an_invalid_answer_is_asked_for_again_and_the_valid_one_reads_back(rt, kind, bad, good, value):
    agent = scripted({"value": bad}, {"value": good}, output=kind)
    run = rt.run(agent, "Go")
    assert len(agent.model.requests) == 2
    assert repr(run.output) == repr(rt.get(run).output) == repr(value)


@pytest.mark.parametrize(
    ("kind", "given", "value"),
    [
        (Flight | NoFlight, GOOD | {"remark": "cheap"}, FLIGHT),
        (Cat | Dog, {"kind": "cat", "remark": "grey"}, Cat(kind="cat")),
        (Flight | Note, {"text": "None."}, Note(text="None.")),
        (Flight | dict[str, Any], {"number": 1, "colour": "red"}, {"number": 1, "colour": "red"}),
        (Flight | str, '{"colour": "red"}', '{"colour": "red"}'),
        (Note | int, {"remark": "x"}, Note()),
        (datetime.date | str, "soon", "soon"),
    ],
)
def test_a_valid_member_is_accepted_at_once(rt, kind, given, value):
    assert rt.run(scripted({"value": given}, output=kind), "Go").output == value


def test_the_model_reads_what_is_wrong_with_the_member_that_it_meant(rt):
    agent = scripted({"value": BAD}, {"value": GOOD}, output=Flight | NoFlight)
    rt.run(agent, "Go")
    assert "date: Input should be a valid date" in agent.model.requests[1].messages[-1].text


def test_fields_beside_an_empty_value_are_not_taken_for_none(rt):
    assert rt.run(scripted({"value": None, **GOOD}, {"value": GOOD}, output=Flight | None), "Go").output == FLIGHT


@pytest.mark.parametrize(
    ("kind", "replacement", "output"),
    [
        (Flight | NoFlight, NoFlight(), NoFlight()),
        (Flight | NoFlight, BAD, None),
        (Flight | None, BAD, None),
        (Flight | DataFlight, DataFlight("AK1", DAY), None),
    ],
)
def test_a_hooks_replacement_is_stored_only_if_it_reads_back_as_itself(rt, kind, replacement, output):
    hook = Hook("output", lambda answer: Replace(replacement))
    run = rt.run(scripted({"value": GOOD}, output=kind, hooks=[hook]), "Go")
    if output is None:
        assert (run.status, run.reason) == ("failed", "hook_error") and "Jan 10" not in run.message
    else:
        assert run.output == output


def test_a_tool_is_not_called_with_the_laxer_member(rt):
    booked = []

    def book(first: Flight | NoFlight, **others: list[Flight | Note]) -> str:
        """Book flights."""
        booked.append((first, others))
        return "Booked."

    calls = call(book, first=BAD), call(book, first=GOOD, back=[BAD]), call(book, first=GOOD, back=[GOOD])
    run = rt.run(scripted(*calls, "Done.", tools=[book]), "Go")
    assert (outcomes(rt, run), booked) == (["not_started", "not_started", "ok"], [(FLIGHT, {"back": [FLIGHT]})])


class Status(enum.Enum):
    FOUND = "found"


class Found(BaseModel):
    status: Literal["found"]
    data: Flight


class FoundByEnum(BaseModel):
    status: Status
    data: Flight


class Rejected(BaseModel):
    status: Literal["rejected"]
    data: dict[str, Any]


class OpenNumber(Number):
    model_config = ConfigDict(extra="allow")


class Packed(BaseModel):
    inner: Json[Flight | NoFlight]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Found | Rejected, {"status": "rejected", "data": BAD}),
        (FoundByEnum | Rejected, {"status": "rejected", "data": BAD}),
        (Flight | OpenNumber, {"number": "AK1", "gate": "B4"}),
    ],
    ids=["a tag above a dict", "an enum as a tag", "a member that keeps other keys"],
)
def test_a_valid_member_is_taken_though_it_resembles_another(rt, kind, value):
    run = rt.run(scripted({"value": value}, output=kind), "Go")
    assert run.output.model_dump() == value


def test_a_field_that_holds_json_as_text_is_checked_inside(rt):
    run = rt.run(scripted({"inner": json.dumps(BAD)}, {"inner": json.dumps(GOOD)}, output=Packed), "Go")
    assert run.output.inner == Flight(number="AK1", date=DAY)


@pytest.mark.parametrize("lax", [Anything, dict[str, str]])
def test_a_misspelt_key_does_not_make_it_a_member_that_takes_any_key(rt, lax):
    misspelt = {"number": "AK1", "dates": "2025-01-10"}
    run = rt.run(scripted({"value": misspelt}, {"value": GOOD}, output=Flight | lax), "Go")
    assert outcomes(rt, run)[0] != "ok" and len(outcomes(rt, run)) == 2
