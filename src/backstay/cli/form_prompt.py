"""Describes and asks the fields of a form, which is how an MCP server asks a question."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from backstay.cli.console import note
from backstay.inputs import check_form_answer


def described(schema: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line for each field."""
    for name, field in schema["properties"].items():
        about = field.get("description") or field.get("title") or ""
        yield f"{_label(schema, name)} {' '.join(about.split())}".strip()


def ask(schema: Mapping[str, Any], read: Callable[[str], str]) -> dict[str, str]:
    """Ask for each field, and return what was typed. A field that is left empty is left out."""
    typed = {name: _ask_field(schema, name, read) for name in schema["properties"]}
    return {name: text for name, text in typed.items() if text}


def _ask_field(schema: Mapping[str, Any], name: str, read: Callable[[str], str]) -> str:
    """Ask for one field until what is typed fits it."""
    field = schema["properties"][name]
    while True:
        text = read(_label(schema, name))
        if not text and name in schema["required"] and field.get("default") is None:
            note("This field needs a value.", "red")
            continue
        try:
            check_form_answer({"properties": {name: field}}, {name: text} if text else {})
        except ValueError as error:
            note(f"That does not fit ({error}).", "red")
        else:
            return text


def _label(schema: Mapping[str, Any], name: str) -> str:
    field = schema["properties"][name]
    kind = field.get("type")
    notes = []
    if choices := _choices(field.get("items", field)):
        notes.append(f"{'any' if kind == 'array' else 'one'} of {', '.join(choices)}")
    elif kind == "boolean":
        notes.append("yes or no")
    elif kind in ("integer", "number") or "format" in field:
        notes.append(field.get("format", kind))
    if field.get("default") is not None:
        notes.append(f"default {json.dumps(field['default'], ensure_ascii=False)}")
    elif name not in schema["required"]:
        notes.append("optional")
    return f"{name} ({'; '.join(notes)})" if notes else name


def _choices(field: Mapping[str, Any]) -> list[str]:
    options = [each for each in (*field.get("oneOf", ()), *field.get("anyOf", ())) if "const" in each]
    titled = [f"{each['const']} = {each['title']}" if "title" in each else str(each["const"]) for each in options]
    return [*map(str, field.get("enum", ())), *titled]
