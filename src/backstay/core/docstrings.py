"""Reads what an author wrote for the model, from docstrings and from annotations."""

import inspect
import re
import typing
from collections.abc import Collection, Iterator
from typing import Annotated, Any

_TITLE = r"(?i:(?:keyword |other )?(?:args|arguments|params|parameters))"
_HEADING = re.compile(rf"(?m)^{_TITLE}(?P<style>:| *\n-{{3,}}) *$")
_NAMES = r"(?P<names>[\\*]*\w+(?:, *[\\*]*\w+)*)"
_GOOGLE = re.compile(rf"(?s) *(?:- )?`?{_NAMES}`? *(?:\((?P<type>.*?)\))? *:(?P<text>.*)")
_NUMPY = re.compile(rf"{_NAMES}(?: *:(?P<type>.*))?(?P<text>(?s:\n.*))?")
_PLAIN_TYPE = re.compile(r" *(?:[\w.]+(?:\[.*\])?(?: \| [\w.]+| or [\w.]+)*)?(?:, optional)? *")
_SPHINX = re.compile(
    r"(?m)^[:@](?P<field>param|parameter|arg|argument|key|keyword|type) (?:[^:\n]* )?[\\*]*(?P<name>\w+):"
    r"(?P<text>.*(?:\n+ +.*)*)\n?"
)


def documentation(function: Any) -> str:
    """Return a function's docstring. For an object that can be called, that is its class's and its method's."""
    texts = [inspect.getdoc(function)]
    if not inspect.isroutine(function) and not isinstance(function, type):
        method = type(function).__call__
        texts.append(inspect.cleandoc(method.__doc__ or "") if inspect.isfunction(method) else None)
    return "\n\n".join(dict.fromkeys(filter(None, texts)))


def split(text: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return a docstring without its notes on these parameters, and those notes by name.

    The notes may be in Google, NumPy or Sphinx style. All else stays in the description as it was written.
    """
    if "\n" not in text:
        return text, {}
    notes: dict[str, str] = {}

    def take_field(found: re.Match[str]) -> str:
        if found["name"] not in parameters:
            return found[0]
        if found["field"] != "type":
            notes[found["name"]] = inspect.cleandoc(found["text"])
        return ""

    text = _SPHINX.sub(take_field, text)
    headings = list(_HEADING.finditer(text))
    kept = [text[: headings[0].start()] if headings else text]
    for heading, end in zip(headings, [*(each.start() for each in headings[1:]), len(text)], strict=False):
        entry_form = _GOOGLE if heading["style"] == ":" else _NUMPY
        blocks = _blocks(text[heading.end() : end])
        others: list[str] = []
        while blocks and (entry := entry_form.fullmatch(blocks[0].rstrip())):
            if not (names := set(re.findall(r"\w+", entry["names"]))) <= set(parameters):
                if not (blocks[0].startswith(" ") or entry["type"]):  # The next section's heading.
                    break
                others.append(blocks[0])
            else:
                notes |= dict.fromkeys(names, _note(entry["text"], entry["type"]))
            del blocks[0]
        has_more = others or (blocks and blocks[0].startswith(" "))
        kept.append((f"{heading[0]}\n" if has_more else "") + "".join(others + blocks))
    return "\n\n".join(filter(None, (each.strip("\n") for each in kept))).strip(), notes


def _note(text: str | None, kind: str | None) -> str:
    """Return a note, with what stands in place of its type if that says more than the annotation can."""
    note = inspect.cleandoc(text or "")
    return note if _PLAIN_TYPE.fullmatch(kind or "") else f"({(kind or '').strip()}) {note}".strip()


def _blocks(section: str) -> list[str]:
    """Split text before each line that is indented no further than its first."""
    section = section.lstrip("\n")
    indent = len(section) - len(section.lstrip(" "))
    return [block for block in re.split(rf"(?m)^(?= {{0,{indent}}}\S)", section) if block]


def annotated_texts(hint: Any, outer: tuple[object, ...] = ()) -> Iterator[str]:
    """Yield the plain strings and the `Doc`s with which a type, or any of its arguments, is annotated.

    `outer` holds the types around this one, at which a recursive type ends.
    """
    if any(hint is each for each in outer):
        return
    outer = (*outer, hint)
    if typing.get_origin(hint) is Annotated:
        texts = (getattr(mark, "documentation", mark) for mark in hint.__metadata__)
        yield from (text for text in texts if isinstance(text, str))
        yield from annotated_texts(hint.__origin__, outer)
    elif isinstance(hint, type) and issubclass(hint, tuple) and hasattr(hint, "_fields"):
        yield from _named_tuple_texts(hint, outer)
    else:
        aliased = getattr(hint, "__value__", None)  # What a `type` statement stands for.
        for inner in filter(None, (aliased, *typing.get_args(hint))):
            yield from annotated_texts(inner, outer)


def _named_tuple_texts(kind: type, outer: tuple[object, ...]) -> Iterator[str]:
    """Yield the texts of a named tuple. Its schema is an array, which has no place for them."""
    if kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}("):  # Python writes that one.
        yield inspect.cleandoc(kind.__doc__)
    for name, hint in inspect.get_annotations(kind).items():
        yield from (f"{name}: {text}" for text in annotated_texts(hint, outer))


def describe(schema: dict[str, Any], *texts: str) -> None:
    """Add texts to a schema's description, in place, unless it has them."""
    if description := "\n".join(dict.fromkeys(filter(None, (schema.get("description"), *texts)))):
        schema["description"] = description
