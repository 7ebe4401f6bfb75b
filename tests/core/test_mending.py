"""Arguments that are wrong but have one meaning are mended. All others stay as they came."""

import datetime
import json
from decimal import Decimal
from typing import Any, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from backstay import Agent, Runtime, tool
from backstay.core.endpoint import ToolSpec
from backstay.core.mending import Mender
from backstay.core.messages import Call
from backstay.testing import ScriptedModel


class Line(BaseModel):
    sku: str
    count: int = 1


@tool
def order(
    city: str = "",
    limit: int = 10,
    rate: float = 1,
    urgent: bool = False,
    tags: list[str] = (),
    lines: list[Line] = (),
    headers: dict[str, int] | None = None,
    note: str | None = None,
    day: datetime.date | None = None,
    speed: Literal["slow", "fast"] = "slow",
    pair: tuple[int, str] = (0, ""),
    either: int | str = 0,
    anything: Any = None,
):
    """Order."""


mend = Mender(order.spec).mend
OSLO = '{"city":"Oslo"}'


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(OSLO),
        json.dumps(json.dumps(OSLO)),
        "{}" + OSLO,
        OSLO + "{}",
        OSLO + "\n" + OSLO,
        OSLO + "}",
        OSLO + '""',
        "null" + OSLO,
        '""' + OSLO,
        "{" + OSLO + "}",
        json.dumps(OSLO)[1:-1],
        OSLO + "\n</tool_call><|im_end|>",
        f"```json\n{OSLO}\n```",
        f"[{OSLO}]",
        "{'city': 'Oslo'}",
        '{city: "Oslo", }',
        f'{{"arguments": {OSLO}}}',
        json.dumps({"name": "order", "parameters": OSLO}),
        '{"city": "Oslo", "limit": null, "tags": "", "speed": "null", "day": "", "rate": "undefined"}',
    ],
)
def test_a_mangled_object_is_mended(text):
    assert mend(text) == OSLO


@pytest.mark.parametrize(
    ("text", "mended"),
    [
        ("None", "{}"),
        ("[]", "{}"),
        ('{"city": "a\nb"}', '{"city":"a\\nb"}'),
        ("{'city': 'it\\'s \"True\", }', 'urgent': True}", '{"city":"it\'s \\"True\\", }","urgent":true}'),
        ('{"limit": "5", "rate": "0.10", "urgent": "False"}', '{"limit":5,"rate":0.10,"urgent":false}'),
        ('{"limit": 9007199254740993.0}', '{"limit":9007199254740993}'),
        ('{"city": 1.10, "tags": [7]}', '{"city":"1.10","tags":["7"]}'),
        ("{\"tags\": \"['a', 'b']\"}", '{"tags":["a","b"]}'),
        ('{"tags": "a.txt", "lines": {"sku": "x"}}', '{"tags":["a.txt"],"lines":[{"sku":"x"}]}'),
        (json.dumps({"lines": json.dumps([{"sku": 1, "count": None}])}), '{"lines":[{"sku":"1"}]}'),
        (json.dumps({"headers": json.dumps({"a": "1"})}), '{"headers":{"a":1}}'),
        ('{"headers": "null", "day": "None"}', '{"headers":null,"day":null}'),
        (json.dumps({"tags": json.dumps('["a"]'), "limit": '"5"'}), '{"tags":["a"],"limit":5}'),
        (json.dumps({"speed": '\n"fast"\n'}), '{"speed":"fast"}'),
        ('{"pair": ["1", 2]}', '{"pair":[1,"2"]}'),
    ],
)
def test_a_value_of_the_wrong_kind_is_mended(text, mended):
    assert mend(text) == mended
    order.parameters.parse(mended)


@pytest.mark.parametrize(
    "text",
    [
        '{ "city": "[1]", "note": "null", "either": "5", "anything": "{}", "rate": 1.0, "headers": null }',
        '{"city": "Os',
        '{"city": "Oslo"',
        '{"tags": ["a", "b"',
        '{}{"city": "Os',
        '{"tags": "[\\"a\\", \\"b"}',
        OSLO + '{"city":"Rome"}',
        OSLO + " or perhaps Rome",
        "{'city': 'Oslo', 'city': 'Rome'}",
        '{"city": "C:\\dir\\new"}',
        '{"city": "say "hi""}',
        '{"city": Oslo}',
        '{"tags": ["a" "b"]}',
        '{"tags": [,]}',
        '{"tags": "a, b"}',
        '{"tags": {"0": "a"}}',
        '{"limit": "1,000"}',
        '{"limit": 1.5}',
        '{"limit": 1e999999999}',
        '{"limit": true, "urgent": 1, "city": false}',
        '{"rate": NaN}',
        '{"speed": "none"}',
        '{"speed": " Fast", "city": " \\"a\\" ", "note": []}',
        '{{"city": "Oslo"}',
        '{{"city": "Oslo"}, {"city": "Rome"}}',
        json.dumps(OSLO)[1:-2],
        '{"lines": [{"sku": null}]}',
        '{"unknown": null}',
        f'{{"name": "other", "arguments": {OSLO}}}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_what_is_valid_or_in_doubt_is_left_alone(text):
    assert mend(text) is text


def test_a_field_with_the_name_of_an_envelope_is_no_envelope():
    spec = ToolSpec("t", "", {"type": "object", "properties": {"input": {"type": "object"}}})
    assert Mender(spec).mend('{"input": {"a": 1}}') == '{"input": {"a": 1}}'


KEYWORDS = ["type", "properties", "items", "prefixItems", "anyOf", "allOf", "$ref", "required", "enum", "const", "a"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "#", "1", "object", "array", "string", "a"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(JSON, JSON)
def test_any_schema_of_a_server_gives_json(schema, value):
    spec = ToolSpec("t", "", {"type": "object", "properties": {"a": schema}})
    assert json.loads(Mender(spec).mend(json.dumps({"a": value}))).keys() <= {"a"}


def test_the_approver_sees_what_the_tool_gets(store):
    paid = []

    @tool(approval=True)
    def pay(to: list[str], amount: Decimal, fee: Decimal, days: int = 30):
        """Pay."""
        paid.append((to, str(amount), str(fee), days))

    arguments = """{'to': '["ann"]', 'amount': 12345678901234567.89, 'fee': 1.10, 'days': None}"""
    agent = Agent("a", model=ScriptedModel([Call("pay", arguments), "Done."]), tools=[pay])
    with Runtime(store) as rt:
        (approval,) = rt.run(agent, "Pay").approvals
        assert approval.arguments == {"to": ["ann"], "amount": "12345678901234567.89", "fee": 1.1, "days": 30}
        rt.approve(approval.id, by="ops")
        rt.wait(approval.run)
    assert paid == [(["ann"], "12345678901234567.89", "1.10", 30)]
