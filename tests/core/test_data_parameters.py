"""Parameters with the types of NumPy, pandas, Polars and Arrow."""

import json
from typing import Annotated

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from backstay import Agent, DefinitionError, tool
from backstay.core.data_values import unpacked
from backstay.testing import ScriptedModel, call

BIG = 2**60 + 1
ROWS = [{"id": BIG, "rate": 0.1, "name": "a"}, {"id": None, "rate": 2, "name": None}]


def taking(kind):
    def take(x):
        """Take it."""

    take.__annotations__["x"] = kind
    return tool(take)


def parsed(kind, given):
    return taking(kind).parameters.parse(json.dumps({"x": given}))["x"]


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (np.int64, BIG),
        (np.uint8, 255),
        (np.float32, 0.1),
        (np.float64, 0.1),
        (np.bool_, True),
        (np.datetime64, "2030-01-02T03:04:05.123456789"),
        (np.ndarray, [[1, 2], [3, BIG]]),
        (np.ndarray, [1, 2**63 + 1]),
        (np.ndarray, ["a", "b"]),
        (pd.Timestamp, "2030-01-02T03:04:05.123456789+01:00"),
        (pd.Timedelta, "P1DT2H3M4S"),
        (pd.Series, [BIG, None]),
        (pd.Series, {"a": BIG, "b": 0.5}),
        (pd.DataFrame, ROWS),
        (pl.DataFrame, ROWS),
        (pl.Series, [1, 0.5, None]),
        (pa.Table, ROWS),
    ],
)
def test_an_argument_has_its_type_and_all_its_digits(kind, given):
    value = parsed(kind, given)
    assert type(value) is kind and unpacked(value) == given


@pytest.mark.parametrize(("dtype", "given"), [(np.float32, [[1, 0.5]]), (np.int8, []), (np.uint64, [1, 2**63 + 1])])
def test_an_array_has_the_dtype_that_is_named(dtype, given):
    array = parsed(NDArray[dtype], given)
    assert (array.dtype, array.tolist()) == (dtype, given)


def test_the_types_are_found_inside_others():
    kind = Annotated[dict[str, list[np.int8 | None]], "Counts."]
    assert [type(each) for each in parsed(kind, {"a": [1, None]})["a"]] == [np.int8, type(None)]
    assert taking(Annotated[np.uint8, Field(description="A level.")]).schema["properties"]["x"] == {
        "type": "integer",
        "minimum": 0,
        "maximum": 255,
        "description": "A level.",
    }


@pytest.mark.parametrize(
    ("kind", "given", "problem"),
    [
        (np.uint8, 256, "less than or equal to 255"),
        (np.int64, 2**63, "Overflow"),
        (np.float32, 1e39, "less than or equal"),
        (Annotated[np.float64, Field(gt=0)], 0, "greater than 0"),
        (Annotated[np.ndarray, AfterValidator(lambda array: array.reshape(3))], [1, 2], "cannot reshape"),
        (NDArray[np.int64], [[1.5]], "fractional"),
        (NDArray[np.uint8], [[300]], "less than or equal to 255"),
        (np.ndarray, [[1], [2, 3]], "same length"),
        (np.ndarray, [1, "a"], "one type"),
        (np.ndarray, [BIG, 0.5], "exactly"),
        (np.datetime64, "2030-01-02T03:04+01:00", "no time zone"),
        (pd.Timestamp, "now", "isoformat"),
        (pd.Timestamp, "01/02/2030", "isoformat"),
        (pd.DataFrame, [{"a": 1}, {"b": 1}], "same keys"),
    ],
)
def test_a_value_that_would_be_changed_is_refused(kind, given, problem):
    with pytest.raises(ValueError, match=problem):
        parsed(kind, given)


@pytest.mark.parametrize("kind", [np.random.Generator, NDArray[np.complex128]])
def test_a_type_with_no_json_form_is_refused_when_the_tool_is_defined(kind):
    with pytest.raises(DefinitionError, match="cannot be described as JSON"):
        taking(kind)


def test_a_table_passes_the_policy_and_an_approval_and_comes_back(runtime):
    half = np.float32(0.5)

    @tool(approval=True)
    def scale(table: pd.DataFrame, by: np.float32 = half, mask: NDArray[np.bool_] | None = None) -> pd.DataFrame:
        """Scale a table."""
        return table * by

    assert scale.schema["properties"]["by"]["default"] == 0.5
    asked = []
    rt = runtime(policy=lambda request: asked.append(request.arguments) or "allow")
    script = [call(scale, table=[{"n": 3}], mask=[True, False]), lambda request: request.messages[-1].text]
    run = rt.run(Agent("a", model=ScriptedModel(script), tools=[scale]), "Go")
    (approval,) = run.approvals
    assert asked[0] == approval.arguments == {"table": [{"n": 3}], "by": 0.5, "mask": [True, False]}
    rt.approve(approval.id, by="ann")
    assert rt.wait(run).output == '[{"n":1.5}]'
