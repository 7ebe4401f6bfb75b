"""Jinja's sandbox, with bounds on loops and on output. Importing it is slow."""

import json
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from types import CodeType
from typing import Any

import jinja2
import pydantic_core
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from backstay.core.errors import DefinitionError, InvalidInput
from backstay.core.messages import MAX_DOCUMENT
from backstay.loop.invocation import describe

MAX_STEPS = 100_000


class _Missing(jinja2.StrictUndefined):
    """An undefined variable. It also fails when it is shown inside a list or a dict."""

    __repr__ = jinja2.StrictUndefined.__str__


class _Environment(ImmutableSandboxedEnvironment):
    """The environment for one rendering. It counts each turn of a loop, call and include as a step."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, load: Callable[[str], CodeType | None] = lambda name: None) -> None:
        super().__init__(undefined=_Missing, optimized=False)
        self._load = load
        self._steps = 0
        self.filters |= {"_counted": self._counted, "_sized": _sized, "tojson": _json}
        del self.globals["lipsum"]

    def _load_template(self, name: str, globals: Any) -> jinja2.Template:
        self._step()
        if (code := self._load(name)) is None:
            raise jinja2.TemplateNotFound(name, f"there is no template {name!r} among those that it was loaded with")
        return jinja2.Template.from_code(self, code, self.make_globals(globals))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """In JSON data, `order.items` is the key and not the dict's method."""
        return obj[attribute] if isinstance(obj, Mapping) and attribute in obj else super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step()
        return _sized(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "*" and isinstance(left, int) != isinstance(right, int):
            _require_size(_size(left) * _size(right))
        if isinstance(left, int) and isinstance(right, int):
            _require_size(64 * left.bit_length() * (right if operator == "**" else 1))
        return _sized(super().call_binop(context, operator, left, right))

    def concat(self, pieces: Iterable[str]) -> str:
        kept = []
        size = 0
        for piece in pieces:
            size += len(piece)
            _require_size(size)
            kept.append(piece)
        return "".join(kept)

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._step()
            yield item

    def _step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise OverflowError(f"it takes over {MAX_STEPS:,} turns of loops, calls and includes")


class _Bounding(NodeTransformer):
    """Rewrites a template so that its loops are counted, and the sizes of its values are checked."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_counted", node.iter)
        return _through("_sized", node) if isinstance(node, (nodes.Concat, nodes.Filter)) else node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno, environment=node.environment)


def _size(value: Any) -> int:
    if isinstance(value, Sized):
        return len(value)
    return value if isinstance(value, int) else 0


def _require_size(size: int) -> None:
    if size > MAX_DOCUMENT:
        raise OverflowError(f"it makes a value that is too large; the limit is {MAX_DOCUMENT:,} characters")


def _sized(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _require_size(len(value))
    return value


def _json(value: Any, indent: int | None = None) -> str:
    """Return a value as JSON. Jinja's own filter escapes for HTML, and knows no models or dates."""
    return json.dumps(pydantic_core.to_jsonable_python(value, fallback=str), ensure_ascii=False, indent=indent)


def compiled(source: str, label: str) -> CodeType:
    """Return a template's code. Raise `DefinitionError` if its syntax is wrong."""
    environment = _Environment()
    try:
        tree = _Bounding().visit(environment.parse(source))
        return environment.compile(tree, label, f"<template {label}>")
    except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        remedy = "Fix it, or put literal braces between {% raw %} and {% endraw %}."
        raise DefinitionError(f"Template {label}{line}: {str(error).splitlines()[0].rstrip('.')}. {remedy}") from None


def render(label: str, load: Callable[[str], CodeType | None], values: Mapping[str, Any]) -> str:
    """Return the text of the template that `load` gives for `label`. Raise `InvalidInput` if rendering fails."""
    try:
        return _Environment(load).get_template(label).render(values)
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename.startswith("<template ")]
        place = f"{frames[-1].filename[10:-1]}, line {frames[-1].lineno}" if frames else label
        cause = str(error) if isinstance(error, jinja2.TemplateError | OverflowError) else describe(error)
        remedy = " Give it a value, or write `| default(...)`." if isinstance(error, jinja2.UndefinedError) else ""
        raise InvalidInput(f"Template {place}: {cause.rstrip('.')}.{remedy}") from None
