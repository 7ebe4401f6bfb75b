"""Finds the tools and agents that a workflow's function refers to.

They must be known without running it: any process may have to check an approver's edit, or undo a call.
"""

import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from backstay.core.agent import Agent
from backstay.core.tool import Tool
from backstay.core.toolset import Toolset

_MAX_DEPTH = 8
_MAX_ITEMS = 1000


def referenced(function: Callable[..., Any]) -> Iterator[Tool | Agent | Toolset]:
    """Yield what the function names: directly, as an attribute, in a collection, or through the functions it names."""
    level: list[tuple[object, tuple[str, ...]]] = [(function, ())]
    seen: dict[tuple[int, tuple[str, ...]], object] = {}
    for _ in range(_MAX_DEPTH):
        following = []
        for value, names in level:
            is_final = issubclass(type(value), Tool | Agent | Toolset)
            key = (id(value), () if is_final or type(value) is types.FunctionType else names)
            if key in seen:
                continue
            seen[key] = value
            if is_final and isinstance(value, Tool | Agent | Toolset):
                yield value
            elif type(value) is types.FunctionType:
                own = _names_in(value.__code__)
                following += [(each, own) for each in _used_by(value, is_root=value is function)]
            else:
                following += [(each, names) for each in _held_by(value, names)]
        level = following


def _used_by(function: types.FunctionType, *, is_root: bool) -> Iterator[object]:
    """Yield the values that a function can name. A library's function is followed only to what it wraps."""
    if is_root or not _is_library(function) or not _is_library(inspect.unwrap(function)):
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
    if is_root or not _is_library(function):
        names = _globals_in(function.__code__)
        yield from (function.__globals__[name] for name in names if name in function.__globals__)
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())


def _held_by(value: object, names: tuple[str, ...]) -> Iterable[object]:
    """Return a collection's items, or an object's attributes of these names. None of the object's own code runs."""
    if type(value) is types.MethodType:
        return [value.__func__, *_held_by(value.__self__, _names_in(getattr(value.__func__, "__code__", None)))]
    if type(value) is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) in (dict, list, tuple, set, frozenset) and isinstance(value, dict | list | tuple | set | frozenset):
        return () if len(value) > _MAX_ITEMS else list(value.values() if isinstance(value, dict) else value)
    if type(value) in (str, bytes, int, float, bool, type(None)):
        return ()
    found = [inspect.getattr_static(value, name, None) for name in names]
    is_instance = not issubclass(type(value), type | types.ModuleType)
    return [types.MethodType(each, value) if is_instance and inspect.isfunction(each) else each for each in found]


def _names_in(code: types.CodeType | None) -> tuple[str, ...]:
    if code is None:
        return ()
    inner = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names_in(each)]
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _globals_in(code: types.CodeType) -> Iterator[str]:
    """Yield the names that may be globals. An attribute is none: `flow.sleep` does not name the module's `sleep`."""
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname and not instruction.opname.endswith(("_ATTR", "_METHOD")):
            yield instruction.argval
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _globals_in(inner)


def _is_library(function: Callable[..., Any]) -> bool:
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    return package in sys.stdlib_module_names or package in ("backstay", "pydantic")
