"""The public Python API, found by introspection: every name with its parameters and its docstring.

Types and the docstrings of constants are read from the source, so they are the same on every version of Python.

Besides names that start with `_`, two things are not public: a method or property whose docstring has `:meta private:`,
and a dataclass field with both `repr=False` and `compare=False`. `repr=False` alone only hides a value.
"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import re
import sys

from backstay import AsyncRuntime, Tool

# To publish a module or a service, add a line here and its page to mkdocs.yml. Each maps to a page of docs/reference.
MODULES = {
    "backstay": "agents.md",
    "backstay.evaluation": "evaluation.md",
    "backstay.events": "events.md",
    "backstay.inputs": "runs.md",
    "backstay.integrations.mcp": "mcp.md",
    "backstay.integrations.otel": "tracing.md",
    "backstay.learning": "learning.md",
    "backstay.memory": "memory.md",
    "backstay.models": "models.md",
    "backstay.sandbox": "sandboxes.md",
    "backstay.schedules": "schedules.md",
    "backstay.server": "server.md",
    "backstay.skills": "skills.md",
    "backstay.sql": "sql.md",
    "backstay.stores": "store.md",
    "backstay.testing": "testing.md",
    "backstay.testing.sandbox": "sandboxes.md",
    "backstay.text": "secrets.md",
    "backstay.types": "runs.md",
}
SERVICES = {
    "agents": "stored-agents.md",
    "learning": "learning.md",
    "memory": "memory.md",
    "operations": "operating.md",
    "schedules": "schedules.md",
    "skills": "skills.md",
    "uploads": "server.md",
    "users": "server.md",
}


class Source(str):
    """Text that a signature shows without quotes."""

    def __repr__(self):
        return str(self)


@dataclasses.dataclass(frozen=True)
class PublicName:
    """One public name. `parameters` is None if it is not called, and `type` is what it returns or holds."""

    name: str
    kind: str
    value: object
    doc: str
    parameters: list[inspect.Parameter] | None = None
    type: str = ""
    members: tuple["PublicName", ...] = ()
    fields: tuple["PublicName", ...] = ()
    defined_in: object = None


def exports(module_name):
    """Return the names in a module's `__all__`, in alphabetical order."""
    module = importlib.import_module(module_name)
    return [_export(module, name) for name in sorted(module.__all__, key=str.lower)]


def service_members(service, prefix="rt"):
    """Return the methods of one of the runtime's services, such as `rt.memory`."""
    return _members(f"{prefix}.{service}", type(getattr(AsyncRuntime(), service)))


def _export(module, name):
    value = getattr(module, name)
    if inspect.isclass(value):
        return _class(name, value)
    if isinstance(value, Tool):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(each, kind) for each in value.schema["properties"]]
        return PublicName(name, "tool", value, inspect.cleandoc(value.__doc__ or ""), parameters)
    if inspect.isfunction(value):
        return _function(name, "function", value)
    return PublicName(name, "constant", value, _constant_doc(module, name))


def _class(name, cls):
    doc = ast.get_docstring(_definition(cls)) or ""
    members = _members(name, cls)
    if issubclass(cls, Exception):
        return PublicName(name, "exception", cls, doc, members=members)
    fields = _fields(cls)
    if issubclass(cls, enum.Enum) or inspect.isabstract(cls):
        parameters = None
    elif dataclasses.is_dataclass(cls) or hasattr(cls, "__struct_fields__"):
        types = {field.name: field.type for field in fields}
        parameters = [each for each in _parameters(cls, types) if each.name not in _hidden_fields(cls)]
    elif not inspect.isfunction(cls.__init__):  # that of `object`, or of `dict` for a TypedDict
        parameters = None
    else:
        parameters = _function(name, "method", cls.__init__).parameters
    return PublicName(name, "class", cls, doc, parameters, members=members, fields=fields)


def _own_classes(cls):
    """Return a class and those of its bases that are in the same top-level package."""
    package = cls.__module__.partition(".")[0]
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] == package]


