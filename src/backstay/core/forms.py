"""A question that a tool asks in mid-call, and the form that its answer must fit."""

import contextlib
import json
from typing import Any

import msgspec

from backstay.core.json_schemas import check_untrusted
from backstay.core.messages import Value

_BOOLEANS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


class Pause(msgspec.Struct, frozen=True):
    """A built-in tool returns it to make the run wait, holding nothing, for a person.

    The tool is then called again, with `memo` and the answer in `ToolContext.resumed`, also if the person declines.
    `form` is the JSON schema of a flat object. With none, the person is asked whether the call may be made again,
    `text` says why, and a denial ends the call.
    """

    text: str
    memo: str
    form: dict[str, Any] | None = None


class PauseState(Value, frozen=True):
    """What a call that has paused goes on with. `answer` is None unless a person has filled in its form."""

    memo: str
    answer: dict[str, Any] | None = None
    expired: bool = False


def filled_in(form: dict[str, Any], answer: object) -> dict[str, Any]:
    """Return an answer as the form's object, with its defaults. Raise `ValueError` if it does not fit.

    People type text, so that is read as the type that is wanted. A form with one field also takes a bare value.
    """
    fields: dict[str, dict[str, Any]] = form["properties"]
    if isinstance(answer, str) and answer.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            answer = json.loads(answer)
    if not isinstance(answer, dict):
        answer = _as_object(form, answer)
    if unknown := [name for name in answer if name not in fields]:
        raise ValueError(f"there is no field {unknown[0]!r:.80}. The fields are: {', '.join(fields) or 'none'}")
    values = {name: field["default"] for name, field in fields.items() if field.get("default") is not None}
    values |= {name: _typed(fields[name], value) for name, value in answer.items() if value is not None}
    for name, value in values.items():
        if isinstance(value, dict) or (isinstance(value, list) and not all(isinstance(each, str) for each in value)):
            raise ValueError(f"{name}: it must be text, a number, true or false, or a list of texts")
    check_untrusted(form, values)
    return values


def _as_object(form: dict[str, Any], answer: object) -> dict[str, Any]:
    names = list(form["properties"])
    if not names:
        if _typed({"type": "boolean"}, answer) is not True:
            raise ValueError("it asks only for consent. Answer yes, or deny it")
        return {}
    wanted = names if len(names) == 1 else form.get("required", [])
    if len(wanted) != 1:
        raise ValueError(f"give a JSON object with the fields {', '.join(names)}")
    return {wanted[0]: answer}


def _typed(field: dict[str, Any], value: object) -> object:
    """Return text as the field's type, if it can be read as that. Anything else is left for the schema to judge."""
    kinds = [each.get("type") for each in (field, *field.get("anyOf", ()))]
    if not isinstance(value, str) or "string" in kinds:
        return value
    if "boolean" in kinds:
        return _BOOLEANS.get(value.strip().lower(), value)
    if "array" in kinds and not value.lstrip().startswith("["):
        return [each.strip() for each in value.split(",") if each.strip()]
    if any(kind in kinds for kind in ("integer", "number", "array")):
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            json.dumps(parsed, allow_nan=False)
            return parsed
    return value
