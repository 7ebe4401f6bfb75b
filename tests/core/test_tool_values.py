"""What passes between a tool and the model: its author's words, its arguments' digits, and its results' types."""

import dataclasses
import json
from decimal import Decimal
from typing import Annotated, NamedTuple

import attrs
import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pydantic import AfterValidator, BaseModel, Field
from typing_extensions import Doc, TypeAliasType, TypedDict

from backstay import Agent, tool
from backstay.core.output import OutputFormat
from backstay.core.results import read_result
from backstay.guard.consent import fingerprint
from backstay.testing import ScriptedModel, call

GOOGLE = """Pay.

Args:
    cents (int): The amount,
        in cents.
    to: Who gets it: a name.

Ask first.

Note:
    Never twice.

Raises:
    ToolError: If closed.
"""
NUMPY = """Pay.

Parameters
----------
cents : int
    The amount,
    in cents.
to
    Who gets it: a name.

Warnings
--------
Never twice.
"""
SPHINX = """Pay.

:param int cents: The amount,
    in cents.
:param to: Who gets it: a name.
:type to: str

.. warning:: Never twice.
"""


def documented(text):
    def pay(cents: int, to: str):
        pass

    pay.__doc__ = text
    return tool(pay)


@pytest.mark.parametrize(
    ("text", "description"),
    [
        (GOOGLE, "Pay.\n\nAsk first.\n\nNote:\n    Never twice.\n\nRaises:\n    ToolError: If closed."),
        (NUMPY, "Pay.\n\nWarnings\n--------\nNever twice."),
        (SPHINX, "Pay.\n\n\n.. warning:: Never twice."),
    ],
    ids=["google", "numpy", "sphinx"],
)
def test_only_the_notes_on_parameters_leave_the_description(text, description):
    made = documented(text)
    assert made.description == description
    notes = [each["description"] for each in made.schema["properties"].values()]
    assert notes == ["The amount,\nin cents.", "Who gets it: a name."]


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    amount: MARK, misspelt.\n    to: A name.",
        "Args:\n    to: A name.\n    MARK, in prose.",
        "Args:\n    MARK, in prose.\n    to: A name.",
        "Args:\n    to (a name (MARK)): A name.",
        "Args:\nto: A name.\nMARK: not indented.",
        "Parameters\n----------\nto : {'MARK', 'other'}\n    A name.",
        "Args:\n    to: A name.\n\nReturns:\n    MARK: a receipt.",
        ":param other: MARK.\n:param to: A name.",
    ],
)
def test_an_odd_docstring_loses_nothing(section):
    assert "MARK" in str(documented(f"Pay.\n\n{section}").spec)


def test_annotations_reach_the_model_at_any_depth():
    class Model(BaseModel):
        a: Annotated[int, "one"] = Field(alias="A")

    @dataclasses.dataclass
    class Record:
        b: Annotated[int, "two"] | None

    class Keys(TypedDict):
        c: list[Annotated[int, Doc("three")]]

    class Finder:
        """four"""

        def __call__(self, m: Model, r: Record, k: Keys, n: Annotated[int, Field(description="five")], **rest: int):
            """six

            Args:
                n: seven
                **rest: eight
            """

    told = str(tool(Finder()).spec)
    assert [word for word in ("one", "two", "three", "four", "five", "six", "seven", "eight") if word not in told] == []


def test_the_texts_of_an_alias_and_of_a_named_tuple_reach_the_model():
    class Point(NamedTuple):
        """On the map."""

        x: Annotated[int, "eastwards"]

    city = TypeAliasType("city", Annotated[str, "in English"])

    def go(to: list[city], at: Point):
        """Go."""

    told = [each["description"] for each in tool(go).schema["properties"].values()]
    assert told == ["in English", "On the map.\nx: eastwards"]


def test_a_decimal_keeps_its_digits_wherever_it_is():
    class Bill(BaseModel):
        amounts: dict[str, list[Decimal | None]]

    @tool
    def pay(bill: Bill, other: float | str, **fees: Decimal):
        """Pay."""

    given = pay.parameters.parse(
        '{"bill": {"amounts": {"a": [1.10, 0.12345678901234567891]}}, "other": 1.10, "x": 2.50}'
    )
    assert list(map(str, given["bill"].amounts["a"])) == ["1.10", "0.12345678901234567891"]
    assert (given["other"], str(given["x"])) == (1.1, "2.50")
    output = OutputFormat(Decimal, "")
    assert str(output.shape.parse(output.accept('{"value": 12345678901234567.80}'))) == "12345678901234567.80"


