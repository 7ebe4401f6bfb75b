"""Reads a function's signature: which parameters the model fills, which the runtime fills, and the model's schema."""

import contextlib
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Collection, Hashable, Mapping
from types import FrameType, SimpleNamespace
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from backstay.core import docstrings
from backstay.core.caller import RunInfo, ToolContext
from backstay.core.data_parameters import with_data_types
from backstay.core.data_values import unpacked
from backstay.core.decimals import Decimals
from backstay.core.defaults import (
    Defaults,
    OmittedField,
    decode_defaults,
    encode_defaults,
    fill_in,
    json_key,
    merge_changes,
    omitted_fields,
    plain_value,
    value_at,
)
from backstay.core.errors import DefinitionError
from backstay.core.names import nearest
from backstay.core.unions import UnionCheck

T = TypeVar("T")
_PROVIDED = object()
Use: TypeAlias = Annotated[T, _PROVIDED]
"""Marks a parameter that the application provides through `resources=`, and that the model never sees."""

_ALL_ARGUMENTS = ("args", "arguments")


class Function(msgspec.Struct, frozen=True):
    """A user's function, and what goes into each of its parameters.

    The model fills `arguments` and `rest`, which is the `**kwargs` parameter. `context` and `run` name the parameters
    that take the `ToolContext` and the `RunInfo`. `needs` gives the resource key of each `Use[T]` parameter.
    """

    call: Callable[..., Any]
    is_async: bool
    arguments: Mapping[str, inspect.Parameter]
    rest: inspect.Parameter | None
    context: str | None
    needs: Mapping[str, Hashable]
    run: str | None = None

    def keywords(self, arguments: dict[str, Any], context: ToolContext, provided: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments for one call. A parameter that is no argument of the call gets them all."""
        named = {name: arguments.get(name, arguments) for name in self.arguments}
        return {
            **(arguments if self.rest else {}),
            **named,
            **({self.context: context} if self.context else {}),
            **provided,
        }


def read_function(call: Callable[..., Any], label: str) -> Function:
    """Sort a function's parameters by who fills them. Raise DefinitionError, naming it `label`, if it is unusable."""
    if not callable(call):
        raise DefinitionError(f"{label} must be a function, not {call!r:.80}.")
    if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
        raise DefinitionError(f"{label} is a generator. Return the result, and report progress with ctx.progress().")
    arguments: dict[str, inspect.Parameter] = {}
    needs: dict[str, Hashable] = {}
    rest = None
    context = None
    for parameter in _parameters(call, label):
        name, hint = parameter.name, parameter.annotation
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise DefinitionError(f"{label} takes {name!r} by position only. Make it a named parameter.")
        if name == "self":
            raise DefinitionError(f"{label} takes self. Give the bound method instead, as in tool(shop.refund).")
        if parameter.kind is parameter.VAR_KEYWORD:
            rest = parameter
        elif (typing.get_origin(hint) or hint) is ToolContext or (name == "ctx" and hint is Any):
            context = name
        elif (key := resource_key(hint)) is not None:
            needs[name] = key
        elif any(inner is ToolContext or resource_key(inner) for inner in typing.get_args(hint)):
            raise DefinitionError(f"{label}: {name!r} is always provided. Write Use[T] or ToolContext alone.")
        else:
            arguments[name] = parameter
    return Function(call, is_async=is_async(call), arguments=arguments, rest=rest, context=context, needs=needs)


def read_companion(call: Callable[..., Any], label: str, known: Collection[str]) -> Function:
    """Read a function that is told about a tool's call, such as its preview or its undo.

    The function names the arguments that it wants, or takes them all as `args`.
    """
    function = read_function(call, label)
    for name in function.arguments:
        if name not in known and name not in _ALL_ARGUMENTS:
            raise DefinitionError(
                f"{label} takes {name!r}, which is no argument of the tool.{nearest(name, known)} "
                f"Take some of {list(known)}, or `args` for all of them as a dict."
            )
    return function


def read_run_function(call: Callable[..., Any], label: str, *, takes_name: bool = False) -> Function:
    """Read an instructions function, whose first parameter is the run, or a resolver, whose first is a name.

    A parameter that is annotated with `RunInfo` takes the run, wherever it stands.
    """
    function = read_function(call, label)
    given = function.arguments
    run = next(
        (name for name, p in given.items() if (typing.get_origin(p.annotation) or p.annotation) is RunInfo), None
    )
    first = next((name for name in given if name != run), None) if takes_name or not run else None
    wanted = "the mentioned name, and perhaps a RunInfo" if takes_name else "the run"
    extra = [name for name, p in given.items() if name not in (run, first) and p.default is p.empty]
    if extra or (takes_name and not first):
        problem = f"takes {extra[0]!r}, which nothing provides" if extra else "takes no name"
        raise DefinitionError(f"{label} {problem}. Take {wanted}, a ToolContext or Use[T] resources.")
    filled = {name: given[name] for name in (run, first) if name}
    return msgspec.structs.replace(function, arguments=filled, rest=None, run=run if takes_name else run or first)


def is_async(call: object) -> bool:
    return inspect.iscoroutinefunction(call) or inspect.iscoroutinefunction(type(call).__call__)


def resource_key(hint: Any) -> Any:
    """Return the resource key that a `Use[T]` annotation names, or None for any other annotation."""
    if typing.get_origin(hint) is not Annotated or not any(mark is _PROVIDED for mark in hint.__metadata__):
        return None
    names = [mark for mark in hint.__metadata__ if mark is not _PROVIDED]
    return Annotated[hint.__origin__, *names] if names else hint.__origin__


def _parameters(call: Callable[..., Any], label: str) -> list[inspect.Parameter]:
    """Return a function's parameters with their annotations resolved."""
    parameters = inspect.signature(call).parameters
    bound = call.keywords if isinstance(call, functools.partial) else {}
    hints = {name: Any if p.annotation is p.empty else p.annotation for name, p in parameters.items()}
    hints = resolved_hints(call, hints, label)
    return [p.replace(annotation=hints[name]) for name, p in parameters.items() if name not in bound]


def resolved_hints(call: Callable[..., Any], hints: dict[str, Any], label: str) -> dict[str, Any]:
    """Return these annotations of a function as types.

    With postponed annotations, a type may be local to the code that defines the tool, so that frame is searched too.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame = frame.f_back
    module = inspect.getmodule(inner := underlying(call))
    names = getattr(inner, "__globals__", vars(module) if module else {})
    local = {**(frame.f_locals if frame else {})}
    if frame and frame.f_globals is not names:
        local = {name: value for name, value in local.items() if name not in names}
    try:
        return typing.get_type_hints(SimpleNamespace(__annotations__=hints), names, local, include_extras=True)
    except (NameError, AttributeError, TypeError) as error:
        raise DefinitionError(f"{label} has a type that cannot be resolved: {error}. Import it at run time.") from None


def underlying(call: Callable[..., Any]) -> Any:
    """Return the function that decorators and partials wrap. Unwrapping stops at a tool."""
    inner = inspect.unwrap(call, stop=lambda each: hasattr(type(each), "reconcile"))
    return underlying(inner.func) if isinstance(inner, functools.partial) else inner


def name_of(call: Callable[..., Any]) -> str:
    return getattr(underlying(call), "__name__", type(call).__name__)


def read_docstring(call: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """Return a function's description, and that of each parameter, from a Google, NumPy or Sphinx docstring."""
    inner = underlying(call)
    return docstrings.split(docstrings.documentation(inner), inspect.signature(inner).parameters)


class _ForModels(GenerateJsonSchema):
    """Adds the texts that fields are annotated with, and leaves out their titles, which only repeat their names."""

    has_decimals = False

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def encode_default(self, dft: Any) -> Any:
        return super().encode_default(unpacked(dft))

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        self.has_decimals = True
        return super().decimal_schema(schema)

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _with_annotated_texts(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _with_annotated_texts(super().dataclass_schema(schema), schema["cls"])

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _with_annotated_texts(super().typed_dict_schema(schema), schema.get("cls"))


def _with_annotated_texts(schema: dict[str, Any], record: Any) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    if fields := getattr(record, "__pydantic_fields__", None):
        hints = {json_key(name, field): field.rebuild_annotation() for name, field in fields.items()}
    elif record:
        with contextlib.suppress(NameError):  # Only pydantic can resolve a type that is local to a function.
            hints = typing.get_type_hints(record, include_extras=True)
    for key, field in schema.get("properties", {}).items():
        if isinstance(field, dict):
            docstrings.describe(field, *docstrings.annotated_texts(hints.get(key)))
    return schema


class Shape:
    """A type that JSON is checked against."""

    def __init__(self, kind: Any, label: str) -> None:
        try:
            self.adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(kind)
            generator = _ForModels()
            self.adapter.rebuild()
            self.schema = generator.generate(self.adapter.core_schema)
        except (pydantic.PydanticUserError, TypeError) as error:
            raise _no_schema(label, error) from None
        docstrings.describe(self.schema, *docstrings.annotated_texts(kind))
        self.decimals = Decimals(self.adapter) if generator.has_decimals else None
        self.unions = UnionCheck(self.adapter.core_schema)
        if "$ref" in self.schema:  # a recursive type; providers want to see the object at the root
            self.schema |= self.schema["$defs"][self.schema.pop("$ref").rpartition("/")[2]]

    def parse(self, text: str | bytes) -> Any:
        """Validate JSON and return its value. Raise ValueError with a message that a model can act on."""
        if self.decimals:
            text = self.decimals.quoted(text if isinstance(text, str) else text.decode())
        try:
            return self.adapter.validator.validate_json(text)
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, e['loc']))[:200] or 'JSON'}: {e['msg']}" for e in error.errors()[:10]]
            raise ValueError("; ".join(problems)) from None
        except Exception as error:  # a user's validator may raise anything
            raise ValueError(f"{type(error).__name__}: {error}") from None


