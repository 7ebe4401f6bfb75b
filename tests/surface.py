"""All that a release offers: exports with their signatures, commands with their flags, and routes.

`python -m tests.surface` writes it to tests/surface.txt, and the Python part to docs/reference.md.
"""

import dataclasses
import enum
import importlib
import inspect
import re
import sys

import typer

from tests.components import ROOT

SNAPSHOT, REFERENCE = ROOT / "tests/surface.txt", ROOT / "docs/reference.md"
MODULES = {
    "backstay": "agents.md",
    "backstay.evaluation": "evaluation.md",
    "backstay.events": "events.md",
    "backstay.integrations.mcp": "mcp.md",
    "backstay.learning": "learning.md",
    "backstay.memory": "memory.md",
    "backstay.sandbox": "sandboxes.md",
    "backstay.server": "server.md",
    "backstay.skills": "skills.md",
    "backstay.sql": "sql.md",
    "backstay.testing": "testing.md",
}
FACETS = ("agents", "learning", "memory", "schedules", "skills", "users")
INTRODUCTION = """# API reference

Every public name, with its arguments. Anything else, and any name that starts with `_`, may change in any release.
`Runtime` has the same arguments and methods as `AsyncRuntime`, without `await`. `help()` on a name gives its types and
the rest of its description. `python -m tests.surface` writes this page.
"""


class Shown(str):
    def __repr__(self):
        return str(self)


def signature(function):
    def plain(each):
        simple = each.default is each.empty or isinstance(each.default, str | int | float | tuple | None)
        return each.replace(annotation=each.empty, default=each.default if simple else Shown("..."))

    given = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(each) for each in given if each.name != "self" and each.name[0] != "_"]))


def summary(thing):
    text = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    text = "" if re.match(r"\w+\(.*\)$", text or "") else inspect.cleandoc(text or "")  # a dataclass makes one up
    return " ".join(text.partition("\n\n")[0].split()).replace("|", "\\|")


def members(name, kind):
    fields = {*getattr(kind, "__struct_fields__", ()), *getattr(kind, "__dataclass_fields__", ())}
    ours = [each for each in kind.__mro__ if each.__module__.startswith("backstay")]
    for member in sorted({key for each in ours for key in vars(each) if key[0] != "_"} - fields):
        found = inspect.getattr_static(kind, member)
        if inspect.isfunction(found):
            yield f"{name}.{member}{signature(found)}", summary(found)
        elif isinstance(found, property | enum.Enum):
            yield f"{name}.{member}", summary(found) if isinstance(found, property) else ""


def exports(module):
    """Each name as it is called, and its description."""
    from backstay import AsyncRuntime, Runtime, Tool

    for name in sorted(module.__all__, key=str.lower):
        thing = getattr(module, name)
        if inspect.isclass(thing):
            has_own = not issubclass(thing, Exception | enum.Enum) and not inspect.isabstract(thing)
            made = has_own and (thing.__init__ is not object.__init__ or hasattr(thing, "__struct_fields__"))
            bases = f": {thing.__base__.__name__}" * issubclass(thing, Exception)
            plain = thing if dataclasses.is_dataclass(thing) or hasattr(thing, "__struct_fields__") else thing.__init__
            yield name + (signature(plain) if made else bases), summary(thing)
            yield from () if thing is Runtime else members(name, thing)
            for facet in FACETS if thing is AsyncRuntime else ():
                yield from members(f"{name}.{facet}", type(getattr(AsyncRuntime(), facet)))
        elif isinstance(thing, Tool):
            yield f"{name}({', '.join(thing.schema['properties'])})", f"A tool. {summary(thing)}"
        else:
            yield (name + signature(thing), summary(thing)) if inspect.isfunction(thing) else (name, "")


def commands(command=None, words="backstay"):
    """Each command, with its arguments and flags."""
    from backstay.cli.program import program

    command = command or typer.main.get_command(program())
    yield words, [each.opts[0] if each.opts[0][0] == "-" else each.name.upper() for each in command.params]
    for name, below in sorted(getattr(command, "commands", {}).items()):
        yield from commands(below, f"{words} {name}")


def routes():
    from backstay import AsyncRuntime
    from backstay.server import create_app

    described = create_app(AsyncRuntime()).openapi()
    for path, methods in sorted(described["paths"].items()):
        for method, route in sorted(methods.items()):
            given = sorted(each["name"] for each in route.get("parameters", ()) if each["in"] != "path")
            body = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            for name in re.findall(r"#/components/schemas/([\w-]+)", str(body)):
                given += [f".{field}" for field in described["components"]["schemas"][name].get("properties", ())]
            yield " ".join([method.upper(), path, *given])


def snapshot():
    lines = [f"{name}.{line}" for name in MODULES for line, _ in exports(importlib.import_module(name))]
    return "\n".join([*lines, *(" ".join([words, *flags]) for words, flags in commands()), *routes(), ""])


def reference():
    parts = [INTRODUCTION]
    for name, page in MODULES.items():
        rows = (f"| `{line}` | {about} |" for line, about in exports(importlib.import_module(name)))
        parts.append("\n".join([f"## `{name}`\n\nSee [the manual]({page}).\n", "| Name | |", "|---|---|", *rows, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    SNAPSHOT.write_text(snapshot(), "utf-8")
    REFERENCE.write_text(reference(), "utf-8")
    print(f"Wrote {SNAPSHOT} and {REFERENCE}.", file=sys.stderr)
