"""Whatever a schema or a call's arguments hold, fitting and mending them keep their meaning."""

import copy
import json

from jsonschema import Draft202012Validator

from backstay.core import loose_json
from backstay.core.endpoint import ToolSpec
from backstay.core.mending import Mender
from backstay.models import schema_dialects, tool_schemas
from tests.hardening.dice import rounds, swap_a_value

DIALECTS = [each for each in vars(schema_dialects).values() if isinstance(each, schema_dialects.Dialect)]
KEYS = ["a", "b", "name", "arguments", "type", "$ref", "größe", "gro_e", "two words", "two_words", "1st", "", "k" * 70]
WORDS = [
    "",
    "null",
    "None",
    "true",
    "5",
    "5.0",
    "[1]",
    '{"a": 1}',
    "it's",
    '"x"',
    " x ",
    "a, b",
    "\\",
    "é\n",
    "}",
    ",]",
]
DEBRIS = [*"{}[],:\"'\\ ", "```", "null", "True", "</call>", "1e999", "\ufeff", "\\ud800", "{}", "a"]


def schema_and_value(rng, definitions, depth=0):
    """Return a schema and a value that it allows. What it refers to is added to `definitions`."""
    kind = rng.choice(
        ["text", "choice", "number", "flag", "list", "tuple", "object", "union", "reference"][: 9 - depth * 2]
    )
    if kind == "text":
        return {"type": rng.choice(["string", ["string", "null"]]), "maxLength": 99}, rng.choice(WORDS)
    if kind == "choice":
        choices = rng.sample([*WORDS, 5, None, True], 2)
        return rng.choice([{"enum": choices}, {"const": choices[0]}]), choices[0]
    if kind == "number":
        return rng.choice([({"type": "integer"}, 10**20), ({"type": "number", "exclusiveMinimum": 0}, 0.1)])
    if kind == "flag":
        return {"type": "boolean"}, rng.random() < 0.5
    if kind == "object":
        return object_and_value(rng, definitions, depth + 1)
    (schema, value), (other, other_value) = (schema_and_value(rng, definitions, depth + 1) for _ in range(2))
    if kind == "list":
        return {"type": "array", "items": schema}, [value] * rng.randint(0, 2)
    if kind == "tuple":
        return {"type": "array", "prefixItems": [schema, other], "maxItems": 2}, [value, other_value]
    if kind == "union":
        return {"anyOf": rng.sample([schema, other, {"type": "null"}], 3)}, value
    definitions[name := f"D{len(definitions)}"] = schema
    return {"$ref": f"#/$defs/{name}"}, value


def object_and_value(rng, definitions, depth):
    fields = {key: schema_and_value(rng, definitions, depth) for key in rng.sample(KEYS, rng.randint(1, 4))}
    schema = {
        "type": "object",
        "properties": {key: each for key, (each, _) in fields.items()},
        "required": [key for key in fields if rng.random() < 0.5],
        "additionalProperties": rng.random() < 0.5,
    }
    return schema, {key: value for key, (_, value) in fields.items()}


def tool_and_arguments(rng):
    schema, arguments = object_and_value(rng, definitions := {}, 0)
    return ToolSpec("act", "Act.", schema | {"$defs": definitions}), arguments


def test_valid_arguments_are_left_alone_and_found_inside_each_known_slip():
    for rng in rounds(300):
        spec, arguments = tool_and_arguments(rng)
        text, mend = json.dumps(arguments, ensure_ascii=rng.random() < 0.5), Mender(spec).mend
        assert mend(text) == text
        for slip in (
            repr(arguments),
            json.dumps(text),
            f"```json\n{text}\n```",
            f"[{text}]",
            text * 2,
            f"{text[:-1]},}}",
        ):
            assert json.loads(mend(slip)) == arguments, slip


def test_arguments_that_were_cut_off_are_never_completed():
    for rng in rounds(300):
        spec, arguments = tool_and_arguments(rng)
        text = rng.choice([json.dumps, repr])(arguments)
        cut = text[: rng.randrange(1, len(text))]
        assert Mender(spec).mend(cut) == cut


def test_damaged_arguments_stay_as_they_came_or_become_json_that_needs_no_more_mending():
    for rng in rounds(600):
        spec, arguments = tool_and_arguments(rng)
        if rng.random() < 0.3:
            swap_a_value(spec.schema, rng)
        text = json.dumps(swap_a_value(arguments, rng))
        text = "".join(piece + rng.soup(DEBRIS, 1) * (rng.random() < 0.2) for piece in rng.cut(text))
        if (mended := Mender(spec).mend(text)) != text:
            value, is_valid = loose_json.read(mended)
            assert is_valid and isinstance(value, dict), text
            assert Mender(spec).mend(mended) == mended, text


def test_a_fitted_schema_allows_what_the_tool_allows_and_its_names_lead_back():
    for rng in rounds(150):
        spec, arguments = tool_and_arguments(rng)
        dialect = rng.choice([each for each in DIALECTS if not each.is_openapi])
        fitted = tool_schemas.fit(spec, dialect)
        sent = fitted.as_sent(json.dumps(arguments))
        Draft202012Validator(fitted.spec.schema).validate(json.loads(sent))
        assert json.loads(fitted.restore(sent)) == arguments


def test_a_damaged_schema_is_fitted_as_a_valid_one_and_is_itself_unchanged():
    for rng in rounds(100):
        spec, arguments = tool_and_arguments(rng)
        for _ in range(rng.randint(1, 4)):
            swap_a_value(spec.schema, rng)
        before = repr(spec.schema)
        spec = ToolSpec("act", "Act.", copy.deepcopy(spec.schema))
        fitted = rng.choice([tool_schemas.fit(spec, rng.choice(DIALECTS)), tool_schemas.plain(spec)])
        Draft202012Validator.check_schema(fitted.spec.schema)
        json.loads(fitted.restore(json.dumps(arguments)))
        assert fitted.spec.schema["type"] == "object" and repr(spec.schema) == before