def _no_schema(label: str, error: Exception) -> DefinitionError:
    cause = str(error).split(". ")[0].splitlines()[0]
    return DefinitionError(
        f"{label} cannot be described as JSON: {cause}. Use types that pydantic knows, "
        "or mark a parameter that your program provides as Use[T]."
    )


class Arguments:
    """The arguments that a model gives a function."""

    _decimals: Decimals | None = None

    def __init__(self, function: Function, notes: Mapping[str, str], label: str) -> None:
        # Fields are numbered and reached by alias, since pydantic reserves names such as `schema` and `model_config`.
        self._names = {f"field{n}": name for n, name in enumerate(function.arguments)}
        fields: dict[str, Any] = {}
        for field, name in self._names.items():
            hint, default = with_data_types(function.arguments[name].annotation), function.arguments[name].default
            if notes.get(name):
                hint = Annotated[hint, notes[name]]
            default = ... if default is inspect.Parameter.empty else default
            fields[field] = (Annotated[hint, pydantic.Field(validation_alias=name)], default)
        config = pydantic.ConfigDict(extra="allow" if function.rest else "forbid")
        try:
            self._shape = Shape(pydantic.create_model("Arguments", __config__=config, **fields), label)
        except pydantic.PydanticUserError as error:
            raise _no_schema(label, error) from None
        self.schema = {key: value for key, value in self._shape.schema.items() if key != "title"}
        self._decimals = self._shape.decimals
        self._has_defaults = bool(self._names) and (
            _has_optional_field(self.schema) or len(self._names) > len(self.schema.get("required", ()))
        )
        self._rest = Shape(dict[str, function.rest.annotation], label) if function.rest else None  # type: ignore[name-defined]
        if function.rest and self._rest:
            others = self._rest.schema["additionalProperties"]
            others = dict(others) if isinstance(others, dict) and "$defs" not in self._rest.schema else {}
            docstrings.describe(others, *docstrings.annotated_texts(function.rest.annotation))
            docstrings.describe(others, notes.get(function.rest.name, ""))
            self.schema["additionalProperties"] = others or True
        self._provided_names = {*getattr(function.call, "keywords", ()), *function.needs, function.context}

    def parse(self, text: str, pinned: str = "") -> dict[str, Any]:
        """Validate a call's arguments, and return them by name. Omitted ones take their `pinned` defaults."""
        parsed = self._validate(text, decode_defaults(pinned)) if pinned else self._shape.parse(text.strip() or "{}")
        named = {name: getattr(parsed, field) for field, name in self._names.items()}
        if not self._rest:
            return named
        if taken := self._provided_names & parsed.model_extra.keys():
            raise ValueError(f"{min(map(str, taken))}: Extra inputs are not permitted")
        written = msgspec.json.decode(text, type=dict[str, msgspec.Raw]) if self._rest.decimals and text.strip() else {}
        others = {name: written.get(name, value) for name, value in parsed.model_extra.items()}
        return {**self._rest.parse(msgspec.json.encode(others) if written else pydantic_core.to_json(others)), **named}

    def with_exact_decimals(self, text: str) -> str:
        """Return arguments with each decimal that a float would round as a string, so that all readers agree on it."""
        return self._decimals.quoted(text, only_inexact=True) if self._decimals else text

    def pin(self, text: str, pinned: str = "") -> str:
        """Validate a call's arguments, and return the defaults that they take, keeping those already `pinned`."""
        parsed = self._validate(text, decode_defaults(pinned))
        self._shape.unions.check(text.strip() or "{}")
        if self._rest:
            self.parse(text, pinned)
            self._rest.unions.check(pydantic_core.to_json(parsed.model_extra).decode())
        return encode_defaults(_defaults_of(parsed, text)) if self._has_defaults else ""

    def _validate(self, text: str, pinned: Defaults) -> Any:
        """Return the validated model. A pinned value that no longer fits its type gives way to today's default."""
        try:
            parsed = self._shape.parse(text.strip() or "{}")
        except ValueError:
            if not pinned:
                raise
            # An argument may have lost its default since.
            return self._shape.parse(pydantic_core.to_json(fill_in(json_arguments(text), pinned)))
        current = _defaults_of(parsed, text) if pinned else {}
        changed = {path: pinned[path] for path, value in current.items() if pinned.get(path, value) != value}
        if not changed:
            return parsed
        # The values are copied over, so that the fields still count as unset, as `exclude_unset` needs.
        validated = self._with_values(text, changed)
        for omitted in omitted_fields(parsed, json_arguments(text)):
            if omitted.path in changed:
                with contextlib.suppress(ValueError, LookupError, AttributeError, pydantic.PydanticUserError):
                    self._restore(text, omitted, changed[omitted.path], validated)
        return parsed

    def _with_values(self, text: str, values: Defaults) -> Any:
        """Return the model that results if these values are given too, or None if it is invalid."""
        try:
            return self._shape.parse(pydantic_core.to_json(fill_in(json_arguments(text), values)))
        except ValueError:
            return None

    def _restore(self, text: str, omitted: OmittedField, wanted: Any, validated: Any) -> None:
        """Put a pinned value back into its field, or leave today's default there if the field refuses it."""
        current = getattr(omitted.owner, omitted.name)
        if validated is None:
            validated = self._with_values(text, {omitted.path: wanted})
        if validated is not None and plain_value(value_at(validated, omitted.path)) == wanted:
            value = value_at(validated, omitted.path)
        elif _defaults_of(self._shape.parse(text.strip() or "{}"), text)[omitted.path] != plain_value(current):
            # A factory's values skip the field's validators, so this one needs only its type back.
            value = pydantic.TypeAdapter(type(current)).validate_json(pydantic_core.to_json(wanted))
        else:
            return
        object.__setattr__(omitted.owner, omitted.name, merge_changes(current, value))


def _defaults_of(parsed: object, text: str) -> Defaults:
    omitted = omitted_fields(parsed, json_arguments(text))
    return {each.path: plain_value(getattr(each.owner, each.name)) for each in omitted}


def _has_optional_field(schema: object) -> bool:
    if isinstance(schema, list):
        return any(_has_optional_field(each) for each in schema)
    if not isinstance(schema, dict):
        return False
    fields, required = schema.get("properties"), schema.get("required")
    if isinstance(fields, dict) and len(fields) > (len(required) if isinstance(required, list) else 0):
        return True
    return _has_optional_field(list(schema.values()))


def json_arguments(text: str) -> dict[str, Any]:
    """Return a call's arguments as plain JSON values, read by the same parser that validated them."""
    arguments: dict[str, Any] = pydantic_core.from_json(text.strip() or "{}")
    return arguments
