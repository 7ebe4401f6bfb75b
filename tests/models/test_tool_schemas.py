"""Tools' schemas are fitted to each provider, and the arguments are mapped back."""

import json
import re
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from backstay import Agent, AsyncRuntime, Model, tool
from backstay.core.endpoint import ToolSpec
from backstay.models import schema_dialects, tool_schemas
from backstay.models.providers import locate
from tests.models.server import says

CLAUDE, GPT, GEMINI = "anthropic:claude-sonnet-5-5", "openai:gpt-5.6-terra", "google:gemini-3.8-flash"
OPEN, ROUTED = "groq:openai/gpt-oss-120b", "openrouter:google/gemini-3.8-flash"
MODELS = CLAUDE, GPT, GEMINI, OPEN, ROUTED


def fitted(name, schema):
    return tool_schemas.fit(ToolSpec("f", "Do it.", schema), schema_dialects.dialect(locate(Model(name))))


def of(**properties):
    return {"type": "object", "properties": properties}


def nodes(value):
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from nodes(each)


class Cat(BaseModel):
    """A cat."""

    kind: Literal["cat"]
    lives: Annotated[int, Field(gt=0)]


class Pack(BaseModel):
    kind: Literal["pack"]
    members: list["Pack"]


@tool
def adopt(pet: Annotated[Cat | Pack, Field(discriminator="kind")], at: tuple[float, float], spare: Cat | None = None):
    """Adopt a pet."""


@pytest.mark.parametrize("name", [CLAUDE, GPT, GEMINI, OPEN])
def test_a_fitted_schema_means_the_same(name):
    check = Draft202012Validator(fitted(name, adopt.spec.schema).spec.schema).is_valid
    pack = {"kind": "pack", "members": [{"kind": "pack", "members": []}]}
    assert check({"pet": pack, "at": [1, 2], "spare": {"kind": "cat", "lives": 9}})
    assert not check({"pet": pack | {"members": [pack | {"members": [1]}]}, "at": [1, 2]})
    assert not check({"pet": pack, "at": [1, "2"]})


def test_only_what_recurses_is_a_reference_for_an_open_model():
    assert list(fitted(OPEN, adopt.spec.schema).spec.schema["$defs"]) == ["Pack"]
    assert set(fitted(CLAUDE, adopt.spec.schema).spec.schema["$defs"]) == {"Cat", "Pack"}


def test_gemini_through_a_gateway_gets_the_openapi_subset_and_the_rest_in_words():
    schema = fitted(ROUTED, adopt.spec.schema).spec.schema
    assert not {"$ref", "$defs", "oneOf", "const", "prefixItems", "exclusiveMinimum"} & {
        k for n in nodes(schema) for k in n
    }
    assert "exclusiveMinimum: 0" in json.dumps(schema) and "A cat." in json.dumps(schema)
    assert schema["properties"]["spare"]["nullable"]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"type": "array"}, {"type": "array", "items": {}}),
        ({"type": "Int", "description": None}, {"type": "integer"}),
        ({"type": "any"}, {}),
        (True, {}),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, {"type": "number", "exclusiveMinimum": 0}),
        ({"type": "string", "required": True}, {"type": "string", "description": "(required: true)"}),
        ({"pattern": "^(?!x)", "description": "A name."}, {"description": 'A name. (pattern: "^(?!x)")'}),
        ({"$ref": "http://127.0.0.1:1/other.json", "title": "A"}, {"title": "A"}),
        ({"$ref": "#/properties/b"}, {"type": "string"}),
        ({"type": "object", "required": ["c"]}, {"type": "object", "required": ["c"], "properties": {"c": {}}}),
    ],
)
def test_what_providers_refuse_is_respelled(given, sent):
    assert fitted(OPEN, of(a=given, b={"type": "string"})).spec.schema["properties"]["a"] == sent