@attrs.define
class Account:
    balance: Decimal
    password: str = attrs.field(repr=False)


class Point(msgspec.Struct):
    x: int


FRAME = pd.DataFrame(
    {"id": [2**60 + 1, 2], "rate": np.float32([0.1, np.nan]), "at": pd.to_datetime(["2020-01-02", None])}
)
ROWS = [{"id": 2**60 + 1, "rate": 0.1, "at": "2020-01-02T00:00:00"}, {"id": 2, "rate": None, "at": None}]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({"n": np.int64(3), "x": np.float32(0.1), "ok": np.True_}, {"n": 3, "x": 0.1, "ok": True}),
        ([np.arange(4).reshape(2, 2), np.array(3), np.float32([[0.1]])], [[[0, 1], [2, 3]], 3, [[0.1]]]),
        (np.array(["2020-01-02", "NaT"], "datetime64[ns]"), ["2020-01-02T00:00:00.000000000", None]),
        (np.array([(1, 0.5)], [("a", int), ("b", float)]), [{"a": 1, "b": 0.5}]),
        (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
        (FRAME, ROWS),
        (FRAME[["id", "at"]].to_dict("records"), [{"id": each["id"], "at": each["at"]} for each in ROWS]),
        (FRAME.set_index("id"), ROWS),
        (FRAME[:0], {"columns": ["id", "rate", "at"], "rows": []}),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {"columns": ["a", "a"], "rows": [[1, 2]]}),
        (pd.DataFrame({"n": range(100)}), [{"n": n} for n in range(100)]),
        (pd.Series([1, None], ["a", "b"], "Int64"), {"a": 1, "b": None}),
        (pd.Series([1, 2], range(2020, 2022)), {"2020": 1, "2021": 2}),
        (pd.DataFrame({"n": [5, 6, 7]}).query("n > 5"), [{"index": 1, "n": 6}, {"index": 2, "n": 7}]),
        (pd.DataFrame({"k": ["a"]}).groupby("k"), [["a", [{"k": "a"}]]]),
        (pd.Series([1, 2], ["a", "a"]), [["a", 1], ["a", 2]]),
        ([pl.DataFrame({"a": [Decimal("1.10")]}), pl.Series([1, None])], [[{"a": "1.10"}], [1, None]]),
        ([pa.table({"a": [1]}), pa.array([1.5]), pa.scalar(True)], [[{"a": 1}], [1.5], True]),
        ([Account(Decimal("1.10"), "secret"), Point(1)], [{"balance": "1.10"}, {"x": 1}]),
    ],
)
def test_a_result_keeps_its_types_and_digits(value, shown):
    assert read_result(value)[0].text == json.dumps(shown, separators=(",", ":"))


def test_an_array_beyond_the_limit_is_refused_unread():
    with pytest.raises(ValueError, match="more than 1,000,000 values"):
        read_result(np.broadcast_to(0, (10**6, 10**6)))


@tool
def transfer(amounts: Annotated[list[int], AfterValidator(np.array)], memo: str = ""):
    """Transfer each amount."""


def test_calls_that_take_an_array_are_told_apart_by_its_values():
    one, other = '{"amounts": [1, 2]}', '{"amounts": [1, 3]}'
    assert transfer.compare_calls(one, other) == "different"
    assert transfer.compare_calls(one, '{"amounts": [1, 2], "memo": ""}') == "identical"
    assert fingerprint(transfer, one, "") != fingerprint(transfer, other, "")


def test_a_policy_is_asked_about_every_value_of_an_array(runtime):
    asked, amounts = [], list(range(1001))  # NumPy's own text leaves out the middle of so many.
    rt = runtime(policy=lambda request: asked.append(request.arguments) or "deny")
    rt.run(Agent("a", model=ScriptedModel([call(transfer, amounts=amounts), "No."]), tools=[transfer]), "Go")
    assert asked == [{"amounts": amounts, "memo": ""}]