def _field_names(cls):
    names = (*getattr(cls, "__struct_fields__", ()), *getattr(cls, "__dataclass_fields__", ()))
    return [name for name in names if not name.startswith("_")]


def _hidden_fields(cls):
    fields = getattr(cls, "__dataclass_fields__", {})
    return {name for name, field in fields.items() if not field.repr and not field.compare}


def _fields(cls):
    declared = {}
    for base in reversed(_own_classes(cls)):
        declared.update(_assignments(_definition(base)))
    return tuple(declared[name] for name in _field_names(cls) if name not in _hidden_fields(cls))


def _members(prefix, cls):
    owners = {name: base for base in reversed(_own_classes(cls)) for name in vars(base) if not name.startswith("_")}
    members = []
    for name in sorted(owners.keys() - set(_field_names(cls))):
        member = _member(f"{prefix}.{name}", owners[name], name)
        if member and ":meta private:" not in member.doc:
            members.append(dataclasses.replace(member, defined_in=owners[name]))
    return tuple(members)


def _member(full_name, owner, name):
    """Return a method, a property or an enum member. Other attributes of a class are not public, and give None."""
    value = vars(owner)[name]
    if isinstance(value, classmethod | staticmethod):
        return _function(full_name, "method", value.__func__)
    if inspect.isfunction(value):
        return _function(full_name, "method", value)
    if issubclass(owner, enum.Enum):
        return PublicName(full_name, "constant", owner[name], _assignments(_definition(owner))[name].doc)
    if isinstance(value, property):
        return dataclasses.replace(_function(full_name, "property", value.fget), parameters=None)
    return None


def _function(name, kind, function):
    definition = _definition(inspect.unwrap(function))
    arguments = [node for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
    parameters = _parameters(function, types={each.arg: _type(each.annotation) for each in arguments})
    doc = inspect.cleandoc(function.__doc__ or "")
    return PublicName(name, kind, function, doc, parameters, _type(definition.returns))


def _parameters(function, types):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, str | int | float | tuple | None):
            default = Source("...")
        annotation = Source(types[parameter.name]) if types.get(parameter.name) else parameter.empty
        parameters.append(parameter.replace(default=default, annotation=annotation))
    return parameters


def _type(annotation):
    """Return an annotation as it is written, without its quotes and module prefixes."""
    if annotation is None:
        return ""
    text = annotation.value if isinstance(annotation, ast.Constant) else None
    return re.sub(r"\b[a-z_]+\.(?=[A-Z])", "", text or ast.unparse(annotation))


def _constant_doc(module, name):
    """Follow a constant's imports to the module that assigns it, and return its docstring there."""
    tree = _module_tree(module.__name__)
    if name in (assigned := _assignments(tree)):
        return assigned[name].doc
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            return _constant_doc(importlib.import_module(node.module), name)
    return ""


def _assignments(scope):
    """Return the names that a module or class assigns, each with its type and the string that follows it."""
    statements = list(_statements(scope))
    found = {}
    for statement, following in zip(statements, [*statements[1:], None], strict=False):
        match statement:
            case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation):
                declared_type = _type(annotation)
            case ast.Assign(targets=[ast.Name(id=name)]):
                declared_type = ""
            case _:
                continue
        match following:
            case ast.Expr(value=ast.Constant(value=str(text))):
                doc = inspect.cleandoc(text)
            case _:
                doc = ""
        found.setdefault(name, PublicName(name, "field", None, doc, type=declared_type))
    return found


def _statements(scope):
    for statement in scope.body:
        if isinstance(statement, ast.If):  # such as `if TYPE_CHECKING`
            yield from _statements(statement)
            yield from statement.orelse
        else:
            yield statement


def _definition(value):
    """Return the syntax tree of a class or function. Of several with one name, such as overloads, take the last."""
    node = _module_tree(value.__module__)
    for name in value.__qualname__.replace(".<locals>", "").split("."):
        node = [each for each in _statements(node) if getattr(each, "name", None) == name][-1]
    return node


@functools.cache
def _module_tree(name):
    return ast.parse(inspect.getsource(sys.modules[name]))