def test_the_top_is_one_object():
    text = {"type": "string"}
    for root in (
        {"anyOf": [of(a=text), of(b=text)]},
        {"$ref": "#/definitions/A", "definitions": {"A": of(a=text, b=text)}},
    ):
        schema = fitted(CLAUDE, root).spec.schema
        assert schema.items() >= of(a=text, b=text).items() and not schema.keys() & {"anyOf", "$ref"}


def test_definitions_that_multiply_are_not_written_out_without_end():
    def twice(n):
        return of(a={"$ref": f"#/$defs/{n}"}, b={"$ref": f"#/$defs/{n}"})

    schema = twice(0) | {"$defs": {str(n): twice(n + 1) for n in range(60)}}
    for name in (OPEN, ROUTED):
        assert len(list(nodes(fitted(name, schema).spec.schema))) < 3 * tool_schemas.MAX_INLINED


KEYWORDS = (
    "type properties items prefixItems required anyOf oneOf allOf $ref $defs enum const pattern minimum description"
)
WORDS = st.sampled_from(
    [*KEYWORDS.split(), "exclusiveMinimum", "minItems", "object", "array", "#", "#/items", "$a", "("]
)
VALUES = st.recursive(
    WORDS | st.booleans() | st.none() | st.integers(-1, 2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


@pytest.mark.long
@settings(max_examples=150)
@given(st.dictionaries(WORDS, VALUES, max_size=4), VALUES)
def test_any_json_becomes_a_valid_schema(schema, arguments):
    for root in (schema, of(**{"$a": schema})):
        for each in (*(fitted(name, root) for name in (CLAUDE, ROUTED)), tool_schemas.plain(ToolSpec("f", "", root))):
            Draft202012Validator.check_schema(each.spec.schema)
            assert json.loads(each.restore(each.as_sent(json.dumps(arguments)))) == arguments


def test_keys_are_mapped_back_only_where_the_schema_has_them_and_numbers_keep_their_digits():
    row = of(**{"ids[]": {"type": "array"}})
    schema = of(**{"$filter": {}, "filter": {}, "名前": {}, "rows": {"items": {"$ref": "#/$defs/R"}}, "free": {}})
    tool = fitted(CLAUDE, schema | {"$defs": {"R": row}, "required": ["$filter"]})
    names = list(tool.spec.schema["properties"])
    assert all(re.fullmatch(r"[\w.-]{1,64}", name, re.A) for name in names) and len(names) == 5
    assert (
        tool.spec.schema["required"] == names[:1]
        and "$filter" in tool.spec.schema["properties"][names[0]]["description"]
    )
    written = f'{{"{names[0]}":1.10,"filter":2,"{names[2]}":3,"rows":[{{"ids":[1e400]}}],"free":{{"ids":4}}}}'
    own = '{"$filter":1.10,"filter":2,"名前":3,"rows":[{"ids[]":[1e400]}],"free":{"ids":4}}'
    assert tool.restore(written) == own and tool.as_sent(own) == written
    for unclear in (f'{{"{names[0]}":1,"$filter":2}}', f'{{"{names[0]}": "cu'):
        assert tool.restore(unclear) == unclear


async def test_a_tool_gets_its_own_names_and_the_model_keeps_seeing_the_aliases(rig, store):
    sizes = []

    @tool(effect="read")
    def measure(größe: int):
        """Measure."""
        sizes.append(größe)

    def calling(sent):
        (alias,) = sent["tools"][0]["input_schema"]["properties"]
        made = {"type": "tool_use", "id": "1", "name": "measure", "input": {alias: 7}}
        return json.dumps({"content": [made], "stop_reason": "tool_use"})

    rig.server.answers = [calling, says("anthropic")]
    async with AsyncRuntime(store) as rt:
        run = await rt.run(Agent("a", model=Model(CLAUDE, base_url=rig.server.url), tools=[measure]), "Go")
        assert json.loads((await rt.messages(run.thread))[1].calls[0].arguments) == {"größe": 7}
    assert sizes == [7] and rig.sent["messages"][1]["content"][0]["input"] == {"groe": 7}
